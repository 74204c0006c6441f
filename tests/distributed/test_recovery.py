"""What happens when a process fails. No client is attached to any of these jobs."""

import os
import signal
import threading
from types import SimpleNamespace

import pytest

from gpuferry.agent.distributed import peers
from gpuferry.agent.distributed.node.server import NodeServer
from gpuferry.agent.distributed.node.task_supervisor import Order
from gpuferry.agent.distributed.node.tasks import Tasks
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.store import pins
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import Outcome
from gpuferry.core.model.topology import SECRET, Endpoint
from gpuferry.core.system import records
from tests.bed.gpus import StandInGpus
from tests.bed.waiting import eventually, parent_of
from tests.distributed.scripts import heard, notes, nothing_is_left, said, write_job

pytestmark = pytest.mark.heavy


def waiting_job(lab):
    gate, _ = lab.gate()
    write_job(lab, f"say(attempt); until('{gate}')")
    return gate


def attempts(lab, job):
    return {
        task: [n for [n] in words] for task, words in said(lab.ferry("logs", job).stdout).items()
    }


def test_mirrored_workers_restart_together_and_find_one_checkpoint(lab, pool):
    write_job(
        lab,
        """
        if attempt == 1:
            os.mkdir("saved")
            for step in range(1, 3 + index):  # the other worker gets a step further
                pathlib.Path(f"saved/step-{step}").write_text(f"{step} by {me}")
            say()
            time.sleep(300)
        say({path.name: path.read_text() for path in pathlib.Path("saved").iterdir()})
        """,
    )
    job = lab.detach("--nodes=2", "--retries=1", "job.py")
    heard(lab, job, "worker 0"), heard(lab, job, "worker 1")
    lab.hang_up()
    lab.kill_task("worker:1")

    done = lab.ferry("wait", job)

    chiefs = {"step-1": "1 by worker:0", "step-2": "2 by worker:0"}
    assert [heard(lab, job, f"worker {n}")[1] for n in (0, 1)] == [[chiefs]] * 2
    assert (lab.runs / "latest/worker-1/before-attempt-2/saved/step-3").exists(), done.stderr
    assert "worker 1 on b was killed; starting attempt 2 of 2" in notes(lab, job)
    assert nothing_is_left(lab)


def test_under_a_server_a_worker_restarts_alone_and_a_server_restarts_all(lab, pool):
    gate = waiting_job(lab)
    job = lab.detach("--nodes=2", "--ps=1", "--retries=1", "job.py")
    heard(lab, job, "worker 1")
    lab.kill_task("worker:1")
    heard(lab, job, "worker 1", 2)
    assert attempts(lab, job) == {"chief": [1], "ps 0": [1], "worker 0": [1], "worker 1": [1, 2]}
    lab.kill_task("ps:0")
    heard(lab, job, "ps 0", 2)
    gate.touch()
    lab.ferry("wait", job)
    assert attempts(lab, job)["chief"] == [1, 2] and nothing_is_left(lab)


def test_a_worker_that_cannot_restart_alone_restarts_all(lab, pool):
    """So it goes when a pod is deleted: its worker ends first, and its node a moment later."""
    gate, _ = lab.gate()
    write_job(
        lab,
        f"""
        if (me, attempt) == ("worker:1", 1):
            scripts = pathlib.Path(env["PATH"].split(":")[0])
            scripts.rename("set-aside"), scripts.touch()  # which fails this task's next start
            sys.exit(143)
        until("{gate}")
        """,
    )
    job = lab.detach("--nodes=2", "--ps=1", "--retries=1", "job.py")
    lab.ferry("wait", job, status=125)
    assert "starting it again (1 of 1)" in notes(lab, job)
    assert "starting attempt 2 of 2" in notes(lab, job)


@pytest.fixture
def node(tmp_path):
    record = {"plan": {}, "requires": [], "accepted_by": ["", "", 0, 0], "tasks": [["node", 0]]}
    (tmp_path / "jobs/jn0/0").mkdir(parents=True)
    records.write(tmp_path / "jobs/jn0/0/job.json", record)
    return Job.open(Root(tmp_path), "jn0")


class LockingSupervisors(Spawner):
    """Takes a task's lock, as its supervisor does while it waits for the other tasks."""

    def _spawn(self, job_id):
        Job.open(self._root, job_id).task.supervisor.take()


def test_an_order_that_a_restarted_node_gets_again_prepares_no_second_run(node):
    order = Order(1, 0, [{"uuid": "GPU-0"}], {}, False)
    for _ in range(2):
        assert Tasks(node, LockingSupervisors(node.root, None)).prepare("worker-0", order) == 1


