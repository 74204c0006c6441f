"""Checking a target, from the login to a convolution on its GPU."""

from collections.abc import Iterator

from gpuferry import backends
from gpuferry.agent import records
from gpuferry.agent.checkup import Finding
from gpuferry.agent.errors import FerryError, UsageError
from gpuferry.backends.base import Backend
from gpuferry.checks import errand
from gpuferry.jobs.reporter import Reporter
from gpuferry.plan.spec import Spec


def examine(spec: Spec, reporter: Reporter) -> Iterator[Finding]:
    with backends.connect(spec.target) as backend:
        backend.storage.on_trouble = reporter.say
        backend.expect_job()
        try:
            facts = backend.facts()
        except FerryError as error:
            yield Finding("login", "fail", error.message, error.hint)
            return
        yield Finding(
            "login", "ok", f"{facts.processor}, glibc {facts.glibc}, Python {facts.python}"
        )
        wants_gpu = spec.options.gpus != (None, 0)
        for finding in (records.from_row(Finding, row) for row in backend.storage.call("checkup")):
            is_excused = (
                finding.check in ("driver", "device query") and finding.fix and not wants_gpu
            )
            yield finding._replace(status="skipped", fix=None) if is_excused else finding
        if wants_gpu and not facts.gpus:
            yield Finding("framework", "skipped", "no usable GPU")
        else:
            yield from _examine_environment(backend, spec, reporter)


def _examine_environment(backend: Backend, spec: Spec, reporter: Reporter) -> Iterator[Finding]:
    try:
        answer = errand.run(backend, spec, ["checkup.py"], "FINDING", reporter)
    except UsageError:
        raise
    except FerryError as error:
        yield Finding("framework", "fail", error.message, error.hint)
        return
    yield from (records.from_json(Finding, item) for item in answer.items)
    if answer.failure:
        yield Finding("framework", "fail", answer.failure, answer.report["hint"] or "-v, for more")
