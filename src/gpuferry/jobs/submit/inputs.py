"""Gathers what a job consists of, from the project as it is now or from an earlier job."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from gpuferry import backends
from gpuferry.core.model.plan import Console, Inputs, Plan
from gpuferry.core.model.report import JobReport, TrialReport
from gpuferry.core.model.state import FAILED_STATES
from gpuferry.core.model.tree import Tree
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError, LinkLost, NoSuchJob, UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs import index
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import ConsoleReporter, Reporter
from gpuferry.jobs.submit.packing import Packer
from gpuferry.link.client import AgentClient
from gpuferry.plan import as_of, containers
from gpuferry.plan import spec as specs
from gpuferry.plan.config import UserConfig
from gpuferry.plan.needs import discovery
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.options import Options, kept_by_rerun, merge
from gpuferry.plan.planner import JobRequest
from gpuferry.plan.program import COMMAND, SERVICE, SHELL, Program
from gpuferry.plan.projects import find_project
from gpuferry.plan.spec import Spec

_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz23456789"  # none that can be mistaken for another


class PreviousJob(NamedTuple):
    """An earlier job that is to be run again."""

    job: KnownJob
    agent: AgentClient
    plan: Plan
    report: JobReport
    resume: bool
    as_it_was: bool = False  # for a move: the job never started, and keeps all its inputs


def load_previous(job: KnownJob, on: str | None, links: ExitStack, *, resume: bool) -> PreviousJob:
    """Read a job from its host, or if that is gone, from `on`, which may share its home."""
    from gpuferry.jobs.outputs import record

    record.require_on_host(job)
    if job.pool and not (job.is_sweep or "." in job.id):
        from gpuferry.jobs import failover

        job, on = failover.by_any_host(job), None
    try:
        backend = links.enter_context(backends.connect(job.target))
        plan = backend.agent.plan(job.id, keep=True)
    except LinkLost as unreachable:
        if on is None:
            raise
        try:
            return load_previous(
                job._replace(target=UserConfig().target(on)), None, links, resume=resume
            )
        except NoSuchJob:
            raise unreachable from None
    return PreviousJob(job, backend.agent, plan, backend.status([job.id])[0], resume)


def spec_again(earlier: PreviousJob, typed: Json, reporter: Reporter) -> Spec:
    """Return the earlier job's spec, with the `typed` options over it."""
    job, stored = earlier.job, earlier.plan.spec
    project = Path(job.project) if job.project else find_project(Path.cwd())
    earlier_options = job.options or stored["options"]
    if not job.options and (earlier_options["secret"] or earlier_options["env_file"]):
        reporter.warn(f"job {job.id} came from another computer; give its secrets again")
    inherited = kept_by_rerun(earlier_options, is_same_computer=bool(job.options))
    if "." in job.id and inherited.get("name"):  # a trial must not take over its sweep's name
        inherited["name"] += f"-{job.id.partition('.')[2]}"
    overrides, user = specs.read_typed(typed, project), UserConfig()
    if overrides.get("as_of") == as_of.COMMIT:  # use the commit of the earlier job's code
        overrides["as_of"] = as_of.day_of_commit(project, stored.get("commit") or "HEAD")
    options = _with_unmet_steps(merge(inherited, overrides), earlier)
    before = job.target if "." in job.id else job.pool or job.target
    target = user.target(options.on or before.name, options.via)
    if not (options.on or "via" in typed) and target.place != before.place:
        target = before  # the name now stands for another target
    program = records.from_json(Program, stored["program"])
    if program.kind == SERVICE:
        raise UsageError(
            f"job {job.id} served a client, and cannot run again without one",
            f"--from {job.id}, to start another with its files",
        )
    typed_names, given = specs.asked_for(typed), {*inherited, *overrides}
    return specs.checked(
        Spec(project, earlier.plan.folder, program, options, target, typed_names, given)
    )


def _with_unmet_steps(options: Options, earlier: PreviousJob) -> Options:
    """Have a step that never started wait for the same jobs again, unless others are named."""
    if earlier.report.started or earlier.as_it_was:
        return options
    inputs = earlier.plan.cargo
    after = options.after or [job for job in earlier.plan.after if job != inputs.awaited_job]
    if inputs.awaited_job and not (inputs.inherited or options.from_):
        return options._replace(after=[*after, inputs.awaited_job], from_=inputs.awaited_job)
    return options._replace(after=after)


