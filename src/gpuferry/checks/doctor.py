"""Checks a target, from the login to a convolution on its GPU."""

from collections.abc import Iterator, Sequence

from gpuferry.backends.base import Backend
from gpuferry.backends.slurm.backend import SlurmBackend
from gpuferry.checks import scripts
from gpuferry.checks.cluster import SettingsSearch
from gpuferry.core.model.facts import Finding
from gpuferry.core.model.slurm import UNSHARED_ROOT, RootCandidate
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
        if isinstance(backend, SlurmBackend):
            yield from _examine_cluster(SettingsSearch(backend, facts, spec), reporter)
        else:
            machine = _examine_machine(backend, spec, reporter)
            yield from _with_environment(machine, backend, spec, reporter)


def _examine_cluster(setup: SettingsSearch, reporter: Reporter) -> Iterator[Finding]:
    """Find a request that the site admits and a root that its nodes share, and check a node."""
    yield from setup.find_admission()
    if not setup.is_admitted:
        return
    unshared: list[RootCandidate] = []
    for folder in setup.roots():
        with connections.connect(setup.spec.target, reporter) as backend:
            machine = _examine_machine(backend, setup.spec, reporter)
            if (first := machine[0]).status != "fail":
                yield from setup.storage(folder, unshared)
                machine = [finding for finding in machine if finding.check != "quota"]
            elif UNSHARED_ROOT in first.detail:
                unshared.append(folder)
                continue
            yield from _with_environment(machine, backend, setup.spec, reporter)
            yield from setup.entry(has_gpus=_has_driver(machine))
            return
    detail = f"{UNSHARED_ROOT} {' or '.join(folder.path for folder in unshared)}"
    yield Finding("root", "fail", detail, "set `root` to a folder that the nodes share")


def _with_environment(
    machine: Sequence[Finding], backend: Backend, spec: Spec, reporter: Reporter
) -> Iterator[Finding]:
    """Yield the findings about a machine, and then those about the framework on it."""
    wants_gpu = spec.options.gpus != (None, 0)
    for finding in machine:
        is_excused = finding.check in ("driver", "device query") and finding.fix and not wants_gpu
        yield finding._replace(status="skipped", fix=None) if is_excused else finding
    if wants_gpu and not _has_driver(machine):
        yield Finding("framework", "skipped", "no usable GPU")
    else:
        yield from _examine_environment(backend, spec, reporter)


def _has_driver(machine: Sequence[Finding]) -> bool:
    return any(finding[:2] == ("driver", "ok") for finding in machine)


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
