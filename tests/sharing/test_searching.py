"""Sweeps that stop trials early and use a whole pool, and the logs that they read."""

import json
import math
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuferry.agent.store import metrics
from gpuferry.core.model.metric import Metric, Standing
from gpuferry.core.system import files
from gpuferry.jobs.outputs import trials
from gpuferry.jobs.submit.spreading import deal
from gpuferry.plan import sweeps
from tests.bed.gpus import StandInGpus
from tests.bed.inbox import Inbox
from tests.bed.waiting import eventually

LOSS = Metric.parse("loss")
CURVES = st.integers(1, 20).flatmap(
    lambda length: st.lists(
        st.lists(st.none() | st.floats(0, 9), min_size=length, max_size=length),
        min_size=1,
        max_size=9,
    )
)
quick = settings(max_examples=60, deadline=None, derandomize=True)


def search(curves, chance, metric=LOSS):
    """Advance the trials in any order. Return how many values each had logged when it ended."""
    logged, running = [0] * len(curves), list(range(len(curves)))
    while running:
        trial = chance.choice(running)
        logged[trial] += 1
        standings = [Standing.of(c[:n], metric) for c, n in zip(curves, logged, strict=True)]
        own = standings.pop(trial)
        if own.has_fallen_behind(standings) or logged[trial] == len(curves[trial]):
            assert logged[trial] < len(curves[trial]) or not own.has_fallen_behind(standings)
            running.remove(trial)
    return logged


@quick
@given(CURVES, st.randoms(use_true_random=True))
def test_some_trial_finishes_and_none_is_stopped_at_its_end_or_its_first_value(curves, chance):
    logged = search(curves, chance)
    assert max(logged) == len(curves[0]) and min(logged) >= min(2, len(curves[0]))


@quick
@given(CURVES, st.randoms(use_true_random=True))
def test_a_trial_that_is_always_the_best_finishes(curves, chance):
    assert search([[-1.0] * len(curves[0]), *curves], chance)[0] == len(curves[0])


@quick
@given(CURVES, st.randoms(use_true_random=True))
def test_the_direction_is_only_a_sign(curves, chance):
    state, upside_down = chance.getstate(), [[v and -v for v in curve] for curve in curves]
    logged = search(curves, chance)
    chance.setstate(state)
    assert search(upside_down, chance, Metric.parse("accuracy")) == logged


def test_a_trial_that_diverges_is_behind_whatever_it_had_before():
    diverged = Standing.of([0.1, None], LOSS)
    assert diverged.costs == [math.inf] and diverged.has_fallen_behind([Standing.of([9] * 3, LOSS)])


@quick
@given(st.integers(0, 60), st.lists(st.integers(0, 8), min_size=1, max_size=4).filter(any))
def test_each_trial_goes_to_one_host_by_its_share(count, weights):
    hands = deal(count, weights)
    assert sorted(number for hand in hands for number in hand) == list(range(1, count + 1))
    assert all(len(h) >= count * w // sum(weights) for h, w in zip(hands, weights, strict=True))
    assert not any(hand for hand, weight in zip(hands, weights, strict=True) if not weight)


def test_names_tell_which_way_is_better():
    lower, higher = ["valMAE", "val_l1", "testRMSE", "L2"], ["mAP", "f1", "val_acc", "top1", "all1"]
    assert all(Metric.parse(name).less_is_better for name in lower)
    assert not any(Metric.parse(name).less_is_better for name in higher)


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("log.csv", '"Epoch","Val_Loss"\n0,3\n1,2\n'),
        ("results.csv", "     epoch,   val_loss\n         0,  3\n         1,  2\n"),
        ("logs/version_0/metrics.csv", "step,val_loss,epoch\n1,,0\n1,3,0\n2,,1\n2,2,1\n"),
        ("metrics.jsonl", '{"val_loss": 3}\n{"val_loss": 2}\n{"val_'),
        ("out/trainer_state.json", json.dumps({"log_history": [{"val_loss": n} for n in (3, 2)]})),
    ],
)
def test_a_series_is_read_from_logs_as_people_write_them(tmp_path, path, content):
    (tmp_path / "log").write_text(content)
    job = SimpleNamespace(task=SimpleNamespace(locate=lambda _: tmp_path / "log"))
    assert Metric.parse("val_loss").find(metrics.longest_series(job, [path])) == [3, 2]


