"""Collects traces for `ferry profile`. Requests travel in files, so no profiler opens a port."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Callable

from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree
from gpuferry.core.model.topology import SERVER, WORKER, TaskId
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, records, threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json

if TYPE_CHECKING:
    from gpuferry.agent.distributed.coordinator.task_group import TaskGroup

_POLL_S = 0.25
_PATIENCE_S = 120  # beyond the trace's own length


def request(job: Job, channel: Channel, seconds: float) -> Json:
    """Profile the job. Return the output folder that has the traces, and any problems."""
    if not (job.plan.shape and job.plan.shape.may_profile):
        raise FerryError(f"job {job.id} was not started with --profile", "ferry rerun --profile")
    return _ask(job, seconds, 2 * _PATIENCE_S, channel.sleep)[1]


def serve_requests(job: Job, task_group: TaskGroup) -> None:
    """Have the coordinator watch for requests, and collect a trace from each task."""

    def fetch(task: TaskId, folder: str, seconds: float) -> str | None:
        target = tree.place_in(job.task.work, f"{folder}/{task.name}.xplane.pb")
        try:
            with task_group.node_of(task).open(
                "profile", task=task.name, seconds=seconds
            ) as channel:
                target.write_bytes(b"".join(channel.chunks()))
        except FerryError as error:
            return f"{task.title}: {error.message}"
        return None

    def answer(asked: Json) -> None:
        # This is the layout in which TensorBoard looks for traces.
        folder = f"profile/plugins/profile/{time.strftime('%Y_%m_%d_%H_%M_%S')}"
        tasks = task_group.with_role(WORKER, SERVER)
        problems = threads.map_in_threads(lambda task: fetch(task, folder, asked["seconds"]), tasks)
        record = {"folder": folder, "problems": list(filter(None, problems))}
        records.write(attempt.path / asked["name"] / "done.json", record)

    def keep_answering() -> None:
        while True:
            time.sleep(_POLL_S)
            with suppress(OSError):
                if asked := records.read(attempt.path / "profile.json"):
                    (attempt.path / "profile.json").unlink()
                    answer(asked)

    attempt = job.task.last_attempt()
    if job.plan.topology.may_profile:
        threads.in_background(keep_answering)


def capture(task: Job, channel: Channel, seconds: float) -> None:
    """On a node, ask one task for a trace and send it to the coordinator."""
    folder, answer = _ask(task, seconds, _PATIENCE_S, channel.sleep)
    try:
        if not (trace := next(folder.rglob("*.xplane.pb"), None)):
            raise FerryError(answer["problem"] or "the profiler wrote no trace")
        for chunk in files.read_chunks(trace):
            channel.send_bytes(chunk)
    finally:
        files.remove(folder)


def _ask(
    job: Job, seconds: float, patience_s: float, sleep: Callable[[float], None]
) -> tuple[Path, Json]:
    attempt, deadline = job.task.last_attempt(), time.monotonic() + seconds + patience_s
    folder = files.private_folder(attempt.path / f"trace-{time.time_ns()}")
    records.write(attempt.path / "profile.json", {"name": folder.name, "seconds": seconds})
    while "done.json" not in files.names_in(folder):
        if attempt.exit_record.exists() or not job.status().is_active:
            raise FerryError("it ended before the trace was taken")
        if time.monotonic() > deadline:
            raise FerryError("no profiler answered", "again, once the script has begun to train")
        sleep(_POLL_S)
    return folder, records.read(folder / "done.json") or {}
