"""The networks of `ferry bench`, from layers that Keras 3 and the tf.keras of 2.3 both have.

Each function returns a model's input and output. `side` scales the work. Outputs are pooled, so
that fetching them costs nothing. Changing a network changes the scores, and so needs a new `SUITE`
number in `benchmark.py`.
"""

from typing import Any, Tuple

Ends = Tuple[Any, Any]


def classification(layers: Any, side: int) -> Ends:
    """A residual network."""
    image = layers.Input((side, side, 3))
    x = layers.Conv2D(64, 7, strides=4, padding="same")(image)
    for width in (64, 128, 256):
        shortcut = x = layers.Conv2D(width, 1, strides=1 if width == 64 else 2)(x)
        for _ in range(2):
            x = layers.ReLU()(
                layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x))
            )
        x = layers.Add()([x, shortcut])
    return image, layers.Dense(100)(layers.GlobalAveragePooling2D()(x))


def super_resolution(layers: Any, side: int) -> Ends:
    x = image = layers.Input((side // 2, side // 2, 3))
    for _ in range(4):
        x = layers.Conv2D(64, 3, padding="same", activation="relu")(x)
    x = layers.Conv2DTranspose(3, 4, strides=2, padding="same")(x)
    return image, layers.GlobalAveragePooling2D()(x)


def segmentation(layers: Any, side: int) -> Ends:
    """A U-Net."""
    x = image = layers.Input((side, side, 3))
    skipped = []
    for width in (32, 64, 128):
        skipped.append(layers.Conv2D(width, 3, padding="same", activation="relu")(x))
        x = layers.MaxPooling2D()(skipped[-1])
    for width in (128, 64, 32):
        x = layers.Concatenate()([layers.UpSampling2D()(x), skipped.pop()])
        x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
    return image, layers.GlobalAveragePooling2D()(layers.Conv2D(2, 1)(x))


def recurrent(layers: Any, side: int) -> Ends:
    sequence = layers.Input((side // 2, 128))
    x = layers.LSTM(2 * side, return_sequences=True)(sequence)
    return sequence, layers.Dense(2)(layers.LSTM(2 * side)(x))


def transformer(layers: Any, side: int) -> Ends:
    width = 2 * side
    x = sequence = layers.Input((side, width))
    for _ in range(2):
        query, key, value = (layers.Dense(width)(x) for _ in range(3))
        weights = layers.Softmax()(layers.Dot(axes=(2, 2), normalize=True)([query, key]))
        x = layers.LayerNormalization()(
            layers.Add()([x, layers.Dot(axes=(2, 1))([weights, value])])
        )
        expanded = layers.Dense(4 * width, activation="relu")(x)
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dense(width)(expanded)]))
    return sequence, layers.Dense(2)(layers.GlobalAveragePooling1D()(x))


NETWORKS = (classification, super_resolution, segmentation, recurrent, transformer)
