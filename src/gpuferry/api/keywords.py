"""Turns the keywords of the Python API into options.

`Options` declares which function takes which keyword. The typed dictionaries here only repeat that
for editors and type checkers, which cannot follow a declaration; a test keeps them in step.
"""

import difflib
import os
from collections.abc import Collection, Mapping, Sequence
from datetime import date, timedelta
from typing import Any, TypedDict

from gpuferry.core.system.records import Json
from gpuferry.jobs.reporter import ConsoleReporter
from gpuferry.plan.options import Commands, Options, taken_by

_Path = str | os.PathLike[str]


class _Common(TypedDict, total=False):
    gpus: int | str
    time: str | timedelta
    grace: str | timedelta
    name: str
    python: _Path
    requirements: _Path
    with_: Sequence[str]
    as_of: str | date
    refresh: bool
    module: Sequence[str]
    setup: Sequence[str]
    env: Mapping[str, object]
    env_file: _Path | Sequence[_Path]
    secret: Sequence[str]
    quiet: bool
    verbose: bool


class _Files(TypedDict, total=False):
    data: _Path | Sequence[_Path]
    link: Mapping[str, _Path]
    cache: _Path | Sequence[_Path]
    from_: str
    to: _Path
    outputs: Sequence[str]
    no_pull: bool


class Resources(_Common, total=False):
    gpu_ids: Sequence[int] | str
    gpu_memory: str
    share: bool
    cpus: int
    memory: str
    partition: str
    account: str
    qos: str
    sbatch: Sequence[str]
    image: str
    queue: str
    via: str
    spark_conf: Mapping[str, object]


class WithFiles(Resources, _Files, total=False):
    on: str | Sequence[str]


class ForFunctions(WithFiles, total=False):
    idle: str | timedelta


class ForRun(WithFiles, total=False):
    retries: int
    resume_arg: Sequence[str]
    after: str | Sequence[str]
    notify: str
    warm: bool
    nodes: int | str
    workers_per_node: int
    ps: int
    ps_nodes: int
    ps_memory: str
    evaluator: bool
    launcher: str
    shards: str
    profile: bool
    trust_network: bool
    stall_limit: str | timedelta


class ForDataFrames(_Common, _Files, total=False):
    """The Spark session has already chosen where the job runs, and with which resources."""

    nodes: int
    launcher: str
    retries: int
    trust_network: bool
    stall_limit: str | timedelta


def as_options(keywords: Mapping[str, Any], function: Commands) -> Json:
    """Return the keywords under their command-line names. Refuse those the function lacks."""
    names = {option.field: name for name, option in taken_by(function).items()}
    for keyword in keywords.keys() - names:
        nearest = difflib.get_close_matches(keyword, names, 1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise TypeError(f"unexpected keyword argument {keyword!r}{hint}")
    return {names[key]: _plain(value) for key, value in keywords.items() if value is not None}


def reporter_for(options: Options) -> ConsoleReporter:
    return ConsoleReporter(quiet=options.quiet, verbose=options.verbose)


def _plain(value: Any) -> Any:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.3f}s"
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Collection) and not isinstance(value, str):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
