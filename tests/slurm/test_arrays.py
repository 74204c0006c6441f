"""A sweep is a job array."""

from types import SimpleNamespace

import pytest

from gpuferry.agent.schedulers.slurm.controller import SlurmJobController
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from tests.bed.waiting import eventually

pytestmark = pytest.mark.heavy


def test_a_sweep_is_one_array_and_its_failures_can_be_rerun(lab, slurm):
    gate, _ = lab.gate()
    lab.write(
        "train.py",
        f"""
        import json, os, sys
        x = int(sys.argv[1])
        assert x != 2 or os.path.exists("{gate}")
        json.dump({{"score": x}}, open("metrics.json", "w"))
        """,
    )
    words = ("--grid", "x=1..4", "--max-parallel", "3", "--metric", "score", "train.py", "{x}")
    table = lab.ferry("sweep", *words, status=1).stdout
    assert [line.split()[-1] for line in table.splitlines()] == ["score", "4", "3", "1", "-"]
    [call] = slurm.calls("sbatch")
    assert "--array=1-4%3" in call and (lab.runs / "latest" / "4" / "metrics.json").exists()
    gate.touch()
    assert len(lab.ferry("rerun", "--failed", "latest").stdout.splitlines()) == 2


def test_a_trial_or_the_whole_sweep_is_cancelled(lab, slurm):
    words = ("--gpus=V100:2", "--grid", "x=1..30", "--", "sh", "-c", "echo {x}; sleep 99")
    sweep = lab.ferry("sweep", "-d", *words).stdout.strip()
    assert lab.first_line(f"{sweep}.1") == "1"
    lab.ferry("cancel", f"{sweep}.2", f"{sweep}.1")
    assert lab.first_line(f"{sweep}.3") == "3"
    slurm.run("scancel", slurm.jobs("%F")[0] + "_4", check=True)
    lab.until(f"{sweep}.4", "cancelled")
    assert lab.json("show", sweep)["trials"] == {"running": 1, "queued": 26, "cancelled": 3}
    assert slurm.jobs().count("PENDING") == 26
    assert lab.json("cancel", sweep)[0]["state"] == "cancelled"
    eventually(lambda: not {"PENDING", "RUNNING"} & set(slurm.jobs()))


def test_a_trial_is_requeued_alone(lab, slurm):
    script = "[ {x}$FERRY_ATTEMPT = 21 ] && sleep 99; echo {x} $FERRY_ATTEMPT"
    words = ("--time=2s", "--retries=1", "--grid", "x=1,2", "--", "sh", "-c", script)
    sweep = lab.ferry("sweep", "-d", *words).stdout.strip()
    eventually(lambda: slurm.jobs() == ["COMPLETED"] * 2, 90)
    assert lab.ferry("logs", sweep).stdout == "[trial 1] 1 1\n[trial 2] 2 2\n"


def test_a_batch_script_with_an_array_of_its_own(lab, slurm):
    lab.write("job.sh", "#SBATCH --array=0-10:5 -o %A_%a.out\necho task $SLURM_ARRAY_TASK_ID")
    lab.ferry("run", "job.sh")
    outputs = {path.name: path.read_text() for path in lab.runs.glob("latest/*/*.out")}
    assert outputs == {f"1_{task}.out": f"task {task}\n" for task in (0, 5, 10)}


def test_a_sweep_too_large_for_the_site_is_refused(lab, slurm):
    said = lab.ferry("sweep", "--grid", "x=1..1001", "--", "echo", "{x}", status=125).stderr
    assert "only up to 1000" in said


def test_a_sweep_that_has_run_and_failed_is_no_refusal_when_it_is_sent_again(lab, slurm):
    lab.ferry("sweep", "--grid", "x=0,1", "--", "sh", "-c", "exit {x}", status=1)
    [sweep] = Job.each(Root(slurm.login.root))
    for mark in sweep.path.rglob("handed-over"):  # which a full disk keeps from being made
        mark.unlink()
    spawner = SimpleNamespace(start=lambda job, again=False: None)
    SlurmJobController(sweep.root, spawner).accept(sweep, facts=None)
    assert lab.json("show", sweep.id)["trials"] == {"succeeded": 1, "failed": 1}
