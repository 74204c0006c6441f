"""A job behaves as it would in the user's own folder, and names mean that project's jobs."""

import json

from tests.bed.git import commit, git


def sh(script):
    return ("--", "sh", "-c", script)


def test_an_ignored_folder_takes_the_model_and_what_stays_is_named_once(lab, gpu6):
    lab.write(".gitignore", "checkpoints/\nconfigs/local/\n*.yaml")
    lab.write("checkpoints/old.pt")
    lab.write("configs/local/default.yaml", "mine")
    said = lab.ferry("run", *sh("echo 1 > checkpoints/m.pt; test ! -e checkpoints/old.pt")).stderr
    assert "ignored, so not sent: checkpoints/, configs/local/;" in said
    assert (lab.runs / "latest/checkpoints/m.pt").exists()
    assert "ignored" not in lab.ferry("run", "--", "true").stderr
    lab.write("new.yaml")
    lab.write(".ferryignore", "!configs/local/default.yaml")
    done = lab.ferry("run", "--", "cat", "configs/local/default.yaml")
    assert done.stdout == "mine" and "not sent: new.yaml, checkpoints/;" in done.stderr


def test_a_folder_inside_an_ignored_one_exists_if_the_script_names_it(lab):
    lab.write(".gitignore", "out")
    for path in ("out/models/best/old.pt", "out/checkpoint-500/old.pt"):
        lab.write(path)
    lab.write("job.py", "import os; open(os.path.join('out', 'models/best', 'm.pt'), 'w')\n")
    lab.write("job.sh", "python3 job.py; ls out")
    assert lab.ferry("run", "job.sh").stdout == "models\n"


def test_a_dry_run_lists_what_goes_and_what_stays(lab):
    for path in ("train.py", "out/x", ".netrc"):
        lab.write(path)
    lab.write(".gitignore", "out")
    shown = lab.ferry("run", "--dry-run", "train.py").stdout
    going, staying = shown.partition("\nsent:")[2].split("not sent:")
    assert "train.py" in going and "request" not in shown
    assert staying.split() == [".netrc", "credential", "out/", "ignored"]
    assert '"plan"' in lab.ferry("run", "--dry-run", "-v", "train.py").stdout
    planned = lab.json("run", "--dry-run", "train.py")
    assert planned["files"] == [".gitignore", "ferry.toml", "train.py"] and planned["request"]


def test_nothing_of_the_home_folder_is_sent(lab, gpu6):
    for name in ("thesis.txt", "train.py"):
        (lab.home / name).write_text("'private words'")
    git(lab.home, "init")
    assert "folder of their own" in lab.ferry("run", "train.py", cwd=lab.home, status=2).stderr
    done = lab.ferry("run", "--", "ls", "-A", cwd=lab.home)
    assert done.stdout == "" and "not a project" in done.stderr
    assert not any(b"private words" in blob.read_bytes() for blob in gpu6.root.glob("store/*/*"))


def test_git_answers_as_on_the_laptop_and_never_from_above(lab, gpu6):
    git(gpu6.home, "init")
    git(gpu6.home, "commit", "--allow-empty", "--message=Dotfiles")
    lab.ferry("run", "--", "git", "rev-parse", "HEAD", status=128)
    lab.write("models/one/ferry.toml")
    lab.write("models/one/data/x")
    lab.write(".gitignore", "data/")
    head, here = commit(lab.project), lab.project / "models/one"
    ask = sh("git rev-parse HEAD --show-prefix; git status --porcelain; git diff --name-only")
    assert lab.ferry("run", "--data=data", *ask, cwd=here).stdout == f"{head}\nmodels/one/\n"
    assert sorted(path.name for path in (here / "ferry-runs/latest").iterdir()) == [".ferry"]
    lab.write("ferry.toml", "# edited, beside the project")
    assert lab.ferry("run", *ask, cwd=here).stdout.endswith("\nferry.toml\n")
    lab.ferry("rerun", "latest", cwd=here)
    record = json.loads((here / "ferry-runs/latest/.ferry/job.json").read_text())
    assert (record["commit"], record["dirty"]) == (head, True)


def test_latest_and_names_stay_within_the_project(lab):
    other = lab.folder / "other"  # with no marker, so only its jobs make it a project
    other.mkdir()
    ours = lab.detach("--name", "x", *sh("echo ours > weights"))
    lab.ferry("wait", ours)
    theirs = lab.detach("--name", "x", "--", "sleep", "300", cwd=other)
    for reference in ("latest", "x"):
        assert f"{reference} is job {ours} (sh -c" in lab.ferry("cancel", reference).stderr
        assert lab.json("show", reference, cwd=other)["id"] == theirs
    assert lab.json("show", "latest", cwd=lab.home)["id"] == theirs
    assert lab.ferry("run", "--from", "latest", "--", "cat", "weights").stdout == "ours\n"
    assert lab.json("show", theirs)["state"] == "running"
    lab.write("../third/ferry.toml")
    assert theirs in lab.ferry("logs", "x", cwd=lab.folder / "third", status=2).stderr


def test_from_never_undoes_an_edit(lab, gpu6):
    for name in ("config.json", "untouched", "deleted"):
        lab.write(name, "old")
    lab.ferry("run", *sh("printf job | tee config.json untouched created deleted model"))
    lab.write("config.json", "new")
    lab.write("created", "mine")
    (lab.project / "deleted").unlink()
    show = sh("cat config.json untouched created model; test ! -e deleted")
    done = lab.ferry("run", "--from", "latest", *show)
    assert done.stdout == "newjobminejob" and "config.json, created, deleted since" in done.stderr
    assert lab.ferry("run", "--from", "latest", *show).stdout == "newjobminejob"
    lab.ferry("clean", *(job["id"] for job in lab.json("ls")))
    assert not list(gpu6.root.glob("store/*/*"))


def test_a_file_that_a_pull_put_in_the_project_is_no_edit(lab):
    lab.write("model", "best\n")  # which the job only reproduces
    best = lab.detach(*sh("echo best > model"))
    lab.ferry("wait", best)
    lab.ferry("run", "--to", ".", *sh("echo worse > model"))
    assert lab.ferry("run", "--from", best, "--", "cat", "model").stdout == "best\n"


def test_a_sweep_leaves_a_dollar_and_its_braces_alone(lab):
    lab.ferry("sweep", "--grid", "seed=1", "--", "echo", "{seed}", "lr_${seed}")
    assert lab.ferry("logs", "latest.1").stdout == "1 lr_${seed}\n"
    said = lab.ferry("sweep", "--grid", "seed=1", "--", "echo", "${seed}", status=2).stderr
    assert "have no {seed}" in said
