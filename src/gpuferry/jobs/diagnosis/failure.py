"""Gathers the facts about a failed job, each only when a diagnosis asks for it."""

import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.package_names import name_of
from gpuferry.core.model.plan import Plan
from gpuferry.core.system import records
from gpuferry.core.system.errors import UsageError
from gpuferry.jobs.index import KnownJob
from gpuferry.link.client import AgentClient
from gpuferry.plan.options import Options
from gpuferry.plan.program import Program


class Diagnosis(NamedTuple):
    reason: str
    hint: str
    blames_versions: bool = False  # if so, `--as-of commit` may fix the failure too


class Failure:
    def __init__(self, agent: AgentClient, job: KnownJob) -> None:
        self.agent = agent
        self.job = job

    @cached_property
    def plan(self) -> Plan:
        return self.agent.plan(self.job.id)

    @cached_property
    def options(self) -> Options:
        return records.from_json(Options, self.job.options or self.plan.spec["options"])

    @cached_property
    def installed(self) -> dict[str, str]:
        """The version of each package in the job's environment, or "" for one from a URL."""
        return {name_of(line): line.partition("==")[2] for line in self.job.last_report.packages}

    def has_older(self, package: str, version: tuple[int, ...]) -> bool:
        numbers = tuple(map(int, re.findall("[0-9]+", self.installed.get(package, ""))))
        return bool(numbers) and numbers < version

    @cached_property
    def code(self) -> str:
        """The text of the program and of the project's modules that it imports, as they are now."""
        if not self.job.project:
            return ""
        from gpuferry.plan.needs import imports

        project = Path(self.job.project)
        program = records.from_json(Program, self.plan.spec["program"])
        try:
            python, _ = imports.own_code(project, project / self.job.folder, program)
            return python if program.in_python else f"{program.text(project)}\n{python}"
        except UsageError:  # the script has been moved since
            return ""
