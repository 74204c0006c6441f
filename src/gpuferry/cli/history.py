"""`ferry compare`, `diff` and `code`, which show the results and the code of earlier runs."""

import csv
import io
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from gpuferry.cli import parameters, results
from gpuferry.cli.output import print_json, print_table, reporter
from gpuferry.core.model import tree
from gpuferry.core.model.metric import Metric
from gpuferry.core.rpc.file_stream import write_chunks
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.quantities import count_of
from gpuferry.jobs import code_store, comparing, index, views
from gpuferry.jobs.code_store import Code
from gpuferry.jobs.outputs import trials
from gpuferry.jobs.reporter import printable
from gpuferry.jobs.submit import inputs
from gpuferry.plan.textfiles import shown

_MOST_PACKAGES, _MOST_METRICS, _CELL_WIDTH = 15, 20, 40
_MOST_SIDE_BY_SIDE = 6  # more runs get a row each


@click.command()
@parameters.jobs_argument
@parameters.run_options(
    *("on", "metric", "csv", "quiet", "verbose"),
    metric="Show only this figure, and put the best run first.",
    csv="Write the table there, with a row for each run.",
)
@parameters.json_option
def compare(jobs: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Show runs side by side: how they ended, what differs between them, and their metrics.

    A sweep stands for its trials.
    """
    found = [parameters.find_job(reference, given["on"]) for reference in jobs]
    runs = comparing.runs_of(found, reporter)
    if not runs:
        raise FerryError("nothing is known of those jobs", "ferry ls")
    if metric := given["metric"] and Metric.parse(given["metric"]):
        runs = comparing.ranked(runs, metric)
        if not any(metric.name_in(run.metrics) for run in runs):
            results.warn_of_absent(metric, comparing.metric_names(runs, None))
    sections = comparing.table(runs, metric or None)
    if given["csv"]:
        _export([row for rows in sections.values() for row in rows], Path(given["csv"]))
    if as_json:
        listed = [{**views.as_json(run.job), "metrics": run.metrics} for run in runs]
        print_json({"jobs": listed, **comparing.differences(runs)})
        return
    for kind, most in (("packages", _MOST_PACKAGES), ("metrics", _MOST_METRICS)):
        if (hidden := len(sections[kind]) - most) > 0:
            del sections[kind][most:]
            reporter.say(f"{hidden} more {kind} are left out; --json and --csv have them all")
    table = [list(map(_clipped, row)) for rows in sections.values() for row in rows]
    print_table(table if len(runs) <= _MOST_SIDE_BY_SIDE else list(zip(*table, strict=True)))


def _clipped(cell: str) -> str:
    cell = cell.replace("\n", "\\n")
    return cell if len(cell) <= _CELL_WIDTH else f"{cell[: _CELL_WIDTH - 3]}..."


def _export(table: list[list[str]], path: Path) -> None:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for row in zip(*table, strict=True):
        writer.writerow("" if cell == "-" else trials.as_cell(cell) for cell in row)
    results.write_csv(trials.for_spreadsheets(text.getvalue()), path)


@click.command()
@parameters.job_argument
@click.argument("other", metavar="[JOB]", required=False)
@parameters.run_options("on", "quiet", "verbose")
def diff(job: str, other: str | None, on: str | None, **_: bool) -> None:
    """Print a unified diff from one job's code to another's, or to the project as it is now."""
    first = parameters.find_job(job, on)
    with ExitStack() as connections:
        old = Code(first, connections)
        if other:
            new = Code(parameters.find_job(other, on), connections)
            entries, read = new.entries, new.read
        else:
            entries, packer = inputs.project_now(first)
            read = lambda path: b"".join(packer.source(entries[path].content)(0))  # noqa: E731
        line = None
        for line in code_store.diff(old.entries, old.read, entries, read):
            shown_line = printable(line.expandtabs()) if sys.stdout.isatty() else line
            sys.stdout.buffer.write(shown_line.encode(errors="surrogateescape"))
    if line is None:
        reporter.say("the code is the same")


@click.command()
@parameters.job_argument
@click.option("--to", metavar="DIR", type=Path, required=True, help="A new or empty folder.")
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def code(job: str, to: Path, on: str | None, as_json: bool, **_: bool) -> None:
    """Write out the project as that job was sent it, without its outputs and its --data."""
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise UsageError(f"--to: {shown(to)} is in use, and nothing is overwritten", "a new folder")
    found, written, missing = parameters.find_job(job, on), [], []
    with code_store.opened(found) as sent:
        to.mkdir(parents=True, exist_ok=True)
        for path, entry in sent.entries.items():
            target = tree.place_in(to, path)
            if entry.kind == tree.FOLDER:
                target.mkdir(exist_ok=True)
            elif entry.kind == tree.LINK:
                target.symlink_to(entry.content)
            elif _write(sent, path, target):
                written.append(path)
            else:
                missing.append(path)
    for path in missing:
        reporter.warn(f"{path} was not kept here, and {found.target.name} does not give it")
    if as_json:
        print_json(
            {"id": found.id, "folder": str(to.resolve()), "files": written, "missing": missing}
        )
    else:
        reporter.say(
            f"{count_of(len(written), 'file')} of job {index.whole_id(found.id)} in {shown(to)}"
        )


def _write(sent: Code, path: str, target: Path) -> bool:
    if os.path.lexists(target):  # the name collides with another, as when case is ignored
        return False
    try:
        write_chunks(target, sent.chunks(path))
    except FerryError:
        target.unlink()
        return False
    target.chmod(sent.entries[path].mode & 0o777)
    return True
