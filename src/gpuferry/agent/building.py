"""Building environments with uv, each once, for every job that resolves to it.

A request is resolved to exact packages once, and the answer is kept. The environment is keyed by
that answer, so differently worded requests can share one.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, ContextManager, Sequence

from gpuferry.agent import conda, files, local_packages, records
from gpuferry.agent.claims import Claim
from gpuferry.agent.environments import AGENT_VERSION, Environment
from gpuferry.agent.errors import FerryError
from gpuferry.agent.facts import glibc_version
from gpuferry.agent.jobs import Job
from gpuferry.agent.naming import host_name
from gpuferry.agent.quantities import count_of, format_duration
from gpuferry.agent.tools import ToolFailed
from gpuferry.agent.uv import Uv

_DESCRIBE_PYTHON = "import sys; print('%d.%d.%d' % sys.version_info[:3])"


def provide(
    job: Job, uv: str, pause: Callable[[float], None], note: Callable[[str], None]
) -> Environment:
    try:
        return _Builder(job, uv, pause, note).provide()
    except ToolFailed as failure:
        raise _explain(str(failure)) from None


class _Builder:
    def __init__(
        self, job: Job, uv: str, pause: Callable[[float], None], note: Callable[[str], None]
    ) -> None:
        self._job = job
        self._root = job.root
        self._stack = job.plan.stack
        self._pause = pause
        self._note = note
        self._scratch = job.task.path / "build"
        self._uv_digest = uv
        self._started_uv: Uv | None = None

    def provide(self) -> Environment:
        try:
            environment = self._known_resolution()
            if not (environment and self._is_built(environment)):
                with self._exclusively(f"resolution-{self._request_key(preferred=())}"):
                    environment = self._known_resolution() or self._resolve()
                with self._exclusively(f"environment-{environment.key}"):
                    if not self._is_built(environment):
                        self._build(environment)
            for package in self._stack.local_packages:
                if package.build_key:
                    self._note(f"installing {package.name or package.path} from the job's copy")
                    self._uv(
                        *local_packages.install_arguments(self._job, package, environment.python)
                    )
            if self._stack.conda:
                return environment._replace(cuda_prefix=str(self._conda(self._stack.conda)))
            return environment
        finally:
            files.remove(self._scratch)

    def _exclusively(self, name: str) -> ContextManager[None]:
        def wait() -> None:
            self._note("waiting for the environment that another job is building")
            self._pause(0.2)

        return Claim(self._root.claims / name).holding(wait)

    def _request_key(self, preferred: Sequence[str]) -> str:
        request = self._stack._replace(uv=None, micromamba=None, preferred=list(preferred))
        return _key(records.to_json(request), sys.executable, AGENT_VERSION)

    def _known_resolution(self) -> Environment | None:
        preferred = list(self._stack.preferred)
        for asked_with in ([], preferred):
            record = records.read(self._root.resolutions / f"{self._request_key(asked_with)}.json")
            fits = record and (asked_with == preferred or record["packages"] == preferred)
            if record and fits and os.path.exists(record["base"]):
                key = record["key"]
                return records.from_json(Environment, {**record, "python": self._python_in(key)})
        return None

    def _resolve(self) -> Environment:
        self._note("choosing package versions")
        self._uv("venv", "--no-project", "--python", self._base_python(), "probe")
        probe = self._scratch / "probe" / "bin" / "python"
        version = subprocess.check_output([probe, "-Ic", _DESCRIBE_PYTHON], text=True).strip()
        base = os.path.realpath(probe)  # hosts that share a home need not share interpreters
        try:
            packages = self._compile(probe, self._stack.requirements, self._stack.as_of)
        except ToolFailed:
            if not self._stack.looser:
                raise
            packages = self._compile(probe, self._stack.looser, None)
            self._note(
                "warning: your other pins rule out the planned versions; `ferry show` has these"
            )
        key = _key(packages, list(self._stack.index_options), version, base)
        environment = Environment(self._python_in(key), version, key, packages, base)
        name = f"{self._request_key(self._stack.preferred)}.json"
        records.write(files.private_folder(self._root.resolutions) / name, environment._asdict())
        return environment

    def _base_python(self) -> str | Path:
        """The host's, else conda-forge's. Given only a version, uv downloads one from GitHub."""
        wanted = self._stack.python
        if not wanted or not self._stack.micromamba:
            return wanted or sys.executable
        with suppress(ToolFailed):
            return self._uv("python", "find", "--no-project", "--system", wanted).strip()
        try:
            return self._conda([f"python{'=' * wanted[0].isdigit()}{wanted}"]) / "bin" / "python"
        except ToolFailed as failure:
            self._note(f"warning: that failed: {' '.join(str(failure).split())[:300]}")
            return wanted

    def _conda(self, specs: Sequence[str]) -> Path:
        assert self._stack.micromamba
        return conda.provide(self._root, self._stack.micromamba, specs, self._pause, self._note)

    def _compile(self, python: Path, requirements: Sequence[str], as_of: str | None) -> list[str]:
        wanted = [*requirements, *local_packages.requirement_lines(self._job)]
        if not wanted:
            return []
        # uv keeps the versions that it finds in its output file, wherever they still fit.
        pins = self._write("pins.txt", self._stack.preferred)
        request = self._write("request.txt", [*self._stack.index_options, *wanted])
        options = ["--no-header", "--no-annotate", "--no-sources", *self._shared_options(python)]
        if as_of:
            options += ["--exclude-newer", as_of]
            # NVIDIA's wheels for an old CUDA came out after the frameworks that load them.
            for name in re.findall(r"^(?:nvidia-[\w-]+|tensorrt)", "\n".join(wanted), re.MULTILINE):
                options += ["--exclude-newer-package", f"{name}=2100-01-01"]
        self._uv("pip", "compile", *options, request, "--output-file", pins)
        return [
            self._without_secrets(line)
            for line in pins.read_text().splitlines()
            if line and not line.startswith(("-", "#", "/")) and "file://" not in line
        ]

    def _build(self, environment: Environment) -> None:
        began, folder = time.monotonic(), Path(environment.python).parents[1]
        version, packages = environment.python_version, environment.packages
        self._note(
            f"building an environment: Python {version}, {count_of(len(packages), 'package')}"
        )
        files.private_folder(self._root.environments)
        files.remove(folder)
        try:
            self._uv("venv", "--no-project", "--python", str(environment.base), folder)
            if packages:
                pins = self._write("pins.txt", [*self._stack.index_options, *packages])
                install = (
                    "pip",
                    "install",
                    "--no-deps",
                    "--compile-bytecode",
                    "--requirement",
                    pins,
                )
                self._uv(*install, *self._shared_options(environment.python))
            _mend_nvidia_wheels(folder)
            records.write(folder / "ready.json", environment._asdict())
        except BaseException:
            files.remove(folder)
            raise
        self._note(f"built it in {format_duration(time.monotonic() - began)}")

    def _shared_options(self, python: str | Path) -> list[str | Path]:
        options: list[str | Path] = ["--python", python]
        if self._stack.constraints:
            options += ["--constraint", self._write("constraints.txt", self._stack.constraints)]
        if self._stack.torch_backend:
            options += ["--torch-backend", self._stack.torch_backend]
        if any(line.startswith("--extra-index-url") for line in self._stack.index_options):
            options += ["--index-strategy", "unsafe-best-match"]  # what that line means to pip
        return options

    def _without_secrets(self, line: str) -> str:
        """Put back the `${NAME}` in a URL that uv expanded."""
        name, at, url = line.partition(" @ ")
        for variable, value in self._job.secrets().items():
            if value and any(f"${{{variable}}}" in asked for asked in self._stack.requirements):
                url = url.replace(value, f"${{{variable}}}")
        return name + at + url

    def _python_in(self, key: str) -> str:
        return str(self._root.environments / key / "bin" / "python")

    def _is_built(self, environment: Environment) -> bool:
        python = Path(environment.python)
        return python.exists() and records.read(python.parents[1] / "ready.json") is not None

    def _write(self, name: str, lines: Sequence[str]) -> Path:
        path = files.private_folder(self._scratch) / name
        path.write_text("".join(f"{line}\n" for line in lines))
        return path

    def _uv(self, *arguments: str | Path) -> str:
        if self._started_uv is None:
            files.remove(self._scratch)
            variables = {**self._job.plan.variables, **self._job.secrets()}
            self._started_uv = Uv(self._root, self._uv_digest, variables, lambda: self._pause(0))
        return self._started_uv.run(*arguments, cwd=files.private_folder(self._scratch))


def _mend_nvidia_wheels(prefix: Path) -> None:
    """cuDNN 8 loads NVRTC by a name that the wheel lacks."""
    for library in prefix.glob("lib/python*/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.*"):
        with suppress(FileExistsError):
            library.with_name("libnvrtc.so").symlink_to(library.name)


def _key(*parts: object) -> str:
    platform = (os.uname().machine, glibc_version())
    return files.digest_of(json.dumps([platform, *parts]).encode())[:20]


_HINTS = (
    ("No space left|quota exceeded", "ferry clean, or set `root` for this target to a larger disk"),
    (
        "No interpreter found|python-build-standalone|No download found",
        "a --python version that the host has, or --python with an interpreter's path there",
    ),
    (
        "Failed to fetch|error sending request|dns error",
        "a mirror that the host can reach (--env UV_DEFAULT_INDEX=URL), or --python with the "
        "path of an environment that is already there",
    ),
    (
        "ABI tag|Python version|requires Python",
        "--python with a version that these packages support",
    ),
    ("", "correct the requirement named above, in your files or with --with"),
)


def _explain(complaints: str) -> FerryError:
    lines = [
        line for line in complaints.splitlines() if line.strip() and not line.startswith("Using ")
    ]
    details = "".join(f"\n    {line}" for line in lines[-25:])
    hint = next(hint for pattern, hint in _HINTS if re.search(pattern, complaints))
    return FerryError(f"could not build the environment on {host_name()}:{details}", hint)
