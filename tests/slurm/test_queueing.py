"""Getting into Slurm's queue, waiting there, and being no burden."""

import signal
import time

import pytest

from tests.bed.waiting import eventually

pytestmark = pytest.mark.heavy


def read_until(stream, text):
    said = ""
    while text not in said:
        line = stream.readline().decode()
        assert line, said
        said += line
    return said


def test_a_waiting_job_says_why_and_until_when_and_runs_the_code_as_it_was(lab, slurm):
    other = slurm.occupy()
    lab.write("train.py", "print('as submitted')")
    client = lab.start("run", "train.py")
    said = read_until(client.stderr, "expects to start it in about")
    # Which, depends on which of Slurm's two schedulers has looked last.
    assert "to come free (Resources)" in said or "are ahead of it (Priority)" in said
    shown = lab.json("show", "latest")
    assert shown["state"] == "queued" and shown["expected_start"] > shown["submitted"]
    lab.write("train.py", "print('edited')")
    slurm.run("scancel", other)
    assert client.communicate()[0] == b"as submitted\n"


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--gpus", "3"], "no partition has room for 1 node with 3 GPUs"),
        (["--gpus", "H100:1"], "no GPU as H100"),
        (["--partition", "gpu", "--time", "2h"], "partition gpu has no room for"),
        (["--memory", "9G"], "9G of memory"),
        (["--cpus", "9"], "9 CPUs"),
        (["--partition", "nope"], "Invalid partition"),
        (["--sbatch=--ntasks-per-node=20"], "Slurm will not run the job"),
        (["--sbatch=--nonsense"], "unrecognized option"),
    ],
)
def test_an_impossible_request_fails_at_once(lab, slurm, words, why):
    said = lab.ferry("run", "-d", *words, "--", "true", status=125).stderr
    assert why in said
    assert "old: 1 node with 2 v100, 8 CPUs, 7.81G of memory; up to 2d" in said
    assert lab.json("ls", "--on", "slurm:login") == lab.json("ls") == []
    assert "PENDING" not in slurm.jobs()


def test_a_dry_run_needs_no_answer_from_a_site_that_is_out_of_reach(lab, slurm):
    lab.ferry("run", "--dry-run", "--", "true")
    lab.hang_up()
    slurm.login.stop()
    assert "--partition=old" in lab.ferry("run", "--dry-run", "--gpus=V100:1", "--", "true").stdout


def test_a_refusal_that_nobody_heard_is_kept_with_the_job(lab, slurm):
    gate = lab.folder / "gate"
    slurm.wrap("sbatch", f'touch {gate}; while [ -e {gate} ]; do sleep .02; done; exec $real "$@"')
    client = lab.start("run", "-d", "--sbatch=--nonsense", "--", "true")
    eventually(gate.exists)
    client.kill()
    [job] = lab.json("ls")

    gate.unlink()

    assert "unrecognized option" in lab.until(job["id"], "failed")["reason"]
    assert lab.json("show", job["id"])["state"] == "failed"


def test_accounts_qos_and_a_named_cluster(lab):
    slurm = lab.cluster(accounting=True, settings="AccountingStorageEnforce=limits,qos")
    slurm.run("sacctmgr", "-i", "add", "qos", "short", "MaxWall=5", check=True)
    slurm.run("sacctmgr", "-i", "add", "account", "lab", check=True)
    slurm.run("sacctmgr", "-i", "add", "user", "root", "account=lab", "qos=short", check=True)
    slurm.wrap("sbatch", 'echo "lua: 12"; echo 2 hours left; exec $real "$@"')
    words = ("--account", "lab", "--qos", "short", "--sbatch=-M north")
    said = lab.ferry("run", *words, "--time", "9m", "--", "true", status=125).stderr
    assert "longer than your QOS or account allows" in said

    other = slurm.occupy()
    job = lab.detach(*words, "--time", "5m", "--", "true")
    assert lab.json("show", job)["slurm_job"] == str(int(other) + 1)
    assert slurm.jobs("%a %q %T")[-1] == "lab short PENDING"
    lab.ferry("cancel", job)
    assert all(
        "--clusters=north" in call for call in slurm.calls("squeue") + slurm.calls("scancel")
    )
    assert slurm.jobs()[-1] == "CANCELLED"


