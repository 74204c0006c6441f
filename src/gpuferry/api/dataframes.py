"""`gpuferry.spark.run`, which trains on a DataFrame inside the user's own Spark session."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from gpuferry.api import keywords
from gpuferry.api.job import Job, spec_of
from gpuferry.backends import spark
from gpuferry.core import spark_stage
from gpuferry.core.model.state import State
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.threads import in_background
from gpuferry.jobs.submit import launching
from gpuferry.plan.config import UserConfig
from gpuferry.plan.options import Commands
from gpuferry.plan.spec import Spec

if TYPE_CHECKING:
    from typing_extensions import Unpack

_STAGED = "dataframe:*"  # a placeholder, since the real pattern differs on each executor
_STAGE_ENDING_S = 30


def run(
    dataframe: Any,
    command: str | Sequence[str | os.PathLike[str] | float],
    *,
    format: Literal["parquet", "arrow"] = "parquet",
    **options: Unpack[keywords.ForDataFrames],
) -> Job:
    """Run one worker on each executor that has partitions of `dataframe`, until they end.

    `gpuferry.shards()` gives a worker the paths of its executor's partitions. The job's output is
    printed and its files are fetched. If it does not succeed, this raises `FerryError`.
    """
    if format not in ("parquet", "arrow"):
        raise ValueError(f"format is 'parquet' or 'arrow', not {format!r}")
    typed = keywords.as_options(options, Commands.DATAFRAME)
    context = _context_of(dataframe)
    typed = {"gpus": _gpus(context), "on": _target_for(context.master), **typed}
    wanted = spec_of(command, typed)
    # The Spark driver runs on this machine.
    wanted = wanted._replace(target=wanted.target._replace(via=None))
    _check(context, wanted)
    folder = f"ferry-{os.urandom(6).hex()}"
    try:
        return _train(context, wanted, folder, _stage(dataframe, folder, format))
    finally:
        with suppress(Exception):  # the session may be gone, and then so are the files
            spark_stage.remove_everywhere(context, folder)


def _train(context: Any, wanted: Spec, folder: str, holdings: dict[str, list[str]]) -> Job:
    if not holdings:
        raise FerryError("the DataFrame has no rows")
    if wanted.options.nodes and wanted.options.nodes[0] != len(holdings):
        raise FerryError(
            f"the DataFrame's rows are on {len(holdings)} of the executors, and each gets a worker",
            "leave out `nodes`, or repartition it",
        )
    shaped = wanted.options._replace(nodes=(len(holdings), len(holdings)), shards=_STAGED)
    reporter = keywords.reporter_for(shaped)
    with launching.prepared(wanted._replace(options=shaped), None, reporter) as (submission, _):
        assert isinstance(submission.backend, spark.SparkBackend)
        submission.backend.is_in_session = True
        job = Job(submission.submit().id)
        node = submission.backend.agent.spark_node_command(job.id)
        failures = _attend(
            job, lambda: spark_stage.run(context, node, len(holdings), (folder, holdings))
        )
    status = job.wait()
    if status:
        why = f": Spark says {spark_stage.error_summary(failures[0])}" if failures else ""
        raise FerryError(f"job {job.id} ended with status {status}{why}", f"ferry show {job.id}")
    return job


def _context_of(dataframe: Any) -> Any:
    if not hasattr(dataframe, "mapInArrow"):
        raise TypeError(f"expected a Spark DataFrame, not {type(dataframe).__name__}")
    if type(dataframe).__module__.startswith("pyspark.sql.connect"):
        raise FerryError("Spark Connect has no barrier stages of this kind", "a classic session")
    return dataframe.sparkSession.sparkContext


def _target_for(master: str) -> str:
    """Return the target configured for this master, whose `root` applies, or else its address."""
    user, address = UserConfig(), f"spark:{master}"
    return next((name for name in user.names if user.target(name).address == address), address)


def _gpus(context: Any) -> int:
    return int(context.getConf().get(spark.GPUS, "0"))


def _check(context: Any, wanted: Spec) -> None:
    """Raise if the session cannot run the job, before any row is computed."""
    settings, options = context.getConf(), wanted.options
    spark.refuse_dynamic_allocation(
        settings.get(spark.DYNAMIC), f"a session with {spark.DYNAMIC} off"
    )
    if options.gpus and options.gpus[1] > _gpus(context):
        raise FerryError(
            f"too few GPUs: the session's executors have {_gpus(context)} each",
            f"a higher {spark.GPUS}",
        )
    expected = int(settings.get("spark.executor.instances", "0"))
    cores = int(settings.get("spark.executor.cores", "1"))
    present = spark_stage.executors(
        context, expected or spark.most_executors(context.master, cores) or 1
    )
    spark.refuse_too_few(present, options.nodes[0] if options.nodes else 1, context.master)


def _stage(dataframe: Any, name: str, kind: str) -> dict[str, list[str]]:
    """Write each partition to its executor's disk, and return the files' names by executor."""
    locate = spark_stage.locator()

    def write(batches: Iterator[Any]) -> Iterator[Any]:
        import pyarrow.parquet
        from pyspark import TaskContext

        (executor, folder), task, writer = locate(), TaskContext.get(), None
        file = f"part-{task.partitionId():05}-{task.taskAttemptId()}.{kind}"
        for batch in batches:
            if batch.num_rows and not writer:
                os.makedirs(f"{folder}/{name}", 0o700, exist_ok=True)
                make = pyarrow.parquet.ParquetWriter if kind == "parquet" else pyarrow.ipc.new_file
                writer = make(f"{folder}/{name}/{file}", batch.schema)
            if writer:
                writer.write_batch(batch)
        if writer:
            writer.close()
            yield pyarrow.record_batch([[executor], [file]], names=["executor", "file"])

    holdings: dict[str, list[str]] = {}
    for executor, file in dataframe.mapInArrow(write, "executor string, file string").collect():
        holdings.setdefault(executor, []).append(file)
    return holdings


def _attend(job: Job, run_stage: Callable[[], None]) -> list[Exception]:
    """Follow the job while its stage runs, and return the stage's error, if any."""
    failures: list[Exception] = []

    def drive() -> None:
        try:
            run_stage()
        except Exception as error:
            failures.append(error)
            with suppress(FerryError):
                # In a running job, the coordinator reports which node was lost.
                if job.state != State.RUNNING:
                    job.cancel(kill=True)

    driver = in_background(drive)
    try:
        job.logs(follow=True)
    except KeyboardInterrupt:
        job.cancel()
        raise
    driver.join(_STAGE_ENDING_S)
    return failures
