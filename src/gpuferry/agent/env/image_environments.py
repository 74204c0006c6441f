"""Provides the environment of a job with an image: the image's Python, and `--with` on top.

The image's own pip installs those packages, because it counts what the image has as installed. uv
would put PyPI's PyTorch over the image's for any package that requires one.
"""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Callable, Sequence

from gpuferry.agent.env import apptainer, containers, images, tools
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.this_agent import host_name

_ANSWER = "ferry-python "
_DESCRIBE_PYTHON = f"import sys; print('{_ANSWER}%d.%d.%d' % sys.version_info[:3], sys.executable)"
# Makes a virtual environment that sees the image's packages, even those in a virtual environment.
_MAKE_LAYER = """
import glob, os, site, sys, venv
venv.create("venv", symlinks=True)
os.symlink(glob.glob("venv/lib/python*/site-packages")[0], "packages")
with open("packages/image.pth", "w") as file:
    for folder in site.getsitepackages():
        file.write("import site; site.addsitedir(%r)\\n" % folder)
"""


def provide(job: Job, pause: Callable[[float], None], note: Callable[[str], None]) -> Environment:
    runtime = apptainer.provide(job, pause, note)
    image = images.provide(job, runtime, pause, note)
    bare = Environment("", image=str(image), apptainer=runtime.program, modules=runtime.modules)
    environment = _with_python(job, bare, pause)
    if job.plan.image.packages:
        environment = environment._replace(layer=str(_layer(job, environment, pause, note)))
    return environment


def is_here(environment: Environment) -> bool:
    """Say whether the image, its layer and Apptainer are here. A node may lack Apptainer."""
    parts = (environment.image, environment.apptainer, environment.layer)
    return all(map(os.path.exists, filter(None, parts)))


def _with_python(job: Job, bare: Environment, pause: Callable[[float], None]) -> Environment:
    """Look for the image's Python, which also shows that the image runs here."""
    plan, wanted = job.plan, job.plan.stack.interpreter or "python3"
    lookup = f'! command -v "$0" || "$0" -c {shlex.quote(_DESCRIBE_PYTHON)}'
    try:
        output = _run(job, bare, ["/bin/sh", "-c", lookup, wanted], job.task.path, pause)
    except tools.ToolFailed as failure:
        hint = f"an image for {os.uname().machine} with /bin/sh: a .sif, or a .tar of `docker save`"
        if "/dev/fuse" in str(failure):
            hint = "--env APPTAINER_UNSQUASH=1, which unpacks the image and needs no FUSE"
        raise FerryError(
            f"{bare.apptainer} cannot run {plan.image.name} on {host_name()}:"
            + job.secrets.redact(failure.tail),
            hint,
        ) from None
    version, _, python = output.partition(_ANSWER)[2].partition(" ")
    if not python and (plan.in_python or plan.image.packages):
        raise FerryError(
            f"{plan.image.name} has no {wanted}",
            "--python with the path of the image's Python, or an image that has one",
        )
    return bare._replace(python=python, python_version=version or None)


def _layer(
    job: Job, environment: Environment, pause: Callable[[float], None], note: Callable[[str], None]
) -> Path:
    """Return a folder with the packages of `--with`, which is made once for each image."""
    plan, packages = job.plan, job.plan.image.packages
    version = plan.cargo.image or images.version_of(Path(str(environment.image)))
    parts = [version, environment.python, *packages, plan.image.refreshes and plan.submitted]
    folder = job.root.images / f"layer-{files.digest_of(repr(parts).encode())[:20]}"
    with FileLock(job.root.locks / folder.name).holding(lambda: pause(0.2)):
        if records.read(folder / "ready.json") is None:
            note(f"installing {' '.join(packages)} on top of the image, once")
            files.remove(folder)
            try:
                _install(job, environment, files.private_folder(folder), pause)
            except BaseException:
                files.remove(folder)
                raise
            name = f"{' '.join(packages)} for {plan.image.name}"
            records.write(folder / "ready.json", {"name": name})
    return folder


def _install(
    job: Job, environment: Environment, folder: Path, pause: Callable[[float], None]
) -> None:
    pip = [f"{folder}/venv/bin/python", "-m", "pip", "install", "--no-input", "--no-cache-dir"]
    try:
        _run(job, environment, [environment.python, "-c", _MAKE_LAYER], folder, pause)
        of_venv = set(os.listdir(folder / "venv/bin"))
        _run(job, environment, [*pip, *job.plan.image.packages], folder, pause)
    except tools.ToolFailed as failure:
        raise FerryError(
            f"the pip of {job.plan.image.name} could not install the packages of --with:"
            + job.secrets.redact(failure.tail),
            "correct the requirement, --env PIP_INDEX_URL=URL for a mirror, or an image with them",
        ) from None
    # Only the new scripts go on PATH, so that `python` stays the image's.
    scripts = files.private_folder(folder / "scripts")
    for name in set(os.listdir(folder / "venv/bin")) - of_venv:
        (scripts / name).symlink_to(f"../venv/bin/{name}")


def _run(
    job: Job,
    environment: Environment,
    command: Sequence[str],
    folder: Path,
    pause: Callable[[float], None],
) -> str:
    given = {**job.plan.variables, **job.secrets.variables(), "PYTHONNOUSERSITE": "1"}
    variables = {**containers.login_variables(), **given}
    command, outside = containers.enter(job, environment, command, folder, variables)
    return tools.run(command, outside, folder, lambda: pause(0))
