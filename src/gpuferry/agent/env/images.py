"""Gets a job's image as a file on the host. An image from a registry or archive is built once.

images/KEY-N/    image.sif and ready.json; `--refresh` makes a new N, as jobs may use the old one
"""

from __future__ import annotations

import os
import re
import tempfile
import time
from pathlib import Path
from typing import Callable

from gpuferry.agent.env import tools
from gpuferry.agent.env.apptainer import Apptainer
from gpuferry.agent.store.data_sets import shared_view
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.quantities import format_duration, format_size
from gpuferry.core.system.this_agent import host_name

_FILE = "image.sif"
_HINTS = (
    (
        "no space left|quota exceeded",
        "ferry clean; or --env APPTAINER_TMPDIR=FOLDER, on a disk that can hold it unpacked",
    ),
    (
        "unauthorized|denied|authentication",
        "check the name; for a private image, export APPTAINER_DOCKER_USERNAME and "
        "APPTAINER_DOCKER_PASSWORD, and name each with --secret",
    ),
    (
        "dial tcp|timeout",
        "`docker save -o image.tar NAME` on a machine that reaches it, and --image image.tar",
    ),
    ("HTTP response to HTTPS", "--env APPTAINER_NO_HTTPS=1, if the registry has no TLS"),
    ("", "check the image's name and tag"),
)


def provide(
    job: Job, apptainer: Apptainer, pause: Callable[[float], None], note: Callable[[str], None]
) -> Path:
    """Return the path of what Apptainer can run."""
    source = job.plan.image.source
    if "://" in source:
        return _Puller(job, apptainer, pause, note).pull_once(source, source)
    file = _named_file(job, pause)
    if file.suffix != ".tar":
        return file
    identity = job.plan.cargo.image or version_of(file)
    return _Puller(job, apptainer, pause, note).pull_once(f"docker-archive:{file}", identity)


def version_of(file: Path) -> str:
    info = file.stat()
    return f"{file} {info.st_size} {info.st_mtime_ns}"


def _named_file(job: Job, pause: Callable[[float], None]) -> Path:
    if sent := job.plan.cargo.image:
        return next(shared_view(job.root, sent, lambda: pause(0.2)).iterdir())
    file = Path.home() / os.path.expanduser(job.plan.image.source)
    if not file.exists():
        raise FerryError(
            f"--image: your machine has no {job.plan.image.source}, and {host_name()} no {file}",
            "correct the path (quote a ~ that means the host's home)",
        )
    return file


class _Puller:
    """Has Apptainer make an image file, unless another job has."""

    def __init__(
        self,
        job: Job,
        apptainer: Apptainer,
        pause: Callable[[float], None],
        note: Callable[[str], None],
    ) -> None:
        self._job = job
        self._apptainer = apptainer
        self._pause = pause
        self._note = note
        self._name = job.plan.image.name

    def pull_once(self, address: str, identity: str) -> Path:
        root, plan = self._job.root, self._job.plan
        key = files.digest_of(os.fsencode(f"{os.uname().machine} {identity}"))[:20]
        with FileLock(root.locks / f"image-{key}").holding(self._wait):
            numbers = (int(path.name.partition("-")[2]) for path in root.images.glob(f"{key}-*"))
            newest = max(numbers, default=1)
            folder = root.images / f"{key}-{newest}"
            ready = records.read_cache(folder / "ready.json")
            if ready and (folder / _FILE).exists():
                if not (plan.image.refreshes and ready["for_job_of"] < plan.submitted):
                    return folder / _FILE
                folder = root.images / f"{key}-{newest + 1}"
            self._pull(address, folder)
        return folder / _FILE

    def _wait(self) -> None:
        self._note("waiting for the image that another job is pulling")
        self._pause(0.2)

    def _pull(self, address: str, folder: Path) -> None:
        job, began = self._job, time.monotonic()
        given = {**job.plan.variables, **job.secrets.variables()}
        proxies = {name: given[name] for name in given if name.lower().endswith("_proxy")}
        variables = {**self._apptainer.variables(job.root, given), **proxies}
        self._note(f"pulling {self._name}, once")
        files.remove(folder)
        files.private_folder(folder)
        scratch = Path(tempfile.mkdtemp(prefix="ferry-image-", dir=_room_to_unpack(variables)))
        # Layers go to the scratch folder too: in the user's cache they would double the space used.
        for prefix in ("APPTAINER", "SINGULARITY"):
            variables[f"{prefix}_TMPDIR"] = variables[f"{prefix}_CACHEDIR"] = str(scratch)
        try:
            command = self._apptainer.command("pull", str(folder / _FILE), address)
            tools.run(command, variables, scratch, lambda: self._pause(0))
            files.sync(folder / _FILE)
            ready = {"name": self._name, "for_job_of": job.plan.submitted}
            records.write(folder / "ready.json", ready)
        except tools.ToolFailed as failure:
            hint = next(hint for sign, hint in _HINTS if re.search(sign, str(failure), re.I))
            message = f"could not pull {self._name} on {host_name()}:{failure.tail}"
            raise FerryError(job.secrets.redact(message), hint) from None
        finally:
            files.remove(scratch)
            if not (folder / "ready.json").exists():
                files.remove(folder)
        size = format_size((folder / _FILE).stat().st_size)
        self._note(f"pulled {size} in {format_duration(time.monotonic() - began)}")


def _room_to_unpack(variables: dict[str, str]) -> Path:
    """Return the folder that the user or the site names, or else the roomiest temporary one."""
    if chosen := variables.get("APPTAINER_TMPDIR") or variables.get("SINGULARITY_TMPDIR"):
        return files.private_folder(Path.home() / os.path.expanduser(chosen))
    usual = [Path(tempfile.gettempdir()), Path("/var/tmp")]
    return max((folder for folder in usual if os.access(folder, os.W_OK)), key=files.free_bytes)
