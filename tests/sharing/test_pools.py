"""`--on a,b,c`"""

import os
import signal

import pytest

from gpuferry import backends
from gpuferry.core.system.errors import NoSuchJob
from gpuferry.plan.config import Target
from tests.bed.gpus import StandInGpus
from tests.bed.waiting import eventually

pytestmark = pytest.mark.heavy

HOLD = ("--", "sleep", "300")


@pytest.fixture
def pool(lab):
    """Two hosts with a GPU each, which are the default target."""
    gpus = {name: StandInGpus(lab.folder / f"gpus-{name}", 1) for name in "ab"}
    for name, own in gpus.items():
        own.host = lab.host(name, gpus=own)
    lab.configure('default = "lab"\n[targets.lab]\non = ["a", "b"]\n[targets.b]\nenv = { B = 1 }')
    return gpus


def hold(lab, host):
    return lab.until(lab.detach("--on", host, *HOLD), "running")["id"]


def went_to(lab, *words):
    return lab.json("show", lab.detach(*words))["target"]


def test_a_host_that_fits_is_taken_and_the_others_are_named(lab, pool):
    pool["b"][0].name = "NVIDIA H100"
    pool["b"].publish()
    lab.host("down").stop()
    lab.host("cpu1")
    done = lab.ferry("run", "--on", "down,cpu1,lab", "--gpus", "H100:1", "--", "printenv", "B")
    assert done.stdout == "1\n"
    assert "skipping down: cannot reach" in done.stderr and "skipping a:" in done.stderr
    said = lab.ferry("run", "--gpus", "2", "--", "true", status=125).stderr
    assert "a cannot give 2" in said and "b cannot give 2" in said
    assert went_to(lab, "--on", "cpu1,a", "--", "true") == "a"
    lab.ferry("run", "--on", "cpu1,down", "--", "true", status=125)


def test_the_driver_has_to_suit_the_stack(lab, pool):
    pool["a"].driver = "470.82.01"
    pool["a"].publish()
    lab.write("train.py", "import tensorflow")
    planned = lab.json("run", "--dry-run", "--with", "tensorflow==2.18.1", "train.py")
    assert planned["target"] == "b"


def test_a_host_with_the_data_or_the_environment_is_preferred(lab, pool):
    lab.index.add("tiny", "1.0")
    lab.write("data/x", "x")
    for words in (("--data", "data"), ("--with", "tiny")):
        lab.ferry("run", "--on", "b", *words, "--", "true")
        lab.ferry("run", *words, "--", "true")
        assert lab.json("show", "latest")["target"] == "b"


def test_detached_jobs_join_the_shortest_queue(lab, pool):
    assert [went_to(lab, *HOLD) for _ in range(6)] == ["a", "b"] * 3
    assert len(lab.json("ls", "--on", "lab")) == 6


def test_a_host_that_is_busy_outside_ferry_is_left_for_last(lab, pool):
    pool["a"][0].processes = [(os.getpid(), "C", 300)]
    pool["a"].publish()
    assert [went_to(lab, *HOLD) for _ in range(2)] == ["b", "b"]


def test_an_attached_job_goes_to_whichever_frees_first_as_it_was_submitted(lab, pool):
    _, on_b = hold(lab, "a"), hold(lab, "b")
    lab.write("train.py", "open('model', 'w').write(input())")
    client = lab.start("run", "train.py", stdin=-1)
    eventually(lambda: lab.json("ls")[0]["state"] == "queued")
    first_id = lab.json("ls")[0]["id"]
    lab.write("train.py", "print('edited')")
    lab.ferry("cancel", on_b)

    assert b"b has come free first" in client.communicate(b"piped\n")[1] and client.returncode == 0
    assert (lab.runs / "latest" / "model").read_text() == "piped"
    jobs = lab.json("ls", "--on", "lab")
    assert [job["target"] for job in jobs] == ["b", "b", "a"] and len(lab.json("ls")) == 3
    assert lab.json("show", first_id)["id"] == jobs[0]["id"] != first_id


