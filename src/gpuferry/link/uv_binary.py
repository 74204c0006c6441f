"""Finds the programs that a host is sent: uv, micromamba, and a Python if it has none."""

import os
import subprocess
import sys
from pathlib import Path

from gpuferry.core.model.facts import HostFacts, glibc_version
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.plan import homes
from gpuferry.plan.memos import remembered

_OLDEST_GLIBC = {"x86_64": (2, 17), "aarch64": (2, 28)}  # that uv's usual wheels accept


def for_host(facts: HostFacts) -> Path:
    """Return a uv that runs on the host: our own, or the same release for its platform."""
    own = Path(_program_of(sys.executable))
    oldest = _OLDEST_GLIBC.get(facts.processor)
    if sys.platform == "linux" and os.uname().machine == facts.processor:
        glibc = tuple(map(int, facts.glibc.split(".")[:2])) if facts.glibc else ()
        if facts.glibc == glibc_version() or (oldest and glibc >= oldest):
            return own
    return _static_build(own, facts.processor)


@remembered("uv")
def _program_of(_python: str) -> str:
    from uv import find_uv_bin

    return find_uv_bin()


def _static_build(own: Path, processor: str) -> Path:
    from importlib.metadata import version

    release = version("uv")
    folder = files.private_folder(homes.cache_folder() / "uv") / f"{release}-{processor}"
    if not folder.exists():
        draft = records.temporary_name(folder)
        platform = (
            "--python",
            sys.executable,
            "--python-platform",
            f"{processor}-unknown-linux-musl",
        )
        install = ("pip", "install", "--only-binary", ":all:", "--target", str(draft))
        done = subprocess.run(
            [own, *install, *platform, f"uv=={release}"], capture_output=True, text=True
        )
        try:
            if done.returncode:
                raise FerryError(
                    f"could not fetch uv for Linux on {processor}: {done.stderr.strip()}",
                    "--python with the path of an environment that is on the host",
                )
            if not folder.exists():
                draft.rename(folder)
        finally:
            files.remove(draft)
    return folder / "bin" / "uv"
