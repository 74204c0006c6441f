"""Jobs that carry on, or stop for the right reason, when a part of them misbehaves."""

import os
import signal
import time
from types import SimpleNamespace

import pytest

from gpuferry.agent.distributed.coordinator.attempt import _first_to_fail
from gpuferry.agent.distributed.node.server import NodeServer
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import Status
from gpuferry.core.system import records
from tests.bed.gpus import StandInGpus
from tests.bed.waiting import eventually
from tests.distributed.scripts import heard, notes, nothing_is_left, said, write_job

heavy = pytest.mark.heavy


@pytest.fixture
def short_backoff(lab):
    lab.shorten_waits("backoff=3")


def states_of_gpus(lab):
    return [gpu["state"] for gpu in lab.json("gpus")]


@heavy
def test_a_node_that_returns_rejoins_a_job_with_a_server(lab):
    lab.machines("a", "b", gpus=1)
    gate, _ = lab.gate()
    write_job(lab, f"say(attempt, os.uname().nodename); until('{gate}')")
    job = lab.detach("--env=FERRY_NODE_TIMEOUT=3", "--nodes=2", "--ps=1", "--retries=1", "job.py")
    heard(lab, job, "worker 1")
    lab.switch.unplug("b")
    back_at = time.monotonic() + 5 * 3  # any other job's node gives up after three time-outs
    heard(lab, job, "chief", 2)
    shown = lab.until(job, "running")
    assert shown["hosts"] == ["a"] == [gpu["host"] for gpu in shown["gpus"]]

    time.sleep(max(back_at - time.monotonic(), 0))
    lab.switch.replug("b")

    assert heard(lab, job, "worker 1", 2)[1] == [2, "b"]
    eventually(lambda: lab.json("show", job)["hosts"] == ["a", "b"])
    gate.touch()
    lab.ferry("wait", job)
    assert nothing_is_left(lab)


@heavy
def test_a_finished_worker_gives_up_its_gpu_and_a_retry_gets_it_again(lab):
    lab.host("a", gpus=lab.gpus(2))
    lab.configure('default = "a"')
    gate, _ = lab.gate()
    write_job(
        lab,
        f"""
        say(env["CUDA_VISIBLE_DEVICES"])
        if (index, attempt) == (0, 1): until("{gate}"); sys.exit(1)
        """,
    )
    job = lab.detach("--workers-per-node=2", "--launcher=none", "--retries=1", "job.py")
    heard(lab, job, "worker 1")
    eventually(lambda: states_of_gpus(lab) == ["busy", "free"])
    assert [gpu["index"] for gpu in lab.json("show", job)["gpus"]] == [0]
    gate.touch()
    lab.ferry("wait", job)
    assert heard(lab, job, "worker 1", 2) == [["1"], ["1"]] and nothing_is_left(lab)


@heavy
def test_a_stopped_worker_is_named_while_the_other_spins(lab):
    lab.shorten_waits("stall=2")
    lab.host("a")
    write_job(lab, "say(attempt)\nwhile attempt == 1: pass")
    words = ("--on=a", "--workers-per-node=2", "--stall-limit=8s", "--retries=1", "job.py")
    job = lab.detach(*words)
    heard(lab, job, "worker 0"), heard(lab, job, "worker 1")
    for pid in lab.task_processes("worker:1"):
        os.kill(pid, signal.SIGSTOP)
    eventually(lambda: "worker 1 on a is the likely cause" in lab.ferry("ls").stdout)
    lab.ferry("wait", job)
    assert "no progress for 8s, probably because of worker 1 on a" in notes(lab, job)


@heavy
def test_an_evaluator_that_polls_seldom_scores_the_last_checkpoint(lab):
    lab.shorten_waits("idle=1")
    lab.host("a")
    gate, _ = lab.gate()
    write_job(
        lab,
        f"""
        if role == "worker":
            pathlib.Path("step-1").write_text("first")
            until("{gate}")
            pathlib.Path("step-2").write_text("last"), pathlib.Path("model").write_text("unread")
        else:
            until("step-1")
            say(open("step-1").read())
            until("step-2"), time.sleep(5)
            say(open("step-2").read())
            time.sleep(600)
        """,
    )
    job = lab.detach("--on=a", "--evaluator", "--launcher=none", "job.py")
    heard(lab, job, "evaluator")
    gate.touch()
    lab.ferry("wait", job)
    assert said(lab.ferry("logs", job).stdout)["evaluator"] == [["first"], ["last"]]
    assert "warning" not in notes(lab, job)


