"""What is made of a script's text and the options, before any host is asked."""

import pytest

from gpuferry.core.model.topology import TORCHRUN, Topology
from gpuferry.plan.options import Options
from gpuferry.plan.topology import ScriptTraits, warnings_about
from tests.distributed.scripts import said, write_job

TF = "import tensorflow as tf\n"
MIRRORED = f"{TF}tf.distribute.MultiWorkerMirroredStrategy()\n"
SERVED = f"{TF}tf.distribute.ParameterServerStrategy(None)\n"

SPAWNS = """import os, torch.multiprocessing as mp
def train(rank):
    os.environ["MASTER_PORT"] = "12355"
    torch.distributed.init_process_group(rank=rank)
mp.spawn(train)
"""


def plan(lab, script, *options, status=0):
    lab.write("train.py", script)
    return lab.ferry("run", "--dry-run", "--json", *options, "train.py", status=status)


@pytest.mark.parametrize(
    ("script", "launcher", "warns"),
    [
        (MIRRORED, "tf", False),
        (f"{TF}# tf.distribute.MultiWorkerMirroredStrategy()", "tf", True),
        (f"{TF}import jax\njax.distributed.initialize()", "jax", False),
        ("import torch\ntorch.distributed.init_process_group()", "torchrun", False),
        ("import torch, horovod.torch", "horovod", False),
        (f"{SPAWNS}os.environ.get('LOCAL_RANK')", "torchrun", False),
        ("print()", "none", True),
    ],
)
def test_the_launcher_follows_the_script(lab, script, launcher, warns):
    done = plan(lab, script, "--workers-per-node=2", "--python=python3")
    assert f'"launcher": "{launcher}"' in done.stdout and ("no strategy" in done.stderr) == warns


@pytest.mark.parametrize(
    ("script", "options", "status", "words"),
    [
        (MIRRORED, "--nodes=1..2", 2, "needs a parameter server"),
        (MIRRORED, "--ps=1", 125, "no use for servers"),
        (MIRRORED, "--evaluator", 125, "would train as well"),
        (SERVED, "--workers-per-node=2", 125, "--ps 1"),
        (f"{SERVED}import keras", "--ps=1", 125, "Keras 3 cannot"),
        (SPAWNS, "--workers-per-node=2", 2, "starts its own processes"),
        ("import torch", "--ps=1", 2, "the launcher is torchrun"),
        ("", "--workers-per-node=2 --gpus=3", 2, "evenly"),
        ("", "--workers-per-node=2 --shards=x*", 2, "exactly one worker"),
        (SERVED, "--ps=1 --shards=x*", 125, "cannot give each its own"),
        ("", "--nodes=3..2", 2, "--nodes"),
        ("", "--launcher=mpi", 2, "torchrun"),
    ],
)
def test_what_could_not_train_is_refused(lab, script, options, status, words):
    assert words in plan(lab, script, *options.split(), status=status).stderr


def test_a_script_that_spawns_its_own_ranks_runs_on_one_node_without_torchrun(lab):
    assert '"launcher": "none"' in plan(lab, SPAWNS, "--nodes=1", "--python=python3").stdout


def test_a_tf_keras_script_gets_tf_keras_of_its_tensorflows_release(lab):
    for minor in (18, 19):
        lab.index.add("tensorflow", f"2.{minor}.1", requires=["keras"])
        lab.index.add("tf-keras", f"2.{minor}.0", requires=[f"tensorflow==2.{minor}.*"])
    lab.index.add("keras", "3.9.0")
    lab.write("requirements.txt", "tensorflow==2.18.*")
    write_job(
        lab,
        """
        import tensorflow, tf_keras
        say(tf_keras.__version__, env["TF_USE_LEGACY_KERAS"])
        def train(): tensorflow.keras, tensorflow.distribute.MultiWorkerMirroredStrategy
        """,
    )
    # The empty package has no servers to put gates before.
    done = lab.ferry("run", "--workers-per-node=2", "--trust-network", "job.py")
    assert said(done.stdout)["worker 1"] == [["2.18.0", "1"]]
    assert done.stderr.count("tf.keras is tf_keras") == 1


def test_a_keras_3_that_is_not_known_to_fit_rightly_is_refused_before_any_gpu_is_taken(lab):
    lab.host(gpus=lab.gpus(2))
    lab.index.add("tensorflow", "2.22.0", requires=["keras"], extras=["and-cuda"])
    lab.index.add("tensorboard", "2.22.0")
    lab.index.add("keras", "3.1.0")
    lab.write("train.py", f"{MIRRORED}import keras\nkeras.Model().fit()")
    holder = lab.detach("--on=gpu6", "--gpus=2", "--", "sleep", "300")
    done = lab.ferry("run", "--on=gpu6", "--workers-per-node=2", "train.py", status=125)
    assert "Keras 3.1 cannot `fit`" in done.stderr and lab.until(holder, "running")


@pytest.mark.parametrize("is_trusted", [False, True])
def test_open_ports_are_pointed_out(is_trusted):
    warnings = warnings_about(
        Topology(launcher=TORCHRUN), ScriptTraits(), Options(trust_network=is_trusted)
    )
    assert ["can run code as you" in words for words in warnings] == ([True] if is_trusted else [])


def test_a_torchrun_that_would_train_alone_on_each_node_is_refused(lab):
    lab.write("go.sh", "torchrun --standalone train.py")
    assert "--standalone" in lab.ferry("run", "--workers-per-node=2", "go.sh", status=2).stderr


@pytest.mark.parametrize(("gpus", "warns"), [(None, True), ((None, 1), True), ((None, 2), False)])
def test_workers_that_share_a_gpu_are_warned_of_nccl(gpus, warns):
    topology = Topology(launcher=TORCHRUN, workers_per_node=2)
    traits, options = ScriptTraits(strategies=(TORCHRUN,)), Options(gpus=gpus, share=True)
    assert ["NCCL" in words for words in warnings_about(topology, traits, options)] == [
        True
    ] * warns


def test_a_trainer_class_of_ones_own_is_no_strategy(lab):
    own, known = "import torch\nTrainer()", "import torch, lightning\nlightning.Trainer()"
    assert "no strategy" in plan(lab, own, "--workers-per-node=2").stderr
    assert "no strategy" not in plan(lab, known, "--workers-per-node=2").stderr
