"""The real frameworks' ports, tried by another user of a node and from another machine."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bed import needs
from tests.bed.kubernetes import ON_KUBERNETES
from tests.bed.spark import Spark
from tests.bed.strangers import (
    OWNER,
    STRANGER,
    cluster_without_root,
    give_to_owner,
    knock,
    knock_from,
    machines_without_root,
)
from tests.distributed.scripts import heard, said, write_job
from tests.frameworks.projects import add_job, python_with

pytestmark = [pytest.mark.heavy, pytest.mark.first_contact]  # the cached agent is root's

# Each says the ports that it serves on the first node, and after the gate has opened, a sum.
SCRIPTS = {
    "tensorflow": """
        import tensorflow as tf
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        tf.profiler.experimental.server.start(6009)
        own = tf.distribute.Server.create_local_server()
        data = tf.data.experimental.service.DispatchServer()
        servers = config["cluster"]["worker"][0], own.target, data.target
        say(6009, *(int(server.rpartition(":")[2]) for server in servers))
        until(sys.argv[1])
        say(int(strategy.reduce("SUM", strategy.run(lambda: tf.constant(index + 1)), None)))
        """,
    "torch": """
        import torch
        torch.distributed.init_process_group("gloo")
        own = torch.distributed.TCPStore("localhost", 0, is_master=True)
        say(int(env["MASTER_PORT"]), own.port)
        until(sys.argv[1])
        torch.distributed.all_reduce(total := torch.tensor(index + 1))
        torch.distributed.destroy_process_group()  # or Gloo's threads can abort Python's exit
        say(int(total))
        """,
    "jax": """
        import jax
        jax.distributed.initialize()
        jax.profiler.start_server(9999)
        say(int(env["JAX_COORDINATOR_ADDRESS"].partition(":")[2]), 9999)
        until(sys.argv[1])
        add = jax.pmap(lambda own: jax.lax.psum(own, "hosts"), axis_name="hosts")
        say(int(add(jax.numpy.array([index + 1]))[0]))
        """,
}


def start(lab, framework, *options):
    machines_without_root(lab, "a", "b")
    lab.switch.plug_in("outside")
    write_job(lab, SCRIPTS[framework])
    gate, _ = lab.gate()
    return lab.detach(python_with(framework), "--nodes=2", *options, "job.py", gate), gate


@pytest.mark.parametrize("framework", SCRIPTS)
def test_only_the_job_reaches_its_ports(lab, framework):
    job, gate = start(lab, framework, "--env=FERRY_PORTS=21000-21003")
    address = lab.switch.addresses["a"]
    while "worker 0" not in said(lab.ferry("logs", job).stdout):  # while the servers come up
        places = [f"{address}:{port}" for port in (6009, 9999, *range(21000, 21004))]
        assert "grpc" not in knock(lab, "a", STRANGER, places, 0.3)
        assert lab.json("show", job)["ended"] is None, lab.ferry("logs", job).stderr
    [ports] = heard(lab, job, "worker 0")
    outer, inner = ([f"{host}:{port}" for port in ports] for host in (address, "localhost"))

    with ThreadPoolExecutor() as at_once:  # so that the gates are opening for the owner meanwhile
        strangers = [
            at_once.submit(knock, lab, "a", STRANGER, outer + inner),
            at_once.submit(knock, lab, "b", STRANGER, outer),
            at_once.submit(knock, lab, "outside", OWNER, outer),
        ]
        owners = [
            at_once.submit(knock, lab, "a", OWNER, inner, 60),
            at_once.submit(knock, lab, "b", OWNER, outer, 60),
        ]

    assert {found for each in strangers for found in each.result()} == {"closed"}
    expected = "open" if framework == "torch" else "grpc"
    assert {found for each in owners for found in each.result()} == {expected}
    gate.touch()
    lab.ferry("wait", job)
    assert [heard(lab, job, f"worker {n}", 2)[1] for n in (0, 1)] == [[3], [3]]


@pytest.fixture
def on_slurm(lab):
    return cluster_without_root(lab).way_in()


@pytest.fixture
def on_spark(lab):
    Spark(lab, without_root=True)
    return lab.switch.enter("edge")


@pytest.fixture
def on_kubernetes(lab, k8s):
    lab.folder.chmod(0o755)
    give_to_owner(k8s.add_volume())
    k8s.show_frameworks()
    k8s.patch(
        securityContext={"runAsUser": OWNER},
        container={"securityContext": {"capabilities": {"drop": ["ALL"]}}},
    )
    return k8s.cluster.enter


@pytest.mark.parametrize(
    ("scheduler", "framework"),
    [
        ("on_slurm", "tensorflow"),
        ("on_spark", "jax"),
        pytest.param("on_kubernetes", "torch", marks=ON_KUBERNETES),
    ],
)
def test_only_the_job_reaches_its_ports_under_a_scheduler(lab, request, scheduler, framework):
    network = request.getfixturevalue(scheduler)  # the words that run a command beside the nodes
    introduction = """
        say(os.getuid(), json.load(open(env["FERRY_CLUSTER"]))["worker"][0].partition(":")[0])"""
    write_job(lab, introduction + SCRIPTS[framework])
    gate, _ = lab.gate()
    job = lab.detach(python_with(framework), "--nodes=2", "--gpus=0", "job.py", gate)
    [[user, address], ports] = heard(lab, job, "worker 0", 2)
    heard(lab, job, "worker 1", 2)

    # On Slurm and Spark the workers share a network, so one profiler has had to move.
    moved = re.findall(r"the profiler uses (\d+)", lab.ferry("logs", job).stderr)
    found = knock_from(network, STRANGER, [f"{address}:{port}" for port in (*ports, *moved)])

    assert user == OWNER and set(found) == {"closed"}
    gate.touch()
    lab.ferry("wait", job)
    assert [heard(lab, job, f"worker {n}", 3)[2] for n in (0, 1)] == [[3], [3]]
    assert len(moved) == (scheduler != "on_kubernetes")


def test_a_taken_port_fails_a_store_as_pytorch_would(lab):
    lab.machines("a")
    script = """
        import socket, torch
        taken = socket.create_server(("", 0))
        try:
            torch.distributed.TCPStore("localhost", taken.getsockname()[1], is_master=True)
        except torch.distributed.DistNetworkError as error:
            say("EADDRINUSE" in str(error))
    """
    write_job(lab, script)
    done = lab.ferry("run", python_with("torch"), "--nodes=1", "--launcher=torchrun", "job.py")
    assert done.stdout == "[true]\n"


def test_a_taken_port_fails_a_server_as_tensorflow_would(lab):
    lab.machines("a")
    script = """
        import socket, tensorflow as tf
        taken, service = socket.create_server(("", 0)), tf.data.experimental.service
        port = taken.getsockname()[1]
        try:
            tf.distribute.Server({"own": [f"localhost:{port}"]})
        except tf.errors.UnknownError as error:
            say("Could not start gRPC server" in error.message)
        try:
            service.DispatchServer(service.DispatcherConfig(port=port))
        except RuntimeError as error:
            say("Could not start gRPC server" in str(error))
    """
    write_job(lab, script)
    done = lab.ferry("run", python_with("tensorflow"), "--nodes=1", "job.py")
    assert done.stdout == "[true]\n[true]\n"


def test_trust_network_leaves_them_open(lab):
    job, _ = start(lab, "jax", "--trust-network")
    places = [f"{lab.switch.addresses['a']}:{port}" for port in heard(lab, job, "worker 0")[0]]
    assert knock(lab, "outside", STRANGER, places) == ["grpc", "grpc"]


def test_a_stranger_reaches_neither_chief_nor_workers_nor_parameter_server(lab):
    machines_without_root(lab, "a", "b")
    lab.switch.plug_in("outside")
    gate, _ = lab.gate()
    add_job(lab, "coordinate.py")
    job = lab.detach(python_with("tensorflow"), "--nodes=2", "--ps=1", "coordinate.py", gate)
    heard(lab, job, "chief")
    cluster = json.loads(
        next(lab.folder.glob("a/home/.gpuferry/jobs/*/0/*/*/*/cluster.json")).read_text()
    )
    places = [place for role in cluster.values() for place in role]
    assert knock(lab, "a", OWNER, places, 60) == ["grpc"] * 4
    assert (
        knock(lab, "a", STRANGER, places) == knock(lab, "outside", OWNER, places) == ["closed"] * 4
    )


def test_a_stranger_does_not_reach_horovods_rendezvous(lab):
    machines_without_root(lab, "a", "b")
    script = """
        say(env["HOROVOD_GLOO_RENDEZVOUS_ADDR"] + ":" + env["HOROVOD_GLOO_RENDEZVOUS_PORT"])
        time.sleep(300)
    """
    write_job(lab, script)
    job = lab.detach(python_with("horovod"), "--nodes=2", "--launcher=horovod", "job.py")
    [place] = heard(lab, job, "worker 1")  # which starts only once it has connected there
    assert knock(lab, "b", STRANGER, place) == ["closed"]


def test_jax_without_the_hooks_does_not_listen(lab):
    lab.machines("a")
    start = (
        "import jax, os; jax.distributed.initialize(os.environ['JAX_COORDINATOR_ADDRESS'], 1, 0)"
    )
    words = ("--nodes=1", "--launcher=jax", "--", needs.framework("jax"), "-I", "-c", start)
    done = lab.ferry("run", *words, status=None)
    assert done.returncode and "--trust-network" in done.stderr
