"""Fit a line to data that stays where it is, however unequally the hosts hold it.

ferry run --on gpu4,gpu6 --shards '~/ferry-example-data/part-*' train.py

Each step is an all-reduce, so a worker that ran out of data and stopped would leave the others
waiting. Here it goes on with empty batches, until nobody has a row left.
"""

import tensorflow as tf

import gpuferry

EPOCHS, BATCH = 3, 50

strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    slope, intercept = tf.Variable(0.0), tf.Variable(0.0)


def own_batches(_context):
    rows = tf.data.experimental.CsvDataset(gpuferry.shards(), [tf.float32, tf.float32])
    nothing = tf.data.Dataset.from_tensors((tf.zeros([0]), tf.zeros([0])))
    return rows.shuffle(10_000).batch(BATCH).concatenate(nothing.repeat())


def learn(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(slope * x + intercept - y))
    own = [tf.cast(tf.size(x), tf.float32), *tape.gradient(loss, [slope, intercept])]
    # Summed and then divided by all rows, so that each row weighs the same on any worker.
    rows, *gradients = tf.distribute.get_replica_context().all_reduce("SUM", own)
    return rows, [tf.math.divide_no_nan(gradient, rows) for gradient in gradients]


@tf.function
def step(batches):
    rows, gradients = strategy.experimental_local_results(strategy.run(learn, next(batches)))[0]
    for variable, gradient in zip([slope, intercept], gradients, strict=True):
        variable.assign_sub(0.2 * gradient)
    return rows


data = strategy.distribute_datasets_from_function(own_batches)
for epoch in range(1, EPOCHS + 1):
    batches, seen = iter(data), 0
    while rows := int(step(batches)):
        seen += rows
    print(f"epoch {epoch}: {seen} rows, y = {slope.numpy():.1f} x + {intercept.numpy():.1f}")
