"""Finds or installs Apptainer on a host, and distinguishes its processes from a job's."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

from gpuferry.agent.env import conda, site_modules
from gpuferry.agent.env.tools import ToolFailed
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process
from gpuferry.core.system.this_agent import host_name

_NAMES = ("apptainer", "singularity")  # of the program, and of a site's module
_PACKAGE = "apptainer>=1.3"
_MOUNTER = "squashfuse_ll"
_FILE_SERVERS = ("squashfuse", "fuse-overlayfs", "fuse2fs", "gocryptfs")
_ASK_FOR_IT = "--module NAME if the site has it as a module, or ask for it to be installed"


class Apptainer(NamedTuple):
    """The program, and the site's modules that have to be loaded before it runs."""

    program: str
    modules: Sequence[str] = ()

    def command(self, *arguments: str) -> list[str]:
        words = [self.program, "--quiet", *arguments]
        if not self.modules:
            return words
        script = f'{site_modules.load_command(self.modules)} && exec "$@"'
        return ["bash", "-c", script, "apptainer", *words]

    def variables(self, root: Root, given: Mapping[str, str]) -> dict[str, str]:
        """Return the variables to run it with, given those that the user has set."""
        path = f"{os.environ.get('PATH', os.defpath)}:{Path(self.program).resolve().parent}"
        own = {k: v for k, v in given.items() if k.lower().startswith(_NAMES)}
        if root.tools in Path(self.program).parents:
            own["APPTAINER_USERNS"] = "1"
            if not os.access("/dev/fuse", os.R_OK | os.W_OK):
                own["APPTAINER_UNSQUASH"] = "1"
        if mounter := shutil.which(_MOUNTER, path=path):
            path = f"{_shield(root, mounter)}:{path}"
        return {**os.environ, **own, "PATH": path}


def provide(job: Job, pause: Callable[[float], None], note: Callable[[str], None]) -> Apptainer:
    """Return the site's Apptainer or Singularity, or else install conda-forge's."""
    modules = site_modules.resolve(job.plan.modules, None, None)
    if program := _find(modules):
        return Apptainer(program, modules)
    for name in _NAMES:
        if program := _find([*modules, name]):
            return Apptainer(program, [*modules, name])
    _require_user_namespaces()
    try:
        prefix = conda.Conda(job, pause, note).tool_prefix([_PACKAGE])
    except ToolFailed as failure:
        raise FerryError(
            f"{host_name()} has no Apptainer, and ferry could not bring it from conda-forge:"
            f"{failure.tail}",
            _ASK_FOR_IT,
        ) from None
    return Apptainer(str(prefix / "bin" / "apptainer"), modules)


def inside(processes: set[Process], leader: Process | None) -> set[Process]:
    """Return the processes in a container, without Apptainer's own, of which `leader` is the first.

    Apptainer's must not be signalled: the leader would repeat the signal, and the others serve the
    image's files.
    """
    servers = {p for p in processes if p.name.startswith(_FILE_SERVERS) and p.parent == leader}
    return processes - servers - {leader}


def _find(modules: Sequence[str]) -> str | None:
    if not modules:
        return next(filter(None, map(shutil.which, _NAMES)), None)
    lookup = " || ".join(f"type -P {name}" for name in _NAMES)
    script = f"{site_modules.load_command(modules)} && {{ {lookup}; }}"
    done = subprocess.run(
        ["bash", "-c", script], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    return None if done.returncode else done.stdout.splitlines()[-1]


def _require_user_namespaces() -> None:
    if not shutil.which("unshare"):
        return  # without `unshare` to test with, Apptainer reports the problem itself
    done = subprocess.run(
        ["unshare", "--user", "--map-root-user", "--mount", "true"], capture_output=True, text=True
    )
    if done.returncode:
        raise FerryError(
            f"{host_name()} has no Apptainer, and one that ferry brings would need user "
            f"namespaces, which the host forbids ({done.stderr.strip()})",
            f"{_ASK_FOR_IT}; without --image, ferry builds an environment",
        )


def _shield(root: Root, mounter: str) -> Path:
    """Return a folder with a wrapper that makes the image's file server ignore TERM.

    Slurm sends TERM to every process, and the job still needs its files to save its work.
    """
    folder = files.private_folder(root.tools / "shields" / files.digest_of(mounter.encode())[:12])
    if not (folder / _MOUNTER).exists():
        script = f"#!/bin/sh\ntrap '' TERM INT\nexec {shlex.quote(mounter)} \"$@\"\n"
        with tempfiles.replacing(folder / _MOUNTER) as temporary:
            temporary.write_text(script)
            temporary.chmod(0o700)
    return folder
