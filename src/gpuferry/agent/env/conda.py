"""Installs conda packages with micromamba: a project's own, and tools that a host lacks."""

from __future__ import annotations

import json
import os
import re
import sys
from functools import cached_property
from pathlib import Path
from typing import Callable, Mapping, Sequence

from gpuferry.agent.env import tools
from gpuferry.agent.env.tools import ToolFailed
from gpuferry.agent.env.uv import Uv
from gpuferry.agent.store import purges
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.native import CONDA_FORGE, CondaPackages, micromamba_fetcher
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.locks import FileLock

_NO_SOLUTION = "Could not solve"
_NO_SUCH_PACKAGE = re.compile(r"(?m)^\W*─ (\S+) .*does not exist")
# What `micromamba run` sets for itself, rather than for the packages.
_OWN_VARIABLES = re.compile(r"PATH|PWD|HOME|SHLVL|LC_ALL|_|MAMBA_.*|CONDA_(SHLVL|PROMPT_MODIFIER)")


def package_cache(root: Root) -> Path:
    return root.tools / "conda" / "packages"


def without_version(spec: str) -> str:
    return re.split(r"[^\w.+-]", spec.rpartition("::")[2])[0]


def as_pins(solution: Sequence[str]) -> list[str]:
    """Return pip's pins for the packages that PyPI may have under the same name and version."""
    found = (re.fullmatch(r"([a-z][\w.-]*)-(\d+(?:\.\d+)*)-[^-]+", each) for each in solution)
    return [f"{match[1]}=={match[2]}" for match in found if match]


def _is_whole(prefix: Path) -> bool:
    ready = records.read(prefix / "ready.json")
    return ready is not None and not purges.has_lost_any(prefix, ready.get("witnesses", ()))


class Conda:
    """Runs micromamba for one job."""

    def __init__(
        self, job: Job, pause: Callable[[float], None], note: Callable[[str], None]
    ) -> None:
        self._job = job
        self._home = job.root.tools / "conda"
        self._pause = pause
        self._note = note

    def tool_prefix(self, specs: Sequence[str]) -> Path:
        """Return a prefix with these packages of conda-forge, which is made only once."""
        prefix = self._home / files.digest_of(repr((os.uname().machine, list(specs))).encode())[:16]
        if _is_whole(prefix):
            return prefix
        lock = FileLock(self._job.root.locks / f"conda-{prefix.name}")
        with lock.holding(lambda: self._pause(0.2)):
            if not _is_whole(prefix):
                # A purged prefix's files were hard links into the cache, so the cache is purged
                # too.
                if (prefix / "ready.json").exists():
                    files.remove(package_cache(self._job.root))
                self._note(f"installing {', '.join(specs)} from conda-forge")
                files.remove(prefix)
                self._create(prefix, [CONDA_FORGE], specs)
                record = {"specs": specs, "witnesses": purges.choose_witnesses(prefix)}
                records.write(prefix / "ready.json", record)
        return prefix

    def create(self, prefix: Path, wanted: CondaPackages, solution: Sequence[str]) -> None:
        exact = ["=".join(package.rsplit("-", 2)) for package in solution]
        files.remove(prefix)
        self._create(prefix, wanted.channels, exact)

    def activation_of(self, prefix: Path) -> dict[str, str]:
        """Return the variables that `conda activate` would set, other than PATH."""
        bare = {"PATH": os.defpath, "HOME": str(self._home)}
        listing = self._run(["run", "--prefix", prefix, "env", "-0"], bare)
        pairs = (entry.partition("=") for entry in listing.split("\0") if entry)
        return {name: value for name, _, value in pairs if not _OWN_VARIABLES.fullmatch(name)}

    def solve(self, wanted: CondaPackages, python: str) -> list[str]:
        """Return the exact packages, each as NAME-VERSION-BUILD.

        An export may name versions and packages that only its own machine could get.
        """
        try:
            return self._solve(wanted, python)
        except ToolFailed as failure:
            if not wanted.is_export or _NO_SOLUTION not in str(failure):
                raise
        names = list(map(without_version, wanted.packages))
        self._note("warning: the exported versions of its conda packages cannot be had here")
        try:
            return self._solve(wanted._replace(packages=names, pins=()), python)
        except ToolFailed as failure:
            if not (absent := _NO_SUCH_PACKAGE.findall(str(failure))):
                raise
        self._note(f"warning: left out {', '.join(absent)}, which its channels do not have")
        present = [name for name in names if name not in absent]
        return self._solve(wanted._replace(packages=present, pins=()), python)

    def _solve(self, wanted: CondaPackages, python: str) -> list[str]:
        pins, prefix = list(wanted.pins), self._job.task.path / "never-made"
        if cuda := self._job.plan.stack.toolchain.driver_cuda:
            pins.append(f"cuda-version<={cuda}")
        specs = [f"python={python}", *wanted.packages, "--dry-run"]
        try:
            answer = self._create(prefix, wanted.channels, [*specs, "--json"], pins)
        except ToolFailed:  # micromamba explains a failure only without --json
            self._create(prefix, wanted.channels, specs, pins)
            raise
        linked = json.loads(answer)["actions"]["LINK"]
        return sorted(f"{each['name']}-{each['version']}-{each['build']}" for each in linked)

    def _create(
        self, prefix: Path, channels: Sequence[str], specs: Sequence[str], pins: Sequence[str] = ()
    ) -> str:
        plan, condarc = self._job.plan, Path.home() / ".condarc"
        variables = {
            **({"CONDARC": str(condarc)} if condarc.exists() else {}),
            # A login node has no driver from which conda could detect CUDA.
            "CONDA_OVERRIDE_CUDA": plan.stack.toolchain.driver_cuda or "",
            **os.environ,
            **plan.variables,
            **self._job.secrets.variables(),
            **({"MAMBA_PINNED_PACKAGES": ",".join(map(json.dumps, pins))} if pins else {}),
            # With the real home, micromamba would list the prefix among the user's environments.
            "HOME": str(self._home),
        }
        arguments = ["create", "--yes", "--prefix", str(prefix), "--override-channels"]
        arguments += ["--root-prefix", str(package_cache(self._job.root))]
        return self._run([*arguments, *(f"--channel={c}" for c in channels), *specs], variables)

    def _run(self, arguments: Sequence[str | Path], variables: Mapping[str, str]) -> str:
        home = files.private_folder(self._home)
        return tools.run([self._program, *arguments], variables, home, lambda: self._pause(0))

    @cached_property
    def _program(self) -> Path:
        """The micromamba that the client sent or, if it did not foresee the need, a new one."""
        root, plan = self._job.root, self._job.plan
        if plan.stack.micromamba:
            return tools.install(root, "micromamba", plan.stack.micromamba)
        program = self._home / f"micromamba-{os.uname().machine}"
        if not program.exists():
            if not plan.stack.uv:
                raise ToolFailed("this machine could not send micromamba", "")
            uv = Uv(root, plan.stack.uv, plan.variables, lambda: self._pause(0))
            with tempfiles.replacing(program) as temporary:
                fetch = micromamba_fetcher(sys.executable, os.uname().machine, str(temporary))
                uv.run(*fetch, cwd=self._home)
        return program
