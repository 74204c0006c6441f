"""The page of a job or sweep. It is rendered from the index, and its fragments ask the host."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute

from gpuferry.core.model.metric import Metric
from gpuferry.core.model.report import JobReport, TrialReport
from gpuferry.core.model.state import CANCEL
from gpuferry.core.system import log_tails
from gpuferry.core.system.errors import FerryError, LinkLost, NoSuchJob
from gpuferry.core.system.records import Json
from gpuferry.core.system.threads import map_in_threads
from gpuferry.jobs import diagnosis, index, pool_sweeps, views
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import record, trials
from gpuferry.jobs.reporter import ConsoleReporter
from gpuferry.jobs.submit import inputs, launching
from gpuferry.web import charts, responses, routing
from gpuferry.web.charts import Pen

_MOST_TRIALS_LISTED = 500
_RERUN_LIMIT_S = 120  # a rerun may have files to send


def page(request: Request) -> Response:
    job = responses.job_of(request)
    parts, saved = pool_sweeps.parts_of(job), record.load(job.id)
    if not (saved or job.report or responses.is_fragment(request)):
        return responses.html(request, "loading.html", title=index.whole_id(job.id))
    report = saved.report if saved else _report(request, job)
    others = map(responses.monitor_of(request).marked, parts[1:])
    job = pool_sweeps.whole([job._replace(report=report), *others])
    return responses.html(
        request,
        "job.html",
        job=job,
        report=job.report,
        saved=saved,
        away=responses.troubled_hosts(request, parts),
    )


def _report(request: Request, job: KnownJob) -> JobReport:
    """Return the job's report. Only the host knows a trial's report, and why a job failed."""
    heard: dict[str, JobReport] = request.app.state.reports
    if job.id in heard and not heard[job.id].is_active:
        return heard[job.id]
    may_wait = responses.is_fragment(request)
    if job.report and (job.is_cleaned or not (may_wait and diagnosis.is_unexplained(job.report))):
        return job.report
    record.require_on_host(job)
    try:
        agent = responses.agent_of(request, job)
        if not (report := job.report or next(iter(agent.status([job.id])), None)):
            raise NoSuchJob(f"{job.target.name} no longer has job {job.id}")
        with suppress(NoSuchJob):
            report = diagnosis.explained(agent, job._replace(report=report))
    except LinkLost:
        if not (last := job.report or heard.get(job.id)):
            raise
        return last._replace(stale=last.is_active)
    heard[job.id] = report
    return report


def log(request: Request) -> Response:
    job, asked = responses.job_of(request), request.query_params
    offsets = {name: int(value) for name, value in asked.items() if value.isdecimal()}
    attempt, reach = offsets.pop("attempt", 0), offsets.pop("reach", 1)
    if job.is_cleaned and (saved := record.with_logs(job)):
        return JSONResponse({"attempt": 1, "pieces": log_tails.read(saved.logs, offsets, reach)})
    return JSONResponse(responses.agent_of(request, job).peek_logs(job.id, attempt, offsets, reach))


def resources(request: Request) -> Response:
    job = responses.job_of(request)
    if job.is_cleaned:
        used = (saved.report if (saved := record.load(job.id)) else job.last_report).usage or {}
    else:
        used = responses.agent_of(request, job).resource_usage(job.id) or {}
    drawn = [charts.of_resource(figure, used) for figure in views.FIGURES if used.get(figure.key)]
    return responses.html(request, "resources.html", charts=drawn)


def curves(request: Request) -> Response:
    job = responses.job_of(request)
    found = responses.agent_of(request, job).curves(job.id)
    drawn = charts.of_job(found["curves"])
    return responses.html(request, "curves.html", responses.status_of([found]), charts=drawn)


def ranking(request: Request) -> Response:
    sweep = responses.job_of(request)
    chosen = trials.metric_of(sweep.report, request.query_params.get("metric"))
    metric = chosen or Metric.parse("val_loss")
    owned = [
        (row, part)
        for part in pool_sweeps.parts_of(sweep)
        for row in _trials(request, part, metric)
    ]
    owners = {row.id: part for row, part in owned}
    rows = trials.ranked([row for row, _ in owned], metric)
    drawn = [row for row in rows if row.started and not owners[row.id].is_cleaned]
    pens = _pens(drawn[: charts.MOST_OVERLAID])
    found = {key: responses.agent_of(request, owners[key]).curves(key) for key in pens}
    names = sorted({name for row in rows for name in row.metrics})
    return responses.html(
        request,
        "trials.html",
        responses.status_of(list(found.values())),
        rows=rows[:_MOST_TRIALS_LISTED],
        total=len(rows),
        metric=metric._replace(name=metric.name_in(names) or metric.name),
        is_chosen=bool(chosen),
        names=names,
        pens=pens,
        charts=charts.overlaid([(pens[key], found[key]["curves"]) for key in pens], metric),
    )


def _trials(request: Request, sweep: KnownJob, metric: Metric) -> list[TrialReport]:
    if sweep.is_cleaned:
        return saved.trials if (saved := record.load(sweep.id)) else []
    return trials.fetch(responses.agent_of(request, sweep), sweep.id, metric)


def _pens(rows: Sequence[TrialReport]) -> dict[str, Pen]:
    """Return a pen for each trial, in the order of their numbers and not of their ranks."""
    return {
        row.id: Pen(row.id, views.parameters(row.parameters), number)
        for number, row in enumerate(trials.ranked(list(rows), None))
    }


def cancel(request: Request, _: Json) -> Json:
    job, monitor = responses.job_of(request), responses.monitor_of(request)

    def tell(part: KnownJob) -> None:
        monitor.backend(part.target).cancel(part.id, CANCEL)
        monitor.refresh(part.target)

    # A part whose folder is gone counts as ended.
    parts = map(monitor.marked, pool_sweeps.parts_of(job))
    map_in_threads(tell, [part for part in parts if part.is_active])
    return {"message": f"Job {job.id} has been told to stop. Its outputs stay."}


def rerun(request: Request, _: Json) -> Json:
    job, reporter = responses.job_of(request), ConsoleReporter(quiet=True)
    responses.agent_of(request, job)  # fail at once if the host is unreachable
    with ExitStack() as links:
        earlier = inputs.load_previous(job, None, links, resume=False)
        spec = inputs.what_is_left(inputs.spec_again(earlier, {}, reporter), earlier, False)
        if spec is None:
            raise FerryError(f"nothing of job {job.id} is left to run again")
        with launching.prepared(spec, earlier, reporter) as (submission, _offers):
            return {"go": f"/jobs/{submission.submit().id}"}


ROUTES: list[BaseRoute] = [
    routing.view("/jobs/{job}", page),
    routing.view("/jobs/{job}/log", log),
    routing.view("/jobs/{job}/resources", resources),
    routing.view("/jobs/{job}/curves", curves),
    routing.view("/jobs/{job}/ranking", ranking),
    routing.action("/jobs/{job}/cancel", cancel, "The job stops if the request still gets there."),
    routing.action("/jobs/{job}/rerun", rerun, "Jobs shows whether it began.", _RERUN_LIMIT_S),
]