def test_a_restarted_node_prepares_no_task_before_it_has_chosen_a_keras(node):
    node.plan = SimpleNamespace(topology=SimpleNamespace(is_private=False))
    tasks = Tasks(node, LockingSupervisors(node.root, None))
    server = NodeServer(node, tasks, has_been_called=True)
    order = {"attempt": 1, "restarts": 0, "gpus": [], "works_with_chief": False}
    call = threading.Thread(target=server.on_prepare, args=(None, "worker-0"), kwargs=order)
    call.start()
    call.join(0.2)
    server.set_ready({"TF_USE_LEGACY_KERAS": "1"})
    call.join()
    assert Order.of(tasks["worker-0"].task.last_attempt()).variables == {"TF_USE_LEGACY_KERAS": "1"}


def test_a_task_that_is_prepared_for_a_retry_is_never_taken_for_its_last_run(node, monkeypatch):
    """After each write of `prepare`, the node's other threads get their turn."""
    attempts_started, reports, threads = [], [], []

    class Supervisors(Spawner):
        def _spawn(self, job_id):
            task = Job.open(node.root, job_id).task
            if task.status().is_active:
                attempts_started.append(Order.of(task.last_attempt()).attempt)

    spawner = Supervisors(node.root, None)
    Tasks(node, spawner).prepare("ps-0", Order(1, 0, [], {}, False))
    tasks = Tasks(node, spawner)
    tasks["ps-0"].task.supervisor.revoke()
    tasks["ps-0"].record_end(Outcome("failed", 1))
    attempts_started.clear()

    def look():
        tasks.check_processes()
        reports.append(tasks.report("ps-0", tasks["ps-0"]))

    def write_and_yield(*arguments, write=records.write, **options):
        write(*arguments, **options)
        spawner.start(tasks["ps-0"], again=True)  # as a watchdog that was slow to start would
        threads.append(threading.Thread(target=look))
        threads[-1].start()
        threads[-1].join(0.2)

    monkeypatch.setattr(records, "write", write_and_yield)
    assert tasks.prepare("ps-0", Order(2, 0, [], {}, False)) == 2
    for thread in threads:
        thread.join()
    assert set(attempts_started) == {2}
    assert {(report["run"], report["state"]) for report in reports} == {(2, "preparing")}


def test_the_first_failure_is_the_cause(lab, pool):
    write_job(
        lab,
        f"""
        if index == 2: open("{lab.folder}/failed", "w"); os._exit(7)
        until("{lab.folder}/failed")
        time.sleep(.3)
        sys.exit("a peer is gone")
        """,
    )
    done = lab.ferry("run", "--nodes=3", "job.py", status=7)
    assert "worker 2 on c exited with status 7" in done.stderr
    assert "ferry logs --role worker:2" in done.stderr and nothing_is_left(lab)


def test_training_outlives_a_failed_evaluator_but_is_no_success(lab, pool):
    gate, _ = lab.gate()
    write_job(lab, f"sys.exit(3) if role == 'evaluator' else until('{gate}'); open('model', 'w')")
    job = lab.detach("--nodes=2", "--evaluator", "--launcher=none", "job.py")
    eventually(lambda: "failed" in [task["state"] for task in lab.json("show", job)["tasks"]])
    gate.touch()
    assert "evaluator on b exited" in lab.ferry("wait", job, status=3).stderr
    assert (lab.runs / "latest/model").exists() and "goes on without it" in notes(lab, job)


def test_an_evaluator_on_another_host_sees_the_chiefs_checkpoints(lab, pool):
    write_job(
        lab,
        """
        if me == "worker:0": time.sleep(1); pathlib.Path("last").write_text("weights")
        if role == "evaluator": until("last"); say(open("last").read()); open("score", "w")
        """,
    )
    done = lab.ferry("run", "--nodes=2", "--evaluator", "--launcher=none", "job.py")
    assert said(done.stdout) == {"evaluator": [["weights"]]}
    assert [path.name for path in (lab.runs / "latest/evaluator-0").iterdir()] == ["score"]


def test_training_outlives_every_supervisor(lab, pool):
    gate = waiting_job(lab)
    job = lab.detach("--nodes=2", "job.py")
    heard(lab, job, "worker 0"), heard(lab, job, "worker 1")

    def watchdogs_with_a_supervisor():
        # By their parents, since a supervisor's short-lived forks carry its name too.
        names = lab.processes()
        parents = {parent_of(pid) for pid, name in names.items() if name == "ferry-supervise"}
        return {pid for pid in parents if names.get(pid) == "ferry-guard"}

    before = watchdogs_with_a_supervisor()
    assert len(before) == 5  # the job's, and those of two nodes and two tasks
    lab.kill("ferry-supervise")
    eventually(lambda: watchdogs_with_a_supervisor() == before)
    gate.touch()
    lab.ferry("wait", job)
    assert attempts(lab, job) == {"worker 0": [1], "worker 1": [1]}
    assert {gpu["state"] for gpu in lab.json("gpus")} == {"free"} and nothing_is_left(lab)


