"""Finds what differs between runs: their inputs, arguments, variables, packages and results."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from gpuferry.core.model.metric import Metric
from gpuferry.core.model.plan import fill_in
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs import code_store, failover, index, pool_sweeps, status, views
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import record
from gpuferry.jobs.outputs.trials import figure
from gpuferry.jobs.reporter import Reporter

_OPTION = re.compile(r"--?[^\W\d][^=\s]*")
_ASSIGNMENT = re.compile(r"(-{0,2}[+~]{0,2}[^\W\d][\w./@-]*)=(.*)", re.DOTALL)
_COUNTERS = ("epoch", "step")


class Run(NamedTuple):
    job: KnownJob
    metrics: Mapping[str, float | None]


def runs_of(jobs: Sequence[KnownJob], reporter: Reporter) -> list[Run]:
    """Return each job with its metrics, and in place of a sweep, its trials."""
    singles = []
    for job in jobs:
        owners = {n: part for part in pool_sweeps.parts_of(job) for n in _trial_numbers(part)}
        trials = sorted(owners.items())
        singles += [part._replace(id=f"{part.id}.{n}", report=None) for n, part in trials] or [job]
    with ConnectionPool() as connection_pool:
        return [Run(job, _metrics(job, connection_pool)) for job in _as_of_now(singles, reporter)]


def _as_of_now(jobs: Sequence[KnownJob], reporter: Reporter) -> list[KnownJob]:
    live = status.refresh([job for job in jobs if not job.is_cleaned], reporter)
    by_id = {job.id: job for job in live}
    return [now for job in jobs if (now := by_id.get(job.id) or record.as_recorded(job)).report]


def _metrics(job: KnownJob, connection_pool: ConnectionPool) -> Mapping[str, float | None]:
    if (saved := record.load(job.id)) and saved.metrics is not None:
        return saved.metrics
    if not (job.is_cleaned or job.last_report.stale):
        with suppress(FerryError):
            return connection_pool[failover.by_any_host(job).target].agent.metrics(job.id)
    return {}


def _trial_numbers(job: KnownJob) -> Sequence[int]:
    if not (report := job.report):
        return ()
    return report.own_numbers or range(1, sum((report.trials or {}).values()) + 1)


def ranked(runs: Sequence[Run], metric: Metric) -> list[Run]:
    return sorted(runs, key=lambda run: metric.cost(metric.find(run.metrics)))


def table(runs: Sequence[Run], metric: Metric | None) -> dict[str, list[list[str]]]:
    """Return rows by their kind. Each has a name, and then a cell for each run."""
    overviews = list(map(_overview, runs))
    rows = {"overview": [[key, *(each[key] for each in overviews)] for key in overviews[0]]}
    for kind, by_name in differences(runs).items():
        rows[kind] = [[n, *("-" if v is None else v for v in row)] for n, row in by_name.items()]
    names = metric_names(runs, metric)
    rows["metrics"] = [[name, *(figure(run.metrics, name) for run in runs)] for name in names]
    return rows


def differences(runs: Sequence[Run]) -> dict[str, dict[str, list[str | None]]]:
    """Return what differs between the runs, as `{kind: {name: [each run's value]}}`."""
    facts = {
        "inputs": _inputs([run.job for run in runs]),
        "arguments": [_arguments(run.job) for run in runs],
        "variables": [_variables(run.job) for run in runs],
        "packages": [_packages(run.job) for run in runs],
    }
    found = {}
    for kind, by_run in facts.items():
        names = dict.fromkeys(name for values in by_run for name in values)
        rows = {name: [values.get(name) for values in by_run] for name in names}
        found[kind] = {name: row for name, row in rows.items() if len(set(row)) > 1}
    return found


def metric_names(runs: Sequence[Run], metric: Metric | None) -> list[str]:
    names = list(dict.fromkeys(name for run in runs for name in run.metrics))
    if metric:
        return [metric.name_in(names) or metric.name]
    return sorted(names, key=lambda name: name not in _COUNTERS)


def _overview(run: Run) -> dict[str, str]:
    report = run.job.last_report
    commit = report.commit and report.commit[:8] + ("+edits" if report.dirty else "")
    return {
        "job": index.whole_id(report.id),
        "name": report.name or "-",
        "state": views.state(report),
        "time": views.run_time(report),
        "commit": commit or "-",
    }


def arguments_of(command: Sequence[str]) -> dict[str, str]:
    """Map a command's options and `NAME=VALUE` words to values. Other words go under `program`."""
    values: dict[str, list[str]] = {"program": []}
    name, words = "program", list(command)
    if words[:1] in (["-m"], ["--"]):
        values[name].append(words.pop(0))
    for word in words:
        if assignment := _ASSIGNMENT.fullmatch(word):
            values.setdefault(assignment[1], []).append(assignment[2])
            name = "program"
        elif _OPTION.fullmatch(word):
            values.setdefault(name := word, [])
        else:
            values[name].append(word)
    return {name: " ".join(words) or "yes" for name, words in values.items()}


def _inputs(jobs: Sequence[KnownJob]) -> list[dict[str, str]]:
    """Return the hashes of each job's code and data, or none unless they are known for all."""
    fingerprint, found = cache(code_store.fingerprint), []
    for job in jobs:
        if job.data is None or not (code := job.code and fingerprint(job.code)):
            return [{} for _ in jobs]
        hashes = {"code": code, **{f"data:{path}": digest for path, digest in job.data.items()}}
        found.append({name: digest[:8] for name, digest in hashes.items()})
    return found


def _arguments(job: KnownJob) -> dict[str, str]:
    """Return the command's arguments, plus any trial parameters with no argument of that name."""
    named, values = arguments_of(job.last_report.command), job.last_report.parameters or {}
    shown = {name.lstrip("-") for name in named}
    return {**{name: value for name, value in values.items() if name not in shown}, **named}


def _variables(job: KnownJob) -> dict[str, str]:
    given, parameters = (job.options or {}).get("env", {}), job.last_report.parameters or {}
    return {name: fill_in(value, parameters) for name, value in given.items()}


def _packages(job: KnownJob) -> dict[str, str]:
    report = job.last_report
    pins = (re.split(r"==| @ |$", line, maxsplit=1) for line in report.packages)
    python = {"python": report.python} if report.python else {}
    return {**python, **{name: version or "yes" for name, version in pins}}
