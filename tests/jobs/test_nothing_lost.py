"""Whatever a job made can be had afterwards, and no command destroys the last whole copy."""

import json
import os
import shutil

import pytest

from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import State
from gpuferry.jobs import ending
from tests.bed.disks import SmallDisk
from tests.bed.waiting import contents, eventually

SLOW_SAVE = """
import os, signal, time
def save(*_):
    with open("model", "wb", 0) as file:
        file.write(b"ha")
        print("saving")
        {wait}
        file.write(b"lf and half")
    raise SystemExit(143)
signal.signal(signal.SIGTERM, save)
print("training")
time.sleep(300)
"""


def sh(script):
    return ("--", "sh", "-c", script)


def damage(file):
    """As a failing disk would: the size and the time stay."""
    before = file.stat()
    file.write_bytes(b"?" * before.st_size)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("second_host", ["gpu6", "gpu4"])
def test_what_is_written_beside_the_project_is_an_output(lab, gpu6, second_host):
    lab.host("gpu4")
    lab.write(
        "job.sh", "mkdir -p ../runs ../build; echo x | tee -a ../runs/model ../build/b ../../up"
    )
    job = lab.detach("job.sh")
    lab.ferry("wait", "--no-pull", job)
    assert lab.json("clean")["removed"] == []
    beside = ["build/b", "ferry-parent/up", "runs/model"]
    assert lab.json("pull", job)["files"] == [f"ferry-parent/{path}" for path in beside]
    read = sh("cat ../runs/model ../../up")
    assert lab.ferry("run", "--on", second_host, "--from", job, *read).stdout == "x\nx\n"
    lab.ferry("resume", job, "--on", second_host)
    assert (lab.runs / "latest/ferry-parent/runs/model").read_text() == "x\nx\n"


def test_a_folder_beside_the_project_that_the_script_names_exists_and_is_said(lab):
    lab.write("../runs/old.pt")
    lab.write("../private/notes")
    lab.write("job.py", "import os; open('../runs/new.pt', 'w'); print(*sorted(os.listdir('..')))")
    done = lab.ferry("run", "job.py")
    assert done.stdout == "project runs\n" and "so not sent: ../runs/;" in done.stderr
    assert lab.outputs("latest/ferry-parent/runs") == ["new.pt"]
    lab.write("ferry-parent/runs/old.pt", "copy")
    done = lab.ferry("run", "--", "cat", "../runs/old.pt")
    assert done.stdout == "copy" and "gets the project's ferry-parent/runs/old.pt" in done.stderr


def test_a_job_without_outputs_names_what_it_wrote_elsewhere(lab, gpu6):
    scratch = lab.write("../scratch/older").parent.resolve()
    home = "__import__('pathlib').Path.home()"
    lab.write("job.py", f"({home} / 'm.pt').touch(); open(f'{scratch}/run-{{1}}', 'w')")
    written = [f"{gpu6.home}/m.pt", f"{scratch}/run-1"]
    assert f"written {', '.join(written)} on gpu6" in lab.ferry("run", "job.py").stderr
    assert lab.json("show", "latest")["wrote_elsewhere"] == written


@pytest.mark.parametrize(("run_s", "is_said"), [(2, False), (3600, True)])
def test_having_no_outputs_is_said_after_a_long_run(run_s, is_said):
    report = JobReport("j", State.SUCCEEDED, command=["train.py"], started=10, ended=10 + run_s)
    assert bool(ending.remark_on_outputs(report, has_any=False)) == is_said


def test_files_written_elsewhere_are_named_also_for_a_job_that_had_no_host():
    report = JobReport("j", State.CANCELLED, wrote_elsewhere=["/scratch/model"])
    assert "/scratch/model on its host" in ending.remark_on_outputs(report, has_any=False)


def test_a_job_has_its_grace_to_save(lab, gpu6):
    gate, wait = lab.gate()
    lab.write("job.py", SLOW_SAVE.format(wait=wait))
    assert lab.json("run", "--dry-run", "job.py")["request"]["plan"]["grace_s"] == 60
    client = lab.start("run", "--time", "2s", "job.py")
    assert [client.stdout.readline() for _ in range(2)] == [b"training\n", b"saving\n"]
    gate.touch()
    assert b"open for writing" not in client.communicate()[1]
    assert (lab.runs / "latest/model").read_text() == "half and half"


def test_a_save_that_is_cut_off_never_replaces_a_whole_one(lab, gpu6):
    lab.write("job.py", SLOW_SAVE.format(wait="time.sleep(300)"))
    model = lab.write("model", "good")
    lab.first_line(job := lab.detach("--grace", "0.5s", "--to", ".", "job.py"))
    assert "killed with model open for writing" in lab.ferry("cancel", job).stderr
    assert "kept your model" in lab.ferry("wait", job, status=137).stderr
    assert (model.read_text(), (lab.runs / f"{job}-unfinished/model").read_text()) == ("good", "ha")
    assert lab.ferry("run", "--from", job, "--", "cat", "model").stdout == "good"
    assert "killed with model open" in lab.ferry("resume", "--dry-run", job).stderr


