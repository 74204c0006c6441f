"""Checks a target, from the login to a convolution on its GPU."""

from collections.abc import Iterator

from gpuferry.backends.base import Backend
from gpuferry.checks import scripts
from gpuferry.core.model.facts import Finding
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.jobs import connections
from gpuferry.jobs.reporter import Reporter
from gpuferry.plan.spec import Spec


def examine(spec: Spec, reporter: Reporter) -> Iterator[Finding]:
    with connections.connect(spec.target, reporter) as backend:
        backend.refuse_unsupported(spec.typed)
        backend.expect_job(spec.options)
        try:
            facts = backend.facts()
        except FerryError as error:
            yield Finding("login", "fail", error.message, error.hint)
            return
        yield Finding(
            "login", "ok", f"{facts.processor}, glibc {facts.glibc}, Python {facts.python}"
        )
        wants_gpu, has_driver = spec.options.gpus != (None, 0), False
        for finding in _examine_machine(backend, spec, reporter):
            is_of_gpu = finding.check in ("driver", "device query")
            has_driver |= finding[:2] == ("driver", "ok")
            is_excused = is_of_gpu and finding.fix and not wants_gpu
            yield finding._replace(status="skipped", fix=None) if is_excused else finding
        if wants_gpu and not has_driver:
            yield Finding("framework", "skipped", "no usable GPU")
        else:
            yield from _examine_environment(backend, spec, reporter)


def _examine_machine(backend: Backend, spec: Spec, reporter: Reporter) -> list[Finding]:
    try:
        rows = backend.checkup(lambda command: scripts.output_of(backend, spec, command, reporter))
    except UsageError:
        raise
    except FerryError as error:
        return [Finding("node", "fail", error.message, error.hint or "-v, for more")]
    return [records.from_row(Finding, row) for row in rows]


def _examine_environment(backend: Backend, spec: Spec, reporter: Reporter) -> Iterator[Finding]:
    try:
        answer = scripts.run(backend, spec, ["checkup.py"], "FINDING", reporter)
    except UsageError:
        raise
    except FerryError as error:
        yield Finding("framework", "fail", error.message, error.hint)
        return
    yield from (records.from_json(Finding, item) for item in answer.items)
    if answer.failure:
        yield Finding("framework", "fail", answer.failure, answer.report.hint or "-v, for more")
