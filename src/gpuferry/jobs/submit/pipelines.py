"""Decides whether the target or this machine waits for the jobs that `--after` names."""

from collections.abc import Sequence

from gpuferry.core.model.state import FAILED_STATES, State, Status, ending_in_words
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.jobs import connections, failover, follow, index, pool_sweeps, status
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter
from gpuferry.plan import spec as specs
from gpuferry.plan.spec import Spec


def resolve(spec: Spec, reporter: Reporter) -> Spec:
    """Return the spec with the earlier jobs as ids, and only the active ones left in `after`.

    If the target cannot wait for those jobs, this function waits for them.
    """
    options = spec.options

    named = [status.find(reference, reporter) for reference in options.after]
    steps = _as_of_now([part for job in named for part in pool_sweeps.all_parts_of(job)], reporter)
    source = None
    if options.from_:
        [source] = _as_of_now([status.find(options.from_, reporter)], reporter)
    if source and source.is_sweep:
        raise UsageError(f"--from: {source.id} is a sweep", f"one trial, such as {source.id}.1")
    for step in steps:
        _require_no_failure(step)
    if source and source.is_active and not source.last_report.stale:
        steps.append(source)
    elif source and not source.last_report.started:
        reporter.warn(f"job {source.id} never started, so it has no outputs of its own")
    elif source and source.last_report.state in FAILED_STATES:
        reporter.say(f"job {source.id} did not succeed; starting from what it left")
    steps = [step for step in steps if step.is_active]
    after = list(dict.fromkeys(step.id for step in steps))
    spec = spec._replace(options=options._replace(after=after, from_=source and source.id))
    if not steps:
        return spec
    if obstacle := _why_not_there(spec, steps, reporter):
        return wait_here(spec, obstacle, reporter)
    # A distributed job keeps its pool, and only its chief goes to the host that has the steps.
    member = None if options.is_distributed else _member_with(spec, steps)
    return member or spec


def wait_here(spec: Spec, obstacle: str, reporter: Reporter) -> Spec:
    """Return the spec without `after`, once those jobs have succeeded. Raise if one does not."""
    for step in () if spec.options.dry_run else map(index.find, spec.options.after):
        needs_this_machine = f"waiting for job {step.id} needs this computer, since {obstacle}"
        if spec.options.detach:
            hint = "without -d, and keep ferry running; or see who can wait, in docs/pipelines.md"
            raise FerryError(needs_this_machine, hint)
        reporter.warn(f"{needs_this_machine}; the project is sent when that job has succeeded")
        with connections.connect(failover.by_any_host(step).target, reporter) as backend:
            _require_no_failure(follow.await_end(backend.agent, step, None))
    return spec._replace(options=spec.options._replace(after=[]))


def _as_of_now(jobs: Sequence[KnownJob], reporter: Reporter) -> list[KnownJob]:
    """Return the jobs with their present reports. Raise if nothing is known of one."""
    current, ids = status.refresh(jobs, reporter), {job.id for job in jobs}
    if len(current) < len(ids):
        unknown = min(ids - {job.id for job in current})
        raise FerryError(
            f"how job {unknown} stands is not known, so nothing is started", "ferry ls"
        )
    return current


def _require_no_failure(step: KnownJob) -> None:
    if not step.is_active and (report := step.last_report).state != State.SUCCEEDED:
        how = ending_in_words(Status(report.state, report.exit_code, reason=report.reason))
        raise FerryError(
            f"job {step.id} {how}, so nothing is started",
            f"ferry show {step.id}; then --after JOB or --from JOB, with the job that replaces it",
        )


def _member_with(spec: Spec, steps: Sequence[KnownJob]) -> Spec | None:
    """Return the spec for the target, or the host of its pool, that has all the steps."""
    places = {None if step.is_cleaned else step.target.place for step in steps}
    members = specs.for_members(spec).values() if spec.target.is_pool else [spec]
    return next((member for member in members if places == {member.target.place}), None)


def _why_not_there(spec: Spec, steps: Sequence[KnownJob], reporter: Reporter) -> str | None:
    """Return why the target cannot wait for the steps, or None if it can."""
    if member := _member_with(spec, steps):
        with connections.connect(member.target, reporter) as backend:
            return backend.why_no_step_can_wait()
    names = sorted({step.target.name for step in steps})
    if spec.target.is_pool and len(names) == 1:
        return f"{names[0]} is not in {spec.target.name}"
    return f"{spec.target.name} cannot see the jobs on {' and '.join(names)}"
