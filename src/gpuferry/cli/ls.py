"""`ferry ls`, which lists jobs."""

import json
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

import click

from gpuferry.cli import parameters
from gpuferry.cli.output import print_table, reporter
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import State
from gpuferry.core.system.records import Json
from gpuferry.jobs import index, pool_sweeps, status, views
from gpuferry.jobs.index import KnownJob, Stub
from gpuferry.plan.config import UserConfig

_FINISHED_SHOWN = 20
_COMMAND_WIDTH = 60


@click.command()
@click.option(
    "-a", "--all", "everything", is_flag=True, help="Show every finished job, cleaned ones too."
)
@click.option("--here", is_flag=True, help="Show only this project's jobs.")
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def ls(everything: bool, here: bool, on: str | None, as_json: bool, **_: bool) -> None:
    """List jobs, the newest first.

    With --on, all your jobs on that target, also those sent from another computer.
    """
    if on:
        stubs, fresh = _discover(on)
    else:
        stubs = index.stubs(reporter.warn)
        fresh = status.refresh(list(index.each(s.id for s in stubs if s.is_active)), reporter)
        for job in index.each_cleaned() if everything else ():
            stubs.append(Stub(job.submitted, job.id, False))
            fresh.append(job)
    listing = _Listing(sorted(stubs, reverse=True), fresh)
    if here:
        project = index.current_project() or Path.cwd()
        own = {job.id for job in listing.jobs() if index.belongs_to(project, job)}
        listing.stubs = [stub for stub in listing.stubs if own & {stub.id, index.whole_id(stub.id)}]
    if as_json:
        _print_json_list(map(views.as_json, listing.jobs()))
        return
    if not listing.stubs:
        reporter.say("no jobs to list; ferry run train.py starts one")
        return
    active = {index.whole_id(stub.id) for stub in listing.stubs if stub.is_active}
    finished = [stub.id for stub in listing.stubs if index.whole_id(stub.id) not in active]
    hidden = set() if everything else set(finished[_FINISHED_SHOWN:])
    header = ["JOB", "NAME", "STATE", "PROJECT", "TARGET", "GPUS", "SUBMITTED", "TIME", "COMMAND"]
    rows = [_row(job.report, job.is_cleaned) for job in listing.jobs(but=hidden) if job.report]
    table = [[*header, "NOTE"], *rows]
    print_table(table if any(row[-1] for row in rows) else [row[:-1] for row in table])
    if hidden:
        reporter.say(f"and {len(hidden):,} older; --all shows them")


def _discover(on: str) -> tuple[list[Stub], list[KnownJob]]:
    """Return stubs for the target's jobs, and those jobs that are active or not in the index."""
    stubs, fresh, parts = [], [], set[str]()
    for job in status.discover(UserConfig().target(on), reporter):
        stubs.append(Stub(job.submitted, job.id, job.is_active))
        if job.is_active or not (stored := index.load(job.id)) or stored.report != job.report:
            fresh.append(job)
        if job.report:
            parts.update(job.report.parts)
    on_other_hosts = index.each(parts - {stub.id for stub in stubs})
    return stubs, [*fresh, *status.refresh(list(on_other_hosts), reporter)]


class _Listing:
    """The jobs to list. Those just refreshed are in memory; the rest are loaded when printed."""

    def __init__(self, stubs: Sequence[Stub], fresh: Sequence[KnownJob]) -> None:
        self._fresh = {job.id: job for job in fresh}
        self.stubs = [
            stub._replace(is_active=job.is_active) if (job := self._fresh.get(stub.id)) else stub
            for stub in stubs
            # An active job that was not refreshed is one that no host has confirmed.
            if stub.id in self._fresh or not stub.is_active
        ]

    def jobs(self, but: Container[str] = ()) -> Iterator[KnownJob]:
        ids = (stub.id for stub in self.stubs if stub.id not in but)
        jobs = (self._fresh.get(job_id) or index.load(job_id) for job_id in ids)
        return pool_sweeps.folded(filter(None, jobs), lambda job: self._fresh.get(job.id, job))


def _print_json_list(items: Iterable[Json]) -> None:
    """Print the items as `print_json` would, without holding them all."""
    before = "["
    for item in items:
        print(before, json.dumps([item], indent=2)[1:-2], sep="", end="")
        before = ","
    print("[]" if before == "[" else "\n]")


def _row(report: JobReport, is_cleaned: bool) -> list[str]:
    waiting = report.reason if report.state == State.QUEUED else None
    notes = (views.tally(report), waiting, views.stall(report))
    command = views.command(report)
    return [
        report.id,
        report.name or "-",
        views.state(report),
        os.path.basename(report.project or "") or "-",
        report.target,
        ",".join(views.gpu(gpu) if "host" in gpu else f"#{views.gpu(gpu)}" for gpu in report.gpus)
        or "-",
        views.local_time(report.submitted)[5:16],
        views.run_time(report),
        command if len(command) <= _COMMAND_WIDTH else f"{command[: _COMMAND_WIDTH - 3]}...",
        "; ".join(filter(None, (*notes, "cleaned" if is_cleaned else None))),
    ]
