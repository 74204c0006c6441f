"""`@remote` and `Executor`, through a real sshd."""

import os
import signal
import sys
import textwrap

import pytest

from tests.bed import needs
from tests.bed.waiting import eventually

PREAMBLE = "import os, sys, time, gpuferry\n"


def program(lab, text, **how):
    lab.write("main.py", PREAMBLE + textwrap.dedent(text))
    return lab.python("main.py", **how)


def states(lab):
    return [job["state"] for job in lab.json("ls", "--on=gpu6")]


def test_calls_share_one_worker_and_its_prints_come_first(lab):
    lab.host(gpus=lab.gpus(1))
    done = program(
        lab,
        """
        calls = []

        @gpuferry.remote(on="gpu6")
        def double(number, by=2):
            calls.append(number)
            os.system("echo from a child")
            return by * number

        @gpuferry.remote(on="gpu6")
        def where():
            print("warning", file=sys.stderr)
            return os.environ["CUDA_VISIBLE_DEVICES"][:4], double(4), os.getpid()

        print(double(1), double.submit(2, by=3).result(), double.local(0), calls)
        print(where()[:2], where()[2] == where()[2] != os.getpid())
        print(list(double.map([b"x" * 3_000_000]))[0] == b"x" * 6_000_000)
        """,
    )
    child = "from a child\n"
    assert done.stdout == f"{child * 3}2 6 0 [0]\n{child * 3}('GPU-', 8) True\n{child}True\n"
    assert done.stderr.count("ferry: job") == 1 and done.stderr.count("warning\n") == 3
    assert states(lab) == [] and lab.json("gpus", "--on=gpu6")[0]["state"] == "free"


def test_an_exception_comes_with_its_traceback_and_a_death_fails_only_that_call(lab, gpu6):
    done = program(
        lab,
        """
        import threading, traceback

        class Diverged(Exception): pass

        def fail(how):
            if how == "raise":
                raise Diverged("the loss is nan")
            if how == "lock":
                raise ValueError(threading.Lock())
            if how == "die":
                print("last words")
                os.kill(os.getpid(), 11)
            return threading.Lock() if how == "result" else how

        with gpuferry.Executor() as pool:
            futures = [pool.submit(fail, how) for how in ("raise", "lock", "result", "die", "ok")]
        print([type(future.exception()).__name__ for future in futures], futures[3].exception())
        futures[0].result()
        """,
        status=1,
    )
    assert (
        "last words\n['Diverged', 'FerryError', 'TypeError', 'FerryError', 'NoneType']"
        in done.stdout
    )
    assert "died with SIGSEGV" in done.stdout
    assert 'in fail\n    raise Diverged("the loss is nan")' in done.stderr, done.stderr


def test_the_projects_modules_keep_their_state_and_an_edit_gets_a_new_worker(lab, gpu6):
    lab.write("lib/factor.py", "VALUE = 2")
    lab.write(
        "lib/model.py",
        """
        import gpuferry, factor
        seen = []

        @gpuferry.remote
        def scale(number):
            seen.append(number)
            open("seen", "w").write(str(seen))
            return factor.VALUE * sum(seen)
        """,
    )
    done = program(
        lab,
        """
        sys.path.insert(0, "lib")
        from model import scale
        print(scale(1), scale(2))
        open("lib/factor.py", "w").write("VALUE = 100")
        print(scale(1))
        """,
    )
    assert done.stdout == "2 6\n100\n"
    assert sorted(path.read_text() for path in lab.runs.glob("????????/seen")) == ["[1, 2]", "[1]"]


def test_the_worker_gets_the_versions_that_are_installed_here(lab, gpu6):
    for version in ("1.0", "2.0"):
        wheels = [
            lab.index.add("alpha", version, requires=["beta"]),
            lab.index.add("beta", version),
        ]
        for wheel in wheels * (version == "1.0"):
            __import__("zipfile").ZipFile(wheel).extractall(lab.folder / "site-packages")
    done = program(
        lab,
        """
        @gpuferry.remote
        def versions():
            import alpha
            return alpha.__version__, __import__("be" + "ta").__version__, sys.version_info[:2]

        print(versions())
        """,
        env={"PYTHONPATH": str(lab.folder / "site-packages")},
    )
    assert done.stdout == f"('1.0', '1.0', {sys.version_info[:2]})\n"


