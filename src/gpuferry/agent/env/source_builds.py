"""Gives packages that are built from source what they lack: other packages, and compilers.

A build says what it lacks only by failing. So uv is run as it is, and again after each remedy.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Callable, Mapping, Sequence, TypeVar

from gpuferry.agent.env.environments import Environment, merged
from gpuferry.agent.env.toolchain import Compilers
from gpuferry.agent.env.tools import ToolFailed
from gpuferry.core.model.package_names import name_of
from gpuferry.core.system import files

_Result = TypeVar("_Result")
# Installs the job's packages, except for those with these names.
InstallWithout = Callable[[Sequence[str]], Environment]
AddTool = Callable[[str, str, Path], None]  # installs a requirement, for a Python, in a folder

_FAILED_BUILD = re.compile(r"Failed to (?:download and )?build\s+`([^`]+)`|build backend returned")
MISSING_MODULE = re.compile(r"No module named\s+'(\w+)")
_LACKS_NVCC = re.compile("CUDA_HOME|nvcc")
# By module: tools that `setup.py` files import without declaring them.
_UNDECLARED = {
    **{name: name for name in ("Cython", "numpy", "packaging", "pip", "psutil", "pybind11")},
    "pkg_resources": "setuptools<81",
}


def _failed_source(failure: ToolFailed) -> str | None:
    """Return the name of the package that uv could not build, or None after any other error.

    The name is empty if the package is required by a bare address, and so has none yet.
    """
    found = _FAILED_BUILD.search(str(failure))
    return name_of("".join((found[1] or "").split())) if found else None  # uv folds long lines


class SourceBuilds:
    """Repeats a uv command until the packages that it builds have all they need."""

    def __init__(
        self, scratch: Path, compilers: Compilers, add_tool: AddTool, note: Callable[[str], None]
    ) -> None:
        self._folder = scratch / "exposed"
        self._compilers = compilers
        self._add_tool = add_tool
        self._note = note
        self._exposed: Environment | None = None
        self._undeclared: set[str] = set()

    @property
    def variables(self) -> Mapping[str, str]:
        if not self._exposed:
            return self._compilers.variables
        exposed = {"PYTHONPATH": str(self._folder), "PATH": f"{self._exposed.prefix}/bin"}
        return merged(self._compilers.variables, exposed)

    def run(
        self,
        command: Callable[[], _Result],
        python: str,
        install_without: InstallWithout,
    ) -> _Result:
        """Run a command that may build packages for `python`, and return its result."""
        while True:
            try:
                return command()
            except ToolFailed as failure:
                is_of_build = _failed_source(failure) is not None
                if not (is_of_build and self._remedy(failure, python, install_without)):
                    raise

    def expose(self, environment: Environment | None) -> None:
        """Let builds import an environment's packages, after those that they declare."""
        self._exposed = environment
        sites = [*environment.prefix.glob("lib/python*/site-packages")] if environment else []
        additions = (f"site.addsitedir({str(s)!r})\n" for s in (*sites, self._folder / "tools"))
        hook = files.private_folder(self._folder) / "sitecustomize.py"
        hook.write_text("import site\n" + "".join(additions))

    def _remedy(
        self,
        failure: ToolFailed,
        python: str,
        install_without: InstallWithout,
    ) -> bool:
        module = next(reversed(MISSING_MODULE.findall(str(failure))), None)
        lacks_nvcc = bool(_LACKS_NVCC.search(str(failure))) and not self._compilers.has_nvcc
        if (module or lacks_nvcc) and not self._exposed:
            name = _failed_source(failure) or "a package"
            self._note(f"{name} needs the other packages to build, so they are installed first")
            self.expose(others := self._install_others(failure, install_without))
            # Without nvcc, many an extension silently builds for the CPU alone.
            if module == "torch" and self._compilers.is_for_gpu:
                self._compilers.try_to_add_nvcc(others)
        elif module in _UNDECLARED.keys() - self._undeclared:
            assert module
            self._undeclared.add(module)
            self._add_tool(_UNDECLARED[module], python, self._folder / "tools")
        elif lacks_nvcc and self._exposed:
            self._compilers.add_nvcc(self._exposed)
        else:
            return self._compilers.add_c_compiler(python)
        return True

    def _install_others(self, failure: ToolFailed, install_without: InstallWithout) -> Environment:
        """Install all but the packages that cannot be built yet."""
        later: list[str] = []
        while (source := _failed_source(failure)) is not None and source not in later:
            later.append(source)
            try:
                return install_without(later)
            except ToolFailed as next_failure:
                failure = next_failure
        raise failure
