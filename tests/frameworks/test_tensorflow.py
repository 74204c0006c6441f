"""Real TensorFlow, on hosts with a network namespace each, and on Slurm."""

import json
import re
import subprocess
import sys

import pytest

from tests.bed import needs
from tests.bed.strangers import STRANGER, as_user
from tests.bed.waiting import eventually
from tests.distributed.scripts import heard, notes, nothing_is_left, said
from tests.frameworks.projects import add_example, add_job, python_with

pytestmark = pytest.mark.heavy

# A strategy catches TERM, so a task that is stopped uses up its whole grace period.
IMPATIENT = "--env=FERRY_NODE_TIMEOUT=15", "--grace=2s"


def trained_alone(script, **variables):
    command = [needs.framework("tensorflow"), script, "0"]
    return json.loads(subprocess.check_output(command, env=variables, stderr=sys.stderr))


def test_mirrored_training_equals_one_workers_through_a_lost_worker_and_a_lost_node(lab, place):
    _, weights, history = trained_alone(add_job(lab, "fit.py"), TF_USE_LEGACY_KERAS="1")
    job = lab.detach(
        python_with("tensorflow"), *IMPATIENT, "--nodes=2", "--retries=2", "fit.py", "2"
    )
    heard(lab, job, "worker 0"), heard(lab, job, "worker 1")
    lab.hang_up()
    lab.kill_task("worker:1")
    heard(lab, job, "worker 0", 2)
    _, [_, doomed] = heard(lab, job, "worker 1", 2)
    lab.hang_up()
    place(doomed)

    lab.ferry("wait", job)

    for task in ("worker 0", "worker 1"):
        keras, mirrored, resumed = heard(lab, job, task, 3)[2]
        assert keras == "tf_keras" and mirrored == pytest.approx(weights, abs=1e-5)
        assert resumed["accuracy"] == pytest.approx(history["accuracy"][2:])
    assert notes(lab, job).count("tf.keras is tf_keras") == 1
    assert doomed not in lab.json("show", job)["hosts"] and nothing_is_left(lab)


