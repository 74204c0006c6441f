"""Giving a Python to a host that has none, with only its shell to work with."""

import re
from collections.abc import Callable
from subprocess import CompletedProcess

from gpuferry.core.system.errors import FerryError
from gpuferry.link import micromamba_binary
from gpuferry.link.bundle import OWN_PYTHON
from gpuferry.link.transport import last_line

# Made in place, since a conda prefix cannot be moved. `python3` is what the shell line looks for.
_INSTALL = (
    f'umask 077; p="$HOME/{OWN_PYTHON}"; t="$p.$$"; mkdir -p "$t" && cat > "$t/micromamba" && '
    'chmod +x "$t/micromamba" && HOME="$t" "$t/micromamba" create --yes --quiet --root-prefix "$t" '
    '--prefix "$p" --override-channels --channel conda-forge python=3.12; '
    's=$?; rm -rf "$t"; exit $s'
)


def install(host: str, run: Callable[[str, bytes], "CompletedProcess[bytes]"]) -> None:
    """Install a Python with only the host's shell. `run` runs a line there, with an input."""
    answer = run("echo processor=$(uname -m)", b"").stdout.decode(errors="replace")
    if processor := re.search(r"processor=(\w+)", answer):
        done = run(_INSTALL, micromamba_binary.for_processor(processor[1]).read_bytes())
        if not done.returncode:
            return
        answer = done.stderr.decode(errors="replace")
    raise FerryError(
        f"{host} has no Python 3.8 or newer, and installing one failed: {last_line(answer)}",
        "add one to PATH in your shell's start-up file there",
    )
