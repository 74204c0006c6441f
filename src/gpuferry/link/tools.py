"""Finds the programs that a host is sent: uv, micromamba, and a Python if it has none."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from subprocess import CompletedProcess

from gpuferry.core.model.facts import HostFacts, glibc_version
from gpuferry.core.model.native import micromamba_fetcher
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.link.bundle import OWN_PYTHON
from gpuferry.link.transport import last_line
from gpuferry.plan import homes
from gpuferry.plan.memos import remembered

_OLDEST_GLIBC = {"x86_64": (2, 17), "aarch64": (2, 28)}  # for uv's usual wheels
# Installs in place, since a conda prefix cannot be moved. The boot line looks for its `python3`.
_INSTALL_PYTHON = (
    '[ -f "$HOME/.condarc" ] && export CONDARC="${CONDARC:-$HOME/.condarc}"; '
    f'umask 077; p="$HOME/{OWN_PYTHON}"; t="$p.$$"; mkdir -p "$t" && cat > "$t/micromamba" && '
    'chmod +x "$t/micromamba" && HOME="$t" "$t/micromamba" create --yes --root-prefix "$t" '
    '--prefix "$p" --override-channels --channel conda-forge python=3.12; '
    's=$?; rm -rf "$t"; exit $s'
)


def uv_for(facts: HostFacts) -> Path:
    """Return a uv that runs on the host: our own, or the same release for its platform."""
    own = Path(_own_uv(sys.executable))
    oldest = _OLDEST_GLIBC.get(facts.processor)
    if sys.platform == "linux" and os.uname().machine == facts.processor:
        glibc = tuple(map(int, facts.glibc.split(".")[:2])) if facts.glibc else ()
        if facts.glibc == glibc_version() or (oldest and glibc >= oldest):
            return own
    return _static_uv(own, facts.processor)


@remembered("uv")
def _own_uv(_python: str) -> str:
    from uv import find_uv_bin

    return find_uv_bin()


def _static_uv(own: Path, processor: str) -> Path:
    from importlib.metadata import version

    release = version("uv")
    folder = files.private_folder(homes.cache_folder() / "uv") / f"{release}-{processor}"
    if not folder.exists():
        temporary = tempfiles.name_for(folder)
        platform = (
            "--python",
            sys.executable,
            "--python-platform",
            f"{processor}-unknown-linux-musl",
        )
        install = ("pip", "install", "--only-binary", ":all:", "--target", str(temporary))
        done = _outside_projects([str(own), *install, *platform, f"uv=={release}"])
        try:
            if done.returncode:
                raise FerryError(
                    f"could not fetch uv for Linux on {processor}: {done.stderr.strip()}",
                    "--python with the path of an environment that is on the host",
                )
            if not folder.exists():
                temporary.rename(folder)
        finally:
            files.remove(temporary)
    return folder / "bin" / "uv"


def micromamba_for(processor: str) -> Path:
    """Return a micromamba that runs on the host: the user's own, or one from conda-forge."""
    import shutil  # late, since most launches do not need it

    is_alike = sys.platform == "linux" and os.uname().machine == processor
    if is_alike and (own := shutil.which("micromamba")):
        return Path(own).resolve()
    program = files.private_folder(homes.cache_folder() / "micromamba") / processor
    if not program.exists():
        _fetch_micromamba(processor, program)
    return program


def _fetch_micromamba(processor: str, program: Path) -> None:
    from uv import find_uv_bin

    with tempfiles.replacing(program) as temporary:
        fetch = micromamba_fetcher(sys.executable, processor, str(temporary))
        if (done := _outside_projects([find_uv_bin(), *fetch])).returncode:
            problem = done.stderr.strip().rpartition("\n")[2]
            raise FerryError(f"could not fetch micromamba: {problem}", "install it on this machine")


def _outside_projects(uv_command: list[str]) -> "CompletedProcess[str]":
    """Run uv where it finds the user's settings and no project's, which are meant for the job."""
    return subprocess.run(
        uv_command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def install_python(host: str, run: Callable[[str, bytes], "CompletedProcess[bytes]"]) -> None:
    """Install a Python with only the host's shell. `run` runs a line there, with an input."""
    answer = run("echo processor=$(uname -m)", b"").stdout.decode(errors="replace")
    if processor := re.search(r"processor=(\w+)", answer):
        done = run(_INSTALL_PYTHON, micromamba_for(processor[1]).read_bytes())
        if not done.returncode:
            return
        answer = done.stderr.decode(errors="replace")
    raise FerryError(
        f"{host} has no Python 3.8 or newer, and installing one failed: {last_line(answer)}",
        "add one to PATH in your shell's start-up file there",
    )
