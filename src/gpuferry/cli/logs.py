"""`ferry logs`, which prints a job's output from its host or from its record here."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from gpuferry.cli import parameters
from gpuferry.cli.output import reporter
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.topology import CHIEF, TaskId, Topology, place_tasks
from gpuferry.core.system.errors import UsageError
from gpuferry.jobs import connections, index
from gpuferry.jobs.ending import warn_of_gap
from gpuferry.jobs.follow import Follower, PrefixedSink, Sink
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import record, trials
from gpuferry.jobs.outputs.record import Record
from gpuferry.link.client import AgentClient


@click.command()
@parameters.job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--role", metavar="ROLE[:N]", help="Of a distributed job, such as worker:1.")
@parameters.run_options("on", "quiet", "verbose")
def logs(job: str, follow: bool, role: str | None, on: str | None, **_: bool) -> None:
    """Print a job's stdout and stderr. Ctrl-C only stops watching.

    For a sweep, those of one trial after another, each line marked with its number.
    """
    for part in parameters.find_parts([job], on):
        _print_logs(part, role, follow=follow)


def _print_logs(found: KnownJob, role: str | None, *, follow: bool) -> None:
    if saved := record.with_logs(found):
        print_record(found, saved, role=role, with_notes=follow)
        return
    with connections.connect(found.target, reporter) as backend:
        agent, sinks = backend.agent, _streams()
        if role:
            topology = agent.plan(found.id).shape
            tasks = topology and place_tasks(topology, [""] * topology.most_nodes)
            sinks = _of_role(role, found.id, tasks)
        if found.is_sweep:
            _print_each_trial(agent, found.id, follow)
        else:
            follower = Follower(agent, found.id, sinks, reporter if follow else None)
            found = index.update(found, follower.run(until_the_end=follow))
            _explain(found.last_report)
        if found.is_sweep or not found.is_active:
            record.try_to_fetch(agent, found, reporter)


def _streams() -> dict[str, Sink]:
    return {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}


def _marked_streams(mark: str) -> dict[str, PrefixedSink]:
    streams = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    return {name: PrefixedSink(stream, f"[{mark}] ".encode()) for name, stream in streams.items()}


def _explain(report: JobReport) -> None:
    warn_of_gap(report, reporter)
    if not report.started:
        why = f": {report.reason}" if report.reason else ""
        reporter.say(f"job {report.id} has not run ({report.state}){why}")


def _of_role(role: str, job_id: str, tasks: Sequence[TaskId] | None) -> dict[str, Sink]:
    """Return the sinks for a role's tasks. If there are several, each line gets a prefix."""
    known = tasks or place_tasks(Topology(), [""])
    wanted = re.sub(r"[-: ]+", "-", role.strip().lower())
    chosen = known[:1] if wanted == CHIEF else [s for s in known if wanted in (s.role, s.name)]
    if not chosen:
        last = {task.role: task.number for task in known}
        has = ", ".join(f"{name}:0 to {name}:{n}" if n else f"{name}:0" for name, n in last.items())
        raise UsageError(f"job {job_id} has no task {role}", f"--role with {has}")
    if not tasks:
        return _streams()
    sinks: dict[str, Sink] = {}
    for task in chosen:
        streams = _marked_streams(task.title) if chosen[1:] else _streams()
        sinks.update({f"{task.name}.{name}": stream for name, stream in streams.items()})
    return sinks


def print_record(
    job: KnownJob, saved: Record, *, role: str | None = None, with_notes: bool
) -> None:
    if with_notes:
        saved.replay_notes(reporter)
    tasks = [TaskId(task.role, task.index, "") for task in saved.report.tasks or ()]
    saved.replay(_of_role(role, job.id, tasks) if role else _streams())
    _explain(saved.report)
    for trial in saved.trials:
        if of_trial := record.load(trial.id):
            with _lines_of_trial(trial.id) as sinks:
                of_trial.replay(sinks)
            warn_of_gap(of_trial.report, reporter)


def _print_each_trial(agent: AgentClient, sweep_id: str, follow: bool) -> None:
    for trial in trials.fetch(agent, sweep_id):
        if follow or trial.started:
            with _lines_of_trial(trial.id) as sinks:
                report = Follower(agent, trial.id, sinks, None).run(until_the_end=follow)
            warn_of_gap(report, reporter)


@contextmanager
def _lines_of_trial(trial_id: str) -> Iterator[dict[str, PrefixedSink]]:
    sinks = _marked_streams(f"trial {trial_id.partition('.')[2]}")
    yield sinks
    for sink in sinks.values():
        sink.end_line()
