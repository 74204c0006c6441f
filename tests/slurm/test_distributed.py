"""Jobs of several nodes in an allocation, with scripts that need no framework."""

import os
import signal

import pytest

from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from tests.bed.disks import SmallDisk
from tests.bed.waiting import eventually
from tests.distributed.scripts import heard, nothing_is_left, said, write_job

pytestmark = pytest.mark.heavy

ALL_IN_ONE = "PartitionName=all Nodes=n[1-3] Default=YES MaxTime=60"


def test_roles_are_spread_over_one_allocation(lab, slurm):
    write_job(
        lab,
        """
        say(os.uname().nodename, env["CUDA_VISIBLE_DEVICES"], sorted(config["cluster"]))
        open("by", "w").write(me) if role != "ps" else time.sleep(300)
        """,
    )
    done = lab.ferry("run", "--nodes=2", "--ps=1", "--gpus=2", "job.py")

    roles = ["chief", "ps", "worker"]
    assert said(done.stdout) == {
        "chief": [["n1", "", roles]],
        "worker 0": [["n1", "0,1", roles]],
        "worker 1": [["n2", "0,1", roles]],
        "ps 0": [["n2", "", roles]],
    }
    assert (lab.runs / "latest/worker-1/by").read_text() == "worker:1"
    assert lab.json("show", "latest")["hosts"] == ["n1", "n2"]
    assert [job["state"] for job in lab.json("ls", "--on=slurm:login")] == ["succeeded"]
    eventually(lambda: slurm.jobs() == ["COMPLETED"])
    assert nothing_is_left(lab) and len(lab.json("clean")["removed"]) == 1
    assert not list(slurm.login.root.glob("jobs/*"))


def test_servers_get_nodes_of_their_own_without_gpus(lab):
    slurm = lab.cluster(settings=ALL_IN_ONE)
    gate, _ = lab.gate()
    write_job(lab, f"say(os.uname().nodename); until('{gate}')")
    job = lab.detach(
        "--nodes=2", "--gpus=a100:2", "--ps=1", "--ps-nodes=1", "--ps-memory=7G", "job.py"
    )
    assert heard(lab, job, "ps 0") == [["n3"]] and lab.json("show", job)["state"] == "running"
    assert slurm.jobs("%N %m %b")[1] == "n3 7G N/A"
    gate.touch()
    lab.ferry("wait", job)
    eventually(lambda: slurm.jobs() == ["COMPLETED"] * 2)


def test_a_range_of_nodes_starts_with_the_least_and_admits_the_rest(lab, slurm):
    holder, (gate, _) = slurm.occupy(nodes=1), lab.gate()
    write_job(lab, f"say(os.uname().nodename); until('{gate}')")
    job = lab.detach("--nodes=1..3", "--ps=1", "--gpus=2", "job.py")
    assert heard(lab, job, "worker 0") == [["n2"]]
    slurm.run("scancel", holder)
    assert heard(lab, job, "worker 1") == [["n1"]]
    gate.touch()
    lab.ferry("wait", job)
    eventually(lambda: not {"RUNNING", "PENDING", "COMPLETING"} & set(slurm.jobs()))


def test_cancel_lets_every_worker_save_and_frees_the_nodes(lab, slurm):
    write_job(
        lab,
        """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        try: say(); time.sleep(300)
        finally: time.sleep(1); open("saved", "w")
        """,
    )
    job = lab.detach("--nodes=2", "--retries=1", "job.py")
    heard(lab, job, "worker 0"), heard(lab, job, "worker 1")
    lab.ferry("cancel", job)
    assert lab.json("pull", job)["files"] == ["saved", "worker-1/saved"]
    eventually(lambda: slurm.jobs() in (["CANCELLED"], ["FAILED"]))
    assert lab.json("show", job)["state"] == "cancelled" and nothing_is_left(lab)


def test_a_preempted_job_comes_back_whole(lab, slurm):
    write_job(
        lab,
        """
        import signal
        def save(*_): open(f"rank-{index}", "w"); sys.exit(1)
        signal.signal(signal.SIGTERM, save)
        say(attempt, sorted(map(str, pathlib.Path().glob("rank-*"))))
        if attempt == 1: time.sleep(300)
        """,
    )
    job = lab.detach("--nodes=2", "--retries=1", "job.py")
    heard(lab, job, "worker 0"), heard(lab, job, "worker 1")
    urgent = slurm.occupy("urgent")
    eventually(lambda: slurm.jobs() == ["PENDING", "RUNNING"])
    slurm.run("scancel", urgent)
    assert heard(lab, job, "worker 1", 2)[1] == [2, ["rank-0", "rank-1"]]
    lab.ferry("wait", job)


