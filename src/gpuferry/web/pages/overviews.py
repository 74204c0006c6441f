"""The pages that give an overview: of GPUs, of jobs, and of what `doctor` and `bench` found."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from gpuferry.checks import results
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import ACTIVE_STATES, FAILED_STATES, State
from gpuferry.web import responses

_JOBS_PER_PAGE = 50
_STATES = {
    "active": ACTIVE_STATES,
    "succeeded": (State.SUCCEEDED,),
    "failed": FAILED_STATES,
    "cancelled": (State.CANCELLED,),
}
_MOST_RUNS = 20


def jobs(request: Request) -> Response:
    monitor, asked = responses.monitor_of(request), request.query_params
    text, state, number = asked.get("q", ""), asked.get("state", ""), asked.get("page", "")
    page = max(int(number), 1) if number.isdecimal() and len(number) < 9 else 1
    is_narrowed = bool(text.strip() or state in _STATES)
    jobs = monitor.jobs(all_of_them=is_narrowed or page > 1)
    reports = [job.report for job in jobs if job.report]
    if is_narrowed:
        reports = [r for r in reports if _matches(r, text.lower().split(), _STATES.get(state))]
    return responses.html(
        request,
        "jobs.html",
        reports=reports[(page - 1) * _JOBS_PER_PAGE : page * _JOBS_PER_PAGE],
        total=len(reports) if is_narrowed else max(monitor.count_of_jobs, len(reports)),
        first=(page - 1) * _JOBS_PER_PAGE,
        page=page,
        text=text,
        state=state,
        states=_STATES,
        is_narrowed=is_narrowed,
    )


def _matches(report: JobReport, words: list[str], states: tuple[State, ...] | None) -> bool:
    fields = (report.id, report.name or "", report.target, report.state)
    text = " ".join([*fields, *report.command]).lower()
    words = [word.partition(".")[0] if word.startswith(report.id) else word for word in words]
    return (states is None or report.state in states) and all(word in text for word in words)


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
