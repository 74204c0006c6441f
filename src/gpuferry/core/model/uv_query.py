"""Writes a stack as uv's input files, and models a question to uv's resolver.

The host runs the query, or the client does if the host reaches no package index.
"""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from gpuferry.core.model.package_names import name_of
from gpuferry.core.model.plan import Stack
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json, from_json

UNREACHABLE = "Failed to fetch|error sending request|dns error"  # in uv's errors
REQUEST_NAME = "ferry-job"  # of the project that ferry writes for uv
# Hints for uv's errors that a date causes. If the index has no dates, the error may name no date.
DATE_HINTS = (
    (
        r"missing an upload date|satisfying the requirement is v[^ ,]+\. Consider",
        "an index that gives upload dates (--env UV_DEFAULT_INDEX=URL), since this one has none, "
        "or exact versions in place of --as-of",
    ),
    ("filtered by `exclude-newer`", "a later --as-of, or --with a version that existed by then"),
)
# Ferry's own key among `Stack.uv_settings`, for the `--find-links` folders in the project. By its
# path in the project, each folder has its absolute path (`at`) and a `digest` of its files.
WHEEL_FOLDERS = "wheel-folders"

_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")  # the only form that pip and uv expand


class Query(NamedTuple):
    """A stack to resolve for a Python and a platform that need not be at hand."""

    stack: Stack
    python: str
    platform: str
    arguments: Sequence[str] = ()

    def write(self, folder: Path) -> list[str]:
        """Write uv's input files, and return the arguments with which to run it in `folder`."""
        return [
            *("pip", "compile", *write_request(folder, self.stack, self.stack.requirements)),
            *write_constraints(folder, self.stack, self.stack.requirements),
            *("--quiet", "--no-header", "--annotation-style", "line"),
            *("--python", sys.executable, "--python-version", self.python),
            *("--python-platform", self.platform, *self.stack.index_arguments, *self.arguments),
        ]

    @classmethod
    def from_json(cls, record: Json) -> Query:
        return from_json(cls, record)._replace(stack=Stack.from_json(record["stack"]))


class Answer(NamedTuple):
    """What uv printed: a line for each package with those that require it, or else an error."""

    pins: str = ""
    error: str | None = None


def write_request(folder: Path, stack: Stack, requirements: Sequence[str]) -> list[str]:
    """Write requirements and the stack's sources for a uv in `folder`. Return the files' names."""
    settings = dict(stack.uv_settings)
    # A folder that is not on this machine cannot be asked, and uv would refuse to go on.
    folders = [entry["at"] for entry in settings.pop(WHEEL_FOLDERS, {}).values()]
    links = [f"--find-links {Path(at).as_uri()}" for at in folders if Path(at).exists()]
    if static := [
        {"url": url, "ignore-error-codes": [403]} for url in stack.indexes.bucket_addresses
    ]:
        settings["index"] = [*settings.get("index", ()), *static]
    # uv takes a package from the index that `sources` names only if a project depends on it.
    declared = [line for line in requirements if name_of(line) in settings.get("sources", {})]
    plain = [line for line in requirements if line not in declared]
    (folder / "request.txt").write_text("\n".join([*stack.indexes.as_lines(), *links, *plain]))
    if not settings:
        (folder / "pyproject.toml").unlink(missing_ok=True)  # or uv would read a stale one
        return ["request.txt"]
    project = {"name": REQUEST_NAME, "version": "0", "dependencies": declared}
    (folder / "pyproject.toml").write_text(
        f"project = {_as_toml(project)}\ntool.uv = {_as_toml(settings)}\n", "utf-8"
    )
    return ["pyproject.toml", "request.txt"]


def write_constraints(folder: Path, stack: Stack, requirements: Sequence[str]) -> list[str]:
    """Write the stack's constraints for a uv in `folder`, and return the option that names them."""
    # An override replaces a requirement, even a locked or planned version, but not a constraint.
    overridden = {name_of(str(o)) for o in stack.uv_settings.get("override-dependencies", ())}
    lines = [*stack.constraints, *(line for line in requirements if name_of(line) in overridden)]
    (folder / "constraints.txt").write_text("\n".join(lines))
    return ["--constraint", "constraints.txt"] if lines else []


def date_hint(error: str) -> str | None:
    return next((hint for pattern, hint in DATE_HINTS if re.search(pattern, error)), None)


def variables_in(stack: Stack) -> list[str]:
    """Return the names of the variables in the stack's addresses."""
    lines = (*stack.index_options, *stack.requirements, *stack.constraints)
    return [name for name in _VARIABLE.findall("\n".join(lines)) if name != "PROJECT_ROOT"]


def require_variables(stack: Stack, variables: Mapping[str, str]) -> None:
    """Refuse an address with an unset variable, since uv would go on to the public index."""
    for name in variables_in(stack):
        if not variables.get(name):
            raise FerryError(
                f"an address in the requirements needs ${{{name}}}, which the job does not have",
                f"export {name}=..., and then --secret {name}",
            )


def with_main_index(stack: Stack, of_job: Mapping[str, str]) -> dict[str, str]:
    """Return the job's variables, plus UV_DEFAULT_INDEX to keep a file's `--index-url` in force.

    Unlike pip, uv prefers a machine's mirror to that option, and would take a private package's
    name from there. A mirror may still replace PyPI, and a job's variable may replace any index.
    """
    index = stack.indexes.last
    if not index or index.is_pypi or "UV_INDEX_URL" in of_job:
        return dict(of_job)
    known = {**os.environ, **of_job}
    address = _VARIABLE.sub(lambda match: known.get(match[1], match[0]), index.address)
    return {"UV_DEFAULT_INDEX": address, **of_job}


def _as_toml(value: Any) -> str:
    """Format a value as inline TOML, which the standard library can only read."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_toml(k)} = {_as_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
