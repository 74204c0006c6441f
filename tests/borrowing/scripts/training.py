"""Ordinary uses of TensorFlow, which know nothing of ferry. Leaves `results.json` and its files."""

import json
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

random = np.random.default_rng(0)
x = random.normal(size=(1000, 4))  # the last batch is short
y = (x.sum(axis=1) > 0).astype("int64")
results = {}


def new_model(kind=keras.Sequential, jit_compile="auto"):
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    model = kind([keras.Input((4,)), keras.layers.BatchNormalization(), *layers])
    model.compile("adam", "mse", metrics=["mae"], jit_compile=jit_compile)
    return model


def fit(name, *data, kind=keras.Sequential, jit_compile="auto", **options):
    model = new_model(kind, jit_compile)
    history = model.fit(*data, epochs=2, verbose=0, **options).history
    results[name] = [history, [weight.tolist() for weight in model.get_weights()]]
    return model


def parse(record):
    row = tf.io.parse_tensor(record, tf.float64)
    return tf.ensure_shape(row[:4], [4]), tf.ensure_shape(row[4], [])


def batches():
    while True:
        yield from ((x[n : n + 16], y[n : n + 16]) for n in range(0, 160, 16))


class Noisy(keras.Sequential):
    def train_step(self, data):
        return super().train_step((data[0] + tf.random.normal(tf.shape(data[0])), data[1]))


saving = [keras.callbacks.ModelCheckpoint("best.keras"), keras.callbacks.CSVLogger("log.csv")]
model = fit("arrays", x, y, batch_size=16, validation_split=0.1, callbacks=saving)
results["evaluate"] = [model.evaluate(x, y, verbose=0), model.predict(x[:3], verbose=0).tolist()]
slices = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(100, seed=1).batch(16)
fit("unknown length", slices.filter(lambda *_: True))
fit("some steps", slices.repeat(), steps_per_epoch=23)
with tf.io.TFRecordWriter("rows.tfrecord") as writer:
    for row in np.c_[x, y][:200]:
        writer.write(tf.io.serialize_tensor(row).numpy())
fit(
    "records",
    tf.data.TFRecordDataset(tf.data.Dataset.list_files("*.tfrecord")).map(parse).batch(16),
)
fit("generator", batches(), steps_per_epoch=10)
fit("compiled, as on a GPU", x[:320], y[:320], jit_compile=True)
fit("random step", x[:320], y[:320], kind=Noisy)
losses = results["each batch"] = []
watcher = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
)
fit("watched", x[:160], y[:160], callbacks=[watcher, keras.callbacks.TensorBoard("board")])

model, optimizer = new_model(), keras.optimizers.SGD(0.1)
summaries = tf.summary.create_file_writer("summaries")


@tf.function
def train_step(rows, labels, number):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(rows)[:, 0] - tf.cast(labels, tf.float32)) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    tf.summary.scalar("loss", loss, step=number)
    tf.print("step", number, output_stream="file://printed")


with summaries.as_default():
    for number, batch in slices.take(5).enumerate():
        train_step(*batch, number)
summaries.close()
events = tf.compat.v1.train.summary_iterator(str(next(Path("summaries").iterdir())))
results["summaries"] = [tf.make_ndarray(v.tensor).item() for e in events for v in e.summary.value]
results["printed"] = Path("printed").read_text()

saved = tf.train.Checkpoint(model=model).save("checkpoints/step")
restored = new_model()
tf.train.Checkpoint(model=restored).restore(saved)
results["tape"] = [weight.tolist() for weight in restored.get_weights()]
model.export("exported", verbose=False)
loaded = tf.saved_model.load("exported")
results["exported"] = loaded.serve(x[:2].astype("float32")).numpy().tolist()
Path("results.json").write_text(json.dumps(results))
print(model.weights[0].value.device)
