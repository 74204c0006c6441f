"""`ferry sweep`"""

import csv
import signal

import pytest

from gpuferry.core.model.metric import Metric
from gpuferry.core.system.errors import UsageError
from gpuferry.plan import sweeps
from tests.bed.waiting import eventually

SCORE = """
    import json, os, sys
    x = float(sys.argv[1])
    assert x != 3 or os.path.exists(os.path.expanduser("~/mended"))
    json.dump({"val": {"loss": [9, x if x != 4 else float("nan")]}}, open("metrics.json", "w"))
    open("log.csv", "w").write(f"epoch,accuracy\\n0,0\\n1,{x / 10}\\n")
"""


def start(lab, *words):
    return lab.ferry("sweep", "-d", *words).stdout.strip()


def last_column(table):
    return [line.split()[-1] for line in table.splitlines()]


def test_a_grid_is_run_pulled_ranked_and_rerun_where_it_failed(lab, rig):
    gpus = rig(2)
    lab.index.add("tiny", "1.0")
    lab.write("train.py", SCORE)
    words = ("--grid", "x=2,1,3,4", "--with", "tiny", "--metric", "val.loss", "train.py", "{x}")
    done = lab.ferry("sweep", *words, status=1)

    assert last_column(done.stdout) == ["val.loss", "1", "2", "nan", "-"]
    assert "1 of 4 trials failed" in done.stderr and done.stderr.count("building an env") == 1
    assert lab.outputs() == [*"1234", "trials.csv"]
    [sweep] = lab.json("ls")
    assert (sweep["state"], sweep["trials"]) == ("failed", {"succeeded": 3, "failed": 1})
    by_accuracy = lab.json("show", "latest", "--metric", "accuracy")["results"]
    assert [trial["parameters"]["x"] for trial in by_accuracy] == ["4", "2", "1", "3"]
    assert lab.json("show", "latest.3")["command"] == ["train.py", "3"]
    assert "[trial 3] AssertionError" in lab.ferry("logs", "latest").stderr

    (gpus.host.home / "mended").touch()
    assert last_column(lab.ferry("rerun", "--failed", "latest").stdout) == ["val.loss", "3"]
    assert "nothing" in lab.ferry("rerun", "--failed", "latest").stderr
    lab.ferry("rerun", f"{sweep['id']}.2")
    assert "[9, 1.0]" in (lab.runs / "latest" / "metrics.json").read_text()
    assert len(lab.json("clean")["removed"]) == 3 and not list(gpus.host.root.glob("jobs/*"))


def test_waiting_trials_cost_no_process_and_are_cancelled_as_one(lab, rig):
    gpus = rig(3)
    words = ("--grid", "x=1..1000", "--max-parallel", "2", "--secret", "TERM")
    sweep = start(lab, *words, "--", "sh", "-c", "echo {x} ${TERM} {y}; exec sleep 99")
    assert lab.first_line(f"{sweep}.2") == "2 xterm {y}"
    assert lab.json("show", sweep)["trials"] == {"running": 2, "queued": 998}
    # A supervisor's brief forks have its name.
    eventually(lambda: list(lab.processes().values()).count("ferry-supervise") == 2)
    assert lab.json("clean", "--force")["removed"] == []

    lab.ferry("cancel", f"{sweep}.3", f"{sweep}.1")
    lab.until(f"{sweep}.4", "running")
    assert lab.json("cancel", sweep)[0]["trials"] == {"cancelled": 1000}
    assert len(list(gpus.host.root.glob("jobs/*/*"))) == 5
    assert not list(gpus.host.root.glob("jobs/*/0/secrets.json"))
    eventually(lambda: "ferry-dispatch" not in lab.processes().values())


def test_a_sweep_outlives_its_dispatcher_and_supervisors_and_runs_each_trial_once(lab, rig):
    rig(2)
    gate, wait = lab.gate()
    lab.write("train.py", f"import sys\nopen('{lab.folder}/ran', 'a').write(sys.argv[1])\n{wait}")
    sweep = start(lab, "--grid", "x=1..6", "train.py", "{x}")
    eventually(lambda: lab.json("show", sweep)["trials"].get("running") == 2)
    lab.kill("ferry-dispatch", "ferry-supervise", "ferry-guard")
    gate.touch()
    lab.ferry("wait", sweep)
    assert sorted((lab.folder / "ran").read_text()) == list("123456")


def test_resume_goes_on_with_the_unfinished_trials_in_their_folders(lab):
    script = "echo {x} >>count; [ {x} = 1 ] || [ $(wc -l <count) = 2 ]"
    lab.ferry("sweep", "--grid", "x=1,2", "--no-pull", "--", "sh", "-c", script, status=1)
    assert "nobody has fetched" in lab.json("clean")["kept"][0]["reason"]
    lab.ferry("resume", "latest")
    assert lab.json("pull", "latest", "--to", "all")["files"] == ["1/count"]
    assert (lab.project / "all" / "1" / "count").read_text() == "2\n2\n"
    assert (lab.project / "all" / "trials.csv").read_text().endswith(",2\n")