@pytest.mark.parametrize(
    ("second_line", "count"), [("1/s,,(ms)", 2), ("-,name,[s]", 2), ("auto,sgd,none", 3)]
)
def test_a_row_of_units_is_no_trial(tmp_path, second_line, count):
    (table := tmp_path / "t.csv").write_text(f"lr,how,wait\n{second_line}\n0.1,adam,5\n1,sgd,7\n")
    assert len(sweeps.build([], None, table, None)[0].rows) == count


def test_trials_that_fall_behind_are_stopped_and_the_sweep_succeeds(lab, gpu6):
    lab.write("trials.csv", "LOSS\n1\n5\n")
    script = """echo epoch,loss >log.csv
        for n in 0 1 2; do echo $n,$0 >>log.csv; [ $n$0 != 15 ] || sleep 99; done"""
    options = ("--trials=trials.csv", "--metric=loss", "--stop-early", "--max-parallel=2")
    table = lab.ferry("sweep", *options, "--", "sh", "-c", script, "{loss}").stdout
    assert [line.split()[1] for line in table.splitlines()[1:]] == ["succeeded", "stopped"]
    assert lab.json("show", "latest")["trials"] == {"succeeded": 1, "stopped": 1}
    assert "nothing of job" in lab.ferry("resume", "latest").stderr


@pytest.mark.heavy
def test_a_sweep_uses_the_whole_pool_and_is_one_job_to_every_command(lab):
    for name, count in ("a", 1), ("b", 2):
        lab.host(name, gpus=StandInGpus(lab.folder / f"gpus-{name}", count))
    lab.configure('default = "lab"\n[targets.lab]\non = ["a", "b"]')
    script = """echo $0; printf '{"loss": %s}' $0 >metrics.json
        [ $0 -gt 2 -o -e again ] || { touch again; exit 1; }"""
    sweep = ("--grid=n=1..6", "--metric=loss", "--", "sh", "-c", script, "{n}")
    done = lab.ferry("sweep", "--name=all", *sweep, status=1)
    assert "2 on a, 4 on b" in done.stderr and "2 of 6 trials failed" in done.stderr
    assert done.stderr.count("trials failed") == 1
    [listed] = lab.json("ls")
    job = listed["id"]
    assert (listed["hosts"], listed["trials"]) == (["a", "b"], {"succeeded": 4, "failed": 2})
    ranking = [f"{job}.{number}" for number in (3, 4, 5, 6, 1, 2)]
    assert [line.split()[0] for line in done.stdout.splitlines()[1:]] == ranking
    assert [row["id"] for row in lab.json("show", "all")["results"]] == ranking
    kept = json.loads((lab.runs / job / ".ferry/job.json").read_text())
    assert [row["id"] for row in kept["results"]] == ranking and kept["trials"] == listed["trials"]
    assert lab.outputs() == [*"123456", "trials.csv"] and len(lab.json("pull", job)["files"]) == 8
    assert [lab.ferry("logs", f"all.{number}").stdout for number in (1, 2)] == ["1\n", "2\n"]
    assert len(lab.ferry("logs", job).stdout.splitlines()) == 6
    assert len(lab.json("compare", job)["jobs"]) == 6
    assert "1 on a, 1 on b" in lab.ferry("resume", job).stderr
    slow = lab.json("sweep", "-d", "--grid=n=300..305", "--", "sleep", "{n}")["id"]
    assert lab.json("cancel", slow)[0]["trials"] == {"cancelled": 6}
    lab.ferry("wait", slow, status=143)
    assert lab.json("pull", job, "5/metrics.json")["files"] == ["5/metrics.json"]
    lab.ferry("clean", job)
    assert len(lab.json("ls")) == len(lab.json("ls", "--on", "lab")) == 2


