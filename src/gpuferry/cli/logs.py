"""`ferry logs`"""

import re
import sys

import click

from gpuferry import backends
from gpuferry.agent.distributed.shape import CHIEF, Shape, cast
from gpuferry.agent.errors import UsageError
from gpuferry.agent.plan import Plan
from gpuferry.cli import parameters
from gpuferry.cli.output import voice
from gpuferry.jobs import index, trials
from gpuferry.jobs.ending import warn_of_gap
from gpuferry.jobs.follow import Follower, Marked, Sink
from gpuferry.link.link import Link


@click.command()
@parameters.job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--role", metavar="ROLE[:N]", help="Of a distributed job, such as worker:1.")
@parameters.run_options("on", "quiet", "verbose")
def logs(job: str, follow: bool, role: str | None, on: str | None, **_: bool) -> None:
    """Print a job's stdout and stderr. Ctrl-C only stops watching.

    For a sweep, those of one trial after another, each line marked with its number.
    """
    found = parameters.find_job(job, on)
    sinks: dict[str, Sink] = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    with backends.connect(found.target) as backend:
        backend.storage.on_trouble = voice.say
        if role:
            sinks = _of_role(
                role, Plan.from_json(backend.storage.call("plan", job=found.id, keep=False))
            )
        if found.is_sweep:
            _print_each_trial(backend.storage, found.id, follow)
            return
        follower = Follower(backend.storage, found.id, sinks, voice if follow else None)
        report = follower.run(until_the_end=follow)
    index.update(found, report)
    warn_of_gap(report, voice)
    if not report["started"]:
        why = f": {report['reason']}" if report["reason"] else ""
        voice.say(f"job {found.id} has not run ({report['state']}){why}")


def _of_role(role: str, plan: Plan) -> dict[str, Sink]:
    """One task's logs are as it wrote them. The lines of several are marked."""
    shape, streams = (
        plan.shape or Shape(),
        {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer},
    )
    seats = cast(shape, [""] * shape.most_nodes)
    wanted = re.sub(r"[-: ]+", "-", role.strip().lower())
    chosen = seats[:1] if wanted == CHIEF else [s for s in seats if wanted in (s.role, s.name)]
    if not chosen:
        last = {seat.role: seat.number for seat in seats}
        has = ", ".join(f"{name}:0" + f" to {name}:{n}" * bool(n) for name, n in last.items())
        raise UsageError(f"job {plan.id} has no task {role}", f"--role with {has}")
    if not plan.shape:
        return dict(streams)
    return {
        f"{seat.name}.{name}": Marked(stream, f"[{seat.title}] ".encode()) if chosen[1:] else stream
        for seat in chosen
        for name, stream in streams.items()
    }


def _print_each_trial(link: Link, sweep_id: str, follow: bool) -> None:
    for trial in trials.fetch(link, sweep_id):
        if follow or trial["started"]:
            mark = f"[trial {trial['id'].partition('.')[2]}] ".encode()
            streams = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
            sinks = {name: Marked(stream, mark) for name, stream in streams.items()}
            report = Follower(link, trial["id"], sinks, None).run(until_the_end=follow)
            for sink in sinks.values():
                sink.end_line()
            warn_of_gap(report, voice)
