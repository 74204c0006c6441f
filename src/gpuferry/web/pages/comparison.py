"""The page that sets jobs side by side: what differs, their curves, and their code."""

from contextlib import ExitStack
from itertools import islice

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.jobs import code_store, comparing, index, pool_sweeps, views
from gpuferry.jobs.code_store import Code
from gpuferry.jobs.comparing import Run
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import trials
from gpuferry.jobs.reporter import ConsoleReporter
from gpuferry.web import charts, responses, routing
from gpuferry.web.charts import Pen

_MOST_DIFF_LINES = 2000


def page(request: Request) -> Response:
    parts = [part for job in _ticked(request) for part in pool_sweeps.parts_of(job)]
    return responses.html(
        request,
        "comparison.html",
        is_active=any(part.is_active for part in parts),
        away=responses.troubled_hosts(request, parts),
    )


def runs(request: Request) -> Response:
    jobs = _ticked(request)
    for part in (part for job in jobs for part in pool_sweeps.parts_of(job)):
        if not part.is_cleaned:
            responses.agent_of(request, part)  # fail at once if the host is unreachable
    every = comparing.runs_of(jobs, ConsoleReporter(quiet=True))
    if not (shown := every[: charts.MOST_OVERLAID]):
        raise FerryError("nothing is known of those jobs")
    metric = next(filter(None, (trials.metric_of(job.report, None) for job in jobs)), None)
    pens = [Pen(run.job.id, _label(run), number) for number, run in enumerate(shown)]
    found = {
        pen: responses.agent_of(request, run.job).curves(run.job.id)
        for pen, run in zip(pens, shown, strict=True)
        if run.job.last_report.started and not run.job.is_cleaned
    }
    return responses.html(
        request,
        "runs.html",
        responses.status_of(list(found.values())),
        pens=pens,
        total=len(every),
        sections=comparing.table(shown, None),
        has_cleaned=any(run.job.is_cleaned for run in shown),
        charts=charts.overlaid([(pen, read["curves"]) for pen, read in found.items()], metric),
    )


def code(request: Request) -> Response:
    first, *others = _ticked(request)
    with ExitStack() as connections:
        old, diffs = Code(first, connections), {}
        for job in others:
            new = Code(job, connections)
            lines = code_store.diff(old.entries, old.read, new.entries, new.read)
            diffs[job.id] = list(islice(lines, _MOST_DIFF_LINES + 1))
    return responses.html(request, "diffs.html", first=first, diffs=diffs, most=_MOST_DIFF_LINES)


def _ticked(request: Request) -> list[KnownJob]:
    """Return the jobs that the URL names, the oldest first."""
    if not (ids := dict.fromkeys(request.query_params.getlist("job"))):
        raise UsageError("no job is ticked", "tick some in the list of jobs")
    return sorted((responses.job_of(request, each) for each in ids), key=lambda job: job.submitted)


def _label(run: Run) -> str:
    report = run.job.last_report
    words = views.parameters(report.parameters) if report.parameters else report.name
    return f"{words} ({index.whole_id(report.id)})" if words else report.id


ROUTES: list[BaseRoute] = [
    routing.view("/compare", page),
    routing.view("/compare/runs", runs),
    routing.view("/compare/code", code),
]
