"""Real PyTorch, JAX and Horovod, across two hosts whose names lead nowhere."""

import re
from functools import partial

import pytest

from tests.distributed.scripts import heard, nothing_is_left, said
from tests.frameworks.projects import add_example, python_with

pytestmark = pytest.mark.heavy


@pytest.fixture
def two(lab):
    """As on Debian, a host's own name resolves to loopback."""
    (hosts := lab.folder / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 a b\n")
    return partial(lab.machines, "a", "b", isolation=f"mount --bind {hosts} /etc/hosts")


def test_distributed_data_parallel_trains_one_model(lab, two):
    two()
    add_example(lab, "ddp")
    done = lab.ferry("run", python_with("torch"), "--nodes=2", "train.py")
    first, second = re.findall(r"rank \d of 2: (.*)", done.stdout)
    assert first == second and float(first) > 0.9


def test_torchrun_starts_a_rank_for_each_gpu_and_a_cancel_leaves_none(lab, two):
    two(gpus=2)
    lab.write(
        "ranks.py",
        """
        import signal, time, torch
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.tensor([torch.distributed.get_rank() + 1]))
        print(f"{total.tolist()}\\n", end="")
        time.sleep(600)
        """,
    )
    job = lab.detach(python_with("torch"), "--nodes=2", "--gpus=2", "--grace=2s", "ranks.py")
    assert [heard(lab, job, f"worker {n}", 2) for n in (0, 1)] == [[[10], [10]]] * 2
    lab.ferry("cancel", job)
    assert nothing_is_left(lab) and {gpu["state"] for gpu in lab.json("gpus")} == {"free"}


def test_jax_sums_across_hosts(lab, two):
    two()
    lab.write(
        "total.py",
        """
        import jax
        jax.distributed.initialize()
        add = jax.pmap(lambda own: jax.lax.psum(own, "hosts"), axis_name="hosts")
        print(add(jax.numpy.array([jax.process_index() + 1])).tolist())
        """,
    )
    done = lab.ferry("run", python_with("jax"), "--nodes=2", "total.py")
    assert said(done.stdout) == {"worker 0": [[3]], "worker 1": [[3]]}


@pytest.mark.parametrize(("name", "tensor"), [("tensorflow", "constant"), ("torch", "tensor")])
def test_horovod_sums_across_hosts(lab, two, name, tensor):
    two(env={"UCX_TLS": "tcp"})  # with one kernel, MPICH would try shared memory
    lab.write(
        "total.py",
        f"""
        import atexit, os, time
        atexit.register(time.sleep, 3 * int(os.environ["HOROVOD_RANK"]))  # well after the first
        import {name}
        import horovod.{name} as hvd
        hvd.init()
        print(hvd.allreduce({name}.{tensor}([hvd.rank() + 1]), op=hvd.Sum).numpy().tolist())
        """,
    )
    done = lab.ferry("run", python_with("horovod"), "--nodes=2", "total.py")
    assert said(done.stdout) == {"worker 0": [[3]], "worker 1": [[3]]}
