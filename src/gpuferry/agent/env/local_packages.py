"""Installs the project's own packages for one job. They stay out of the shared environment."""

from __future__ import annotations

import re
from pathlib import Path

from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.plan import LocalPackage, Stack
from gpuferry.core.model.uv_query import WHEEL_FOLDERS
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError


def site_folder(job: Job) -> Path:
    return job.task.path / "site"


def import_paths(job: Job) -> list[str]:
    packages = job.plan.stack.local_packages
    return [str(job.task.work / path) for package in packages for path in package.import_paths]


def describe(job: Job) -> None:
    """Let `importlib.metadata` find the packages that are importable without a build."""
    for package in job.plan.stack.local_packages:
        if package.name and package.version and not package.build_key:
            stem = re.sub(r"[^\w.]+", "_", package.name), re.sub(r"[^\w.+!]+", "_", package.version)
            folder = files.private_folder(site_folder(job) / "{}-{}.dist-info".format(*stem))
            metadata = f"Metadata-Version: 2.1\nName: {package.name}\nVersion: {package.version}\n"
            (folder / "METADATA").write_text(metadata)


def requirement_lines(job: Job) -> list[str]:
    """Return requirements that make the resolver ask each package's build backend what it needs."""
    return [
        (job.task.work / package.path).as_uri()
        + (f"[{','.join(package.extras)}]" if package.extras else "")
        for package in job.plan.stack.local_packages
        if package.build_key
    ]


def with_wheel_folders(job: Job, stack: Stack) -> Stack:
    """Point the stack's `--find-links` folders at the job's copy of the project."""
    folders = {path: job.task.work / path for path in stack.uv_settings.get(WHEEL_FOLDERS, ())}
    for path, copy in folders.items():
        if not (copy.is_file() or files.names_in(copy)):
            raise FerryError(
                f"the requirements take packages from {path}, which was not sent",
                f"add the line !{path}/** to .ferryignore",
            )
    moved = {path: {"at": str(copy)} for path, copy in folders.items()}
    return stack._replace(uv_settings={**stack.uv_settings, WHEEL_FOLDERS: moved})


def install_arguments(job: Job, package: LocalPackage) -> list[str | Path]:
    source = job.task.work / package.path
    what: list[str | Path] = ["--editable", source] if source.is_dir() else [source]
    # The job may write to these files, and a link would carry that into uv's cache.
    return ["--link-mode", "copy", "--target", site_folder(job), *what]
