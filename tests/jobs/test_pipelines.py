"""`--after`, `--from` a job that has not ended, `--resume-arg` and `--notify`."""

import pytest

from tests.bed.gpus import StandInGpus
from tests.bed.inbox import Inbox
from tests.bed.waiting import eventually

heavy = pytest.mark.heavy


def gated(lab, then):
    """The gate, and the words of a job that waits for it."""
    gate, _ = lab.gate()
    return gate, ("--", "sh", "-c", f"until [ -e {gate} ]; do sleep .02; done; {then}")


def test_a_waiting_step_holds_no_gpu_and_is_cancelled_with_the_reason(lab):
    lab.shorten_waits("pipeline-poll=0.1")
    lab.host(gpus=lab.gpus(1))
    lab.configure('default = "gpu6"')
    gate, failing = gated(lab, "exit 3")
    first = lab.detach("--gpus=0", *failing)
    second = lab.detach("--after", first, "--", "true")
    third = lab.json("sweep", "-d", "--from", second, "--grid=n=1,2", "--", "echo", "{n}")["id"]
    lab.ferry("run", "--gpus=1", "--", "true")
    gate.touch()
    said = lab.ferry("wait", second, third, status=125).stderr
    assert f"job {first}, which it waited for, failed with status 3" in said
    assert f"job {second}, which it waited for, was cancelled" in said
    for again in ("rerun", second), ("rerun", third), ("run", "-d", "--after", first, "--", "true"):
        assert "so nothing is started" in lab.ferry(*again, status=125).stderr


@heavy
def test_a_step_is_refused_after_a_cleaned_trial_that_failed_and_from_a_whole_sweep(lab, gpu6):
    lab.ferry("sweep", "--name=s", "--grid=n=1", "--", "sh", "-c", "exit {n}", status=1)
    assert "is a sweep" in lab.ferry("run", "--after=s", "--from=s", "--", "true", status=2).stderr
    lab.ferry("clean", "s")
    assert "nothing is started" in lab.ferry("run", "--after=s.1", "--", "true", status=125).stderr


@heavy
def test_a_checkpoint_pulled_into_the_project_is_no_edit(lab, gpu6):
    gate, (*shell, script) = gated(lab, "echo late > best")
    first = lab.detach(*shell, f"echo early > best; echo ready; {script}")
    eventually(lambda: "ready" in lab.ferry("logs", first).stdout)
    lab.ferry("pull", first, "--to", ".")
    second = lab.detach("--from", first, "--", "cat", "best")
    gate.touch()
    assert lab.ferry("attach", second).stdout == "late\n"


@heavy
def test_trials_inherit_from_a_step_that_clean_keeps_and_an_edit_wins(lab, gpu6):
    lab.write("config", "old ")
    gate, preparing = gated(lab, "mkdir set; printf 'rows ' > set/a; echo theirs > config")
    first = lab.detach(*preparing)
    lab.write("config", "mine ")
    script = "cat set/a config > seen; printf {n} >> seen"
    sweep = lab.json("sweep", "-d", "--from", first, "--grid=n=1,2", "--", "sh", "-c", script)["id"]
    last = lab.detach("--after", sweep, "--after", first, "--", "sleep", "300")
    gate.touch()
    assert "you changed config" in lab.ferry("attach", sweep).stderr
    assert lab.outputs(f"{sweep}/2") == ["seen"]
    assert (lab.runs / sweep / "2/seen").read_text() == "rows mine 2"
    lab.until(last, "running")
    assert lab.json("clean", "--force")["removed"] == []
    lab.ferry("rerun", f"{sweep}.1")
    assert (lab.runs / "latest/seen").read_text() == "rows mine 1"


@heavy
def test_between_targets_this_machine_waits_and_says_so(lab, gpu6):
    lab.host("gpu7")
    gate, preparing = gated(lab, "echo rows > made")
    step = ("--on", "gpu7", "--from", lab.detach(*preparing), "--", "cat", "made")
    assert "needs this computer" in lab.ferry("run", "-d", *step, status=125).stderr
    client = lab.start("run", *step)
    assert b"gpu7 cannot see the jobs on gpu6" in client.stderr.readline()
    gate.touch()
    assert client.communicate()[0] == b"rows\n"


@heavy
def test_on_slurm_a_step_outlasts_the_earlier_ones_being_submitted_anew(lab):
    slurm = lab.cluster()
    refusal = "echo Requested operation is presently disabled >&2; exit 1"
    slurm.wrap("scontrol", f'[ "$1" = requeue ] && {{ {refusal}; }}; exec $real "$@"')
    script = "[ $FERRY_ATTEMPT = 1 ] && sleep 99; sleep 3; echo 2 >f"
    first = lab.detach("--time=5s", "--retries=1", "--", "sh", "-c", script)
    second = lab.detach("--from", first, "--", "cat", "f")
    doomed = lab.detach("--after", lab.detach("--after", second, "--", "false"), "--", "true")
    eventually(lambda: not {"PENDING", "RUNNING"} & set(slurm.jobs()), 90)
    assert lab.ferry("logs", second).stdout == "2\n"
    assert "which it waited for, failed" in lab.json("show", doomed)["reason"]


