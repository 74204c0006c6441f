"""Interprets `--image` for a host or a Slurm cluster, where Apptainer runs the image."""

import os
import re
from pathlib import Path

from gpuferry.core.model.plan import Image
from gpuferry.core.system.errors import UsageError
from gpuferry.plan.config import LOCAL
from gpuferry.plan.options import Options
from gpuferry.plan.spec import Spec
from gpuferry.plan.values import IMAGE_FILE, OWN_FILE

_LISTS_OF_PACKAGES = ("requirements.txt", "pyproject.toml", "setup.py", "environment.yml")


def image_of(spec: Spec) -> Image | None:
    options = spec.options
    if not (options.image and spec.uses_apptainer):
        return None
    if own := next((line for line in options.with_ if re.match(r"[./~]", line)), None):
        raise UsageError(
            f"--with {own} names a path, and with --image it takes only packages of an index",
            f"--setup 'pip install {own}'",
        )
    source = options.image.removeprefix(OWN_FILE)
    if "://" not in source and not IMAGE_FILE.search(source):
        source = f"docker://{source}"
    return Image(source, list(options.with_), options.refresh)


def without_layer(spec: Spec) -> Options:
    """Return the options from which to choose the stack. An image's `--with` is not part of it."""
    return spec.options._replace(with_=()) if spec.uses_apptainer else spec.options


def own_file(spec: Spec) -> Path | None:
    """Return the image's file, if it is on this machine."""
    image = spec.options.image or ""
    return Path(image.removeprefix(OWN_FILE)) if image.startswith(OWN_FILE) else None


def file_to_send(spec: Spec) -> Path | None:
    file = own_file(spec)
    if file is None or spec.target.address in (LOCAL, f"slurm:{LOCAL}"):
        return None
    if not spec.uses_apptainer:
        raise UsageError(f"a pod cannot run the file {file.name}", "--image with a registry's name")
    if not file.is_file():
        raise UsageError(f"--image: there is no {file} any more", "--image with another")
    return file


def paths_in_project(spec: Spec) -> list[str]:
    """Return the image's path if it is in the project, so that it is not sent with the code."""
    file = own_file(spec)
    is_inside = file and file.is_relative_to(spec.project)
    return [os.path.relpath(str(file), spec.project)] if is_inside else []


def note_on_requirements(spec: Spec) -> str | None:
    """Return a note that the project's own list of packages is not installed, if it has one."""
    if not spec.uses_apptainer:
        return None
    folders = (spec.project / spec.folder, spec.project)
    listed = [name for name in _LISTS_OF_PACKAGES if any((f / name).exists() for f in folders)]
    if not listed:
        return None
    return f"the job has the image's packages, not those of {listed[0]}; --with PACKAGE adds one"
