"""Runs uv for one job: with its indexes, and with what its source packages need to build."""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Callable, Sequence

from gpuferry.agent.env import local_packages
from gpuferry.agent.env.conda import Conda
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.env.source_builds import SourceBuilds
from gpuferry.agent.env.toolchain import Compilers
from gpuferry.agent.env.uv import Uv
from gpuferry.agent.store.data_sets import shared_view
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.package_names import name_of
from gpuferry.core.model.plan import Stack
from gpuferry.core.model.uv_query import (
    require_variables,
    with_main_index,
    write_constraints,
    write_request,
)
from gpuferry.core.system.records import Json


class Installer:
    """The tools with which one job's packages are resolved and installed, in a scratch folder."""

    def __init__(
        self, job: Job, pause: Callable[[float], None], note: Callable[[str], None]
    ) -> None:
        self.scratch = job.task.path / "build"
        self.conda = Conda(job, pause, note)
        self.compilers = Compilers(job, self.conda, note)
        self.builds = SourceBuilds(self.scratch, self.compilers, self._add_build_tool, note)
        self._job = job
        self._stack = job.plan.stack
        self._pause = pause

    def install(
        self, environment: Environment, pins: Sequence[str], *arguments: str | Path
    ) -> None:
        """Install exact versions, and supply whatever their source builds turn out to lack."""

        def install_without(later: Sequence[str]) -> Environment:
            self.try_install(environment, without(pins, later), *arguments)
            return environment

        self.builds.run(lambda: install_without(()), environment.python, install_without)

    def try_install(
        self, environment: Environment, pins: Sequence[str], *arguments: str | Path
    ) -> None:
        stack = self._stack.for_pins()
        if environment.compiled_frameworks:
            stack = stack._replace(uv_settings=_built_against(environment, stack))
        request, options = self.write_inputs(stack, pins, environment.python)
        options += [f"--requirement={name}" for name in request]
        self.uv("pip", "install", "--no-deps", *arguments, *options)

    def write_inputs(
        self, stack: Stack, requirements: Sequence[str], python: str | Path
    ) -> tuple[list[str], list[str | Path]]:
        """Write uv's input files. Return those with the requirements, and uv's options."""
        stack = local_packages.with_wheel_folders(self._job, stack)
        stack = stack.for_sent_wheels() if self.sent_wheels else stack
        constraints = write_constraints(self.scratch, stack, requirements)
        options = ["--python", python, *constraints, *self._source_options()]
        return write_request(self.scratch, stack, requirements), options

    def uv(self, *arguments: str | Path) -> str:
        return self._uv.run(*arguments, cwd=self.scratch, for_builds=self.builds.variables)

    @cached_property
    def sent_wheels(self) -> Path | None:
        """The folder of wheels that the client has sent to a host that reaches no index."""
        digest = self._job.plan.cargo.wheels
        return shared_view(self._job.root, digest, lambda: self._pause(0.2)) if digest else None

    def _add_build_tool(self, requirement: str, python: str, folder: Path) -> None:
        request, options = self.write_inputs(Stack(), [requirement], python)
        options += [] if self.sent_wheels else self._stack.firm_date_arguments
        self.uv("pip", "install", "--target", folder, f"--requirement={request[0]}", *options)

    def _source_options(self) -> Sequence[str | Path]:
        if self.sent_wheels:
            return ["--offline", "--no-index", "--no-sources", "--find-links", self.sent_wheels]
        # To look for sources, uv reads a package's own file, and more strictly than pip does.
        sources = [] if "sources" in self._stack.uv_settings else ["--no-sources"]
        return [*sources, *self._stack.index_arguments]

    @cached_property
    def _uv(self) -> Uv:
        variables = {**self._job.plan.variables, **self._job.secrets.variables()}
        variables = with_main_index(self._stack, variables)
        if not self.sent_wheels:
            require_variables(self._stack, {**os.environ, **variables})
        assert self._stack.uv
        return Uv(self._job.root, self._stack.uv, variables, lambda: self._pause(0))


def without(requirements: Sequence[str], names: Sequence[str]) -> list[str]:
    return [line for line in requirements if name_of(line) not in names]


def _built_against(environment: Environment, stack: Stack) -> Json:
    """Return uv's settings, with those that tie what it compiles to the environment's framework.

    Otherwise uv would build against the newest framework, and reuse that wheel with any version.
    uv keys its cache by a package's build variables, so one of them names the versions.
    """
    settings = dict(stack.uv_settings)
    pins = [pin for pin in environment.compiled_frameworks if re.match(r"\w+==", pin)]
    stamp = {"FERRY_BUILT_FOR": " ".join([*environment.abi, *stack.toolchain.targets])}
    own = settings.get("extra-build-variables", {})
    constraints = settings.get("build-constraint-dependencies", ())
    stamps = {name: {**stamp, **own.get(name, {})} for name in sorted(environment.names)}
    settings["extra-build-variables"] = {**own, **stamps}
    return {**settings, "build-constraint-dependencies": [*constraints, *pins]}