def test_resuming_adds_arguments_and_what_a_retry_replaces_can_be_fetched(lab, gpu6):
    script = 'echo "$@"; echo $FERRY_ATTEMPT | tee model >>log; echo same >same; [ $# -gt 1 ]'
    lab.write("train.sh", script)
    done = lab.ferry("run", "--retries=1", "--resume-arg=--resume", "train.sh", status=1)
    assert done.stdout == "\n--resume\n" and "attempt 2 replaced 1 file" in done.stderr
    assert lab.json("pull", "latest", "--attempt=1")["files"] == ["model"]
    assert (lab.runs / "latest/attempt-1/model").read_text() == "1\n"
    lab.write("train.sh", "edited")
    done = lab.ferry("resume", "latest", "--", "--epochs=9")
    assert done.stdout == "--epochs=9 --resume\n" and "your changes to train.sh" in done.stderr


def test_resume_arguments_that_a_shell_would_drop_are_refused(lab):
    done = lab.ferry("run", "--on=local", "--resume-arg=-r", "--", "sh", "-c", "true", status=2)
    assert '"$@"' in done.stderr


def test_a_failure_is_told_with_its_cause_and_the_address_stays_secret(lab, gpu6):
    with Inbox(lab) as inbox:
        script = "env; echo KeyError: 7 >&2; exit 1"
        done = lab.ferry("run", "-v", "--notify", inbox.url, "--", "sh", "-c", script, status=1)
        [post] = inbox.posts
        refused = lab.ferry("run", "--notify", f"{inbox.url}/gone", "--", "true")
        moved = lab.ferry("run", "--notify", f"{inbox.url}/moved", "--", "true")
    assert "301" in moved.stderr
    assert post["text"] == post["content"] and post["text"].endswith("\nKeyError: 7")
    assert "failed with status 1" in post["title"]
    assert "404" in refused.stderr and "not sent" in lab.ferry("show", "latest").stdout
    kept = (path for top in (gpu6.root / "jobs", lab.runs) for path in top.rglob("*"))
    assert not any(b"secret-topic" in path.read_bytes() for path in kept if path.is_file())
    assert "secret-topic" not in done.stdout + done.stderr + refused.stderr
    lab.write("ferry.toml", f'notify = "{inbox.url}"')
    assert "not a project" in lab.ferry("run", "--", "true", status=2).stderr


@heavy
def test_a_stall_is_told_and_a_sweep_once_with_its_best_trial(lab, gpu6):
    with Inbox(lab) as inbox:
        told = ("--notify", inbox.url, "--", "sh", "-c")
        lab.ferry("run", "--stall-limit=2s", *told, "sleep 99", status=None)
        script = "printf '{\"loss\": %s}' $0 > metrics.json"
        lab.ferry("sweep", "--grid=n=3,1,2", "--metric=loss", *told, script, "{n}")
        stall, _, sweep = inbox.posts
    assert stall["state"] == "stalled" and "no output or work" in stall["text"]
    assert "3 succeeded; the best loss is 1" in sweep["text"] and "(n=1)" in sweep["text"]


@heavy
def test_the_nodes_of_a_distributed_step_wait_for_longer_than_for_a_launch(lab):
    lab.shorten_waits("first-call=3")
    lab.host("a"), lab.host("b")
    sweep = lab.json("sweep", "-d", "--on=b", "--gpus=0", "--grid=s=8", "--", "sleep", "{s}")
    first = f"{sweep['id']}.1"
    two = ("--on=a,b", "--gpus=0", "--nodes=2", "--launcher=none")
    step = lab.detach(*two, "--after", first, "--", "echo", "here")
    assert lab.ferry("attach", step).stdout.count("here") == 2


@heavy
def test_this_machine_waits_if_the_earlier_steps_host_cannot_lead_a_distributed_one(lab):
    for name in "ab":
        lab.host(name, gpus=StandInGpus(lab.folder / f"gpus-{name}", 1))
    lab.host("cpu")
    gate, preparing = gated(lab, "echo rows > made")
    first = lab.detach("--on=cpu", *preparing)
    two = ("--on=a,b,cpu", "--gpus=1", "--nodes=2", "--launcher=none")
    client = lab.start("run", *two, "--from", first, "--", "cat", "made")
    assert any(b"no worker can run on cpu" in line for line in client.stderr)
    gate.touch()
    assert client.communicate()[0].count(b"rows") == 2
