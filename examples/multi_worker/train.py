"""Tell two spirals apart, with a copy of the model on each worker.

ferry run --on gpu4,gpu6 --nodes 2 --retries 2 train.py
"""

import argparse

import numpy as np
import tensorflow as tf

POINTS, BATCH = 4096, 128  # the batch is that of all workers together


def spirals():
    random = np.random.default_rng(0)
    labels, angles = random.integers(2, size=POINTS), random.uniform(0.5, 6, POINTS)
    turned = angles + np.pi * labels
    points = angles[:, None] / 3 * np.stack([np.cos(turned), np.sin(turned)], axis=1)
    return tf.data.Dataset.from_tensor_slices((points.astype("float32"), labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    epochs = parser.parse_args().epochs

    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # before any other operation
    with strategy.scope():
        layers = [tf.keras.layers.Dense(64, "relu") for _ in range(2)]
        model = tf.keras.Sequential([tf.keras.Input((2,)), *layers, tf.keras.layers.Dense(2)])
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(tf.keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])

    callbacks = [
        tf.keras.callbacks.BackupAndRestore("backup"),  # where a retry picks up
        tf.keras.callbacks.TensorBoard("logs"),
    ]
    data = spirals().batch(BATCH)
    model.fit(data, epochs=epochs, callbacks=callbacks, verbose=2)
    print(f"accuracy: {model.evaluate(data, verbose=0)[1]:.3f}")
    model.save("model.keras")


if __name__ == "__main__":
    main()
