"""The speed of distributed training behind gates, against the same with open ports."""

import statistics

from benchmarks.figures import Figure
from tests.distributed.scripts import said
from tests.frameworks.projects import python_with

PAIRS = 5
SCRIPT = """\
import json, statistics, sys, time
import tensorflow as tf

if sys.argv[1] == "ps":
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    strategy = tf.distribute.ParameterServerStrategy(cluster)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    run = lambda step: coordinator.schedule(step).fetch()
else:
    strategy, run = tf.distribute.MultiWorkerMirroredStrategy(), lambda step: step().numpy()
mean = tf.VariableAggregation.MEAN
with strategy.scope():  # 100 MB in all
    weights = [tf.Variable(tf.ones([2500, 2500]) / 2500, aggregation=mean) for _ in range(4)]

def learn():
    with tf.GradientTape() as tape:
        x = tf.ones([1, 2500])
        for layer in weights:
            x = tf.tanh(x @ layer)
        loss = tf.reduce_mean(x * x)
    for layer, gradient in zip(weights, tape.gradient(loss, weights)):
        layer.assign_sub(1e-6 * gradient)
    return loss

step, times = tf.function(lambda: strategy.reduce("MEAN", strategy.run(learn), None)), []
for _ in range(25):
    began = time.perf_counter()
    run(step)
    times.append(time.perf_counter() - began)
print(json.dumps([1 / statistics.mean(times[5:])]))
"""
KINDS = {
    "mirrored": ("--nodes=2", "train.py", "mirrored"),
    "parameter-server": ("--nodes=1", "--ps=1", "--ps-nodes=1", "train.py", "ps"),
}


def measure(lab):
    lab.machines("a", "b")
    lab.write("train.py", SCRIPT)

    def steps_per_s(*words):
        words_of = said(lab.ferry("run", python_with("tensorflow"), *words).stdout)
        return (words_of.get("chief") or words_of["worker 0"])[0][0]

    for kind, words in KINDS.items():
        both = [words, ("--trust-network", *words)]
        orders = ((-1) ** number for number in range(PAIRS))  # so that a drift favours neither
        pairs = [[steps_per_s(*each) for each in both[::order]][::order] for order in orders]
        ratios = sorted(private / open_ for private, open_ in pairs)
        private, open_ = map(statistics.median, zip(*pairs, strict=True))
        spread = f"pairs from {ratios[0]:.2f} to {ratios[-1]:.2f}"
        detail = f"{private:.2f} steps/s; open {open_:.2f}; {spread}"
        yield Figure(
            f"private {kind} training", statistics.median(ratios), "x", detail, at_least=0.9
        )
