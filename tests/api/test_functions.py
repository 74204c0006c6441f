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
            return os.environ["CUDA_VISIBLE_DEVICES"], double(4), os.getpid()

        print(double(1), double.submit(2, by=3).result(), double.local(0), calls)
        print(where()[:2], where()[2] == where()[2] != os.getpid())
        print(list(double.map([b"x" * 3_000_000]))[0] == b"x" * 6_000_000)
        """,
    )
    child = "from a child\n"
    assert done.stdout == f"{child * 3}2 6 0 [0]\n{child * 3}('0', 8) True\n{child}True\n"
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


def test_an_idle_worker_gives_its_gpu_back_and_the_next_has_its_files(lab):
    lab.host(gpus=lab.gpus(1))
    gate, waiting = lab.gate()
    text = f"""
        import subprocess
        shell = gpuferry.remote(on="gpu6", idle="1s", setup=["mkdir build"])(subprocess.getoutput)
        first = shell("echo kept > model; echo $FERRY_JOB")
        print()
        {waiting}
        print(first != shell("echo $FERRY_JOB"), shell("cat model"))
        """
    client = program(lab, text, start=True)
    client.stdout.readline()
    eventually(lambda: lab.json("gpus", "--on=gpu6")[0]["state"] == "free")
    gate.touch()
    assert client.communicate()[0] == b"True kept\n"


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
            open("new", "w").close()
            print(pool.submit(os.path.exists, "new").result())
        """
    assert program(lab, text).stdout == "n1 0\nTrue\n"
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


# `look` reads in ways that Python cannot see, and counts its calls in a global.
LOOK = """
    import glob, pathlib, sqlite3, subprocess
    calls = []
    # Files count as settled soon, so that calls also take the short cut for an unchanged project.
    import gpuferry.jobs.sessions.functions.snapshots as snapshots
    snapshots.CLOCK_TICK_NS = 2 * 10**7

    def look(command="true"):
        calls.append(command)
        return len(calls), subprocess.getoutput(command)

    def write(path, text):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        pathlib.Path(path).write_text(text)
"""


def looking(lab, text):
    return program(lab, textwrap.dedent(LOOK) + textwrap.dedent(text))


def outputs(lab):
    files = (path for path in lab.runs.glob("????????/**/*") if path.is_file())
    named = ((path.relative_to(lab.runs).parts[1:], path) for path in files)
    return sorted(
        ("/".join(parts), path.read_text()) for parts, path in named if parts[0] != ".ferry"
    )


def test_a_call_sees_the_project_as_it_is_and_the_worker_stays(lab, gpu6):
    for path in ("old.cfg", "gone/file.cfg", "becomes-a-folder", "becomes-a-file/inside"):
        lab.write(path, "0")
    lab.write("helper.py", "print(1)")
    lab.write(".gitignore", "ignored.cfg")
    text = """
        import contextlib, shutil
        look = gpuferry.remote(look)
        names = gpuferry.remote(lambda: sorted(glob.glob("**/*.cfg", recursive=True)))

        @gpuferry.remote
        def query():
            with contextlib.closing(sqlite3.connect("db")) as db:
                return db.execute("select * from t").fetchall()

        db = sqlite3.connect("db", isolation_level=None)
        db.execute("create table t as select 1")
        assert (names(), query()) == (["gone/file.cfg", "old.cfg"], [(1,)])
        assert look("python -m helper") == (1, "1")

        db.execute("insert into t values (2)")
        os.rename("old.cfg", "renamed.cfg")
        shutil.rmtree("gone")
        for path in ("new/empty.cfg", "ignored.cfg", ".env"):
            write(path, "")
        assert (names(), query()) == (["new/empty.cfg", "renamed.cfg"], [(1,), (2,)])
        assert look("ls -d gone .env 2>/dev/null") == (2, "")

        for number in (2, 3):  # with the same size and time
            earlier = os.stat("helper.py")
            write("helper.py", f"print({number})")
            os.utime("helper.py", ns=(earlier.st_atime_ns, earlier.st_mtime_ns))
            assert look("python -m helper") == (number + 1, str(number))

        os.remove("becomes-a-folder"), shutil.rmtree("becomes-a-file")
        write("becomes-a-folder/tool", "#!/bin/sh\\ncat link")
        os.chmod("becomes-a-folder/tool", 0o755)
        write("becomes-a-file", "x" * 3_000_000), os.symlink("becomes-a-file", "link")
        assert look("becomes-a-folder/tool | wc -c") == (5, "3000000")

        os.chdir("new")
        assert look("ls") == (6, "empty.cfg")
        """
    looking(lab, text)
    assert states(lab) == [] and outputs(lab) == []


