"""Builds an environment once for all the jobs that resolve to it."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, ContextManager, Mapping, Sequence

from gpuferry.agent.env import conda, environments, integrity, linkage, local_packages, own_builds
from gpuferry.agent.env.environments import Environment, has_changed, merged
from gpuferry.agent.env.installer import Installer
from gpuferry.agent.env.resolution import Resolver
from gpuferry.agent.env.source_builds import MISSING_MODULE
from gpuferry.agent.env.tools import ToolFailed
from gpuferry.agent.env.uv import LOGIN_HINT, cache_folder, is_cache_purged
from gpuferry.agent.store import purges, quotas
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.uv_query import DATE_HINTS, UNREACHABLE
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.quantities import count_of, format_duration, format_size
from gpuferry.core.system.this_agent import host_name

_WITH_CUDA = "*/lib/python*/site-packages/nvidia"
_TENSORFLOW = re.compile(r"tensorflow(-cpu)?==2\.\d\d")
_TENSORFLOW_FILES = 49_000  # including the files in uv's cache
# With fewer files left than this, the limit on files is blamed. It is not 0, since uv removes its
# temporary files before it reports a failure.
_FEW_FILES = 1000
_NO_ROOM = "No space left|quota exceeded"
_MORE_ROOM = (
    "ferry clean; or set `root` for this target to a larger disk, such as scratch; or --image, "
    "which is a single file"
)


def provide(job: Job, pause: Callable[[float], None], note: Callable[[str], None]) -> Environment:
    try:
        return _Builder(job, pause, note).provide()
    except ToolFailed as failure:
        raise _explain(failure) from None


class _Builder:
    """Finds or builds one job's shared environment, and adds the project's own packages."""

    def __init__(
        self, job: Job, pause: Callable[[float], None], note: Callable[[str], None]
    ) -> None:
        self._job = job
        self._root = job.root
        self._stack = job.plan.stack
        self._pause = pause
        self._note = note
        self._installer = Installer(job, pause, note)

    def provide(self) -> Environment:
        files.remove(self._installer.scratch)
        files.private_folder(self._installer.scratch)
        try:
            environment = self._shared_environment()
            if any(package.build_key for package in self._stack.local_packages):
                environment = self._with_own_packages(environment)
            if self._stack.conda:
                prefix = self._installer.conda.tool_prefix(self._stack.conda)
                exact = sorted(record.stem for record in prefix.glob("conda-meta/*.json"))
                environment = environment._replace(
                    cuda_prefix=str(prefix), conda_packages=[*environment.conda_packages, *exact]
                )
            self._warn_of_missing_libraries(environment)
            return environment
        finally:
            files.remove(self._installer.scratch)

    def _with_own_packages(self, environment: Environment) -> Environment:
        installer = self._installer

        def build() -> list[str]:
            installer.compilers.add(**environment.variables)
            if self._stack.toolchain.uses_nvcc:
                installer.compilers.try_to_add_nvcc(environment)
            installer.builds.expose(environment)
            for package in self._stack.local_packages:
                if package.build_key:
                    self._note(f"installing {package.name or package.path} from the job's copy")
                    arguments = local_packages.install_arguments(self._job, package)
                    installer.install(environment, [], *arguments)
            return installer.compilers.library_folders

        folders = own_builds.install(self._job, environment, build, lambda: self._pause(0.2))
        return environment._replace(variables=_with_libraries(environment.variables, folders))

    def _warn_of_missing_libraries(self, environment: Environment) -> None:
        plan = self._job.plan
        unmet = records.read_cache(environment.prefix / "ready.json").get("unmet")
        if unmet and not plan.modules:  # a site's modules may provide the libraries
            folders = {**os.environ, **plan.variables}.get("LD_LIBRARY_PATH", "").split(os.pathsep)
            folders += [f"{environment.cuda_prefix}/lib"] if environment.cuda_prefix else []
            for warning in linkage.warnings(unmet, folders):
                self._note(warning)

    def _shared_environment(self) -> Environment:
        known = environments.resolved(self._root, self._stack)
        if known and not has_changed(self._root, known) and environments.is_built(known):
            return known
        with self._locked(f"resolution-{environments.request_key(self._stack, ())}"):
            environment = environments.resolved(self._root, self._stack) or self._resolve()
        with self._locked(f"environment-{environment.key}"):
            if not environments.is_built(environment):
                self._build(environment)
        # Look again, since another job may have built that folder for other GPUs.
        return self._shared_environment()

    def _locked(self, name: str) -> ContextManager[None]:
        def wait() -> None:
            self._note("waiting for the environment that another job is building")
            self._pause(0.2)

        return FileLock(self._root.locks / name).holding(wait)

    def _resolve(self) -> Environment:
        found = Resolver(self._job, self._installer, self._note).resolve()
        return environments.save_resolution(self._root, self._stack, found)

    def _build(self, environment: Environment) -> None:
        began, folder = time.monotonic(), environment.prefix
        version = environment.python_version
        packages = [*environment.packages, *environment.conda_packages]
        self._note(
            f"building an environment: Python {version}, {count_of(len(packages), 'package')}"
        )
        self._check_space(environment)
        files.private_folder(self._root.environments)
        files.remove(folder)
        self._drop_suspect_cache()
        try:
            variables = self._create(environment)
            self._install_packages(environment)
            libraries = self._installer.compilers.library_folders
            ready = environment._replace(variables=_with_libraries(variables, libraries))
            record = {**ready._asdict(), "unmet": linkage.unmet(folder), "libraries": libraries}
            if environment.compiled_frameworks and _has_compiled_packages(folder):
                record["compiled_for"] = self._stack.toolchain.targets
            integrity.seal(folder)
            record["witnesses"] = purges.choose_witnesses(folder)
            records.write(folder / "ready.json", record)
        except BaseException as error:
            files_left = files.free_files(self._root.path)
            files.remove(folder)
            if re.search(_NO_ROOM, str(error)):
                raise self._give_room_back(str(error), files_left) from None
            raise
        self._note(f"built it in {format_duration(time.monotonic() - began)}")

    def _create(self, environment: Environment) -> dict[str, str]:
        """Make a virtual environment or a conda prefix. Return the variables that it needs."""
        if not (wanted := self._stack.conda_packages):
            self._installer.uv(
                "venv", "--no-project", "--python", str(environment.base), environment.prefix
            )
            return {}
        self._installer.conda.create(environment.prefix, wanted, environment.conda_packages)
        variables = self._installer.conda.activation_of(environment.prefix)
        self._installer.compilers.add(**variables, PATH=f"{environment.prefix}/bin")
        return variables

    def _install_packages(self, environment: Environment) -> None:
        self._installer.builds.expose(None)
        if environment.packages:
            # An old source package needs the setuptools of its time.
            dates = self._stack.firm_date_arguments
            # uv cannot compile bytecode for Python 3.6.
            is_too_old = str(environment.python_version).startswith("3.6.")
            bytecode = [] if is_too_old else ["--compile-bytecode"]
            self._installer.install(environment, environment.packages, *bytecode, *dates)
        _link_nvrtc(environment.prefix)
        _drop_hook_of_replaced_setuptools(environment.prefix)

    def _drop_suspect_cache(self) -> None:
        """Empty uv's cache if a purge, or a write to any environment, may have reached it."""
        with self._locked("uv-cache"):
            for ready in self._root.environments.glob("*/ready.json"):
                integrity.retire_if_changed(self._root, ready.parent)
            marker = integrity.suspect_cache_marker(self._root)
            if marker.exists() or is_cache_purged(self._root):
                self._note("fetching the packages anew, since they may have been changed or purged")
                self._empty_uv_cache()
                files.remove(conda.package_cache(self._root))
                marker.unlink(missing_ok=True)

    def _empty_uv_cache(self) -> None:
        self._installer.uv("cache", "clean", "--cache-dir", cache_folder(self._root))

    def _give_room_back(self, error: str, files_left: float) -> FerryError:
        """Drop the downloads, which would keep the home full, and say which limit was met."""
        # The cache's lock is not taken, since the disk may have no room for it.
        with suppress(ToolFailed, OSError):
            self._empty_uv_cache()
        if "quota" in error:
            limit = "your quota of bytes or of files"
        elif files_left < _FEW_FILES:
            limit = "the limit on the number of files"
        else:
            limit = "the end of the disk"
        place = f"{self._root.path} on {host_name()}"
        return FerryError(f"building the environment in {place} reached {limit}", _MORE_ROOM)

    def _check_space(self, environment: Environment) -> None:
        """Fail if the disk is too small. Skip that once a CUDA build has filled uv's cache."""
        free, left, _ = quotas.room_in(self._root.path)
        # Only half, since most quotas count a hard link and its file as one.
        if left < _TENSORFLOW_FILES / 2 and any(map(_TENSORFLOW.match, environment.packages)):
            raise FerryError(
                f"the environment needs about {_TENSORFLOW_FILES:,} files in {self._root.path} on "
                f"{host_name()}, where {left:,} more are allowed",
                _MORE_ROOM,
            )
        if free < self._stack.disk_bytes and not any(self._root.environments.glob(_WITH_CUDA)):
            raise FerryError(
                f"the environment needs about {format_size(self._stack.disk_bytes)} in "
                f"{self._root.path} on {host_name()}, where {format_size(free)} is free",
                "ferry clean, or set `root` for this target to a larger disk",
            )


