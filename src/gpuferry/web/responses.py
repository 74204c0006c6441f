"""Helpers for every page: rendering templates, finding the job, and reporting errors."""

import time
from collections.abc import Callable
from pathlib import Path

import jinja2
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from gpuferry.core.system import quantities
from gpuferry.core.system.errors import FerryError, NoSuchJob, UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs import index, views
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.monitor import Monitor
from gpuferry.link.client import AgentClient

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(views=views)
_templates.filters.update(
    size=quantities.format_size,
    count_of=quantities.count_of,
    run_time=views.run_time,
    ago=lambda moment: quantities.format_duration(time.time() - moment),
)


def html(request: Request, template: str, status: int = 200, /, **context: object) -> Response:
    text = _templates.get_template(template).render(
        base=request.app.state.base,
        run_mark=request.app.state.run_mark,
        is_part="part" in request.query_params,
        **context,
    )
    # A file's name need not be UTF-8.
    return HTMLResponse(text.encode(errors="replace"), status)


def action(path: str, act: Callable[[Request, Json], Json]) -> Route:
    """Route a form to `act`, which takes its fields and returns `message` or `go`."""

    async def endpoint(request: Request) -> Response:
        try:
            fields = {name: str(value).strip() for name, value in (await request.json()).items()}
        except (ValueError, AttributeError):
            raise UsageError("the request is not a form of this page") from None
        return JSONResponse(await run_in_threadpool(act, request, fields))

    return Route(path, endpoint, methods=["POST"])


def failure(request: Request, error: Exception) -> Response:
    if not isinstance(error, FerryError):
        error = NoSuchJob("there is no such page")
    status = 404 if isinstance(error, NoSuchJob) else 400 if isinstance(error, UsageError) else 503
    if request.method == "POST" or "application/json" in request.headers.get("accept", ""):
        return JSONResponse({"error": error.message, "hint": error.hint}, status)
    return html(request, "failure.html", status, error=error)


def monitor_of(request: Request) -> Monitor:
    found: Monitor = request.app.state.monitor
    return found


def job_of(request: Request) -> KnownJob:
    """Return the job whose id is in the path. A trial comes without a report."""
    job_id = request.path_params["job"]
    if not (whole := index.load(job_id.partition(".")[0])) or not whole.report:
        raise NoSuchJob(f"there is no job {job_id} here; it may have been cleaned")
    return monitor_of(request).marked(index.find(job_id, [whole]))


def agent_of(request: Request, job: KnownJob) -> AgentClient:
    return monitor_of(request).backend(job.target).agent