def test_a_call_sees_its_data_as_it_is_and_other_jobs_keep_theirs(lab, gpu6):
    for path in ("data/a", "data/b", "labels"):
        lab.write(path, "1")
    gate, waiting = lab.gate()
    lab.write("other.py", f"{waiting}\nimport os\nos.system('grep -r . data/ | sort')")
    other = lab.detach("--data=data", "other.py")
    text = """
        look = gpuferry.remote(data=["data", "labels"])(look)
        real = look("realpath data")[1]
        write("data/a", "2"), write("labels", "4")
        print(look("cat data/a labels"))
        write("data/more/c", "3"), os.remove("data/b")
        print(look(f"cd {real}; grep -r . | sort; find . -perm /222"))
        """
    assert looking(lab, text).stdout == "(2, '24')\n(3, 'a:2\\nmore/c:3')\n"
    gate.touch()
    lab.ferry("wait", other)
    assert lab.ferry("logs", other).stdout == "data/a:1\ndata/b:1\n" and outputs(lab) == []


def test_a_call_that_waits_sees_the_project_as_it_was_when_it_was_made(lab, gpu6):
    text = """
        with gpuferry.Executor(data="data") as pool:
            futures = []
            for number in "12":
                write("rate", number), write("data/rows", number * 2_000_000)
                futures.append(pool.submit(look, "cat rate; head -c1 data/rows"))
            mapped = pool.map(look, ["cat rate"] * 2)
            for number in "34":  # which Python opens, so that the worker is replaced
                write("rate", number)
                futures.append(pool.submit(lambda: open("rate").read()))
            os.remove("rate"), os.remove("data/rows")
        print(*[future.result() for future in futures], *mapped)
        """
    assert looking(lab, text).stdout == "(1, '11') (2, '22') 3 4 (3, '2') (4, '2')\n"
    assert outputs(lab) == []


def test_a_file_too_large_to_copy_that_changes_before_it_is_sent_fails_only_that_call(lab, gpu6):
    gate, waiting = lab.gate()
    text = f"""
        from gpuferry.jobs.sessions.functions import snapshots
        snapshots.MOST_COPIED_BYTES = 10_000

        def hold():
            {waiting}

        with gpuferry.Executor() as pool:
            futures = [pool.submit(hold)]
            for number in "12":
                write("large", number * 20_000)
                futures.append(pool.submit(look, "head -c1 large"))
            write("{gate}", "")
        print(futures[1].exception().message, futures[2].result())
        """
    assert "large changed after the call was made, and before it was sent (1, '2')" in (
        looking(lab, text).stdout
    )


def test_a_worker_that_holds_an_edited_file_open_is_replaced(lab, gpu6):
    text = """
        kept = []

        @gpuferry.remote
        def query():
            kept[:] = kept or [sqlite3.connect("db")]
            return kept[0].execute("select * from t").fetchall()

        db = sqlite3.connect("db", isolation_level=None)
        db.execute("create table t as select 1")
        print(query(), db.execute("update t set `1` = 2").rowcount, query())
        """
    assert looking(lab, text).stdout == "[(1,)] 1 [(2,)]\n"


def test_what_the_worker_wrote_stays_its_output_when_the_user_writes_there_too(lab, gpu6):
    lab.write("results/readme", "mine")
    text = """
        import shutil
        look = gpuferry.remote(look)
        look("printf theirs > notes.txt; printf score > results/score")
        write("notes.txt", "mine"), write("sent", "mine"), shutil.rmtree("results")
        print(look("cat notes.txt; ls results; printf edit > sent"))
        """
    done = looking(lab, text)
    assert done.stdout == "(2, 'minescore')\n" and "notes.remote-1.txt" in done.stderr
    assert outputs(lab) == [
        ("notes.remote-1.txt", "theirs"),
        ("results/score", "score"),
        ("sent", "edit"),
    ]
    assert list(lab.runs.glob("*/.ferry/job.json"))  # although the program was ending by then


