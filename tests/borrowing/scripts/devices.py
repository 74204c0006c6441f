"""What a script may expect of a machine with a GPU. It prints where each thing ran."""

import json
import os
import threading
import time

import tensorflow as tf

[gpu] = tf.config.list_physical_devices("GPU")
tf.config.experimental.set_memory_growth(gpu, True)
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.experimental.enable_op_determinism()
places = {}


def note(name, tensor):
    places[name] = [tensor.device.split("/")[1], tensor.numpy().tolist()]


weight = tf.Variable(3.0)
note("default", weight * 2)
with tf.device("/CPU:0"):
    note("cpu", weight * 2)
    with tf.device("/GPU:0"):
        note("gpu", weight * 2)
thread = threading.Thread(target=lambda: note("thread", tf.add(3.0, 3.0)))
thread.start()
thread.join()
with tf.GradientTape() as tape:
    square = tf.function(lambda: weight * weight, jit_compile=True, autograph=False)()
note("compiled", tape.gradient(square, weight))
try:
    tf.function(lambda at: tf.gather([1.0], at) * weight, autograph=False)(tf.constant(7)).numpy()
except tf.errors.InvalidArgumentError:
    note("after an error", weight * 2)


@tf.function
def checked_step(loss):
    weight.assign_add(0 * tf.debugging.check_numerics(loss, "diverged"))


def fit_with_a_bad_label():
    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(2)])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(((tf.ones((1, 1)), tf.constant([label])) for label in (0, 0, 7, 0, 0)), verbose=0)


for fail_unread in (
    lambda: checked_step(tf.constant(float("nan"))),
    lambda: tf.debugging.check_numerics(weight / 0, "diverged"),
    fit_with_a_bad_label,
):
    try:
        fail_unread()
        time.sleep(0.2)
        (weight + 1).numpy()
    except tf.errors.InvalidArgumentError:
        note(f"after unread error {len(places)}", weight * 2)


@tf.function
def with_python():
    pid = tf.py_function(lambda: tf.cast(weight, tf.int32) * 0 + os.getpid(), [], tf.int32)
    return tf.cast(pid == os.getpid(), tf.float32) * weight * 2


note("python", with_python())
places["names"] = [tf.test.gpu_device_name(), tf.config.list_logical_devices("GPU")[0].name]
places["growth"] = tf.config.experimental.get_memory_growth(gpu)
print(json.dumps(places))
