"""A chief that counts steps on its server until a file appears, and saves as it goes."""

import json
import os
import sys
import time

import tensorflow as tf

cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
strategy = tf.distribute.ParameterServerStrategy(cluster)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    total = tf.Variable(0.0)
saved = tf.train.CheckpointManager(tf.train.Checkpoint(total=total), "saved", max_to_keep=2)
saved.restore_or_initialize()
at_first = float(total.numpy())


@tf.function
def step(ones):
    strategy.run(lambda one: total.assign_add(one), [next(ones)])


ones = iter(
    coordinator.create_per_worker_dataset(lambda: tf.data.Dataset.from_tensors(1.0).repeat())
)
working = set()
for worker in coordinator._cluster.workers:

    def process(closure, worker=worker, original=worker._process_closure):
        original(closure)
        if closure._function is not None and closure.tag is None:
            working.add(worker.worker_index)

    worker._process_closure = process

told = None
while not os.path.exists(sys.argv[1]):
    working.clear()
    for _ in range(60):
        coordinator.schedule(step, [ones])
    coordinator.join()
    saved.save()
    if sorted(working) != told:
        print(json.dumps([at_first, told := sorted(working)]))
    time.sleep(0.5)  # so that waiting for the test leaves the processor to others