def what_is_left(spec: Spec, earlier: PreviousJob, only_failed: bool) -> Spec | None:
    """Return the spec for what is to run again, or None if nothing is.

    Of a sweep, that is all trials, the failed ones, or when resuming, the unfinished.
    """
    from gpuferry.jobs import pool_sweeps, status
    from gpuferry.jobs.outputs import record

    sweep = earlier.plan.sweep
    parts = status.refresh(pool_sweeps.all_parts_of(earlier.job)[1:], ConsoleReporter(quiet=True))
    if only_failed or (sweep and earlier.resume):
        for report in (earlier.report, *(part.last_report for part in parts)):
            _require_ended(report)
    if sweep is None:
        return None if only_failed and earlier.report.state not in FAILED_STATES else spec
    trials = earlier.agent.trials(earlier.job.id, with_metrics=False)
    for part in parts:
        record.require_on_host(part)
        with backends.connect(part.target) as backend:
            trials += backend.agent.trials(part.id, with_metrics=False)
    trials.sort(key=lambda trial: int(trial.id.partition(".")[2]))
    if only_failed:
        trials = [trial for trial in trials if trial.state in FAILED_STATES]
    elif earlier.resume:
        trials = [trial for trial in trials if trial.label not in ("succeeded", "stopped")]
        if spec.target.place != (earlier.job.pool or earlier.job.target).place:
            raise FerryError("a sweep resumes only where it ran", "ferry resume for each trial")
    resumed = [_folder_to_resume(trial, earlier.plan) for trial in trials if earlier.resume]
    rows = [[trial.parameters[name] for name in sweep.names] for trial in trials]
    left = sweep._replace(rows=rows, resumed=resumed, own_numbers=(), own_parallel=None, parts=())
    return spec._replace(sweep=left) if rows else None


def _folder_to_resume(trial: TrialReport, plan: Plan) -> str | None:
    """Return the job whose folder the trial resumes. An unstarted one has none of its own."""
    own = trial.id
    return own if trial.started else plan.trial(int(own.partition(".")[2])).cargo.resumed_job


def gather(
    spec: Spec, earlier: PreviousJob | None, console: Console, packer: Packer, links: ExitStack
) -> JobRequest:
    trees = _pack_again(spec, earlier, packer) if earlier else _pack(spec, packer)
    trees = trees._replace(image=_pack_image(spec, earlier, packer))
    if spec.options.from_ in spec.options.after:
        from gpuferry.jobs.submit import inheritance

        pulled = inheritance.pulled_into(spec.project, packer.code or packer.read_tree(trees.code))
        trees = trees._replace(
            inherited=None, awaited_job=spec.options.from_, pulled=sorted(pulled)
        )
    elif spec.options.from_ and not (earlier and earlier.as_it_was):
        trees = trees._replace(inherited=_inherited(spec, trees.code, packer, links))
    job_request = JobRequest(new_id(), time.time(), spec, Needs(), trees, console)
    if earlier:
        if "requirements" in spec.typed:
            raise UsageError("a job that runs again keeps its requirements", "--with, or ferry run")
        stored = earlier.plan.spec
        needs = Needs.from_json(stored["needs"])._replace(warnings=())
        # With another `--as-of` day, the earlier job's versions must not be reused.
        is_same_day = spec.options.as_of == stored["options"].get("as_of")
        preferred = earlier.report.packages or earlier.plan.stack.preferred
        if (version := earlier.report.python) and is_same_day and not earlier.as_it_was:
            needs = needs._replace(python=version.rpartition(".")[0])
        return job_request._replace(
            needs=discovery.with_what_options_add(needs, spec),
            preferred=preferred if is_same_day and not spec.options.refresh else (),
            commit=stored.get("commit"),
            is_dirty=stored.get("dirty"),
        )
    if repository := packer.repository:
        job_request = job_request._replace(
            commit=repository.commit, is_dirty=bool(repository.changes)
        )
    return job_request._replace(needs=discovery.for_spec(spec, packer.code_paths))


