"""`ferry run`, from the command line to the outputs."""

import json
import os
import re
import stat

import pytest

from gpuferry.cli.app import run_command
from tests.bed.waiting import contents, eventually

ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"


@pytest.mark.parametrize("target", ["local", "gpu6"])
def test_streams_status_and_outputs(lab, target):
    if target != "local":
        lab.host(target)
    lab.write(
        "train.py",
        """
        import sys
        sys.stdout.buffer.write(b"out\\r\\xff\\n")
        print("err", file=sys.stderr)
        open("model.bin", "w").write("weights")
        sys.exit(3)
        """,
    )
    done = lab.ferry("run", "--on", target, "train.py", status=3)
    assert done.stdout == "out\r\udcff\n"
    assert "\nerr\n" in done.stderr
    assert done.stderr.count("runs on the CPU") == 1
    assert lab.outputs() == ["model.bin"]
    assert (lab.runs / "latest" / "model.bin").read_text() == "weights"
    assert (lab.runs / ".gitignore").read_text() == "*\n"
    job = lab.json("show", "latest")
    assert (job["state"], job["exit_code"], job["hosts"]) == ("failed", 3, [target])
    assert job["submitted"] <= job["started"] <= job["ended"]
    eventually(lambda: set(lab.processes().values()) <= {"ssh", "ferry-standby"})


def test_quiet_leaves_only_the_jobs_words(lab, gpu6):
    done = lab.ferry("run", "-q", "--", "sh", "-c", "printf a; printf b >&2; touch c")
    assert (done.stdout, done.stderr) == ("a", "b")


@pytest.mark.parametrize(
    "what", [["echo.py"], ["-m", "echo"], ["--", "python", "echo.py"], ["e.sh"]]
)
def test_arguments_arrive_byte_for_byte(lab, gpu6, what):
    lab.write("echo.py", ECHO)
    lab.write("e.sh", 'python3 echo.py "$@"')
    arguments = ["--on", "{'depth': 3}", "", "--", "-h", "a b\n$HOME `id` \\ !x *", "é\udcff", "-d"]
    assert json.loads(lab.ferry("run", *what, *arguments).stdout) == arguments


def test_the_job_starts_in_the_users_folder(lab, gpu6):
    lab.write("settings.txt", "top")
    lab.write("my exp/go.py", "print(open('../settings.txt').read()); open('out', 'w')")
    assert lab.ferry("run", "go.py", cwd=lab.project / "my exp").stdout == "top\n"
    assert (lab.runs / "latest" / "my exp" / "out").exists()


def test_a_shell_script_saved_on_windows_runs(lab, gpu6):
    lab.write("go.sh", b'\xef\xbb\xbf#!/bin/sh -e\r\nx=1\r\necho "[$x]"\r\nfalse\r\necho no\r\n')
    assert lab.ferry("run", "go.sh", status=1).stdout == "[1]\n"
    assert lab.outputs() == []


def test_writing_to_dev_stderr_does_not_truncate_the_log(lab, gpu6):
    job = lab.detach("--", "sh", "-c", "echo one >&2; echo two > /dev/stderr")
    lab.ferry("wait", job)
    assert lab.ferry("logs", job).stderr == "one\ntwo\n"


def test_variables_and_setup(lab, gpu6):
    names = "A B FERRY_JOB FERRY_ATTEMPT FERRY_ROLE FERRY_INDEX"
    lab.write("env.py", f"import os; print(*(os.environ[n] for n in '{names}'.split()))")
    out = lab.ferry("run", "--env", "A=x=y", "--setup", "export B=$A! # note", "env.py").stdout
    assert out == f"x=y x=y! {lab.json('show', 'latest')['id']} 1 worker 0\n"
    assert lab.ferry("run", "--setup", "(exit 7)", "env.py", status=7).stdout == ""


