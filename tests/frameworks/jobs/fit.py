"""One training, alone or mirrored. A test may put `import keras` in place of tf.keras."""

import json
import os
import sys
import time

import numpy as np
import tensorflow as tf

is_mirrored = "TF_CONFIG" in os.environ
strategy = (
    tf.distribute.MultiWorkerMirroredStrategy if is_mirrored else tf.distribute.get_strategy
)()
keras = tf.keras
random = np.random.default_rng(0)
x = random.normal(size=(100, 4)).astype("float32")  # so that the last batch is short
y, weights = (x.sum(axis=1) > 0).astype("int32"), random.uniform(0.5, 2, 100).astype("float32")

with strategy.scope():
    hidden = keras.layers.Dense(8, "tanh", kernel_regularizer=keras.regularizers.L2(0.05))
    model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(2, "softmax")])
    # Unlike Adam, it would show a gradient that is off by a factor.
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
model.set_weights([random.normal(size=w.shape) for w in model.get_weights()])


def hold(epoch, _logs):
    """Each attempt up to the one that is named stops an epoch later than the last, to be killed."""
    attempt = int(os.environ.get("FERRY_ATTEMPT", 1))
    if epoch == attempt <= int(sys.argv[1]):
        print(json.dumps(["holding", os.uname().nodename]))
        time.sleep(600)


callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=hold)]
if int(sys.argv[1]):
    callbacks.append(keras.callbacks.BackupAndRestore("backup"))
data = tf.data.Dataset.from_tensor_slices((x, y, weights)).batch(16)
fit = model.fit(data, validation_data=data, epochs=4, callbacks=callbacks, verbose=0)
flat = np.concatenate([w.ravel() for w in model.get_weights()]).tolist()
print(json.dumps([type(model).__module__.partition(".")[0], flat, fit.history]))
