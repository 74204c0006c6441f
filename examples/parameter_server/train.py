"""Tell two spirals apart, with the model on a parameter server.

ferry run --on gpu4,gpu5,gpu6 --nodes 2..3 --ps 1 --evaluator --retries 2 train.py

Only the chief and the evaluator run this. The workers and the server need no code.
"""

import argparse

import numpy as np
import tensorflow as tf

POINTS, BATCH, STEPS_PER_EPOCH = 4096, 64, 50


def spirals(seed):
    random = np.random.default_rng(seed)
    labels, angles = random.integers(2, size=POINTS), random.uniform(0.5, 6, POINTS)
    turned = angles + np.pi * labels
    points = angles[:, None] / 3 * np.stack([np.cos(turned), np.sin(turned)], axis=1)
    return tf.data.Dataset.from_tensor_slices((points.astype("float32"), labels))


def build_model():
    layers = [tf.keras.layers.Dense(64, "relu") for _ in range(2)]
    model = tf.keras.Sequential([tf.keras.Input((2,)), *layers, tf.keras.layers.Dense(2)])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(0.005), loss, metrics=["accuracy"])
    return model


def train(cluster, epochs):
    with tf.distribute.ParameterServerStrategy(cluster).scope():
        model, done = build_model(), tf.Variable(0)
    checkpoint = tf.train.Checkpoint(model=model, done=done)
    saved = tf.train.CheckpointManager(checkpoint, "checkpoints", max_to_keep=3)
    saved.restore_or_initialize()  # where a retry picks up

    def save(epoch, _logs):
        done.assign(epoch + 1)
        saved.save(epoch + 1)

    model.fit(
        spirals(seed=0).shuffle(POINTS).repeat().batch(BATCH),
        initial_epoch=int(done.numpy()),
        epochs=epochs,
        steps_per_epoch=STEPS_PER_EPOCH,
        callbacks=[tf.keras.callbacks.LambdaCallback(on_epoch_end=save)],
        verbose=2,
    )


def evaluate(epochs):
    model, done = build_model(), tf.Variable(0)
    for path in tf.train.checkpoints_iterator("checkpoints"):
        tf.train.Checkpoint(model=model, done=done).restore(path).expect_partial()
        accuracy = model.evaluate(spirals(seed=1).batch(512), verbose=0)[1]
        print(f"epoch {done.numpy()}: accuracy {accuracy:.3f}")
        if done == epochs:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    epochs = parser.parse_args().epochs

    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if cluster.task_type == "evaluator":
        evaluate(epochs)
    else:
        train(cluster, epochs)


if __name__ == "__main__":
    main()
