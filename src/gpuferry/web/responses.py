"""Helpers for every page: rendering templates, finding the job, and reporting errors."""

import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from gpuferry.core.system import log_tails, quantities
from gpuferry.core.system.errors import AGAIN, FerryError, LinkLost, NoSuchJob, UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs import index, views
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.monitor import Host, Monitor
from gpuferry.jobs.outputs import record, trials
from gpuferry.link.client import AgentClient

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_STATUSES = ((NoSuchJob, 404), (UsageError, 400), (LinkLost, 503), (FerryError, 502))


def _name_of(job_id: str) -> str:
    job = index.load(job_id)
    return (job and job.report and job.report.name) or index.whole_id(job_id)


def _hint_of(error: FerryError) -> str | None:
    """Return the error's hint, unless it only says to try again, which the page does itself."""
    return None if error.hint == AGAIN else error.hint


def _local_time(moment: float | str) -> str:
    timestamp = datetime.fromisoformat(moment).timestamp() if isinstance(moment, str) else moment
    return views.local_time(timestamp)[:16]


_templates.globals.update(
    views=views,
    name_of=_name_of,
    hint_of=_hint_of,
    figure=trials.figure,
    most_reach=log_tails.MOST_REACH,
)
_templates.filters.update(
    size=quantities.format_size,
    count_of=quantities.count_of,
    run_time=views.run_time,
    whole_id=index.whole_id,
    local_time=_local_time,
    ago=lambda moment: quantities.format_duration(time.time() - moment),
)


def is_fragment(request: Request) -> bool:
    """Say whether the page's script is asking, for a piece of a page that is open already."""
    return "fragment" in request.query_params


def html(request: Request, template: str, status: int = 200, /, **context: object) -> Response:
    text = _templates.get_template(template).render(
        base=request.app.state.base,
        run_mark=request.app.state.run_mark,
        is_fragment=is_fragment(request),
        **context,
    )
    # A file's name need not be UTF-8.
    return HTMLResponse(text.encode(errors="replace"), status)


def status_of(readings: Sequence[Json]) -> int:
    """Return 202 while a curve is incomplete, so that the page asks again even for an ended job."""
    return 200 if all(reading["is_whole"] for reading in readings) else 202


def failure(request: Request, error: Exception) -> Response:
    if not isinstance(error, FerryError):
        error = NoSuchJob("there is no such page")
    status = next(code for kind, code in _STATUSES if isinstance(error, kind))
    if request.method == "POST" or "application/json" in request.headers.get("accept", ""):
        return JSONResponse({"error": error.message, "hint": _hint_of(error)}, status)
    return html(request, "failure.html", status, error=error)


def monitor_of(request: Request) -> Monitor:
    found: Monitor = request.app.state.monitor
    return found


def page_number(request: Request) -> int:
    number = request.query_params.get("page", "")
    return max(int(number), 1) if number.isdecimal() and len(number) < 9 else 1


def job_of(request: Request, job_id: str | None = None) -> KnownJob:
    """Return the job with `job_id`, or else the one in the URL. A trial comes without a report."""
    job_id = job_id or request.path_params["job"]
    group = job_id.partition(".")[0]
    if not (whole := index.load(group) or index.load(group, cleaned=True)) or not whole.report:
        raise NoSuchJob(f"there is no job {job_id} here", "ferry ls --on TARGET")
    return monitor_of(request).marked(index.find(job_id, [whole]))


def troubled_hosts(request: Request, jobs: Sequence[KnownJob]) -> list[Host]:
    addresses = {job.target.address for job in jobs if not job.is_cleaned}
    return [h for h in monitor_of(request).hosts() if h.trouble and h.target.address in addresses]


def agent_of(request: Request, job: KnownJob) -> AgentClient:
    record.require_on_host(job)
    return monitor_of(request).backend(job.target).agent