def _with_libraries(variables: Mapping[str, str], folders: Sequence[str]) -> dict[str, str]:
    return merged(variables, {"LD_LIBRARY_PATH": os.pathsep.join(folders)})


def _has_compiled_packages(prefix: Path) -> bool:
    """Say whether a package in the environment has been compiled on this host."""
    return any(
        "-none-any" not in built.with_name("WHEEL").read_text()
        for built in prefix.glob("lib/python*/site-packages/*.dist-info/uv_build.json")
    )


def _drop_hook_of_replaced_setuptools(prefix: Path) -> None:
    """Remove the start-up hook that conda's setuptools leaves when uv installs an older one."""
    for hook in prefix.glob("lib/python*/site-packages/distutils-precedence.pth"):
        if not hook.with_name("_distutils_hack").exists():
            hook.unlink()


def _link_nvrtc(prefix: Path) -> None:
    """Add the name by which cuDNN 8 loads NVRTC, which the wheel lacks."""
    for library in prefix.glob("lib/python*/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.*"):
        with suppress(FileExistsError):
            library.with_name("libnvrtc.so").symlink_to(library.name)


_HINTS = (
    (_NO_ROOM, _MORE_ROOM),
    (
        "No interpreter found|python-build-standalone|No download found",
        "a --python version that the host has, or --python with an interpreter's path there",
    ),
    ("libmamba.*Could not solve", "correct that package, or its channel, in the conda file"),
    (
        "libmamba",
        "a mirror of conda-forge in the host's ~/.condarc; or a requirements.txt, which ferry "
        "reads in place of the conda file",
    ),
    ("401 Unauthorized|403 Forbidden", LOGIN_HINT),
    (
        UNREACHABLE,
        "a mirror that the host can reach (--env UV_DEFAULT_INDEX=URL), or --python with the "
        "path of an environment that is already there",
    ),
    *DATE_HINTS,
    (
        "ABI tag|Python version|requires Python",
        "--python with a version that these packages support",
    ),
    ("", "correct the requirement named above, in your files or with --with"),
)


def _explain(failure: ToolFailed) -> FerryError:
    hint = next(hint for pattern, hint in _HINTS if re.search(pattern, str(failure)))
    if modules := MISSING_MODULE.findall(str(failure)):
        hint = f"--with the package that provides {modules[-1]}, which that build imports"
    return FerryError(f"could not build the environment on {host_name()}:{failure.tail}", hint)