def test_exit_statuses(lab, gpu6):
    lab.ferry("run", "--", "sh", "-c", "kill -SEGV $$", status=139)
    assert "no-such-program" in lab.ferry("run", "--", "no-such-program", status=127).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "nothing to run"),
        (["trian.py"], 2, "try: train.py"),
        (["python", "train.py"], 2, "try: -- before python"),
        (["--time", "30", "train.py"], 2, "30s or 30m"),
        (["--gpus", "many", "train.py"], 2, "MODEL:N"),
        (["--secret", "UNSET", "train.py"], 2, "no such variable"),
        (["--data", "absent", "train.py"], 2, "there is no"),
        (["--data", "../elsewhere", "train.py"], 2, "not a path inside the project"),
        (["--frobnicate", "train.py"], 2, "No such option"),
        (["--gpus", "1", "train.py"], 125, "has no NVIDIA GPU"),
        (["--partition", "gpu", "train.py"], 125, "is for a scheduler"),
        (["--link", "d=/no/such/place", "train.py"], 125, "has no /no/such/place"),
        (["--python", "/no/python", "train.py"], 125, "has no Python at /no/python"),
    ],
)
def test_bad_requests_are_refused_in_words(lab, arguments, status, words):
    lab.write("train.py", "print('ran')")
    done = lab.ferry("run", *arguments, status=status)
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert done.stdout == ""


@pytest.mark.first_contact
def test_a_dry_run_shows_the_request_and_starts_nothing(lab, gpu6):
    lab.write("train.py", "import sklearn")
    arguments = ("--dry-run", "--secret", "TOKEN", "--time", "90m", "train.py")
    shown = lab.json("run", *arguments, env={"TOKEN": "hunter2hunter2"})
    assert shown["packages"] == ["scikit-learn"]
    assert shown["request"]["plan"]["time_limit_s"] == 5400
    assert "hunter2" not in json.dumps(shown)
    assert lab.json("ls") == []
    assert os.listdir(gpu6.root) == ["agents"]


def test_a_dry_run_works_with_the_target_out_of_reach(lab, gpu6):
    gpu6.stop()
    lab.write("train.py", "import numpy")
    done = lab.ferry("run", "--dry-run", "train.py")
    assert "numpy (from the imports)" in done.stdout
    assert "cannot reach gpu6" in done.stderr


def test_secrets_are_in_no_record_and_no_process_list(lab, gpu6):
    gate, wait = lab.gate()
    lab.write("keys.txt", b"\xef\xbb\xbf# mine\r\nexport KEY='swordfish 42'\r\n")
    lab.write("job.py", f"import os\nprint(len(os.environ['KEY'] + os.environ['TOKEN']))\n{wait}")
    arguments = ("-v", "--secret", "TOKEN", "--env-file", "keys.txt", "--setup", "true", "job.py")
    job = lab.detach(*arguments, env={"TOKEN": "hunter2hunter2"})
    assert lab.first_line(job) == "26"

    def leaks():
        places = [*gpu6.home.rglob("*"), *lab.home.rglob("*")]
        places += [lab.folder.joinpath(f"/proc/{pid}/cmdline") for pid in lab.processes()]
        return [path for path in places if re.search(b"hunter2|swordfish", contents(path))]

    [private] = leaks()
    assert (private.name, stat.S_IMODE(private.stat().st_mode)) == ("secrets.json", 0o600)
    gate.touch()
    lab.ferry("wait", job)
    assert leaks() == []


@pytest.mark.first_contact
def test_job_folders_are_private_even_under_an_open_root(lab):
    host = lab.host(login='umask 0 && eval "$SSH_ORIGINAL_COMMAND"')
    host.root.mkdir(0o755)
    lab.ferry("run", "--on", "gpu6", "--cache", "c", "--", "true")
    folders = [*host.root.iterdir(), *host.root.glob("jobs/*"), *host.root.glob("jobs/*/0")]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o700}


def test_completion_knows_commands_jobs_and_targets(lab):
    lab.configure("[targets.bigbox]")
    lab.ferry("run", "--name", "baseline", "--", "true")

    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        out = lab.ferry(env={"_FERRY_COMPLETE": "bash_complete", **words}).stdout
        return [row.partition(",")[2] for row in out.split()]

    assert complete("ferry resu") == ["resume"]
    assert complete("ferry logs basel") == ["baseline"]
    assert complete("ferry run --on bi") == ["bigbox"]
    assert "_FERRY_COMPLETE" in lab.ferry("completion", "zsh").stdout


def test_help_lists_commands_and_options_under_headings(capsys):
    assert run_command(["--help"]) == run_command(["run", "--help"]) == 0
    shown = capsys.readouterr().out
    assert "\nStarting jobs:\n  run " in shown
    assert "\nGPUs:\n  --gpus " in shown
