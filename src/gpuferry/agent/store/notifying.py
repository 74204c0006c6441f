"""Posts to a job's `--notify` address when it ends or stalls, and records how that went.

One request suits three services. Slack shows the body's `text` and Discord its `content`, and the
headers are templates that tell ntfy which fields of the body to show.
"""

from __future__ import annotations

import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable

from gpuferry.agent.store import logs, metrics
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.metric import Metric
from gpuferry.core.model.state import FAILED_STATES, State, Status, ending_in_words, signal_in_words
from gpuferry.core.system import records, threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import format_duration
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

_PATIENCE_S = 10  # the longest that posting may delay the job's end
_TRIES = 3
# Recorded before posting and replaced afterwards, so it remains only if the process died.
_POSTING = {"problem": "ferry's process ended while it was posting"}
_MOST_METRICS, _MOST_LETTERS = 3, 300
_IS_TELLING = re.compile(r"(?i)^(val|eval|test)|loss|acc")
_HEADERS = {
    "Content-Type": "application/json",
    "User-Agent": "gpuferry",  # Discord refuses Python's default user agent
    "X-Template": "yes",
    "X-Title": "{{.title}}",
    "X-Message": "{{.text}}",
}


def post_end(job: Job, status: Status) -> None:
    """Post the job's end. Of several processes that record it, one posts and the others wait."""
    with suppress(OSError, FerryError):
        if job.plan.after and not (job.pipeline.has_had_its_turn() or job.secrets.notify_url()):
            return  # on Kubernetes the step's trigger pod has the address, and posts
        if not records.create(record := job.path / "notified.json", _POSTING):
            deadline = time.monotonic() + _PATIENCE_S + 1
            while records.read(record) == _POSTING and time.monotonic() < deadline:
                time.sleep(0.05)
            return
        took = f" after {format_duration(time.time() - status.started)}" if status.started else ""

        def details() -> list[str | None]:
            return [_cause(job, status), _figures(job) if status.started else None]

        _post(job, status.state, ending_in_words(status) + took, details, record)


def post_stall(job: Job, description: str) -> None:
    with suppress(OSError, FerryError):
        record = job.path / "stall-notified.json"
        _post(job, "stalled", "has stalled", lambda: [description], record)


def outcome(job: Job) -> str | None:
    """Return "sent", or why the latest post failed, or None if none has been due."""
    record = records.read(job.path / "notified.json") or records.read(
        job.path / "stall-notified.json"
    )
    if (
        record == _POSTING
        and time.time() - os.path.getmtime(job.path / "notified.json") < _PATIENCE_S
    ):
        return None
    return (f"not sent: {record['problem']}" if record["problem"] else "sent") if record else None


def _cause(job: Job, status: Status) -> str | None:
    if status.reason or status.state not in FAILED_STATES:
        return status.reason
    said = (
        job.secrets.redact(logs.tail(job.task.last_attempt(), "stderr", 16384)).strip().splitlines()
    )
    return signal_in_words(status.exit_code) or "".join(said[-1:])


def _figures(job: Job) -> str | None:
    """Return a sweep's best trial, or a few of a job's last metrics."""
    if not job.plan.sweep:
        values = metrics.final_values(job)
        names = sorted(filter(_IS_TELLING.search, values), key=lambda name: name[0] not in "vVeE")
        shown = (names or list(values))[:_MOST_METRICS]
        return ", ".join(f"{name} {_number(values[name])}" for name in shown)
    tally = ", ".join(f"{count} {state}" for state, count in (job.status().trials or {}).items())
    metric = Metric.parse(job.plan.sweep.metric or "")
    done = [trial for trial in job.trials_with_folders() if trial.status().state == State.SUCCEEDED]
    ranked = {trial: metric.find(metrics.final_values(trial)) for trial in done if metric.name}
    best = min(ranked, key=lambda trial: metric.cost(ranked[trial]), default=None)
    if best is None or ranked[best] is None:
        return tally
    row = " ".join(f"{name}={value}" for name, value in best.plan.parameters.items())
    return f"{tally}; the best {metric.name} is {_number(ranked[best])}, of {best.id} ({row})"


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.6g}"


def _message(job: Job, state: str, what: str, details: list[str | None]) -> Json:
    plan = job.plan
    name = job.secrets.redact(plan.name or " ".join(plan.spec["command"]))[:60]
    parts = plan.sweep.parts if plan.sweep else ()
    share = f", part {parts.index(job.id) + 1} of {len(parts)}," if parts else ""
    title = f"{name}{share} {what}"
    lines = [f"{title} (job {job.id} on {plan.target})", *filter(None, details)]
    text = "\n".join(job.secrets.redact(line)[:_MOST_LETTERS] for line in lines)
    body = {"text": text, "content": text, "title": title, "job": job.id, "state": state}
    return {**body, "allowed_mentions": {"parse": []}}  # a log cannot call @everyone on Discord


def _post(
    job: Job, state: str, what: str, details: Callable[[], list[str | None]], record: Path
) -> None:
    problems: list[str | None] = [f"no answer within {_PATIENCE_S} s"]

    def send() -> None:
        try:
            problems.append(_send(job, _message(job, state, what, details())))
        except (OSError, FerryError) as error:
            problems.append(str(error))

    # In a thread, since neither reading the logs nor looking up a name has a time limit.
    threads.in_background(send).join(_PATIENCE_S)
    problem = problems[-1] and job.secrets.redact(f"from {host_name()}: {problems[-1]}")
    records.write(record, {"problem": problem})
    if problem:
        job.task.last_attempt().note(f"warning: the notification was not sent {problem}")


def _send(job: Job, body: Json) -> str | None:
    """Post, and return what went wrong."""
    from http.client import HTTPException
    from urllib import error, parse, request

    if not (url := job.secrets.notify_url()):
        return "this machine was not given the URL"
    variables = {**os.environ, **job.plan.variables, **job.secrets.variables()}
    proxies = {
        n.lower()[:-6]: v for n, v in variables.items() if n.lower().endswith("_proxy") and v
    }
    if request.proxy_bypass_environment(parse.urlsplit(url).netloc, proxies):  # type: ignore[attr-defined]
        proxies = {}
    redirects = request.HTTPRedirectHandler()
    redirects.redirect_request = lambda *_: None  # type: ignore[method-assign]  # it drops the body
    opener = request.build_opener(request.ProxyHandler(proxies), redirects)
    for number in range(_TRIES):
        time.sleep(number / 2)
        try:
            with opener.open(request.Request(url, json.dumps(body).encode(), _HEADERS), timeout=4):
                return None
        except error.HTTPError as refusal:
            problem = f"the server answered {refusal.code} {refusal.reason}"
            if refusal.code < 500 and refusal.code != 429:
                break
        except (OSError, ValueError, HTTPException) as failure:
            problem = str(getattr(failure, "reason", failure))
    return problem