@pytest.mark.heavy
def test_a_pool_sweep_stays_whole_while_its_hosts_are_cleaned_one_by_one(lab):
    lab.host("a"), lab.host("b")
    script = """echo $0; printf '{"loss": %s}' $0 >metrics.json"""
    trial = ("--grid=n=1,2", "--metric=loss", "--", "sh", "-c", script, "{n}")
    job = lab.ferry("sweep", "-d", "--on=a,b", "--gpus=0", *trial).stdout.strip()
    ranking = lab.ferry("wait", job).stdout
    table = (lab.runs / job / "trials.csv").read_text()
    assert len(ranking.splitlines()) == len(table.splitlines()) == 3
    for host in "ab":
        assert [row["id"] for row in lab.json("ls", "--here", "--on", host)] == [job]
        assert lab.json("show", "--on", host, job)["trials"] == {"succeeded": 2}
    for host in "ab":
        lab.ferry("clean", "--on", host)
        assert not lab.json("ls", "--on", host)
        assert lab.ferry("wait", job).stdout == ranking
        assert (lab.runs / job / "trials.csv").read_text() == table
    assert lab.ferry("attach", job).stdout == "[trial 1] 1\n[trial 2] 2\n"
    assert "had already ended" in lab.ferry("cancel", job).stderr
    state = f"import gpuferry; print(gpuferry.Job('{job}.2').state)"
    assert lab.python("-c", state).stdout == "succeeded\n"


@pytest.mark.heavy
def test_a_host_that_is_down_keeps_no_other_part_from_being_pulled_or_cancelled(lab):
    first, _ = lab.host("a"), lab.host("b")
    trial = ("--grid=n=1,2", "--", "sh", "-c", "touch made; echo ready; sleep 30{n}")
    job = lab.ferry("sweep", "-d", "--on=a,b", "--gpus=0", *trial).stdout.strip()
    assert lab.first_line(f"{job}.2") == "ready"
    first.stop()
    lab.hang_up()
    assert lab.ferry("logs", job, status=125).stdout == "[trial 2] ready\n"
    assert "cannot reach a" in lab.ferry("wait", job, status=125).stderr
    assert "the trials on a are not listed" in lab.ferry("show", job).stderr
    lab.ferry("pull", job, status=125)
    assert (lab.runs / job / "2/made").exists()
    cancelled = lab.ferry("cancel", "--json", job, status=125)
    assert "not all of job" in cancelled.stderr and json.loads(cancelled.stdout)[0]["id"] == job
    assert lab.json("show", f"{job}.2")["state"] == "cancelled"


FROM_PYTHON = """
import os, sys, gpuferry
job, gate = gpuferry.Job(sys.argv[1]), sys.argv[2]
gpuferry.Job(f"{job.id}.1").wait()
try:
    job.wait(timeout=0.5)
except TimeoutError:
    print(job.state)
open(gate, "w").close()
print(job.wait(), job.state, sorted(os.listdir(job.pull(to="all"))), job.logs().split("\\n"))
(endless := gpuferry.Job(sys.argv[3])).cancel()
print(endless.state)
"""


@pytest.mark.heavy
def test_a_pool_sweep_is_one_job_to_the_python_api(lab):
    lab.host("a"), lab.host("b")
    lab.configure('default = "lab"\n[targets.lab]\non = ["a", "b"]')
    gate, _ = lab.gate()
    script = f"echo $0 | tee out; [ $0 = 1 ] && exit; until [ -e {gate} ]; do sleep .1; done; false"
    sweep = ("sweep", "-d", "--gpus=0", "--grid=n=1..2", "--")
    job = lab.json(*sweep, "sh", "-c", script, "{n}")["id"]
    endless = lab.json(*sweep, "sleep", "30{n}")["id"]
    assert lab.python("-c", FROM_PYTHON, job, gate, endless).stdout.splitlines() == [
        "running",
        "1 failed ['1', '2', 'trials.csv'] ['[trial 1] 1', '[trial 2] 2', '']",
        "cancelled",
    ]
    assert lab.json("show", endless)["trials"] == {"cancelled": 2}


@pytest.mark.heavy
def test_a_pool_sweep_that_lacks_a_part_never_passes_for_a_success(lab):
    lab.host("a"), lab.host("b")
    lab.configure('default = "lab"\n[targets.lab]\non = ["a", "b"]')
    with Inbox(lab) as inbox:
        lab.ferry("sweep", "--gpus=0", "--notify", inbox.url, "--grid=n=1..6", "--", "echo", "{n}")
        assert sorted(post["title"].split(", ")[1] for post in inbox.posts) == [
            "part 1 of 2",
            "part 2 of 2",
        ]
    job = lab.json("show", "latest")["id"]
    [first] = lab.home.glob(f"**/jobs/{job}.json")  # as a full disk here would have left it
    first.write_text(json.dumps({**json.loads(first.read_text()), "report": None}))
    assert lab.json("wait", job)[0]["trials"] == {"succeeded": 6}
    [record] = lab.home.glob(f"**/jobs/{job}p1.json")
    record.unlink()
    assert lab.json("show", job)["state"] == "lost"
    for command in ("cancel", "pull"):
        assert "1 of its 2 parts" in lab.ferry(command, job, status=125).stderr
    assert "1 of its 2 parts" in lab.ferry("run", "--after", job, "--", "true", status=125).stderr
    assert [row["state"] for row in lab.json("ls", "--on", "lab")] == ["succeeded"]