@pytest.mark.heavy
def test_a_host_with_another_python_gets_the_clients(lab):
    python = lab.host(env=lab.online).bin / "python3"
    python.unlink()
    python.symlink_to(os.path.realpath(needs.oldest_python()))
    (lab.folder / "gpu6/pyvenv.cfg").unlink()
    text = "print(gpuferry.remote(on='gpu6')(lambda: sys.version_info[:2])())"
    assert program(lab, text, env=lab.online).stdout == f"{sys.version_info[:2]}\n"
    text = f"gpuferry.remote(on='gpu6', python='{needs.oldest_python()}')(int)()"
    assert "which is 3.8, cannot run functions" in program(lab, text, status=1).stderr


def test_workers_run_side_by_side_and_one_that_gets_no_gpu_holds_up_nothing(lab):
    lab.host(gpus=lab.gpus(2))
    done = program(
        lab,
        f"""
        def meet(_):
            open("{lab.folder}/met-" + os.environ["FERRY_JOB"], "w")
            while sum(name.startswith("met-") for name in os.listdir("{lab.folder}")) < 2:
                time.sleep(0.02)
            return os.environ["CUDA_VISIBLE_DEVICES"]

        with gpuferry.Executor(3, on="gpu6") as pool:
            print(len(set(pool.map(meet, range(6)))))
        """,
    )
    assert done.stdout == "2\n" and states(lab) == []


def test_an_idle_worker_gives_its_gpu_back(lab):
    lab.host(gpus=lab.gpus(1))
    gate, waiting = lab.gate()
    text = f"pid = gpuferry.remote(on='gpu6', idle='1s')(os.getpid)\na = pid(); print()\n{waiting}"
    client = program(lab, f"{text}\nprint(a != pid())", start=True)
    client.stdout.readline()
    eventually(lambda: lab.json("gpus", "--on=gpu6")[0]["state"] == "free")
    gate.touch()
    assert client.communicate()[0] == b"True\n"


def start_long_call(lab, **host):
    gate, waiting = lab.gate()
    host = lab.host(**host)
    text = f"@gpuferry.remote(on='gpu6')\ndef long():\n print('began')\n {waiting}\n return 7\n"
    client = program(lab, f"{text}print(long())", start=True)
    assert client.stdout.readline() == b"began\n"
    return client, host, gate


def test_a_call_outlasts_a_lost_connection(lab):
    client, host, gate = start_long_call(lab, relay={})
    host.relay.cut()
    gate.touch()
    assert client.communicate()[0] == b"7\n"


def test_ctrl_c_interrupts_the_call_and_ends_the_worker(lab):
    client, _, _ = start_long_call(lab)
    client.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in client.communicate()[1] and states(lab) == []


def test_a_cancelled_worker_fails_the_call(lab):
    client, _, _ = start_long_call(lab)
    lab.ferry("cancel", "--kill", "latest")
    assert b"has ended: it is cancelled" in client.communicate()[1]


def test_a_worker_that_cannot_start_fails_the_call(lab, gpu6):
    done = program(lab, "gpuferry.remote(with_=['absent'])(int)()", status=1)
    assert "could not build the environment" in done.stderr
    assert "has no NVIDIA GPU" in program(lab, "gpuferry.remote(gpus=1)(int)()", status=1).stderr


def test_a_script_that_uses_the_api_also_runs_as_a_job(lab, gpu6):
    lab.write(
        "main.py",
        """
        import gpuferry
        with gpuferry.borrow("elsewhere"), gpuferry.Executor(on="elsewhere") as pool:
            print(list(gpuferry.remote(on="elsewhere")(abs).map(pool.map(int, ["-1"]))))
        """,
    )
    assert lab.ferry("run", "main.py").stdout == "[1]\n"


@pytest.mark.heavy
def test_functions_run_in_a_slurm_allocation(lab):
    slurm = lab.cluster()
    text = """
        with gpuferry.Executor(on="slurm:login", gpus=1) as pool:
            print(*pool.map(os.getenv, ["SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES"]))
        """
    assert program(lab, text).stdout == "n1 0\n"
    eventually(lambda: slurm.jobs() == ["COMPLETED"])


def test_what_is_bound_to_a_function_is_fresh_and_so_are_the_files_that_it_reads(lab, gpu6):
    lab.write("rate", "1")
    text = """
        from functools import partial
        def train(model, _): model.append(0); return len(model), open("rate").read()
        with gpuferry.Executor(2) as pool:
            print([pool.submit(partial(train, []), n).result() for n in range(2)])
            open("rate", "w").write("2")
            print(pool.submit(train, [], 0).result())
        """
    assert program(lab, text).stdout == "[(1, '1'), (1, '1')]\n(1, '2')\n"
