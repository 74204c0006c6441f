"""Roles, wiring, logs and outputs, with scripts that need no framework."""

import json
import signal

import pytest

from tests.bed.waiting import eventually
from tests.distributed.scripts import heard, nothing_is_left, said, write_job

pytestmark = pytest.mark.heavy

HOLD = ("--", "sleep", "300")


def test_workers_on_one_machine_divide_its_gpus_and_keep_their_outputs_apart(lab):
    gpus = lab.gpus(4)
    lab.env["PATH"] = f"{gpus.folder}:{lab.env['PATH']}"
    write_job(
        lab,
        """
        import _ferry_private
        _ferry_private.listener(int(config["cluster"]["worker"][index].split(":")[1]))
        secrets = [name for name in env if "SECRET" in name]
        say(config, env["CUDA_VISIBLE_DEVICES"], env["FERRY_JOB"], secrets)
        open("model", "w").write(me)
        print("half a line", end="", file=sys.stderr)
        """,
    )
    done = lab.ferry("run", "--workers-per-node", "2", "--gpus", "4", "job.py")

    job, words = lab.json("show", "latest"), said(done.stdout)
    [[first, *of_first]], [[second, *of_second]] = words["worker 0"], words["worker 1"]
    assert first["cluster"] == second["cluster"] and len(set(first["cluster"]["worker"])) == 2
    assert second["task"] == {"type": "worker", "index": 1}
    assert of_first == ["0,1", job["id"], []]
    assert of_second[0] == "2,3"
    assert "[worker 1] half a line\n" in done.stderr
    assert (lab.runs / "latest/model").read_text() == "worker:0"
    assert (lab.runs / "latest/worker-1/model").read_text() == "worker:1"
    assert lab.ferry("logs", "-q", "--role", "worker:1", "latest").stderr == "half a line"
    assert "worker:0 to worker:1" in lab.ferry("logs", "--role=ps:0", "latest", status=2).stderr
    assert [task["state"] for task in job["tasks"]] == ["succeeded"] * 2 and len(job["gpus"]) == 4
    assert len(lab.json("ls", "--on", "local")) == 1
    assert lab.json("clean")["removed"] == [job["id"]] and not list(lab.home.glob("*/jobs/*"))
    assert nothing_is_left(lab)


def test_two_workers_get_one_gpu_only_by_sharing_it(lab):
    lab.host(gpus=lab.gpus(1))
    words = ("run", "--on", "gpu6", "--workers-per-node", "2")
    assert "--share" in lab.ferry(*words, "--gpus", "1", "--", "true", status=2).stderr
    assert "cannot give 2" in lab.ferry(*words, "--", "true", status=125).stderr
    job = lab.detach(*words[1:], "--share", "--gpu-memory=15G", "--", "sh", "-c", "env; sleep 99")
    eventually(lambda: lab.ferry("logs", job).stdout.count("CUDA_VISIBLE_DEVICES=0\n") == 2)
    lab.until(lab.detach("--on=gpu6", "--share", "--gpu-memory=15G", "--", "true"), "queued")


def test_a_server_that_never_exits_is_stopped_and_the_job_succeeds(lab, pool):
    write_job(
        lab,
        """
        say(config["cluster"], env["CUDA_VISIBLE_DEVICES"])
        if role == "ps": time.sleep(300)
        if role == "worker": time.sleep(1); open("late", "w")
        """,
    )
    done = lab.ferry("run", "--nodes=2", "--ps=1", "--evaluator", "job.py")

    words, job = said(done.stdout), lab.json("show", "latest")
    assert {task for task, [(_, gpu)] in words.items() if gpu} == {"worker 0", "worker 1"}
    assert sorted(words["chief"][0][0]) == ["chief", "ps", "worker"]
    assert [(task["role"], task["host"]) for task in job["tasks"]] == [
        *[("chief", "a"), ("worker", "a"), ("worker", "b"), ("ps", "b"), ("evaluator", "a")]
    ]
    assert job["hosts"] == ["a", "b"] and job["target"] == "lab"
    assert "cannot survive the loss of a" in done.stderr and "runs on the CPU" in done.stderr
    assert lab.ferry("logs", "--role", "ps", "latest").stdout.startswith("[{")
    assert (lab.runs / "latest/worker-1/late").exists()
    assert nothing_is_left(lab)


def test_servers_can_have_hosts_of_their_own(lab, pool):
    lab.host("cpu1")
    words = ("--on=cpu1,a,b", "--nodes=2", "--ps=2", "--ps-nodes=1", "--", "true")
    lab.ferry("run", *words)
    assert [t["host"] for t in lab.json("show", "latest")["tasks"]] == [*"aab", "cpu1", "cpu1"]


def test_it_holds_no_gpu_while_it_waits_and_takes_the_hosts_that_free_first(lab, pool):
    holders = {host: lab.until(lab.detach("--on", host, *HOLD), "running")["id"] for host in "bc"}
    job = lab.detach("--nodes=2", "--time=3s", "--", "echo", "[]")
    waiting = lab.until(job, "queued")
    assert "on b, waiting for 1 GPU" in waiting["reason"] and not waiting["started"]
    lab.ferry("run", "--on", "a", "--", "sleep", "3")
    assert not lab.ferry("logs", job).stdout
    lab.ferry("cancel", holders["c"])
    assert lab.until(job, "succeeded")["hosts"] == ["a", "c"]


def test_jobs_that_name_the_same_hosts_in_any_order_all_run_one_at_a_time(lab, pool):
    write_job(
        lab,
        f"""
        mark = "{lab.folder}/alone"
        if index == 0: os.mkdir(mark); time.sleep(.3); os.rmdir(mark)
        """,
    )
    holders = [lab.detach("--on", host, *HOLD) for host in "ab"]
    jobs = [lab.detach("--on", on, "--nodes=2", "job.py") for on in ("a,b", "b,a") * 2]
    lab.ferry("cancel", *holders)
    lab.ferry("wait", *jobs)


