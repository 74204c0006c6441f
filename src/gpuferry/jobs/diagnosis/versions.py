"""Explains a failure by packages that are newer than the project's code."""

import builtins
import re
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path

from gpuferry.core.model.package_names import name_of
from gpuferry.core.system.errors import UsageError
from gpuferry.jobs.diagnosis.failure import Diagnosis, Failure
from gpuferry.plan import as_of

UNBUILT = re.compile("No solution found|Failed to (download and )?build|build backend returned")
_OLD = timedelta(days=365)
# What Python says when a name has gone or a signature has changed. Each pattern captures the
# module, class or function concerned.
_CHANGES = (
    r"AttributeError: (?:module|type object) ['\"]([\w.]+)['\"] has no attribute",
    r"AttributeError: '([\w.]+)' object has no attribute",
    r"AttributeError: `?([\w.]+)`? (?:was removed|is not available)",
    r"ImportError: cannot import name '\w+' from '([\w.]+)' \(.*-packages/",
    r"TypeError: ([\w.]+)\(\) (?:got an unexpected keyword|missing \d+ required|takes .* given)",
    r"OverflowError: Python integer -\d+ out of bounds for (uint\d+)",  # numpy 1 allowed this
)


def from_error(error: str, traceback: Sequence[str], failure: Failure) -> Diagnosis | None:
    """Explain an error about a name or a signature that is not the project's own."""
    owner = next(filter(None, (re.match(pattern, error) for pattern in _CHANGES)), None)
    frames = [line for line in traceback if line.lstrip().startswith('File "')]
    is_between_packages = (
        frames and "-packages/" in frames[-1] and re.match("(Import|Attribute)Error", error)
    )
    if not (owner or is_between_packages) or not (day := day_of_old_commit(failure)):
        return None
    if owner and _is_not_a_packages(owner[1].partition(".")[0], failure):
        return None
    hint = _nearest_day(day, failure) or "--as-of commit"
    return Diagnosis(f"the code is from {day}, and its packages have changed since", hint)


def hint_for(day: str, failure: Failure) -> str:
    """Return the option that gives the job the packages of its commit's day, and what it does."""
    return _nearest_day(day, failure) or f"--as-of commit, for the packages of {day}"


def _nearest_day(day: str, failure: Failure) -> str | None:
    """Return an `--as-of` hint with a later day, if `day` is too early for ferry to install JAX."""
    if "jax" not in map(name_of, failure.plan.spec["needs"]["requirements"]):
        return None
    from gpuferry.plan.stack.selection import first_day_of_jax

    first = first_day_of_jax(on_gpu=any(name.startswith("jax-cuda") for name in failure.installed))
    return f"--as-of {first}, since ferry can install no older JAX" if day < first else None


def day_of_old_commit(failure: Failure) -> str | None:
    """Return the day of the job's commit, if the packages of that day may be what it needs."""
    job, commit = failure.job, failure.job.last_report.commit
    if not (job.project and commit and re.fullmatch("[0-9a-f]+", commit)):
        return None
    if failure.options.as_of or failure.options.has_own_interpreter:
        return None
    try:
        day = as_of.day_of_commit(Path(job.project), commit)
    except UsageError:
        return None
    is_old = date.fromisoformat(day) < date.today() - _OLD
    return day if is_old and not _is_all_pinned(failure) else None


def _is_all_pinned(failure: Failure) -> bool:
    """Say whether the project fixes the version of every package that the job had."""
    if UNBUILT.search(failure.job.last_report.reason or ""):
        return False  # even a pinned package is built with the newest tools
    needs = failure.plan.spec["needs"]
    asked = (*needs["requirements"], *needs["constraints"], *failure.options.with_)
    exact = (line for line in asked if re.match(r"[^;]*(==[^*;]+(;|$)|@)", line))
    return failure.installed.keys() <= set(map(name_of, exact))


def _is_not_a_packages(owner: str, failure: Failure) -> bool:
    """Say whether a class, a function or a module is Python's or the project's."""
    project = Path(failure.job.project or "", failure.job.folder)
    is_module = (project / f"{owner}.py").exists() or (project / owner / "__init__.py").exists()
    is_pythons = owner in ("NoneType", "Namespace", "function") or hasattr(builtins, owner)
    # Before 3.10, Python leaves the class out of `__init__() got an unexpected keyword`.
    is_defined = owner != "__init__" and re.search(rf"\b(class|def) {owner}\b", failure.code)
    return bool(is_module or is_pythons or is_defined)
