"""Holds a step back until the jobs before it have succeeded, and gives it their files."""

from __future__ import annotations

from contextlib import suppress
from typing import Callable

from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.store import outputs, working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import Pins
from gpuferry.core.model import tree
from gpuferry.core.model.state import CANCEL, State, ending_in_words
from gpuferry.core.system import files
from gpuferry.core.system.errors import NoSuchJob
from gpuferry.core.system.waiting import duration_s

POLL_S = duration_s("pipeline-poll", 1)


def awaited(job: Job) -> list[Job]:
    """Return the earlier steps that have not ended."""
    return [step for step in _earlier_steps(job).values() if step and step.status().is_active]


def cancel_if_doomed(job: Job) -> bool:
    """Cancel a step if an earlier one is gone or ended without success. Say whether it did."""
    for step_id, step in _earlier_steps(job).items():
        status = step.status() if step else None
        if not (status and (status.is_active or status.state == State.SUCCEEDED)):
            how = ending_in_words(status) if status else "is gone"
            call_off(job, f"job {step_id}, which it waited for, {how}")
            return True
    return False


def call_off(job: Job, reason: str) -> None:
    """Ask a step that can never start to stop. Its status then gives the reason."""
    with suppress(OSError):
        job.pipeline.call_off(reason)
    with suppress(OSError):
        (job.sweep or job).stop_requests.make(CANCEL)


def _earlier_steps(job: Job) -> dict[str, Job | None]:
    """Return the earlier steps by id, with None for any that is gone.

    Once the job's turn has come they no longer matter, and the result is empty.
    """
    after = () if job.pipeline.has_had_its_turn() else (job.sweep or job).plan.after
    found: dict[str, Job | None] = dict.fromkeys(after)
    for step_id in found:
        with suppress(NoSuchJob):
            step = found[step_id] = Job.open(job.root, step_id)
            files.refresh_nfs_cache(step.task.path)
    return found


def wait_for_turn(runner: JobRunner) -> None:
    """Return once all earlier steps have succeeded, with what the job inherits in its working copy.

    Raise if the job is to stop.
    """
    job, state = runner.job, runner.status.state
    while True:
        # Check this first, so that a step that fails between the two checks is not missed.
        steps = awaited(job)
        is_doomed = cancel_if_doomed(job)
        runner.pause(0)
        if not (steps or is_doomed):
            break
        if steps and runner.status.reason != (reason := waiting_for(steps)):
            runner.update(state=State.QUEUED, reason=reason)
            runner.note(reason)
        runner.pause(POLL_S)
    runner.update(state=state, reason=None)
    with job.task.supervisor.beating():
        take_turn(job, runner.note)
        if job.plan.cargo.awaited_job:
            working_copy.lay_over(job)


def waiting_for(steps: list[Job]) -> str:
    names = (f"{job.plan.name} ({job.id})" if job.plan.name else f"job {job.id}" for job in steps)
    return f"it waits for {' and '.join(names)}"


def take_turn(job: Job, note: Callable[[str], None]) -> None:
    """Record that the job may start, with the outputs of the step that it starts `--from`."""
    pins, source = Pins(job.root), job.plan.cargo.awaited_job
    if not job.pipeline.has_had_its_turn():
        job.pipeline.record_turn(source and _store_inheritance(job, source, pins, note))
    job.reload_plan()
    pins.release()


def _store_inheritance(job: Job, source_id: str, pins: Pins, note: Callable[[str], None]) -> str:
    """Store the source job's outputs as a tree, without paths the user edited after sending it."""
    store, frozen = BlobStore(job.root), outputs.freeze_outputs(Job.open(job.root, source_id), pins)
    inputs, made = job.plan.cargo, frozen["entries"]
    differing = tree.edited_since(frozen["originals"], dict(store.entries(inputs.code)), made)
    edited = sorted(differing.difference(inputs.pulled))
    if edited:
        note(
            f"warning: you changed {', '.join(edited[:10])} after sending job {source_id}, "
            "so what that job saved there is not used"
        )
    inherited = tree.encode(tree.without(made, edited))
    pins.add(trees=[files.digest_of(inherited)])
    return store.add(inherited)