def test_a_range_of_nodes_admits_workers_as_gpus_come_free(lab, pool):
    gate, _ = lab.gate()
    holder = lab.until(lab.detach("--on", "b", *HOLD), "running")["id"]
    write_job(
        lab,
        f"""
        say(config["cluster"]["worker"], attempt)
        until("{gate}")
        say(json.load(open(env["FERRY_CLUSTER"]))["worker"])
        """,
    )
    job = lab.detach("--nodes=2..4", "--ps=1", "job.py")
    [(at_first, _)] = heard(lab, job, "chief")
    lab.ferry("cancel", holder)
    [(sparse, attempt)] = heard(lab, job, "worker 2")
    gate.touch()
    assert heard(lab, job, "chief", 2)[1] == [[*at_first, sparse["2"]]]
    assert (len(at_first), list(sparse), attempt) == (2, ["2"], 1)
    assert lab.until(job, "succeeded")["hosts"] == ["a", "c", "b"]


def test_a_failure_to_build_is_reported_before_any_worker_runs(lab, pool):
    (pool["a"].bin / "python3.99").symlink_to(pool["a"].bin / "python3")
    words = ("--on=a,b", "--nodes=2", "--python=python3.99", "--retries=2", "--", "echo", "ran")
    done = lab.ferry("run", *words, status=125)
    assert "b has no Python at python3.99" in done.stderr and not done.stdout
    assert nothing_is_left(lab)


def test_a_host_that_refuses_leaves_nothing_on_the_others(lab, pool):
    (pool["a"].home / "only-here").mkdir()
    words = ("--on=a,b", "--nodes=2", "--link=data=only-here", "--", "true")
    assert "b has no" in lab.ferry("run", *words, status=125).stderr
    assert lab.json("ls") == [] and nothing_is_left(lab)


@pytest.mark.parametrize("key", [signal.SIGINT, None])
def test_ctrl_c_and_cancel_let_every_worker_save(lab, pool, key):
    write_job(
        lab,
        """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        try: say(); time.sleep(300)
        finally: open("saved", "w"); say()
        """,
    )
    client = lab.start("run", "--nodes=2", "--retries=1", "job.py")
    for _ in range(2):
        client.stdout.readline()
    if key:
        client.send_signal(key)
    else:
        lab.ferry("cancel", "latest")
    assert len(said(client.communicate()[0].decode())) == 2
    assert client.returncode == 128 + (key or signal.SIGTERM)
    assert len(list(lab.runs.glob("latest/**/saved"))) == 2
    assert lab.json("show", "latest")["state"] == "cancelled" and nothing_is_left(lab)


def test_clean_keeps_the_whole_while_any_host_has_unfetched_outputs(lab, pool):
    write_job(lab, "if index: open('only-on-b', 'w')")
    lab.ferry("run", "--nodes=2", "--no-pull", "job.py")
    assert lab.json("clean")["removed"] == []
    assert lab.json("pull", "latest")["files"] == ["worker-1/only-on-b"]
    assert len(lab.json("clean", "latest")["removed"]) == 1
    assert not list(lab.folder.glob("*/home/.gpuferry/jobs/*"))


def test_each_holder_of_partitions_gets_one_worker(lab, pool):
    for host, numbers in {"b": range(6), "c": range(3, 8)}.items():
        (pool[host].home / "data").mkdir()
        for number in numbers:
            (pool[host].home / f"data/part-{number}").write_text(f"rows of {number}")
    write_job(lab, "import gpuferry; say(gpuferry.shards(), json.load(open(env['FERRY_SHARDS'])))")

    words = said(lab.ferry("run", "--shards", "~/data/part-*", "job.py").stdout)

    on_b, on_c = ([f"{pool[h].home}/data/part-{n}" for n in range(8)] for h in "bc")
    [[first, same]], [[second, _]] = words["worker 0"], words["worker 1"]
    assert len(words) == 2 and first == same and len(first) == len(second) == 4
    assert sorted([*map(on_b.index, first), *map(on_c.index, second)]) == list(range(8))
    (pool["c"].home / "data/part-3").write_text("rows of ?")
    assert "part-3 on c" in lab.ferry("run", "--shards=data/*", "job.py", status=125).stderr
    assert "nothing on" in lab.ferry("run", "--shards=no/*", "job.py", status=125).stderr


def test_a_dry_run_shows_the_shape_and_starts_nothing(lab, pool):
    lab.write("train.py", "import torch")
    done = lab.ferry("run", "--dry-run", "--json", "--python=python3", "--nodes=3", "train.py")
    assert json.loads(done.stdout)["launcher"] == "torchrun" and "no strategy" in done.stderr
    assert not list(lab.folder.glob("*/home/.gpuferry/jobs/*"))
    assert "needs 4 hosts" in lab.ferry("run", "--nodes=4", "train.py", status=2).stderr


def test_cleaning_one_host_leaves_a_job_that_has_a_part_on_another(lab, pool):
    write_job(lab, "if index: open('only-on-b', 'w')")
    lab.ferry("run", "--nodes=2", "--no-pull", "job.py")
    chief, other = lab.json("show", "latest")["hosts"]
    [kept] = lab.json("clean", "--on", chief)["kept"]
    assert f"on {other}; use ferry clean --on {chief},{other} " in kept["reason"]
    assert lab.json("pull", "latest")["files"] == ["worker-1/only-on-b"]
    assert not lab.json("clean", "--on", other)["removed"]
    assert lab.json("clean", "--on", f"{chief},{other}")["removed"] == [kept["id"]]