@heavy
def test_an_evaluator_that_reads_slowly_is_not_taken_for_idle(lab):
    lab.shorten_waits("idle=3")
    lab.host("a")
    write_job(
        lab,
        """
        if role == "worker":
            pathlib.Path("step-1").write_text("last")
        else:
            until("step-1"), open("step-1")
            for _ in range(60): os.read(os.open("/dev/zero", 0), 50_000), time.sleep(.2)
            say("scored"), time.sleep(600)
        """,
    )
    done = lab.ferry("run", "--on=a", "--evaluator", "--launcher=none", "job.py")
    assert said(done.stdout) == {"evaluator": [["scored"]]}


@heavy
def test_a_last_checkpoint_that_cannot_be_delivered_at_first_is_sent_again(lab):
    lab.shorten_waits("idle=1")
    host = lab.host("a")
    gate, _ = lab.gate()
    write_job(
        lab,
        f"""
        if role == "worker":
            pathlib.Path("step-1").write_text("first")
            until("{gate}"), os.mkdir("last"), pathlib.Path("last/step-2").write_text("last")
        else:
            until("step-1"), say(open("step-1").read())
            until("last/step-2"), say(open("last/step-2").read())
        """,
    )
    job = lab.detach("--on=a", "--evaluator", "--launcher=none", "job.py")
    heard(lab, job, "evaluator")
    [first] = host.root.glob(f"jobs/{job}n0/0/evaluator-0/work/**/step-1")
    (obstacle := first.with_name("last")).touch()
    gate.touch()
    [notes_file] = host.root.glob(f"jobs/{job}/0/*/attempts/1/notes")
    eventually(lambda: "evaluator" in notes_file.read_text().partition("\n")[2])
    obstacle.unlink()
    lab.ferry("wait", job)
    assert said(lab.ferry("logs", job).stdout)["evaluator"] == [["first"], ["last"]]


@heavy
@pytest.mark.parametrize(("last", "status"), [("worker", 0), ("evaluator", 125)])
def test_a_lost_node_matters_only_while_it_has_work_left(lab, last, status):
    lab.shorten_waits("idle=600")
    pool, (gate, _) = {name: lab.host(name) for name in "ab"}, lab.gate()
    write_job(lab, f"if (role, index) == ('{last}', 0): until('{gate}')")
    roles = ["--evaluator"] if last == "evaluator" else []
    words = ("--env=FERRY_NODE_TIMEOUT=4", "--nodes=2", "--launcher=none", *roles, "job.py")
    job = lab.detach("--on=a,b", *words)

    def states():
        return sorted(task["state"] for task in lab.json("show", job)["tasks"] or ())

    eventually(lambda: states() == ["running", "succeeded", "succeeded"][: 2 + len(roles)])
    node = Job.open(Root(pool["b"].root), f"{job}n1").task.supervisor.last_holder()
    node.signal(signal.SIGSTOP)
    [notes_file] = pool["a"].root.glob(f"jobs/{job}/0/*/attempts/1/notes")
    eventually(lambda: "the last lines from b" in notes_file.read_text())
    gate.touch()
    lab.ferry("wait", job, status=status)
    node.signal(signal.SIGCONT)


@heavy
def test_a_spare_takes_the_place_of_a_node_whose_gpu_has_failed(lab):
    gpus = {name: StandInGpus(lab.folder / f"gpus-{name}", 1) for name in "abc"}
    for name in gpus:
        lab.host(name, gpus=gpus[name])
    gate, _ = lab.gate()
    write_job(lab, f"say(); until('{gate}'); sys.exit((index, attempt) == (1, 1))")
    job = lab.detach("--on=a,b,c", "--nodes=2", "--retries=1", "job.py")
    heard(lab, job, "worker 1")
    gpus["b"][0].lost = True
    gpus["b"].publish()
    gate.touch()
    assert lab.until(job, "succeeded")["hosts"] == ["a", "c"]


@heavy
def test_a_late_worker_that_cannot_start_leaves_the_job_running_and_is_tried_again(
    lab, short_backoff, pool
):
    holder = lab.until(lab.detach("--on=b", "--", "sleep", "600"), "running")
    gate, _ = lab.gate()
    write_job(lab, f"say(); until('{gate}')")
    job = lab.detach("--on=a,b", "--nodes=1..2", "--ps=1", "job.py")
    heard(lab, job, "chief")
    [node] = pool["b"].root.glob(f"jobs/{job}n*/0")
    (node / "worker-1").mkdir()
    (node / "worker-1/attempts").touch()  # in the way of its start
    lab.ferry("cancel", holder["id"])
    [notes_file] = pool["a"].root.glob(f"jobs/{job}/0/*/attempts/1/notes")
    eventually(lambda: "b cannot join" in notes_file.read_text())
    eventually(lambda: states_of_gpus(lab) == ["busy", "free", "free"])
    (node / "worker-1/attempts").unlink()
    eventually(lambda: "admitted worker 1" in notes_file.read_text(), 60)
    gate.touch()
    lab.ferry("wait", job)


