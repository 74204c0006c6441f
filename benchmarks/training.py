"""The speed of a Keras training through ferry, against the same started by hand."""

import json
import statistics
import subprocess

from benchmarks import by_hand
from benchmarks.figures import Figure
from tests.bed import needs

ROUNDS = 16
STEPS = 500
SCRIPT = """\
import json, sys, time
import tensorflow as tf

tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
steps, line = int(sys.argv[1]), "x" * 99 + "\\n"
talk = line * (int(sys.argv[2]) // steps // len(line))
layers = [tf.keras.layers.Dense(units, "relu") for units in (512, 512, 10)]
model = tf.keras.Sequential(layers)
model.compile("sgd", "mse")
batch = tf.random.normal([256, 784]), tf.random.normal([256, 10])
for _ in range(50):
    model.train_on_batch(*batch)
began = time.perf_counter()
for _ in range(steps):
    model.train_on_batch(*batch)
    sys.stdout.write(talk)
print(json.dumps(steps / (time.perf_counter() - began)))
"""


def measure(lab):
    python = needs.framework("tensorflow")
    script = lab.write("train.py", SCRIPT)
    host = lab.host("gpu6", gpus=lab.gpus(1, readers=("nvml",)))
    ferry = f"{lab.command[0]} run --on gpu6 --python {python} --env FERRY_PROVE_GPU=0"
    ssh = f"{by_hand.ssh(lab, host)} {host.name} {python} {script}"
    for what, printed_bytes in (("training", 0), ("training that prints 100 MB", 10**8)):
        commands = [f"{how} {STEPS} {printed_bytes}" for how in (f"{ferry} train.py", ssh)]
        pairs = [_pair(lab, commands, order=(-1) ** number) for number in range(ROUNDS)]
        ratios = sorted(ours / theirs for ours, theirs in pairs)
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        spread = f"pairs from {ratios[0]:.2f} to {ratios[-1]:.2f}"
        detail = f"{ours:.0f} steps/s; by ssh {theirs:.0f}; {spread}"
        yield Figure(what, statistics.median(ratios), "x", detail, at_least=0.99)


def _pair(lab, commands, order):
    """Each goes first half of the time, so that a machine that drifts favours neither."""
    return [_steps_per_s(lab, command) for command in commands[::order]][::order]


def _steps_per_s(lab, command):
    done = subprocess.run(
        f"{command} | tail -1", shell=True, cwd=lab.project, env=lab.env, capture_output=True
    )
    assert done.stdout, done.stderr
    return json.loads(done.stdout)