def _inherited(spec: Spec, code: str, packer: Packer, links: ExitStack) -> str:
    """Return the tree of the outputs that `--from` lays over the code."""
    from gpuferry.jobs import failover
    from gpuferry.jobs.outputs import record
    from gpuferry.jobs.submit import inheritance

    source = index.find(str(spec.options.from_))
    record.require_on_host(source)
    source = failover.by_any_host(source)
    backend = links.enter_context(backends.connect(source.target))
    for report in backend.status([source.id]):
        _require_ended(report)
    packer.add_host(backend.agent)
    if spec.options.dry_run:
        return f"the outputs of job {source.id}"
    frozen = backend.agent.freeze_outputs(source.id)
    current = packer.read_tree(code)
    return packer.add_tree(
        inheritance.choose(source.id, frozen, current, spec.project, packer.reporter)
    )


def _pack(spec: Spec, packer: Packer) -> Inputs:
    code = packer.add_code(spec)
    return Inputs(code, {path: packer.add_data(spec, path) for path in spec.options.data})


def _pack_image(spec: Spec, earlier: PreviousJob | None, packer: Packer) -> str | None:
    """Return the tree with the image's file. A job that runs again keeps the one that it had."""
    had = earlier.plan.cargo.image if earlier and "image" not in spec.typed else None
    if had and spec.uses_apptainer:
        return had
    file = containers.file_to_send(spec)
    return packer.add_files([file], "image") if file else None


def _pack_again(spec: Spec, earlier: PreviousJob, packer: Packer) -> Inputs:
    packer.add_host(earlier.agent)
    had = trees = earlier.plan.cargo._replace(awaited_job=None, pulled=())
    data = {path: trees.data.get(path) or packer.add_data(spec, path) for path in spec.options.data}
    trees = trees._replace(data=data, resumed_job=None, resumed_tree=None, wheels=None)
    if earlier.as_it_was and (resumed := earlier.plan.cargo.resumed_job):
        return trees._replace(resumed_tree=_freeze(earlier.agent, resumed, spec.options))
    if earlier.as_it_was:
        return had._replace(data=data, wheels=None)
    if not earlier.resume or spec.sweep:
        return trees
    _require_ended(earlier.report)
    for path in earlier.report.cut_short:
        packer.reporter.warn(
            f"job {earlier.job.id} was killed with {path} open for writing, so it may be "
            f"incomplete; to use a whole copy, put it in the project and run with --from"
        )
    if not earlier.report.started:  # it has no folder of its own: start as it would have
        return had._replace(data=data, wheels=None)
    # A pool counts as the same place until one of its hosts is chosen.
    if spec.target.place == earlier.job.target.place or spec.target.is_pool:
        return trees._replace(resumed_job=earlier.job.id)
    whole = _freeze(earlier.agent, earlier.job.id, spec.options)
    return trees._replace(resumed_tree=whole)


def project_now(job: KnownJob) -> tuple[Tree, Packer]:
    """Return the files that the job's command would send today, and the means of reading them."""
    project = Path(job.project) if job.project else find_project(Path.cwd())
    if not project.is_dir():
        raise UsageError(f"the project {project} is gone", f"ferry code {job.id} --to DIR")
    script = next(iter(job.report.command if job.report else ()), "")
    is_shell = (project / job.folder / script).suffix in (".sh", ".sbatch", ".slurm")
    path = os.path.normpath(os.path.join(job.folder, script))
    program = Program(SHELL, [script], path) if is_shell else Program(COMMAND, [script])
    packer = Packer(ConsoleReporter(quiet=True))
    spec = Spec(project, job.folder, program, merge(job.options or {}), job.target, ())
    return packer.look_at_code(spec), packer


def _require_ended(report: JobReport) -> None:
    if report.is_active and not report.stale:
        raise FerryError(f"job {report.id} is still {report.state}", f"ferry wait {report.id}")


def _freeze(agent: AgentClient, job_id: str, options: Options) -> str:
    if options.dry_run:
        return f"the folder of job {job_id}"
    return agent.freeze_sandbox(job_id)


def new_id() -> str:
    first, *rest = os.urandom(8)  # a letter first, so that no spreadsheet takes it for a number
    return _ID_LETTERS[first % 23] + "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in rest)
