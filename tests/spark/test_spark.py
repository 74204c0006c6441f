"""Real Spark, with two executors."""

import os
import re
import signal

import pytest

from gpuferry.agent.schedulers.spark.driver import FIND_GPUS
from tests.bed.spark import MASTER, Spark
from tests.bed.waiting import command_of, eventually
from tests.distributed.scripts import heard, nothing_is_left, said, write_job

pytestmark = pytest.mark.heavy

WITH_A_DATAFRAME = """
import glob, os, gpuferry
from pyspark.sql import SparkSession, functions

spark = SparkSession.builder.master("%s").config("spark.locality.wait", "0").getOrCreate()
executor = functions.udf(lambda: os.environ["SPARK_LOCAL_DIRS"]).asNondeterministic()
rows = spark.range(6400, numPartitions=64).withColumn("made_in", executor())
for wish in ({"nodes": 3}, {"gpus": 1}):
    try: gpuferry.spark.run(rows, "job.py", **wish)
    except gpuferry.FerryError as error: print("refused:", error.message)
python = os.environ["PYSPARK_PYTHON"]
job = gpuferry.spark.run(rows, ["job.py"], python=python, launcher="tf")
print("state:", job.state, "left:", glob.glob("../scratch/**/part-*", recursive=True))
try: gpuferry.spark.run(rows.limit(5), "job.py fail", format="arrow", python=python)
except gpuferry.FerryError as error: print("failed:", error.message)
"""


def java_processes(lab):
    return [pid for pid, name in lab.processes().items() if name == "java"]


def test_each_executors_worker_reads_every_row_of_that_executor_once(lab):
    spark = Spark(lab)
    lab.plug_in_laptop()
    write_job(
        lab,
        """
        import gpuferry, pyarrow.dataset
        kind = "ipc" if sys.argv[1:] else "parquet"
        table = pyarrow.dataset.dataset(gpuferry.shards(), format=kind).to_table()
        if sys.argv[1:]: sys.exit(table.num_rows)
        here = env["SPARK_LOCAL_DIRS"]
        assert set(table["made_in"].to_pylist()) == {here}
        assert all(path.startswith(here) for path in gpuferry.shards())
        say(here, len(config["cluster"]["worker"]), table["id"].to_pylist())
        """,
    )
    lab.write("session.py", WITH_A_DATAFRAME % MASTER)
    done = lab.python("session.py", python=spark.python, env=spark.env_on("laptop"))
    [[first]], [[second]] = ([words] for words in said(done.stdout).values())
    assert first[0] != second[0] and first[1] == second[1] == 2
    assert sorted(first[2] + second[2]) == list(range(6400))
    assert "refused: too few slots: the job needs 3 executors" in done.stdout
    assert "left: []" in done.stdout
    assert "refused: too few GPUs" in done.stdout and "state: succeeded" in done.stdout
    assert re.search(r"failed: job \w+ ended with status 5\n", done.stdout)


def test_workers_get_sparks_gpus_and_a_new_stage_follows_a_lost_executor(lab):
    gate, _ = lab.gate()
    Spark(lab).start_standalone()
    write_job(lab, "say(attempt, env['CUDA_VISIBLE_DEVICES']); until(sys.argv[1])")
    job = lab.detach("--nodes=2", "--gpus=2", "--retries=1", "--launcher=none", "job.py", gate)
    [[_, devices]] = heard(lab, job, "worker 1")
    assert devices == "1,3"
    assert sorted(lab.json("show", job)["hosts"]) == ["w1", "w2"]
    assert any("gpu.discoveryScript=" in command_of(pid) for pid in java_processes(lab))
    assert "cannot be entered" in lab.ferry("shell", job, status=125).stderr
    commands = {pid: command_of(pid) for pid in java_processes(lab)}
    os.kill(next(pid for pid in commands if "ExecutorBackend" in commands[pid]), signal.SIGKILL)
    assert heard(lab, job, "worker 1", 2)[1][0] == 2
    gate.touch()
    lab.ferry("wait", job)
    assert nothing_is_left(lab) and eventually(lambda: len(java_processes(lab)) == 3)
    impatient = "--spark-conf=spark.scheduler.maxRegisteredResourcesWaitingTime=1s"
    refused = lab.ferry("run", "--nodes=3", "--gpus=0", impatient, "job.py", status=125)
    assert re.search(r"too few slots: it gave \d of the 3 executors", refused.stderr)


def test_spark_finds_gpus_by_ferrys_script(lab):
    """Only YARN and Kubernetes have executors run it, but a driver does so by the same code."""
    spark, script = Spark(lab), lab.write("find-gpus", FIND_GPUS)
    script.chmod(0o700)
    lab.plug_in_laptop()
    settings = {
        "spark.driver.resource.gpu.amount": 3,
        "spark.driver.resource.gpu.discoveryScript": str(script),
    }
    session = f"""
        from pyspark import SparkConf, SparkContext
        context = SparkContext("local", conf=SparkConf().setAll({settings!r}.items()))
        print(context.resources["gpu"].addresses)
    """
    env = {**spark.env_on("laptop"), "PATH": f"{lab.gpus(3).folder}:{lab.env['PATH']}"}
    done = lab.python(lab.write("session.py", session), python=spark.python, env=env)
    assert done.stdout == "['0', '1', '2']\n"


def test_what_spark_cannot_do_is_refused_before_it_starts(lab):
    spark = Spark(lab)
    lab.write("job.py")
    for words, complaint in {
        "run --nodes=3": "too few slots: the job needs 3 executors at once",
        "run --spark-conf=spark.dynamicAllocation.enabled=true": "dynamic allocation",
        "run --gpus=A100:1": "cannot choose a model",
        "run --port=8000": "--port cannot be honoured",
        "run --shards=/data/*": "gpuferry.spark.run",
        "run --image=own": "--image cannot be honoured",
        "sweep --grid=n=1,2 --env=N={n}": "a sweep cannot run on Spark",
    }.items():
        assert complaint in lab.ferry(*words.split(), "job.py", status=125).stderr
    shown = lab.ferry("run", "--dry-run", "--nodes=2", "--memory=4G", "job.py").stdout
    assert "--conf spark.cores.max=2 " in shown and "memoryOverhead=4096m" in shown
    assert not (spark.edge.root / "jobs").exists()
    failed = lab.ferry("run", "--on=spark:nonsense", "--via=edge", "job.py", status=125)
    assert "Spark could not run the job: " in failed.stderr and "Master must" in failed.stderr
