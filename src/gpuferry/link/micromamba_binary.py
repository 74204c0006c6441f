"""A micromamba that runs on the host: the user's own if it will, else one from conda-forge."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.plan import homes

_PLATFORMS = {"x86_64": "linux-64"}  # the others are named after their processor

# micromamba is not on PyPI, but the conda ecosystem's own client library is.
_FETCH = """
import asyncio, hashlib, io, os, sys, tarfile, urllib.request, rattler
platform, target = sys.argv[1:]
gateway = rattler.Gateway(cache_dir=target + ".index")
found = asyncio.run(gateway.query(["conda-forge"], [platform], ["micromamba >=2"], recursive=False))
newest = max((r for r in found[0] if r.url.endswith(".tar.bz2")), key=lambda r: r.version)
archive = urllib.request.urlopen(newest.url).read()
assert hashlib.sha256(archive).digest() == newest.sha256
with open(target, "wb") as program:
    program.write(tarfile.open(fileobj=io.BytesIO(archive)).extractfile("bin/micromamba").read())
sys.stdout.flush(); os._exit(0)
"""


def for_processor(processor: str) -> Path:
    """Return a micromamba that runs on the host: the user's own, or one from conda-forge."""
    is_alike = sys.platform == "linux" and os.uname().machine == processor
    if is_alike and (own := shutil.which("micromamba")):
        return Path(own).resolve()
    program = files.private_folder(homes.cache_folder() / "micromamba") / processor
    if not program.exists():
        _fetch(_PLATFORMS.get(processor, f"linux-{processor}"), program)
    return program


def _fetch(platform: str, program: Path) -> None:
    from uv import find_uv_bin

    draft = records.temporary_name(program)
    run = ("run", "--no-project", "--python", sys.executable, "--with", "py-rattler")
    command = [find_uv_bin(), *run, "python", "-Ic", _FETCH, platform, str(draft)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    files.remove(Path(f"{draft}.index"))
    if done.returncode:
        files.remove(draft)
        problem = done.stderr.strip().rpartition("\n")[2]
        raise FerryError(f"could not fetch micromamba: {problem}", "install it on this machine")
    draft.rename(program)
