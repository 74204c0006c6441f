"""Holds a step back until the jobs before it have succeeded, and gives it their files."""

from __future__ import annotations

from contextlib import suppress

from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.store import outputs, working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import Pins
from gpuferry.core.model import tree
from gpuferry.core.model.state import CANCEL, State
from gpuferry.core.system import files
from gpuferry.core.system.waiting import duration_s

_POLL_S = duration_s("pipeline-poll", 1)


def cancel_if_doomed(job: Job) -> None:
    """Ask a step to stop if an earlier one has not succeeded. Its status then gives that reason."""
    if job.broken_prerequisite():
        with suppress(OSError):
            (job.sweep or job).request(CANCEL)


def wait_for_turn(runner: JobRunner) -> None:
    """Return once all earlier steps have succeeded. Raise if the job is to stop."""
    job, state = runner.job, runner.status.state
    while True:
        awaited = job.awaited()  # first, since one may fail at any moment
        cancel_if_doomed(job)
        runner.pause(0)
        if not awaited:
            break
        if runner.status.reason != (reason := waiting_for(awaited)):
            runner.update(state=State.QUEUED, reason=reason)
            runner.note(reason)
        runner.pause(_POLL_S)
    runner.update(state=state, reason=None)


def waiting_for(awaited: list[Job]) -> str:
    names = (f"{job.plan.name} ({job.id})" if job.plan.name else f"job {job.id}" for job in awaited)
    return f"it waits for {' and '.join(names)}"


def inherit(runner: JobRunner) -> None:
    """Lay the outputs of the step that the job starts `--from` over its working copy."""
    job = runner.job
    if not (source := job.plan.cargo.awaited_job):
        return
    with job.task.supervisor.beating():
        if not job.plan.cargo.inherited:
            pins = Pins(job.root)
            job.record_inherited(_choose(runner, Job.open(job.root, source), pins))
            pins.release()
        working_copy.lay_over(job)


def _choose(runner: JobRunner, source: Job, pins: Pins) -> str:
    """Store the source's outputs as a tree, but for those whose place the user changed between."""
    store, frozen = BlobStore(source.root), outputs.freeze_outputs(source, pins)
    inputs, made = runner.job.plan.cargo, frozen["entries"]
    differing = tree.edited_since(frozen["originals"], dict(store.entries(inputs.code)), made)
    edited = sorted(differing.difference(inputs.pulled))
    if edited:
        runner.note(
            f"warning: you changed {', '.join(edited[:10])} after sending job {source.id}, "
            "so what that job saved there is not used"
        )
    inherited = tree.encode(tree.without(made, edited))
    pins.add(trees=[files.digest_of(inherited)])
    return store.add(inherited)
