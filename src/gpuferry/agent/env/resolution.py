"""Chooses the exact Python and packages of a job's environment, with uv and micromamba."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Callable, Sequence

from gpuferry.agent.env import conda, conda_frameworks, local_packages
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.env.installer import Installer, without
from gpuferry.agent.env.source_builds import MISSING_MODULE
from gpuferry.agent.env.tools import ToolFailed
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.native import CondaPackages

_DESCRIBE_PYTHON = "import sys; print('%d.%d.%d' % sys.version_info[:3])"


class Resolver:
    """Resolves one job's requirements for a probe, an empty environment of the right Python."""

    def __init__(self, job: Job, installer: Installer, note: Callable[[str], None]) -> None:
        self._job = job
        self._stack = job.plan.stack
        self._installer = installer
        self._note = note

    def resolve(self) -> Environment:
        self._note("choosing package versions")
        self._installer.uv("venv", "--no-project", "--python", self._base_python(), "probe")
        python = self._installer.scratch / "probe" / "bin" / "python"
        version = subprocess.check_output([python, "-Ic", _DESCRIBE_PYTHON], text=True).strip()
        base = os.path.realpath(python)  # hosts that share a home need not share interpreters
        probe = Environment(str(python), version, base=base)
        if not (wanted := self._stack.conda_packages):
            return self._with_pins(probe)
        found = self._with_pins(self._with_conda_packages(probe, wanted))
        if companions := conda_frameworks.companions_among(found.names, found.conda_packages):
            wanted = wanted._replace(packages=[*wanted.packages, *companions])
            return self._with_pins(self._with_conda_packages(probe, wanted))
        return found

    def _base_python(self) -> str | Path:
        """Find the Python on the host, else on conda-forge, else let uv download it from GitHub."""
        wanted = self._stack.python
        if not wanted or not self._stack.micromamba:
            return wanted or sys.executable
        with suppress(ToolFailed):
            return self._installer.uv("python", "find", "--no-project", "--system", wanted).strip()
        try:
            spec = f"python={wanted}" if wanted[0].isdigit() else f"python{wanted}"
            return self._installer.conda.tool_prefix([spec]) / "bin" / "python"
        except ToolFailed as failure:
            self._note(f"warning: that failed: {' '.join(str(failure).split())[:300]}")
            return wanted

    def _with_conda_packages(self, probe: Environment, wanted: CondaPackages) -> Environment:
        """Add the exact conda packages, which include the environment's own Python."""
        solve, minor = self._installer.conda.solve, str(probe.python_version).rpartition(".")[0]
        solution = solve(wanted, minor)
        asked = self._stack.looser or self._stack.requirements
        if everything := conda_frameworks.with_framework(wanted, solution, asked):
            solution = solve(everything, minor)
        [version] = (x.split("-")[1] for x in solution if re.match(r"python-\d", x))
        return probe._replace(conda_packages=solution, python_version=version, base=sys.executable)

    def _with_pins(self, probe: Environment) -> Environment:
        """Add the exact packages from indexes. A source package may have to be built for that."""

        def install_without(later: Sequence[str]) -> Environment:
            others = probe._replace(packages=self._choose_versions(probe, later))
            if wanted := self._stack.conda_packages:
                prefix = self._installer.scratch / "conda"
                self._installer.conda.create(prefix, wanted, probe.conda_packages)
                others = others._replace(python=str(prefix / "bin" / "python"))
            self._installer.try_install(others, others.packages)
            return others

        packages = self._installer.builds.run(
            lambda: self._choose_versions(probe, ()), probe.python, install_without
        )
        return probe._replace(packages=packages)

    def _choose_versions(self, probe: Environment, later: Sequence[str]) -> list[str]:
        try:
            return self._compile(probe, self._stack.requirements, later, dated=True)
        except ToolFailed as failure:
            if not self._stack.looser or MISSING_MODULE.search(str(failure)):
                raise
        packages = self._compile(probe, self._stack.looser, later, dated=self._stack.is_date_firm)
        self._note("warning: your other pins rule out the planned versions; `ferry show` has these")
        return packages

    def _compile(
        self, probe: Environment, requirements: Sequence[str], later: Sequence[str], *, dated: bool
    ) -> list[str]:
        """Return pins for the requirements, except for the packages that are named in `later`."""
        installer, stack = self._installer, self._stack
        wanted = without([*requirements, *local_packages.requirement_lines(self._job)], later)
        if not wanted:
            return []
        # uv keeps the versions that it finds in its output file, wherever they still fit.
        pins = installer.scratch / "pins.txt"
        pins.write_text("\n".join([*stack.preferred, *conda.as_pins(probe.conda_packages)]))
        request, options = installer.write_inputs(stack, wanted, probe.python)
        options += ["--no-header", "--no-annotate"]
        if not installer.sent_wheels:  # files in a folder have no dates, and are never cached
            options += stack.date_arguments if dated else []
            options += ["--refresh"] if stack.refreshed_by else []
        replaced = conda_frameworks.replaced_wheels(requirements, probe.conda_packages)
        if excluded := [*filter(None, later), *replaced]:
            (installer.scratch / "excludes.txt").write_text("\n".join(excluded))
            options += ["--excludes", "excludes.txt"]
        installer.uv("pip", "compile", *options, *request, "--output-file", pins)
        return [
            self._without_secrets(line)
            for line in pins.read_text().splitlines()
            if line
            and not line.startswith(("-", "#", "/"))
            and not re.search(r"(^| )file://", line)
        ]

    def _without_secrets(self, line: str) -> str:
        """Put back each `${NAME}` that uv expanded in a URL."""
        name, at, url = line.partition(" @ ")
        for variable, value in self._job.secrets.variables().items():
            if value and any(f"${{{variable}}}" in asked for asked in self._stack.requirements):
                url = url.replace(value, f"${{{variable}}}")
        return name + at + url
