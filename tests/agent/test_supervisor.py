"""A job outlives everything but its host, and stops whole when it is told to."""

import os
import signal

import pytest

from tests.bed.waiting import eventually, is_running

# A child that ignores TERM, leaves the session, clears its environment and loses its parent.
STUBBORN = """
import os, signal, subprocess, time
escapee = "trap '' TERM; echo $$ > escapee; exec sleep 300"
subprocess.run(["setsid", "-f", "env", "-i", "sh", "-c", escapee])
while not os.path.exists("escapee") or not open("escapee").read(): time.sleep(.01)
def save(*_):
    open("checkpoint", "w").write("saved")
    raise SystemExit(143)
signal.signal(signal.SIGTERM, save)
print(open("escapee").read().strip())
time.sleep(300)
"""


def test_a_cut_link_loses_and_repeats_no_byte(lab):
    relay = lab.host(relay={}).relay
    gate, _ = lab.gate()
    lab.write(
        "job.py",
        f"""
        import itertools, os, sys, time
        for n in itertools.count():
            print(n, "x" * 500); print(-n, file=sys.stderr); time.sleep(.005)
            if os.path.exists("{gate}"): break
        open("count", "w").write(str(n + 1))
        """,
    )
    client = lab.start("run", "-q", "--on", "gpu6", "job.py")
    out = b""
    for _ in range(3):
        reconnected_at = relay.received
        while relay.received < reconnected_at + 20_000:
            out += os.read(client.stdout.fileno(), 4096) or pytest.fail("the client has ended")
        relay.cut()
    gate.touch()
    rest, errors = client.communicate()
    count = int((lab.runs / "latest" / "count").read_text())
    assert (out + rest).decode() == "".join(f"{n} {'x' * 500}\n" for n in range(count))
    assert errors.decode() == "".join(f"{-n}\n" for n in range(count))
    assert client.returncode == 0


def test_the_job_outlives_its_client_and_connection(lab, gpu6):
    gate, wait = lab.gate()
    lab.write("job.py", f"print('before')\n{wait}\nprint('after'); open('model', 'w')")
    client = lab.start("run", "job.py")
    client.stdout.readline()
    os.killpg(client.pid, signal.SIGKILL)
    lab.hang_up()
    gate.touch()
    assert lab.ferry("attach", "latest").stdout == "before\nafter\n"
    assert (lab.runs / "latest" / "model").exists()


@pytest.mark.parametrize("what", [["job.py"], ["--", "python3", "job.py"]], ids=str)
@pytest.mark.parametrize(
    "victims", [["ferry-supervise"], ["ferry-keeper"], ["ferry-guard", "ferry-supervise"]], ids=str
)
def test_the_job_outlives_ferrys_own_processes(lab, gpu6, victims, what):
    gate, wait = lab.gate()
    lab.write("job.py", f"print('before')\n{wait}\nprint('x' * 200_000); exit(5)")
    job = lab.detach(*what)
    lab.first_line(job)
    lab.kill(*victims)
    gate.touch()
    assert lab.ferry("attach", job, status=5).stdout == f"before\n{'x' * 200_000}\n"


def test_with_all_of_ferry_killed_training_finishes_and_the_status_is_unknown(lab, gpu6):
    gate, wait = lab.gate()
    lab.write("job.py", f"print('before')\n{wait}\nprint('after'); open('model', 'w')")
    job = lab.detach("job.py")
    lab.first_line(job)
    lab.kill("ferry-guard", "ferry-supervise", "ferry-keeper")
    assert lab.json("show", job)["state"] == "running"
    gate.touch()
    assert lab.ferry("attach", job, status=125).stdout == "before\nafter\n"
    assert lab.json("show", job)["state"] == "lost"
    assert (lab.runs / "latest" / "model").exists()


def test_the_time_limit_holds_after_the_supervisor_is_killed_with_no_client(lab, gpu6):
    kill_supervisor = "kill -9 $(cut -d ' ' -f 4 /proc/$PPID/stat)"  # the keeper's parent
    job = lab.detach("--time", "2s", "--", "sh", "-c", f"{kill_supervisor} && echo $$; sleep 300")
    eventually(lambda: list(gpu6.root.glob("jobs/*/0/worker-0/attempts/1/exit.json")))
    assert lab.first_line(job)
    assert "time limit of 2s" in lab.ferry("wait", job, status=124).stderr


def test_a_passing_error_on_the_host_does_not_end_the_job(lab, gpu6):
    job = lab.detach("--", "sh", "-c", "echo $$; exec sleep 300")
    pid = lab.first_line(job)
    [task] = gpu6.root.glob("jobs/*/0/worker-0")
    (task / "attempts" / "1" / "exit.json").mkdir()
    eventually(lambda: (task / "supervisor" / "2").exists())
    (task / "attempts" / "1" / "exit.json").rmdir()
    assert lab.json("show", job)["state"] == "running"
    assert lab.json("cancel", job)[0]["state"] == "cancelled"
    assert not is_running(pid)


def test_cancel_sends_term_and_then_kill_to_every_descendant(lab, gpu6):
    lab.write("job.py", STUBBORN)
    job = lab.detach("--retries", "3", "--grace", "2s", "job.py")
    escapee = lab.first_line(job)
    [cancelled] = lab.json("cancel", job)
    assert (cancelled["state"], cancelled["attempt"]) == ("cancelled", 1)
    assert not is_running(escapee)
    lab.ferry("wait", job, status=143)
    assert (lab.runs / "latest" / "checkpoint").read_text() == "saved"


def test_what_a_finished_job_leaves_behind_is_stopped(lab, gpu6):
    done = lab.ferry("run", "--", "sh", "-c", "setsid sleep 300 & echo $!")
    assert not is_running(done.stdout.strip())
    assert "left behind" in done.stderr


def test_retries_find_their_checkpoints(lab, gpu6):
    lab.write(
        "job.py",
        """
        import os, time
        attempt = os.environ["FERRY_ATTEMPT"]
        open("seen", "a").write(attempt)
        print(open("seen").read())
        if attempt == "1": exit(1)
        if attempt == "2": time.sleep(300)
        """,
    )
    assert lab.ferry("run", "--retries", "5", "--time", "3s", "job.py").stdout == "1\n12\n123\n"
    hopeless = ("--", "sh", "-c", "echo; exit 9")
    assert lab.ferry("run", "--retries", "1", *hopeless, status=9).stdout == "\n\n"


def test_ctrl_c_in_logs_only_stops_watching(lab, gpu6):
    job = lab.detach("--", "sh", "-c", "echo up; sleep 300")
    watcher = lab.start("logs", "-f", job)
    watcher.stdout.readline()
    os.killpg(watcher.pid, signal.SIGINT)
    assert watcher.wait() == 130
    assert lab.json("show", job)["state"] == "running"


def test_wait_gives_the_first_status_that_is_not_zero(lab):
    jobs = [lab.detach("--", "sh", "-c", f"exit {status}") for status in (0, 4, 5)]
    lab.ferry("wait", *jobs, status=4)
