"""Explains a failure by a package that the job lacks."""

import re
from pathlib import Path

from gpuferry.core.model.package_names import canonical
from gpuferry.core.model.plan import KUBERNETES
from gpuferry.jobs.diagnosis.failure import Diagnosis, Failure
from gpuferry.plan import textfiles
from gpuferry.plan.needs import names

_NO_MODULE = re.compile(r"""(?:Error|python[0-9.]*)(?:: |\(["'])No module named '?([\w.]+)""")
# How libraries ask for an optional package. "tried using" is from pandas, for Parquet.
_ASKS_FOR = re.compile(
    r"""(?:tried using: '|Missing optional dependency '|`Import |pip install (?:-U |--upgrade )?"""
    r"""['"`]?)([A-Za-z][\w.-]*\w)(?![\w\[])"""
)
_HYDRAS_TARGET = re.compile(r"Error (?:locating target|loading) '([\w.]+)'")


def from_line(line: str, failure: Failure) -> Diagnosis | None:
    if match := _NO_MODULE.search(line):
        return _missing_module(match[1], failure)
    if match := _HYDRAS_TARGET.search(line):
        return _missing_for_target(match[1], failure)
    return None


def asked_for(error: str, failure: Failure) -> Diagnosis | None:
    """Explain an ImportError in which a library names the package that it wants."""
    if re.match(r"(Import|ModuleNotFound)Error", error):
        # Suggest only well-known packages, since a log cannot be trusted to say what to install.
        for package in filter(names.is_known, _ASKS_FOR.findall(error)):
            if canonical(package) not in failure.installed:
                return Diagnosis(f"{package} is not installed", _how_to_add(package, failure))
    return None


def _missing_module(module: str, failure: Failure) -> Diagnosis:
    job, top = failure.job, module.partition(".")[0]
    if top == "pip":
        return Diagnosis("jobs share their environment, so it has no pip", "--with PACKAGE")
    package = names.package_for_import(module)
    if _is_unbuilt(top, failure):
        return Diagnosis(
            f"the project's own package has not been built, so {module} is missing", "--with ."
        )
    if job.project and _is_own(Path(job.project, job.folder, top), bool(package)):
        return Diagnosis(
            f"the module {module} is in your project, but the job cannot import it",
            "check that no ignore file excludes it, and that it is beside the script",
        )
    if top == "pkg_resources":  # the newest setuptools no longer has this module
        package = "'setuptools<81'"
    elif (name := canonical(package or top)) in failure.installed:
        return Diagnosis(
            f"{name} {failure.installed[name]}".strip() + f" has no module {module}",
            f"--with '{name}==VERSION', with a version that has it",
            blames_versions=True,
        )
    unknown = f"PACKAGE, naming the package that provides {top}"
    return Diagnosis(
        f"the module {module} is not installed", _how_to_add(package or unknown, failure)
    )


def _is_unbuilt(top: str, failure: Failure) -> bool:
    """Say whether a setup.py that the job did not run has extensions, and names the module."""
    job = failure.job
    setups = [Path(job.project, f, "setup.py") for f in (job.folder, "")] if job.project else []
    texts = map(textfiles.read_text, filter(Path.is_file, setups))
    is_named = any(
        "ext_modules" in text and re.search(rf"['\"]{top}['\".]", text) for text in texts
    )
    return is_named and not any(p.build_key for p in failure.plan.stack.local_packages)


def _is_own(path: Path, is_known: bool) -> bool:
    """Say whether the project has the module. A folder of logs may have a package's name."""
    has_code = path.is_dir() and (not is_known or any(path.glob("*.py")))
    return has_code or path.with_name(f"{path.name}.py").exists()


def _missing_for_target(target: str, failure: Failure) -> Diagnosis:
    """Find the import that failed, which Hydra leaves out of its message."""
    from gpuferry.plan.needs import imports

    job, modules = failure.job, [target]
    if job.project:
        modules = imports.imported_by(Path(job.project), Path(job.project, job.folder), target)
    for package in filter(None, map(names.package_for_import, modules)):
        if canonical(package) not in failure.installed and not failure.options.has_own_interpreter:
            return Diagnosis(
                f"{target} needs {package}, which is not installed", f"--with {package}"
            )
    is_verbose = "HYDRA_FULL_ERROR" in failure.options.env
    hint = "what its traceback names" if is_verbose else "--env HYDRA_FULL_ERROR=1, to see why"
    return Diagnosis(f"Hydra could not import {target}", hint)


def _how_to_add(package: str, failure: Failure) -> str:
    if failure.options.image and failure.job.target.scheduler != KUBERNETES:
        return f"--with {package}, or an image that has it"
    if failure.options.has_own_interpreter:
        return "install it in that environment, or leave out --python so that ferry builds one"
    return f"--with {package}"