def test_a_job_that_term_kills_outright_has_its_open_files_named(lab):
    lab.first_line(job := lab.detach(*sh("exec 3> ../model; touch closed; echo up; sleep 300")))
    assert lab.json("cancel", job)[0]["cut_short"] == ["ferry-parent/model"]


def test_a_pull_keeps_each_file_that_it_replaces(lab):
    model = lab.write("model", "the user's")
    first = lab.detach("--to", ".", *sh("printf first > model"))
    lab.ferry("wait", first)
    second = lab.detach("--to", ".", *sh("printf second > model"))
    assert "replaced model; the old one is" in lab.ferry("wait", second).stderr
    kept = [(lab.runs / f"{job}-replaced/model").read_text() for job in (first, second)]
    assert [*kept, model.read_text()] == ["the user's", "first", "second"]
    assert len(lab.json("clean")["removed"]) == 2


def test_a_failed_jobs_last_save_does_not_destroy_the_one_before(lab):
    gate, _ = lab.gate()
    script = (
        f"printf whole > m; echo; until test -e {gate}; do sleep .05; done; printf wh > m; exit 1"
    )
    lab.first_line(job := lab.detach(*sh(script)))
    lab.ferry("pull", job)
    gate.touch()
    lab.ferry("wait", job, status=1)
    assert (lab.runs / f"{job}-replaced/m").read_text() == "whole"


@pytest.mark.parametrize("mishap", [damage, os.unlink])
def test_pull_repairs_a_copy_and_clean_waits_for_that(lab, gpu6, mishap):
    lab.ferry("run", *sh("printf weights > model"))
    mishap(model := lab.runs / "latest/model")
    [kept] = lab.json("clean")["kept"]
    assert f"your copy of model has changed or gone; ferry pull {kept['id']}" in kept["reason"]
    lab.ferry("pull", kept["id"])
    assert model.read_text() == "weights" and lab.json("clean")["removed"] == [kept["id"]]


def test_a_rewrite_with_the_same_size_and_time_is_an_output(lab):
    gate, _ = lab.gate()
    lab.write("weights", "1111")
    rewrite = "touch -r weights time; printf {} > weights; touch -r time weights; rm time".format
    wait = f"echo; until test -e {gate}; do sleep .05; done"
    lab.first_line(job := lab.detach(*sh(f"{rewrite(2222)}; {wait}; {rewrite(3333)}")))
    assert lab.json("pull", job)["files"] == ["weights"]
    gate.touch()
    lab.ferry("wait", "--no-pull", job)
    assert lab.json("clean")["removed"] == []
    lab.ferry("pull", job)
    assert (lab.runs / job / "weights").read_text() == "3333"


def test_a_job_that_cloned_a_repository_passes_it_on_and_can_be_cleaned(lab):
    assert "warning" not in lab.ferry("run", *sh("git init -q lib; touch lib/code")).stderr
    lab.ferry("run", "--from", "latest", "--", "test", "-e", "lib/.git/HEAD")
    assert len(lab.json("clean")["removed"]) == 2


def test_the_limit_on_a_sweeps_pull_is_one_budget(lab):
    limit = (
        "import gpuferry.jobs.outputs.pull as p, gpuferry.cli as c\n"
        "p.AUTOMATIC_LIMIT_BYTES = 100; c.main()"
    )
    lab.python("-c", limit, "sweep", "--grid", "n=70,1,2,90", *sh("head -c {n} /dev/zero > out"))
    assert [lab.outputs(f"latest/{trial}") for trial in "1234"] == [["out"], ["out"], ["out"], []]


def test_the_record_outlives_the_job_and_its_host(lab, gpu6):
    lab.index.add("tiny", "1.0")
    lab.write("job.py", "import sys; print('score 0.9'); print('late', file=sys.stderr); import x")
    lab.until(cleaned := lab.detach("--with", "tiny", "job.py"), "failed")
    before = lab.json("show", cleaned)
    assert lab.json("clean", cleaned)["removed"] == [cleaned]
    assert json.loads((lab.runs / cleaned / ".ferry/job.json").read_text()) == before
    assert before["packages"] == ["tiny==1.0"] and "module x" in before["reason"]
    lab.ferry("run", "--no-pull", "--name", "stranded", "--", "echo", "other")
    lab.hang_up()
    gpu6.stop()

    logs = lab.ferry("logs", cleaned)
    assert logs.stdout == "score 0.9\n" and logs.stderr.startswith("late\n")
    assert lab.json("show", cleaned) == {**before, "cleaned": True}
    assert lab.ferry("logs", "stranded").stdout == "other\n"
    assert [len(lab.json("ls", *how)) for how in ((), ("--all",))] == [1, 2]
    assert "failed with status 1" in lab.ferry("wait", cleaned, status=1).stderr
    assert lab.ferry("attach", cleaned, status=1).stdout == logs.stdout
    assert "has been cleaned" in lab.ferry("rerun", cleaned, status=125).stderr
    shutil.rmtree(lab.runs)
    assert "its logs are gone" in lab.ferry("logs", cleaned, status=125).stderr