@pytest.mark.parametrize(
    ("key", "state"), [(signal.SIGKILL, "succeeded"), (signal.SIGINT, "cancelled")]
)
def test_a_waiting_job_outlives_its_client_but_not_ctrl_c(lab, pool, key, state):
    on_a, _ = hold(lab, "a"), hold(lab, "b")
    client = lab.start("run", "--name", "mine", "--", "true")
    while b"waiting for 1 GPU" not in (line := client.stderr.readline()):
        assert line
    client.send_signal(key)
    client.wait()
    lab.ferry("cancel", on_a)
    lab.until("mine", state)


# The command line, killed just before or after one of the steps of a move.
CUT_OFF = """
import os, sys
from gpuferry import cli
from gpuferry.jobs import index, migration
from gpuferry.jobs.submit import pools
owner, step, when = globals()[sys.argv.pop(1)], sys.argv.pop(1), sys.argv.pop(1)
whole, move = getattr(owner, step), pools.move
def fatal_move(*given):
    setattr(owner, step, lambda *given: (when == "after" and whole(*given), os._exit(9)))
    move(*given)
pools.move = fatal_move
cli.main()
"""
CUTS = {
    "migration hold before": "a",
    "migration hold after": "a",
    "index update before": "b",  # the second host has the job, and the client never hears of it
    "migration settle before": "b",
}


@pytest.mark.parametrize(("cut", "runs_on"), CUTS.items())
def test_a_move_that_is_cut_off_runs_the_job_exactly_once(lab, pool, cut, runs_on):
    on_a, on_b = hold(lab, "a"), hold(lab, "b")
    witness = lab.folder / "witness"
    job = ("run", "--name", "mine", "--", "sh", "-c", f"echo ran >> {witness}")
    client = lab.python("-c", CUT_OFF, *cut.split(), *job, start=True)
    assert any(b"waiting for 1 GPU" in line for line in client.stderr)
    lab.ferry("cancel", on_b)
    assert client.wait() == 9
    lab.hang_up()
    lab.ferry("cancel", on_a)
    lab.ferry("run", "--on", "a", "--", "true")  # so the first host has had its chance to start it

    assert lab.json("wait", "mine")[0]["target"] == runs_on
    assert [job["name"] for job in lab.json("ls", "--on", "lab")].count("mine") == 1
    assert witness.read_text() == "ran\n"


def test_a_host_that_has_denied_a_move_refuses_the_job_when_it_comes_late(lab, pool, monkeypatch):
    request = lab.json("run", "--on", "b", "--dry-run", "--", "true")["request"]
    lab.ferry("run", "--on", "b", "--", "true")  # which brings its files
    for name, value in lab.env.items():
        monkeypatch.setenv(name, value)
    with backends.connect(Target("b", "b")) as backend:
        assert backend.agent.host.has_arrived(lab.json("show", "latest")["id"])
        assert not backend.agent.host.has_arrived(request["plan"]["id"])
        with pytest.raises(NoSuchJob):
            backend.submit(request, {}, lambda channel: channel.send({"unasked": []}))


def test_a_client_that_looks_away_from_the_queue_misses_no_attempts_output(lab, pool):
    holders = hold(lab, "a"), hold(lab, "b")
    client = lab.start("run", "--retries=1", "--", "sh", "-c", "echo $FERRY_ATTEMPT; false")
    while b"waiting for 1 GPU" not in client.stderr.readline():
        pass
    client.send_signal(signal.SIGSTOP)
    [waiting] = [job["id"] for job in lab.json("ls") if job["state"] == "queued"]
    lab.ferry("cancel", *holders)
    lab.until(waiting, "failed")
    client.send_signal(signal.SIGCONT)
    stdout, stderr = client.communicate()
    assert stdout == b"1\n2\n" and stderr.count(b"starting attempt 2") == 1


def test_an_option_typed_at_its_default_wins_over_a_hosts_entry(lab, pool):
    hosts = "".join(f"[targets.{name}]\nretries = 2\nwarm = true\n" for name in "ab")
    lab.configure(f'default = "a,b"\n{hosts}')
    for typed, expected in [((), (2, True)), (("--retries", "0", "--no-warm"), (0, False))]:
        plan = lab.json("run", "--dry-run", *typed, "--", "true")["request"]["plan"]
        assert (plan["retries"], plan["warm"]) == expected
