"""Runs the uv that the client sent."""

from __future__ import annotations

import fcntl
import os
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable, Mapping

from gpuferry.agent.env import mirrors, tools
from gpuferry.agent.env.environments import merged
from gpuferry.agent.store.root import Root
from gpuferry.core.model.plan import Stack
from gpuferry.core.model.uv_query import (
    UNREACHABLE,
    Answer,
    Query,
    require_variables,
    with_main_index,
    write_request,
)
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.this_agent import host_name

_CANARY = "canary"
LOGIN_HINT = "a valid login in the index's address, as in ${TOKEN} with --secret TOKEN"


class Uv:
    def __init__(
        self, root: Root, digest: str, variables: Mapping[str, str], check: Callable[[], None]
    ) -> None:
        self._program = tools.install(root, "uv", digest)
        self._check = check
        self._cache = cache_folder(root)
        inherited = {**mirrors.login_variables(), **os.environ, **variables}
        for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "PYTHONHOME", "UV_PYTHON"):
            inherited.pop(name, None)
        self._given_names = variables.keys() & inherited.keys()
        self._variables = {
            "UV_CACHE_DIR": str(self._cache),
            "UV_PYTHON_INSTALL_DIR": str(root.tools / "python"),
            "UV_HTTP_TIMEOUT": "300",
            **mirrors.from_pip(inherited),
            **inherited,
            "UV_LINK_MODE": _link_mode(inherited),
            "UV_NO_PROGRESS": "1",
            "NO_COLOR": "1",
        }

    def run(self, *arguments: str | Path, cwd: Path, for_builds: Mapping[str, str] = {}) -> str:
        if not _holds_packages(self._cache):
            with suppress(OSError):
                (files.private_folder(self._cache) / _CANARY).touch(0o600, exist_ok=False)
        variables = merged(merged(self._variables, for_builds), self._given(for_builds))
        return tools.run([self._program, *arguments], variables, cwd, self._check)

    def _given(self, names: Iterable[str]) -> dict[str, str]:
        """Return the user's own values of these variables, which come first."""
        return {name: self._variables[name] for name in names if name in self._given_names}


def answer(
    root: Root, digest: str, query: Query, variables: Mapping[str, str], check: Callable[[], None]
) -> Answer:
    """Resolve the query with the host's settings, and install nothing."""
    if not reaches_index(root, digest, query.stack, variables):
        return Answer(error=f"Failed to fetch from the package index on {host_name()}")
    variables = with_main_index(query.stack, variables)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = query.write(Path(scratch))
        try:
            return Answer(Uv(root, digest, variables, check).run(*arguments, cwd=Path(scratch)))
        except tools.ToolFailed as failure:
            return Answer(error=str(failure) or "uv crashed")


def reaches_index(root: Root, digest: str, stack: Stack, variables: Mapping[str, str]) -> bool:
    """Say whether the indexes answer at all, even if only to say that they lack a package.

    Raise if one would turn the job away, since uv might then take the same name from another.
    """
    require_variables(stack, {**os.environ, **variables})
    impatient = {
        **with_main_index(stack, variables),
        "UV_HTTP_TIMEOUT": "10",
        "UV_HTTP_RETRIES": "0",
    }
    impatient["UV_INDEX_STRATEGY"] = "first-index"  # only this strategy reports an index's refusal
    with tempfile.TemporaryDirectory() as scratch:
        sources = stack.uv_settings.get("sources", {})
        on_own_index = [name for name in sources if all("index" in s for s in sources[name])]
        request = write_request(Path(scratch), stack.for_pins(), [*on_own_index, "wheel"])
        probe = ("pip", "compile", "--no-deps", "--no-cache", "--python", sys.executable)
        try:
            Uv(root, digest, impatient, lambda: None).run(*probe, *request, cwd=Path(scratch))
        except tools.ToolFailed as failure:
            codes = "401 Unauthorized" + ("|403 Forbidden" if stack.indexes.has_login else "")
            if refusal := re.search(f"An index .*({codes}).*", str(failure)):
                raise FerryError(f"on {host_name()}: {refusal[0]}", LOGIN_HINT) from None
            return not re.search(UNREACHABLE, str(failure))
    return True


def cache_folder(root: Root) -> Path:
    """Return uv's cache: beside the environments, which share its files, if `flock` works there."""
    if _can_lock(files.private_folder(root.uv_cache)):
        return root.uv_cache
    local = files.private_folder(Path(f"/var/tmp/gpuferry-uv-cache-{os.geteuid()}"))
    if local.is_symlink() or local.stat().st_uid != os.geteuid():
        raise FerryError(f"{local} belongs to another user", "--env UV_CACHE_DIR=A_LOCAL_FOLDER")
    return local


def is_cache_purged(root: Root) -> bool:
    """Say whether uv's cache may lack files, which uv would leave out without a word.

    The canary is older than all the packages and is never read, so every purge takes it first.
    """
    cache = cache_folder(root)
    return _holds_packages(cache) and not (cache / _CANARY).exists()


def _holds_packages(cache: Path) -> bool:
    return any(cache.glob("archive-*/*"))


def _link_mode(variables: Mapping[str, str]) -> str:
    """Copy from a cache that the user names, since it also feeds their unsealed environments."""
    is_unwanted = variables.get("UV_LINK_MODE") in ("copy", "clone")
    return "copy" if is_unwanted or "UV_CACHE_DIR" in variables else "hardlink"


def _can_lock(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