def test_text_stays_text_from_a_table_to_the_job_and_into_the_export(lab):
    lab.write(
        "trials.csv", '\ufeffMy runs;\r\n\r\nid;note\r\n007;=1+1\r\n1.50;"a;é"\r\n;\r\n'.encode()
    )
    words = ("--trials", "trials.csv", "--csv", "out.csv", "--", "echo", "{id}|{note}")
    lab.ferry("sweep", *words)
    assert lab.ferry("logs", "latest").stdout == "[trial 1] 007|=1+1\n[trial 2] 1.50|a;é\n"
    text = (lab.project / "out.csv").read_text(encoding="utf-8-sig")
    assert [line.split(",", 2)[2] for line in text.splitlines()[1:]] == [
        '"007","\'=1+1"',
        '1.50,"a;é"',
    ]
    assert next(csv.reader(text.splitlines())) == ["job", "state", "id", "note"]


def test_a_value_that_goes_nowhere_is_refused(lab):
    said = lab.ferry("sweep", "--grid", "lr=1,2", "--", "echo", "{rate}", status=2).stderr
    assert "have no {lr}" in said


def test_grids():
    sweep, _ = sweeps.build(['size=[8,8], [16],"a,b"', "seed=1..2"], None, None, None)
    assert sweep.rows[::2] == [["[8,8]", "1"], ["[16]", "1"], ["a,b", "1"]] and len(sweep.rows) == 6


def test_ranges_in_a_list():
    assert sweeps.build(["s=08..10,7"], None, None, None)[0].rows == [["08"], ["09"], ["10"], ["7"]]


def test_random_points_lie_in_their_ranges_and_repeat_with_a_seed():
    grid = ["lr=log:1e-5..1e-1", "layers=2..4", "drop=0..0.5", "opt=adam,sgd"]
    rows = sweeps.build(grid, 200, None, 7)[0].rows
    rates, layers, drops, names = zip(*rows, strict=True)
    assert 70 < sum(1e-5 <= float(rate) < 1e-3 for rate in rates) < 130
    assert (set(layers), set(names)) == ({"2", "3", "4"}, {"adam", "sgd"})
    assert all(0 <= float(drop) <= 0.5 for drop in drops)
    assert rows == sweeps.build(grid, 200, None, 7)[0].rows


@pytest.mark.parametrize(
    ("grid", "table", "why"),
    [
        (["lr"], None, "not NAME=A,B"),
        (["lr=0.1,"], None, "empty value"),
        (["lr=0.1..0.5"], None, "has no steps"),
        (["a=1..200", "b=1..200"], None, "40,000 trials"),
        (["a=0..10..5"], None, "not a range"),
        (["a=1", "a=2"], None, "given twice"),
        ([], "lr;seed\n0,1;1\n", "line 2: 0,1 could be a decimal"),
        ([], "lr,seed\n1,2\n1,2,3\n", "line 3: its values do not match"),
        ([], "0.1,2\n0.2,3\n", "0.1 is no name"),
        ([], "name,lr\na,1\nTotal,1\n", "line 3 is a total"),
        ([], "lr,seed\n", "has no trials"),
        pytest.param([], "lr\n" + "1\n" * 30_000, "more than the 10,000 trials", id="long"),
    ],
)
def test_what_is_unclear_is_refused(project, grid, table, why):
    path = table and project({"t.csv": table}) / "t.csv"
    with pytest.raises(UsageError, match=why):
        sweeps.build(grid, None, path, None)


def test_ctrl_c_interrupts_the_running_trials_and_cancels_the_rest(lab, rig):
    rig(1)
    lab.write(
        "train.py", "import time\ntry: print('ready'); time.sleep(99)\nfinally: open('saved', 'w')"
    )
    client = lab.start("sweep", "--grid", "x=1..3", "--retries", "1", "train.py", "{x}")
    eventually(lambda: lab.json("ls"))
    lab.first_line("latest.1")
    client.send_signal(signal.SIGINT)
    assert client.wait() == 130
    assert lab.json("show", "latest")["trials"] == {"cancelled": 3}
    assert [path.parent.name for path in lab.runs.glob("latest/*/saved")] == ["1"]


def test_a_sweep_that_could_not_be_prepared_has_failed_in_every_trial(lab):
    lab.ferry("sweep", "--python", "/no/python", "--grid", "x=1,2", "--", "echo", "{x}", status=125)
    assert lab.json("show", "latest")["trials"] == {"failed": 2}
    lab.ferry("rerun", "--failed", "--python", "python3", "latest")
    assert lab.json("show", "latest")["trials"] == {"succeeded": 2}


def test_a_resumed_sweep_that_never_started_still_leads_to_the_checkpoints(lab):
    lab.ferry("sweep", "--grid", "x=1", "--", "sh", "-c", "echo {x} >>n; cat n; exit 1", status=1)
    lab.ferry("resume", "--python", "/no/python", "latest", status=125)
    lab.ferry("resume", "--python", "python3", "latest", status=1)
    assert lab.ferry("logs", "latest.1").stdout == "1\n1\n"


def test_which_way_a_metric_is_ranked():
    names = ("val_loss", "top1_err", "RMSE", "sentiment_accuracy", "terrain_iou", "loss:max")
    assert [Metric.parse(name).less_is_better for name in names] == [True] * 3 + [False] * 3


def test_a_trial_that_never_started_is_said_to_be_cleaned_with_its_sweep(lab):
    lab.ferry("sweep", "--python", "/no/python", "--grid", "x=1,2", "--", "echo", "{x}", status=125)
    lab.ferry("clean")
    for command in ("cancel", "wait"):
        assert "has been cleaned" in lab.ferry(command, "latest.1", status=125).stderr
