"""What an earlier run was, and what it left: `compare`, `diff`, `code`, `du` and `shell`."""

import csv
import subprocess

import pytest

from gpuferry.jobs.comparing import arguments_of

TRAIN = "import json, sys\njson.dump({'val_loss': float(sys.argv[2])}, open('metrics.json', 'w'))\n"


def test_runs_are_compared_and_their_code_comes_back_after_cleaning(lab, gpu6):
    lab.write("train.py", TRAIN).chmod(0o755)
    lab.write("weights", bytes(2 * 10**6))
    lab.ferry("run", "--name=a", "train.py", "--lr", "0.5", "--seed=1")
    lab.write("train.py", TRAIN + "print('done')")
    lab.write("notes", "new\n")
    lab.ferry("run", "--name=b", "--env=AMP=1", "train.py", "--lr", "0.25", "--seed=1")
    assert lab.json("code", "a", "--to", lab.folder / "whole")["missing"] == []
    lab.ferry("clean")

    table = lab.ferry("compare", "a", "b", "--metric=val_loss", "--csv=runs.csv").stdout
    rows = {name: rest for name, *rest in map(str.split, table.splitlines())}
    assert rows["name"] == ["b", "a"] and rows["--lr"] == rows["val_loss"] == ["0.25", "0.5"]
    assert rows["AMP"] == ["1", "-"] and "--seed" not in rows
    assert len(set(rows["code"])) == 2
    exported = csv.DictReader((lab.project / "runs.csv").read_text().splitlines())
    assert [row["val_loss"] for row in exported] == ["0.25", "0.5"]

    old = lab.folder / "old"
    assert lab.json("code", "a", "--to", old)["missing"] == ["weights"]
    assert (old / "train.py").read_text() == TRAIN and (old / "train.py").stat().st_mode & 0o100
    lab.ferry("code", "b", "--to", old, status=2)
    changes = lab.ferry("diff", "a", "b").stdout
    subprocess.run(["git", "apply"], input=changes, text=True, cwd=old, check=True)
    assert [(old / name).read_text()[-6:] for name in ("train.py", "notes")] == ["done')", "new\n"]
    assert "+++ b/runs.csv" in lab.ferry("diff", "b").stdout


def test_a_detached_launch_keeps_all_of_its_code(lab, gpu6):
    for number in range(300):
        lab.write(f"module{number}.py", f"number = {number}\n")
    job = lab.detach("--", "true")
    lab.ferry("wait", job)
    lab.ferry("clean")
    assert lab.json("code", job, "--to", lab.folder / "old")["missing"] == []


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("t.py --lr -1 --amp", {"program": "t.py", "--lr": "-1", "--amp": "yes"}),
        ("-m t a.b=1 +c=2 x", {"program": "-m t x", "a.b": "1", "+c": "2"}),
        ("t.py --size 3 4 --size=5", {"program": "t.py", "--size": "3 4 5"}),
    ],
)
def test_arguments_are_compared_by_name(command, expected):
    assert arguments_of(command.split()) == expected


def test_an_ended_job_is_explained_listed_entered_and_measured(lab, gpu6):
    lab.write("data/set", bytes(10**5))
    script = "head -c 300000 /dev/zero > model; kill -SEGV $$"
    done = lab.ferry("run", "--data=data", "--env=MINE=1", "--", "sh", "-c", script, status=139)
    assert "SIGSEGV, a crash in native code" in done.stderr
    shown = lab.json("show", "latest")
    assert shown["interpreter"].endswith("python3")
    assert lab.project.name in lab.ferry("ls", "--here").stdout.split()
    assert lab.json("ls", "--here", cwd=lab.write("../other/ferry.toml").parent) == []
    entered = lab.ferry("shell", "latest", input=b"wc -c <model; echo $MINE; exit 4", status=4)
    assert entered.stdout == "300000\n1\n"
    usage = lab.json("du")
    sizes = {part["name"]: part["bytes"] for part in usage["hosts"][0]["parts"]}
    assert 3 * 10**5 < sizes[shown["id"]] < 5 * 10**5 < 5 * sizes["project/data"]
    assert (
        usage["clean_removes"] == [shown["id"]] and "would remove 1 job" in lab.ferry("du").stdout
    )


def test_a_change_of_data_shows_in_compare_and_when_a_job_runs_again(lab, gpu6):
    for name, labels in (("a", "old"), ("b", "new")):
        lab.write("data/labels", labels)
        lab.write("notes", "saved again, with the same text")
        lab.ferry("run", "--name", name, "--data=data", "--", "cat", "data/labels")
    assert list(lab.json("compare", "a", "b")["inputs"]) == ["data:data"]
    again = lab.ferry("rerun", "a")
    assert again.stdout == "old" and "without your changes to data" in again.stderr
    assert "without your changes" not in lab.ferry("rerun", "b").stderr