REFUSING_LATE = """
import sys
from gpuferry import cli
from gpuferry.backends.base import Backend
from gpuferry.core.system.errors import FerryError
submit, refusals = Backend.submit, [sys.argv.pop(1)]
def refusing(self, request, *rest):
    part = "second" if request["plan"]["id"].endswith("p1") else "first"
    if part in refusals and "only_files" not in request:
        raise FerryError(f"the disk is full for the {refusals.pop()} part")
    return submit(self, request, *rest)
Backend.submit = refusing
cli.main()
"""


@pytest.mark.heavy
def test_a_pool_sweep_that_a_host_refuses_at_the_last_moment_runs_whole_or_not_at_all(lab):
    for name in "ab":
        lab.host(name, gpus=StandInGpus(lab.folder / f"gpus-{name}", 1))
    command = lab.command
    for part, status in ("first", 125), ("second", 0):
        lab.command = [sys.executable, "-c", REFUSING_LATE, part]
        done = lab.ferry("sweep", "--on=a,b", "--grid=n=1,2", "--", "echo", "{n}", status=status)
        assert f"the disk is full for the {part} part" in done.stderr
    lab.command = command
    assert [job["trials"] for job in lab.json("ls", "--on=a,b")] == [{"succeeded": 2}]


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["cleaned from elsewhere", "never sent"])
def test_the_part_of_a_pool_sweep_that_is_left_can_be_awaited_and_pulled(lab, how):
    hosts = lab.host("a"), lab.host("b")
    trial = ("--grid=n=1,2", "--", "touch", "made-{n}")
    lab.ferry("sweep", "--on=a,b", "--gpus=0", "--no-pull", *trial)
    job = lab.json("show", "latest")["id"]
    gone, left = (job, 2) if how.startswith("cleaned") else (f"{job}p1", 1)
    files.remove(next(p for host in hosts if (p := host.root / "jobs" / gone).exists()))
    if how == "never sent":
        [entry] = lab.home.glob(f"**/state/jobs/{gone}.json")
        entry.write_text(json.dumps({**json.loads(entry.read_text()), "report": None}))
        entry.parents[1].joinpath("records", entry.name).unlink()
    assert lab.json("pull", job)["files"] == [f"{left}/made-{left}"]
    lab.ferry("cancel", job)
    [whole] = lab.json("wait", job, status=125 if how == "never sent" else 0)
    assert whole["state"] == ("lost" if how == "never sent" else "succeeded")


@pytest.mark.heavy
def test_a_pool_sweep_has_a_record_though_one_part_never_arrived(lab):
    hosts = lab.host("a"), lab.host("b")
    trial = ("--grid=n=1,2", "--", "echo", "{n}")
    job = lab.ferry("sweep", "-d", "--on=a,b", "--gpus=0", *trial).stdout.strip()
    eventually(lambda: not lab.json("ls")[0]["trials"].keys() - {"succeeded"})
    files.remove(next(p for host in hosts if (p := host.root / "jobs" / f"{job}p1").exists()))
    [entry] = lab.home.glob(f"**/state/jobs/{job}p1.json")
    entry.write_text(json.dumps({**json.loads(entry.read_text()), "report": None}))
    lab.ferry("wait", job, status=125)
    assert (lab.runs / job / "1/.ferry/stdout.log").read_text() == "1\n"
    assert json.loads((lab.runs / job / ".ferry/job.json").read_text())["state"] == "lost"


def test_a_table_of_trials_is_not_replaced_by_one_that_lacks_a_hosts_rows(tmp_path):
    sweep = SimpleNamespace(last_report=SimpleNamespace(trials={"succeeded": 2}))
    rows = [SimpleNamespace(id=f"job.{n}", label="succeeded", parameters={}) for n in (1, 2)]
    for listed, count in (rows[:1], 1), (rows, 2), (rows[1:], 2):
        trials.keep_beside_outputs(sweep, listed, None, tmp_path, None)
        assert (tmp_path / "trials.csv").read_text().count("succeeded") == count
