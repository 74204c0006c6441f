"""The page of one job or sweep. It comes from the index at once, and each part asks the host."""

from collections.abc import Sequence
from contextlib import ExitStack

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from gpuferry.core.model.metric import Metric
from gpuferry.core.model.state import CANCEL
from gpuferry.core.system.errors import FerryError, NoSuchJob
from gpuferry.core.system.records import Json
from gpuferry.jobs import views
from gpuferry.jobs.outputs import trials
from gpuferry.jobs.reporter import ConsoleReporter
from gpuferry.jobs.submit import inputs, launching
from gpuferry.web import charts, responses
from gpuferry.web.charts import Chart, Line

_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
_MOST_OVERLAYS = 12
_MOST_OVERLAID = 24
_MOST_TRIALS_LISTED = 500


def page(request: Request) -> Response:
    job = responses.job_of(request)
    if not job.report:
        if not (reports := responses.monitor_of(request).backend(job.target).status([job.id])):
            raise NoSuchJob(f"{job.target.name} no longer has job {job.id}")
        job = job._replace(report=reports[0])
    return responses.html(request, "job.html", job=job, report=job.report)


def log(request: Request) -> Response:
    job, asked = responses.job_of(request), request.query_params
    numbers = {name: int(value) for name, value in asked.items() if value.isdecimal()}
    attempt = numbers.pop("attempt", 0)
    return JSONResponse(responses.agent_of(request, job).peek_logs(job.id, attempt, numbers))


def resources(request: Request) -> Response:
    job = responses.job_of(request)
    used = responses.agent_of(request, job).resource_usage(job.id) or {}
    drawn = [_resource_chart(figure, used) for figure in views.FIGURES if used.get(figure.key)]
    empty = "None. Samples begin a second after the job does."
    return responses.html(request, "charts.html", charts=drawn, kind="", empty=empty)


def curves(request: Request) -> Response:
    job = responses.job_of(request)
    by_name: dict[tuple[str, str], list[Line]] = {}
    found = responses.agent_of(request, job).curves(job.id)
    for curve in found["curves"]:
        lines = by_name.setdefault((curve["name"], curve["axis"]), [])
        lines.append(Line(curve["run"], curve["points"], len(lines)))
    drawn = _curve_charts(by_name)
    empty = "None. They come from Keras's CSVLogger, or from TensorBoard scalars."
    return responses.html(
        request, "charts.html", _status([found]), charts=drawn, kind="curves", empty=empty
    )


def ranking(request: Request) -> Response:
    sweep = responses.job_of(request)
    agent, typed = responses.agent_of(request, sweep), request.query_params.get("metric")
    metric = trials.metric_of(sweep.report, typed) or Metric.parse("val_loss")
    rows = trials.fetch(agent, sweep.id, metric)
    by_name: dict[tuple[str, str], list[Line]] = {}
    begun = [row for row in rows if row.started][:_MOST_OVERLAID]
    found = [agent.curves(row.id) for row in begun]
    for rank, row in enumerate(begun):
        label = " ".join(f"{name}={value}" for name, value in row.parameters.items())
        for curve in found[rank]["curves"]:
            key = f"{curve['name']}: {curve['run']}", curve["axis"]
            by_name.setdefault(key, []).append(Line(label, curve["points"], rank))
    return responses.html(
        request,
        "trials.html",
        _status(found),
        rows=rows[:_MOST_TRIALS_LISTED],
        total=len(rows),
        metric=metric,
        figure=trials.figure,
        names=sorted({name for row in rows for name in row.metrics}),
        colours={row.id: rank for rank, row in enumerate(begun[: charts.COLOURS])},
        charts=_curve_charts(by_name)[:_MOST_OVERLAYS],
    )


def cancel(request: Request, _: Json) -> Json:
    job, monitor = responses.job_of(request), responses.monitor_of(request)
    monitor.backend(job.target).cancel(job.id, CANCEL)
    monitor.refresh(job.target)
    return {"message": f"Job {job.id} has been told to stop. Its outputs stay."}


def rerun(request: Request, _: Json) -> Json:
    job, reporter = responses.job_of(request), ConsoleReporter(quiet=True)
    responses.agent_of(request, job)  # which fails at once, if the host is out of reach
    with ExitStack() as links:
        earlier = inputs.load_previous(job, None, links, resume=False)
        spec = inputs.what_is_left(inputs.spec_again(earlier, {}, reporter), earlier, False)
        if spec is None:
            raise FerryError(f"nothing of job {job.id} is left to run again")
        with launching.prepared(spec, earlier, reporter) as (submission, _offers):
            return {"go": f"/jobs/{submission.submit().id}"}


def _status(readings: Sequence[Json]) -> int:
    """Return 202 while a curve is incomplete, so that the page asks again, even after the end."""
    return 200 if all(reading["is_whole"] for reading in readings) else 202


def _resource_chart(figure: views.Figure, used: Json) -> Chart:
    course, caption = used[figure.key]["course"], "peak {}, mean {}"
    unit, unit_s = next(
        pair for pair in _TIME_UNITS if used["seconds"] >= 3 * pair[1] or pair[1] == 1
    )
    step = used["seconds"] / unit_s / max(len(course) - 1, 1)
    points = [(n * step, value and value * figure.scale) for n, value in enumerate(course)]
    return charts.chart(
        f"{figure.title}, {figure.unit}",
        caption.format(*(figure.text(used[figure.key][key]) for key in ("peak", "mean"))),
        [Line("", points)],
        least_top=figure.least_top,
        x_label=lambda x: f"{x:g} {unit}",
    )


def _curve_charts(by_name: dict[tuple[str, str], list[Line]]) -> Sequence[Chart]:
    """Return a chart for each curve's name, the losses first."""
    drawn = []
    for (name, axis), lines in sorted(by_name.items(), key=lambda item: "loss" not in item[0][0]):
        gaps = [x for line in lines for x, y in line.points if x is not None and y is None]
        divergence = f"; not finite at {min(gaps):,.10g}" if gaps else ""
        drawn.append(charts.chart(name, f"by {axis}{divergence}", lines))
    return drawn


ROUTES: list[BaseRoute] = [
    Route("/jobs/{job}", page),
    Route("/jobs/{job}/log", log),
    Route("/jobs/{job}/resources", resources),
    Route("/jobs/{job}/curves", curves),
    Route("/jobs/{job}/ranking", ranking),
    responses.action("/jobs/{job}/cancel", cancel),
    responses.action("/jobs/{job}/rerun", rerun),
]
