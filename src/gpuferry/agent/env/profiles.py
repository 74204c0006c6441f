"""Reads the variables that a site's profiles set, which a plain ssh command never gets."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from contextlib import suppress
from functools import lru_cache
from typing import Mapping

_TIME_LIMIT_S = 30
_MARK = b"\0ferry-variables\0"
_PRINT = r"printf '\0ferry-variables\0'; env -0"
_SHELLS = (
    ("bash", "-lc", _PRINT),
    # The fallback for a user whose profile starts another shell.
    ("bash", "-c", f". /etc/profile; {_PRINT}"),
)
_NOT_TAKEN = re.compile(r"_|SHLVL|(OLD)?PWD|\w+_VISIBLE_DEVICES")  # Slurm gives out the GPUs


def with_login_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with what a login shell adds. Values that are already set win."""
    merged = dict(variables)
    for name, value in _of_a_login().items():
        if name not in merged:
            merged[name] = value
        elif name.endswith("PATH") and value != merged[name]:
            folders = [*merged[name].split(os.pathsep), *value.split(os.pathsep)]
            merged[name] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    return merged


def adopt() -> None:
    """Give this process, and all that it starts, what a login shell adds."""
    os.environ.update(with_login_variables(os.environ))


@lru_cache(maxsize=None)
def _of_a_login() -> dict[str, str]:
    for command in _SHELLS:
        # The output goes to a file, since any program that a profile starts would hold a pipe open.
        with suppress(OSError, subprocess.TimeoutExpired), tempfile.TemporaryFile() as output:
            nothing = subprocess.DEVNULL
            subprocess.run(
                command, stdin=nothing, stdout=output, stderr=nothing, timeout=_TIME_LIMIT_S
            )
            output.seek(0)
            if listing := os.fsdecode(output.read().partition(_MARK)[2]):
                pairs = (entry.partition("=") for entry in listing.split("\0")[:-1])
                return {
                    k: v for k, equals, v in pairs if k and equals and not _NOT_TAKEN.fullmatch(k)
                }
    return {}