@heavy
def test_a_node_whose_process_is_frozen_is_lost_and_its_task_ends(lab, pool):
    write_job(lab, "say(); time.sleep(300)")
    job = lab.detach("--env=FERRY_NODE_TIMEOUT=4", "--nodes=2", "job.py")
    heard(lab, job, "worker 1")
    node = Job.open(Root(pool["b"].root), f"{job}n1").task.supervisor.last_holder()
    node.signal(signal.SIGSTOP)
    assert "the node b was lost: it was silent" in lab.ferry("wait", job, status=125).stderr
    node.signal(signal.SIGCONT)
    assert nothing_is_left(lab, 30)


def behind_nat(lab):
    hosts = lab.machines("a", "b")
    lab.switch.ip("b", "addr add 10.78.0.99/24 dev eth0")
    rule = ["-t", "nat", "-A", "POSTROUTING", "-o", "eth0", "-j", "SNAT", "--to", "10.78.0.99"]
    lab.switch.run("b", "iptables", *rule, check=True)
    return hosts


@heavy
def test_nodes_behind_nat_are_refused_unless_the_network_is_trusted(lab):
    behind_nat(lab)
    job = ("--nodes=2", "--launcher=tf", "--", "echo", "ran")
    done = lab.ferry("run", *job, status=125)
    assert "private on b: its connections to a go through NAT" in done.stderr and not done.stdout
    assert "try: --trust-network" in done.stderr
    assert lab.ferry("run", "--trust-network", *job).stdout.count("ran") == 2


@heavy
def test_a_node_that_is_restarted_remembers_that_its_ports_cannot_be_private(lab):
    hosts = behind_nat(lab)
    gate, _ = lab.gate()
    write_job(
        lab,
        f"""
        say("FERRY_EXPOSED" in env), until("{gate}")
        if attempt == 1: sys.exit(1) if role == "evaluator" else time.sleep(300)
        """,
    )
    job = lab.detach("--nodes=2", "--launcher=none", "--evaluator", "--retries=1", "job.py")
    assert heard(lab, job, "evaluator") == [[True]]
    lock = Job.open(Root(hosts[1].root), f"{job}n1").task.supervisor
    os.kill(lab.pid_of(killed := lock.last_holder()), signal.SIGKILL)
    eventually(lambda: lock.last_holder() != killed)
    gate.touch()
    assert heard(lab, job, "evaluator", 2) == [[True], [True]]
    lab.ferry("cancel", "--kill", job)


def test_a_node_with_a_process_that_cannot_be_killed_reports_itself_unfit():
    """Only a hung driver makes such a process, so a stand-in has it."""
    stuck = SimpleNamespace(active=lambda: {"worker-0": 1}, of_attempt=lambda _: {}, kill_all=list)
    job = SimpleNamespace(plan=SimpleNamespace(topology=SimpleNamespace(is_private=False)))
    server = NodeServer(job, stuck, has_been_called=True)
    server._accept_coordinator(object(), attempt=2)
    assert "cannot be killed" in server._report["failure"]["reason"]


@pytest.mark.parametrize(("ahead_s", "first"), [(0, "a"), (0.04, "a"), (60, "b")])
def test_the_first_failure_is_found_by_one_clock(ahead_s, first):
    ended, clocks = {"a": 100, "b": 100.02}, {"a": 0, "b": ahead_s}
    group = SimpleNamespace(
        status=lambda task: Status(ended=ended[task]),
        node_of=lambda task: SimpleNamespace(clock_ahead_s=clocks[task]),
    )
    assert _first_to_fail(group, ["a", "b"]) == first


@heavy
def test_a_pull_that_lacks_a_workers_outputs_fails_and_the_next_gets_them(lab, pool):
    write_job(lab, "open('model', 'w')")
    job = lab.until(lab.detach("--nodes=2", "--launcher=none", "job.py"), "succeeded")["id"]
    lab.hang_up()
    pool["b"].stop()
    assert "could not fetch the outputs of worker-1" in lab.ferry("pull", job, status=125).stderr
    pool["b"].start()
    [entry] = (lab.home / "ferry").glob(f"**/jobs/{job}*.json")
    records.write(entry, {**records.read(entry), "report": None})  # as a full disk leaves it
    lab.ferry("pull", job)
    assert (lab.runs / job / "worker-1/model").exists()


@heavy
def test_a_job_that_is_cancelled_before_its_tasks_start_says_so(lab, pool):
    lab.until(lab.detach("--on=a", "--", "sleep", "600"), "running")
    job = lab.detach("--on=a,b", "--nodes=2", "--launcher=none", "--", "true")
    lab.until(job, "queued")
    lab.ferry("cancel", job)
    assert "was cancelled before it started" in lab.ferry("attach", job, status=143).stderr