def test_the_next_worker_has_the_files_that_earlier_calls_wrote(lab, gpu6):
    lab.write("config", "0")
    lab.ferry("run", "--no-pull", "--name=base", "--", "sh", "-c", "printf 0 > base")
    text = """
        with gpuferry.Executor(from_="base") as pool:
            def call(command):
                return pool.submit(look, command).result()

            call("mkdir out; printf 1 > out/model; printf 2 > ../scratch; printf 3 > config")
            assert pool.submit(os._exit, 1).exception()
            print(call("cat out/model ../scratch config; rm ../scratch"))
            pool.submit(lambda: open("main.py").close()).result()
            write("main.py", "# edited"), write("config", "4")
            print(call("cat base out/model config; ls ../scratch 2>/dev/null"))
        """
    assert looking(lab, text).stdout == "(1, '123')\n(1, '014')\n"
    assert outputs(lab) == [("config", "3"), ("ferry-parent/scratch", "2"), ("out/model", "1")]
    assert sorted(states(lab)) == ["failed", "succeeded"]


def test_a_worker_ends_as_a_script_does_so_that_its_files_are_whole(lab, gpu6):
    lab.write(
        "logs.py",
        """
        import atexit, pathlib

        def write(text):
            global log
            log = open("log", "w")
            log.write(text)
            atexit.register(pathlib.Path("summary").write_text, text)
        """,
    )
    program(lab, "import logs; gpuferry.remote(logs.write)('whole')")
    assert outputs(lab) == [("log", "whole"), ("summary", "whole")]


def test_an_output_that_was_fetched_into_the_project_is_not_an_edit(lab, gpu6):
    text = """
        with gpuferry.Executor(to=".") as pool:
            pool.submit(look, "printf 1 > score"), pool.submit(os._exit, 1)
            pool.submit(look, "printf 2 >> score").result()
            print(open("score").read(), pool.submit(look, "cat score").result())
        """
    assert looking(lab, text).stdout == "1 (2, '12')\n"


def test_a_call_fails_if_its_files_cannot_be_written_and_the_next_gets_a_new_worker(lab, gpu6):
    text = """
        import resource

        def limit_file_size():
            resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (1000, 1000))

        with gpuferry.Executor() as pool:
            pool.submit(limit_file_size).result()
            write("large", "x" * 2000)
            failed, later = (pool.submit(look, "wc -c < large") for _ in range(2))
        print(failed.exception().message, later.result())
        """
    done = looking(lab, text)
    assert done.stdout.startswith("could not update the project on gpu6")
    assert done.stdout.endswith("File too large (1, '2000')\n")


def test_a_call_sees_the_repository_as_it_is_and_no_credentials(lab, gpu6):
    needs.program("git")
    lab.write("part/data/rows", "1")
    lab.write("part/ferry.toml")
    lab.write("part/train.py")
    text = """
        git = "git -c user.name=A -c user.email=a@example.org"
        state = "git rev-parse HEAD; git status --porcelain --untracked-files=no"
        assert not os.system(f"git init -q && git add part/train.py && {git} commit -qm first")
        os.chdir("part")
        remote = gpuferry.remote(on="gpu6", data="data")(look)
        assert remote(state)[1] == look(state)[1]
        write("train.py", "# edited")
        assert remote(state)[1] == look(state)[1]
        assert not os.system(f"{git} commit -qam second")
        assert remote(state)[1] == look(state)[1]

        write("private", "1"), write("data/.netrc", "1")
        write("key", "-----BEGIN OPENSSH PRIVATE KEY-----\\n" + "A" * 70 + "\\n")
        remote("sleep 0.05"), remote()
        write("../.git/info/exclude", "private")
        print(remote("ls; ls -A data/"))
        """
    assert looking(lab, text).stdout == "(6, 'data\\nferry.toml\\ntrain.py\\nrows')\n"
    assert states(lab) == []


def test_a_new_requirement_gets_a_new_worker(lab, gpu6):
    lab.index.add("alpha", "1.0")
    text = """
        look = gpuferry.remote(look)
        look()
        write("requirements.txt", "alpha")
        print(look("python -c 'import alpha; print(alpha.__version__)'"))
        """
    assert looking(lab, text).stdout == "(1, '1.0')\n"