def test_keras_3_fits_as_one_worker_would_and_past_a_dead_proxy(lab):
    lab.machines("a", "b", env=dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:9"))
    script = add_job(lab, "fit.py")
    script.write_text(script.read_text().replace("keras = tf.keras", "import keras"))
    script.write_text(f"{script.read_text()}\nprint(json.dumps([os.environ.get('http_proxy')]))")
    command = [needs.framework("tensorflow"), script, "0"]
    _, weights, history = json.loads(subprocess.check_output(command).splitlines()[0])

    done = lab.ferry("run", python_with("tensorflow"), "--nodes=2", "fit.py", "0")

    for [keras, mirrored, logs], [proxy] in said(done.stdout).values():
        assert keras == "keras" and mirrored == pytest.approx(weights, abs=1e-5)
        assert logs == {name: pytest.approx(row, rel=0.02) for name, row in history.items()}
        assert proxy == "http://127.0.0.1:9"


def test_a_chief_two_workers_a_server_and_an_evaluator_converge(lab, place):
    add_example(lab, "parameter_server")
    words = ("--nodes=2", "--ps=1", "--evaluator", "train.py")
    done = lab.ferry("run", python_with("tensorflow"), *words)
    assert float(re.search(r"\[evaluator\] epoch 8: accuracy (.*)", done.stdout)[1]) > 0.9
    assert len(list(lab.runs.glob("latest/checkpoints/ckpt-8.*"))) >= 2 and nothing_is_left(lab)


def test_under_a_server_training_goes_on_through_each_kind_of_loss(lab, place):
    gate, _ = lab.gate()
    add_job(lab, "coordinate.py")
    words = (*IMPATIENT, "--nodes=2", "--ps=1", "--retries=2", "coordinate.py", gate)
    job = lab.detach(python_with("tensorflow"), *words)

    def both_work(since):
        rounds = said(lab.ferry("logs", job).stdout).get("chief", [])
        return rounds[since:] and rounds[-1][1] == [0, 1] and (len(rounds), rounds[-1][0])

    rounds, _ = eventually(lambda: both_work(0), 120)
    lab.kill_task("worker:1")
    rounds, at_first = eventually(lambda: both_work(rounds), 120)
    assert at_first == 0  # the chief has not been restarted
    lab.hang_up()
    lab.kill_task("ps:0")
    eventually(lambda: (both_work(rounds) or (0, 0))[1], 120)
    rounds, second = eventually(lambda: both_work(rounds))
    place(lab.json("show", job)["hosts"][1])
    lab.hang_up()
    eventually(lambda: (both_work(rounds) or (0, 0))[1] > second, 180)
    gate.touch()
    lab.ferry("wait", job)
    assert "ps 0 on n2 was killed" in notes(lab, job) and nothing_is_left(lab)


def test_a_chief_gives_work_to_a_worker_that_is_admitted_later(lab):
    lab.machines("a", "b", gpus=1)
    holder, (gate, _) = lab.until(lab.detach("--on=b", "--", "sleep", "600"), "running"), lab.gate()
    add_job(lab, "coordinate.py")
    job = lab.detach(python_with("tensorflow"), "--nodes=1..2", "--ps=1", "coordinate.py", gate)
    assert heard(lab, job, "chief") == [[0, [0]]]
    lab.ferry("cancel", holder["id"])
    assert heard(lab, job, "chief", 2)[1] == [0, [0, 1]]
    gate.touch()
    lab.ferry("wait", job)


def test_a_chief_takes_back_the_worker_of_a_node_that_returns(lab):
    lab.machines("a", "b")
    gate, _ = lab.gate()
    add_job(lab, "coordinate.py")
    words = ("--env=FERRY_NODE_TIMEOUT=8", "--grace=2s", "--nodes=2", "--ps=1", "--retries=1")
    job = lab.detach(python_with("tensorflow"), *words, "coordinate.py", gate)

    def working():
        rounds = said(lab.ferry("logs", job).stdout).get("chief")
        return rounds and rounds[-1][1]

    eventually(lambda: working() == [0, 1], 180)
    lab.switch.unplug("b")
    eventually(lambda: working() == [0] and lab.json("show", job)["attempt"] == 2, 180)
    lab.switch.replug("b")
    eventually(lambda: working() == [0, 1], 180)
    gate.touch()
    lab.ferry("wait", job)


def test_a_script_with_its_own_cluster_spec_and_servers(lab):
    lab.machines("a", "b")
    lab.write(
        "old.py",
        """
        import json, os
        import tensorflow.compat.v1 as tf
        tf.disable_v2_behavior()
        config = json.loads(os.environ["TF_CONFIG"])
        cluster, (role, index) = tf.train.ClusterSpec(config["cluster"]), config["task"].values()
        server = tf.train.Server(cluster, role, index)
        if role == "ps": server.join()
        with tf.device(tf.train.replica_device_setter(1, worker_device=f"/job:{role}")):
            count = tf.Variable(0)
        one_more = count.assign_add(1, use_locking=True)
        only_ours = tf.ConfigProto(device_filters=["/job:ps", f"/job:{role}/task:{index}"])
        with tf.Session(server.target, config=only_ours) as session:
            if role == "chief": session.run(count.initializer)
            while not session.run(tf.is_variable_initialized(count)): __import__("time").sleep(.2)
            session.run(one_more)
            while role == "chief" and session.run(count) < 3: __import__("time").sleep(.2)
            print(json.dumps([count.device]))
        """,
    )
    done = lab.ferry("run", python_with("tensorflow"), "--nodes=2", "--ps=1", "old.py")
    assert said(done.stdout)["chief"] == [["/job:ps/task:0"]] and nothing_is_left(lab)


def test_unequal_shares_train_without_a_hang(lab):
    lab.machines("a", "b")
    add_example(lab, "shards")
    for host, numbers in (("a", "012"), ("b", "3")):
        lab.ferry("run", "--on", host, "--python=python3", "make_data.py", *numbers)
    shards = "--shards=~/ferry-example-data/part-*"
    done = lab.ferry("run", python_with("tensorflow"), shards, "train.py")
    assert done.stdout.count("epoch 3: 2000 rows, y = 3.0 x + 2.0") == 2


def test_tensorboard_follows_a_job_and_profile_traces_every_worker(lab):
    from urllib.request import ProxyHandler, build_opener

    lab.machines("a", "b")
    add_example(lab, "multi_worker")
    job = lab.detach(
        python_with("tensorflow"), "--nodes=2", "--profile", "train.py", "--epochs=9999"
    )
    eventually(lambda: "Epoch 2/" in lab.ferry("logs", job).stdout, 120)
    with_it = {"PATH": f"{needs.framework('tensorflow').removesuffix('/python')}:{lab.env['PATH']}"}
    link = lab.start("tensorboard", job, env=with_it).stdout.readline().decode().strip()

    def epochs():
        tags = json.load(build_opener(ProxyHandler({})).open(f"{link}data/plugin/scalars/tags"))
        route = f"{link}data/plugin/scalars/scalars?run=logs/train&tag=epoch_accuracy"
        return len(json.load(build_opener(ProxyHandler({})).open(route))) if tags else 0

    at_first = eventually(epochs)
    eventually(lambda: epochs() > at_first, 60)
    assert link.startswith("http://127.0.0.1:")
    fetch = [
        *as_user(STRANGER),
        "bash",
        "-c",
        f"exec 3<>/dev/tcp/127.0.0.1/{link[17:-1]}; echo -e 'GET / HTTP/1.0\\n' >&3; cat <&3",
    ]
    assert not subprocess.run(fetch, capture_output=True).stdout
    assert b"200 OK" in subprocess.check_output(fetch[-3:])

    def traced_all_reduces():
        traces = lab.json("profile", "--for=1s", job)["files"]
        return [b"Collective" in (lab.runs / job / trace).read_bytes() for trace in traces]

    eventually(lambda: traced_all_reduces() == [True, True], 120)  # a busy second may hold no step