def test_a_node_comes_back_when_its_watchdog_is_killed_and_then_its_supervisor(lab, pool):
    gate = waiting_job(lab)
    job = lab.detach("--nodes=2", "job.py")
    heard(lab, job, "worker 0"), heard(lab, job, "worker 1")
    lock = Job.open(Root(pool["b"].root), f"{job}n1").task.supervisor
    killed = lock.last_holder()
    supervisor, watchdog = killed.pid, parent_of(killed.pid)
    assert lab.processes()[watchdog] == "ferry-guard"

    os.kill(watchdog, signal.SIGKILL)
    os.kill(supervisor, signal.SIGKILL)

    eventually(lambda: lock.last_holder() != killed)  # with no command, which would restart it too
    gate.touch()
    lab.ferry("wait", job)
    assert attempts(lab, job) == {"worker 0": [1], "worker 1": [1]}
    assert {gpu["state"] for gpu in lab.json("gpus")} == {"free"} and nothing_is_left(lab)


@pytest.mark.parametrize("retries", [0, 1])
def test_no_task_outlives_its_coordinator(lab, pool, retries):
    gate = waiting_job(lab)
    job = lab.detach("--nodes=2", f"--retries={retries}", "job.py")
    heard(lab, job, "worker 0"), heard(lab, job, "worker 1")
    first = set(lab.task_processes())
    lab.kill("ferry-coordinat")
    eventually(lambda: not first & set(lab.task_processes()), 10)
    gate.touch()
    lab.ferry("wait", job, status=0 if retries else 128 + signal.SIGKILL)
    assert attempts(lab, job)["worker 1"] == [1, 2][: retries + 1] and nothing_is_left(lab)


def test_the_time_limit_lets_every_worker_save_and_resume_goes_on(lab, pool):
    write_job(
        lab,
        """
        import signal
        def save(*_): pathlib.Path(f"rank-{index}").write_text(me); sys.exit()
        if os.path.exists("rank-0"): say(sorted(map(str, pathlib.Path().glob("rank-*"))))
        else: signal.signal(signal.SIGTERM, save); time.sleep(300)
        """,
    )
    lab.ferry("run", "--nodes=2", "--time=2s", "job.py", status=124)
    assert said(lab.ferry("resume", "latest").stdout) == {
        "worker 0": [[["rank-0"]]],
        "worker 1": [[["rank-0", "rank-1"]]],
    }
    assert nothing_is_left(lab)


def test_a_node_takes_no_call_without_the_jobs_secret(lab, pool):
    gate = waiting_job(lab)
    job = lab.detach("--nodes=2", "job.py")
    heard(lab, job, "worker 1")
    [folder] = pool["b"].root.glob("jobs/*/0")
    endpoint = records.from_json(Endpoint, records.read(folder / "endpoint.json"))
    secret = records.read(folder / "secrets.json")["values"][SECRET].encode()

    assert endpoint.addresses == ["127.0.0.1"]
    peers.dial_at("127.0.0.1", endpoint, secret).close()
    for wrong in [(endpoint, os.urandom(32)), (endpoint._replace(node=f"{job}n0"), secret)]:
        with pytest.raises(ConnectionError):
            peers.dial_at("127.0.0.1", *wrong)
    gate.touch()
    lab.ferry("wait", job)
    files = [path for path in lab.folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert not [path for path in files if secret in path.read_bytes()]


@pytest.mark.parametrize("has_rival", [False, True])
def test_a_node_that_is_killed_before_its_task_starts_never_shares_its_gpu(lab, has_rival):
    a, b = (lab.host(name, gpus=StandInGpus(lab.folder / f"gpus-{name}", 1)) for name in "ab")
    holder = lab.until(lab.detach("--on=a", "--", "sleep", "300"), "running")["id"]
    job = lab.detach("--on=a,b", "--nodes=2", "--launcher=none", "--", "echo", "ran")
    eventually(lambda: "held by" in (lab.json("show", job)["reason"] or ""))
    with pins.blocking_uploads(Root(b.root)):  # which holds up the task on b
        lab.ferry("cancel", holder)
        [task] = eventually(lambda: list(a.root.glob(f"jobs/{job}n*/0/worker-*/state.json")))
        node = Job.open(Root(a.root), task.parents[2].name)
        node.task.supervisor.last_holder().signal(signal.SIGKILL)
        if has_rival:
            lab.until(lab.detach("--on=a", "--", "sleep", "300"), "running")
    done = lab.ferry("attach", job, status=125 if has_rival else 0)
    assert done.stdout.count("ran") in ((0, 1) if has_rival else (2,))
    assert ("another job has taken its GPUs" in done.stderr) == has_rival