def test_a_cleaned_sweep_keeps_its_trials_logs_and_ranking(lab):
    lab.write("job.sh", 'echo "$1"; echo "{\\"loss\\": $1}" > metrics.json')
    lab.ferry("sweep", "--grid", "x=2,1", "--name", "s", "job.sh", "{x}")
    assert lab.json("clean")["removed"]
    assert lab.ferry("logs", "s").stdout == "[trial 1] 2\n[trial 2] 1\n"
    assert lab.ferry("logs", "s.2").stdout == "1\n"
    assert lab.json("show", "s.2")["parameters"] == {"x": "1"}
    results = lab.json("show", "s", "--metric", "loss")["results"]
    assert [trial["metrics"]["loss"] for trial in results] == [1, 2]


def test_a_job_whose_record_cannot_be_saved_is_kept(lab):
    lab.until(job := lab.detach("--", "echo", "score"), "succeeded")
    lab.runs.write_text("a file in the way")
    assert "could not save the logs" in lab.json("clean")["kept"][0]["reason"]
    assert lab.json("clean", "--force")["removed"] == [job]


def test_cleaning_one_job_takes_the_content_that_only_it_used(lab, gpu6):
    lab.write("shared.txt", "SHARED")
    lab.ferry("run", "--", "true")
    for path in ("token.txt", "set/rows", *(f"many/{n}" for n in range(100))):
        lab.write(path, f"MISTAKE {path}")
    lab.ferry("run", "--data", "set", "--", "true")
    eventually(lambda: list(gpu6.root.glob("spares/[!.]*")))
    assert "the data set set" in lab.ferry("clean", "latest").stdout
    left = b"".join(map(contents, gpu6.root.rglob("*")))
    assert b"MISTAKE" not in left and b"SHARED" in left


def test_clean_and_its_dry_run_name_all_that_goes(lab, gpu6):
    lab.index.add("tiny", "1.0")
    job = lab.detach("--with", "tiny", "--cache", "downloads", *sh("echo 1 > downloads/x"))
    lab.ferry("wait", job)
    planned = lab.ferry("clean", "--dry-run", "--force").stdout
    for part in (job, "1 package, including tiny==1.0", "--cache folders downloads", "downloaded"):
        assert part in planned
    assert lab.ferry("clean", "--force").stdout.splitlines()[1:] == planned.splitlines()[1:]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_of_two_jobs_with_one_destination_the_later_output_ends_up_there(lab, gpu6, order):
    first = lab.detach("--to=.", "--no-pull", *sh("echo first > model"))
    jobs = [first, lab.detach("--to=.", "--no-pull", "--after", first, *sh("echo second > model"))]
    lab.until(jobs[1], "succeeded")
    for place in order:
        lab.ferry("pull", jobs[place])
    assert (lab.project / "model").read_text() == "second\n"
    assert [path.read_text() for path in lab.runs.glob("*/model")][:1] == ["first\n"]


@pytest.mark.parametrize("has_own_file", [False, True])
def test_a_pulled_folder_gives_way_to_a_file_unless_the_user_has_added_to_it(
    lab, gpu6, has_own_file
):
    gate = lab.folder / "gate"
    replace = f"until [ -e {gate} ]; do sleep 0.05; done; rm -r out; echo file > out"
    job = lab.detach("--to=.", *sh(f"mkdir out; echo in > out/inner; echo up; {replace}"))
    lab.first_line(job)
    lab.ferry("pull", job)
    if has_own_file:
        lab.write("out/mine")
    gate.touch()
    lab.ferry("wait", job)
    here, kept = lab.project, lab.runs / (job if has_own_file else f"{job}-replaced")
    with_folder, with_file = (here, kept) if has_own_file else (kept, here)
    assert (with_folder / "out/inner").read_text() == "in\n"
    assert (with_file / "out").read_text() == "file\n"


def test_a_glob_that_matches_nothing_is_named_beside_one_that_does(lab, gpu6):
    lab.ferry("run", "--no-pull", *sh("touch model.pt"))
    assert "matches typo*\n" in lab.ferry("pull", "latest", "*.pt", "typo*", "!x").stderr
    assert lab.outputs() == ["model.pt"]


@pytest.mark.heavy
def test_names_that_differ_only_in_case_never_replace_each_other(lab):
    script = "mkdir A a; for name in T t A/f a/f a/g; do echo $name > $name; done"
    job = lab.detach(*sh(script))
    with SmallDisk(lab.runs, 8, "exfat-fuse"):
        lab.ferry("wait", job)
        for _ in range(2):
            pulled = json.loads(lab.ferry("pull", "--json", job, status=125).stdout)
            assert len(pulled["skipped"]) == 2 and "a/g" in pulled["files"]
            assert all((lab.runs / job / p).read_text() == f"{p}\n" for p in pulled["files"])
        assert lab.json("clean")["removed"] == []
        assert len(lab.json("pull", job, "--to", lab.folder / "other")["files"]) == 5
        lab.ferry("shell", job, input=b"rm T A/f")
        assert lab.json("pull", job)["files"] == ["a/f", "a/g", "t"]
        assert (lab.runs / job / "t").read_text() == "t\n"