def test_a_site_that_insists_on_the_other_way_to_ask_for_gpus(lab, slurm):
    refusal = 'echo "sbatch: error: use --gpus here" >&2; exit 1'
    slurm.wrap("sbatch", f'case "$*" in *--gres*) {refusal};; esac; exec $real "$@"')
    assert lab.ferry("run", "--gpus", "2", "--", "printenv", "SLURM_GPUS").stdout == "2\n"
    assert "#SBATCH --gpus=1\n" in lab.ferry("run", "--dry-run", "--", "true").stdout


def test_waiting_jobs_cost_the_login_node_nothing_and_slurm_one_query(lab, slurm):
    slurm.occupy()
    jobs = [lab.detach("--", "true") for _ in range(6)]
    eventually(lambda: not [n for n in lab.processes().values() if n.startswith(("ferry", "py"))])
    slurm.drop_cached_queue()
    before = len(slurm.calls("squeue"))
    assert [job["state"] for job in lab.json("ls")] == ["queued"] * 6
    assert len(slurm.calls("squeue")) == before + 1

    began = time.monotonic()
    for job in jobs:
        read_until(lab.start("wait", job).stderr, "queued")
    time.sleep(6)  # the period over which the queries are counted
    assert len(slurm.calls("squeue")) - before <= 3 + (time.monotonic() - began) / 2


def test_cancel_while_pending_and_while_running(lab, slurm):
    lab.write(
        "train.py",
        """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w"), sys.exit(143)))
        print("ready"); time.sleep(99)
        """,
    )
    running, pending = (lab.detach("--gpus=V100:2", "--retries=2", "train.py") for _ in range(2))
    lab.first_line(running)
    assert [job["state"] for job in lab.json("cancel", pending, running)] == ["cancelled"] * 2
    eventually(lambda: slurm.jobs() == ["FAILED", "CANCELLED"])
    lab.ferry("wait", running, status=143)
    assert (lab.runs / running / "saved").exists()


def test_a_lost_reply_makes_no_second_job(lab):
    slurm = lab.cluster(settings="MessageTimeout=2")
    lab.ferry("run", "--", "true")
    slurm.signal_controller(signal.SIGSTOP)  # it takes the request, and answers too late
    client = lab.start("run", "--", "echo", "once")
    eventually(lambda: len(slurm.calls("sbatch")) == 2 and "does not answer" in notes(slurm))
    slurm.signal_controller(signal.SIGCONT)
    assert client.communicate()[0] == b"once\n"
    assert len(slurm.jobs()) == len(slurm.calls("sbatch")) == 2


def notes(slurm):
    return "".join(p.read_text() for p in slurm.login.root.glob("jobs/*/0/*/attempts/*/notes"))


def test_of_two_slurm_jobs_for_one_submission_one_runs(lab, slurm):
    slurm.wrap("sbatch", '$real "$@" >/dev/null; exec $real "$@"')
    assert lab.ferry("run", "--", "sh", "-c", f"echo x >>{lab.folder}/runs").returncode == 0
    eventually(lambda: not {"PENDING", "RUNNING", "COMPLETING"} & set(slurm.jobs()))
    assert len(slurm.jobs()) == 2 and (lab.folder / "runs").read_text() == "x\n"


def test_a_restarting_controller_is_waited_out(lab):
    slurm = lab.cluster(settings="MessageTimeout=2")
    gate, wait = lab.gate()
    lab.write("train.py", f"print('before')\n{wait}\nprint('after')")
    follower = lab.start("run", "--gpus=V100:2", "train.py")
    assert follower.stdout.readline() == b"before\n"
    pending = lab.detach("--gpus=V100:2", "--", "true")
    slurm.signal_controller(signal.SIGTERM)

    late = lab.detach("--", "true")
    shown = lab.json("show", pending)
    assert (shown["state"], shown["stale"]) == ("queued", True)
    gate.touch()
    assert follower.communicate()[0] == b"after\n" and follower.returncode == 0

    slurm.start_controller()
    lab.until(late, "succeeded")
    assert len(slurm.jobs()) == 3
