"""The pages that give an overview: of GPUs, of jobs, and of what `doctor` and `bench` found."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from gpuferry.checks import results
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import ACTIVE_STATES, FAILED_STATES, State
from gpuferry.core.system.errors import NoSuchJob
from gpuferry.jobs import index, pool_sweeps
from gpuferry.web import responses

_JOBS_PER_PAGE = 50
_CLEANED = "cleaned"
_STATES: dict[str, Collection[State]] = {
    "active": ACTIVE_STATES,
    "succeeded": (State.SUCCEEDED,),
    "failed": FAILED_STATES,
    "cancelled": (State.CANCELLED,),
    _CLEANED: tuple(State),
}
_MOST_RUNS = 20


class Filter(NamedTuple):
    text: str
    state: str
    project: str

    @property
    def narrows(self) -> bool:
        return bool(self.text.strip() or self.state in _STATES or self.project)

    def admits(self, report: JobReport) -> bool:
        fields = (report.id, report.name or "", report.target, report.state, *report.command)
        words = (w.partition(".")[0] if w.startswith(report.id) else w for w in self.text.split())
        return (
            report.state in _STATES.get(self.state, (report.state,))
            and self.project in ("", report.project)
            and all(word.lower() in " ".join(fields).lower() for word in words)
        )


def jobs(request: Request) -> Response:
    monitor, asked = responses.monitor_of(request), request.query_params
    wanted = Filter(asked.get("q", ""), asked.get("state", ""), asked.get("project", ""))
    page, ticked = responses.page_number(request), asked.getlist("job")
    if wanted.state == _CLEANED:
        cleaned = (job for job in pool_sweeps.folded(index.each_cleaned()) if job.is_cleaned)
        known = sorted(cleaned, key=lambda job: -job.submitted)
    else:
        known = monitor.jobs(all_of_them=wanted.narrows or page > 1)
    found = [
        job for job in known if job.report and (not wanted.narrows or wanted.admits(job.report))
    ]
    first = (page - 1) * _JOBS_PER_PAGE
    shown = found[first : first + _JOBS_PER_PAGE]
    elsewhere = []
    for job_id in sorted(set(ticked) - {job.id for job in shown}):
        with suppress(NoSuchJob):
            elsewhere.append(responses.job_of(request, job_id.partition(".")[0]))
    paths = {job.report.project for job in (*known, *elsewhere) if job.report}
    return responses.html(
        request,
        "jobs.html",
        jobs=shown,
        ticked=ticked,
        ticked_elsewhere=elsewhere,
        total=len(found) if wanted.narrows else max(monitor.count_of_jobs, len(found)),
        first=first,
        page=page,
        wanted=wanted,
        query=[pair for pair in asked.multi_items() if pair[0] not in ("page", "fragment")],
        states=_STATES,
        projects=_names_of(sorted(filter(None, {*paths, wanted.project}))),
    )


def _names_of(projects: Sequence[str]) -> dict[str, str]:
    """Name each project by its folder, or by its whole path where two folders have one name."""
    counts = Counter(map(os.path.basename, projects))
    return {
        path: name if counts[name := os.path.basename(path)] == 1 else path for path in projects
    }


def gpus(request: Request) -> Response:
    return responses.html(request, "gpus.html", hosts=responses.monitor_of(request).hosts())


def checks(request: Request) -> Response:
    runs = sorted(results.every(results.BENCH), key=lambda run: run["measured"], reverse=True)
    return responses.html(
        request,
        "checks.html",
        checkups=sorted(results.every(results.DOCTOR), key=lambda checkup: checkup["host"]),
        runs=runs[:_MOST_RUNS],
        bench=results,
    )


ROUTES: list[BaseRoute] = [Route("/", gpus), Route("/jobs", jobs), Route("/checks", checks)]