def test_a_node_that_cannot_make_its_folder_at_first_tries_again(lab, slurm):
    blocking = 'eval "root=\\${$(($# - 3))} job=\\${$(($# - 2))}"; ln -s gone $root/jobs/${job}n1'
    slurm.wrap("srun", f'{blocking}; exec $real "$@"')
    job = lab.detach("--nodes=2", "--launcher=none", "--", "true")
    eventually((slurm.login.root / "errors.log").exists)
    (slurm.login.root / "jobs" / f"{job}n1").unlink()
    lab.ferry("wait", job)


def test_nodes_that_start_on_a_full_disk_wait_for_room(lab):
    with SmallDisk(lab.folder / "login" / "home", 16) as disk:
        slurm, (gate, _), called = lab.cluster(), lab.gate(), lab.folder / "called"
        waiting = f"touch {called}; until [ -e {gate} ]; do sleep .02; done"
        slurm.wrap("srun", f'{waiting}; exec $real "$@"')
        job = lab.detach("--nodes=2", "--launcher=none", "--", "true")
        eventually(called.exists)
        with disk.full():
            gate.touch()
            eventually((slurm.login.root / "errors.log").exists)
        lab.ferry("wait", job)


@pytest.mark.parametrize("failures, status", [(2, 0), (3, 125)])
def test_a_step_that_slurm_does_not_start_is_tried_three_times(lab, slurm, failures, status):
    count = f"$(grep -c ^srun {slurm.calls_log})"
    slurm.wrap("srun", f'[ {count} -gt {failures} ] && exec $real "$@"; exit 1')
    done = lab.ferry("run", "--nodes=2", "--launcher=none", "--", "true", status=status)
    assert len(slurm.calls("srun")) == 3
    if status:
        assert "did not start all of them" in done.stderr and "ferry rerun" in done.stderr
        assert lab.json("show", "latest")["state"] == "failed"


def test_a_retry_keeps_away_from_a_node_whose_gpu_is_broken(lab):
    slurm = lab.cluster(settings=ALL_IN_ONE)
    slurm.gpus["n2"].mismatch = True
    slurm.gpus["n2"].publish()
    job = lab.detach("--nodes=2", "--gpus=1", "--retries=1", "--launcher=none", "--", "hostname")
    eventually(lambda: slurm.jobs() in (["COMPLETED"], ["FAILED"]), 90)
    assert sorted(lab.ferry("logs", job).stdout.split()[2::3]) == ["n1", "n3"]


def test_a_job_that_needs_a_broken_node_fails_and_does_not_wait_for_ever(lab, slurm):
    slurm.gpus["n2"].mismatch = True
    slurm.gpus["n2"].publish()
    lab.write("job.sh", "#!/bin/sh\n#SBATCH --nodes=2\nhostname")
    job = lab.detach("--nodes=2", "--gpus=1", "--retries=1", "--launcher=none", "job.sh")
    eventually(lambda: slurm.jobs() == ["FAILED"], 90)
    shown = lab.json("show", job)
    assert shown["attempt"] == 2 and "on n2 cannot be used" in shown["reason"]


def test_nodes_that_fall_silent_together_are_all_noted_and_used_again_if_needed(lab):
    slurm = lab.cluster(settings=ALL_IN_ONE)
    write_job(lab, "say(); time.sleep(300 * (attempt == 1))")
    words = ("--nodes=3", "--gpus=0", "--retries=1", "--env=FERRY_NODE_TIMEOUT=4", "job.py")
    job = lab.detach(*words)
    heard(lab, job, "worker 1"), heard(lab, job, "worker 2")
    nodes = [Job.open(Root(slurm.login.root), f"{job}n{number}") for number in (1, 2)]
    for pid in [lab.pid_of(node.task.supervisor.last_holder()) for node in nodes]:
        os.kill(pid, signal.SIGSTOP)
    eventually(lambda: slurm.jobs() == ["COMPLETED"], 90)
    assert any("--test-only" in c and "--exclude=n2,n3" in c for c in slurm.calls("sbatch"))


def test_a_retry_that_finds_a_node_silent_gets_another_from_slurm(lab):
    slurm, (gate, _) = lab.cluster(settings=ALL_IN_ONE), lab.gate()
    script = f"""
        say(attempt, os.uname().nodename)
        if (attempt, index) == (1, 0): until('{gate}'); sys.exit(1)
    """
    write_job(lab, script)
    words = ("--nodes=2", "--gpus=0", "--retries=2", "--env=FERRY_NODE_TIMEOUT=4", "job.py")
    job = lab.detach(*words)
    # With its worker done, the node's silence shows only when the next attempt needs it.
    eventually(lambda: [t["state"] for t in lab.json("show", job)["tasks"]][1:] == ["succeeded"])
    node = Job.open(Root(slurm.login.root), f"{job}n1")
    os.kill(lab.pid_of(node.task.supervisor.last_holder()), signal.SIGSTOP)
    gate.touch()
    eventually(lambda: slurm.jobs() == ["COMPLETED"], 90)
    assert heard(lab, job, "worker 1", 2) == [[1, "n2"], [3, "n3"]]
