"""Packs the agent for a host that does not have it yet, and builds the line that boots it."""

import hashlib
import json
import os
import zlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.this_agent import PYTHON_FLAGS
from gpuferry.plan.memos import remembered

_PACKAGE = Path(__file__).parents[1]
OWN_PYTHON = ".gpuferry/python"  # under the home, since the boot line cannot know the `root`
_PYTHONS = " ".join(
    [
        "python3",
        *(f"python3.{minor}" for minor in range(15, 7, -1)),
        "python",
        f"$HOME/{OWN_PYTHON}/bin/python3",
    ]
)
_PYTHON_MODULE = "(^|/)(cray-)?(python|anaconda|miniconda|miniforge)3?[/-][0-9]"
NO_PYTHON = 97


@cache
def digest() -> str:
    stamps = [(path, os.stat(path).st_ctime_ns) for path in _sources().values()]
    return _digest_as_of(hashlib.sha256(ascii(stamps).encode()).hexdigest())


@remembered("gpuferry")
def _digest_as_of(_stamps: str) -> str:
    return _digest_of_files()


def _digest_of_files() -> str:
    hasher = hashlib.sha256()
    for name, content in _files().items():
        hasher.update(f"{name}\0{len(content)}\0".encode())
        hasher.update(content)
    return hasher.hexdigest()[:16]


def packed() -> bytes:
    if _digest_of_files() != digest():  # a host would cache the new files under the old hash
        raise FerryError("ferry was upgraded while this program ran", "start it again")
    texts = {name: content.decode() for name, content in _files().items()}
    return zlib.compress(json.dumps(texts).encode(), 2)  # higher levels cost more than they save


def file_count() -> int:
    return len(_sources()) + 1  # with the empty `__init__.py`


def boot_code(function: str, **arguments: object) -> bytes:
    call = f"{function}(**{arguments!a})\n\0"
    return (_PACKAGE / "agent" / "main" / "boot.py").read_bytes() + call.encode()


def python_arguments() -> list[str]:
    """Return arguments with which Python runs `boot_code` from stdin, reading no further."""
    code = (
        f"import sys,posix;sys.version_info<(3,8) and sys.exit({NO_PYTHON});"
        "exec(bytes().join(iter(lambda:posix.read(0,1) or sys.exit(1),bytes(1))))"
    )
    return [*PYTHON_FLAGS, "-c", code]


def shell_line() -> str:
    """Return the boot line for any login shell: quoted words that csh and fish leave alone."""
    *flags, code = python_arguments()
    try_pythons = (
        f"for p in {_PYTHONS}; do command -v $p >/dev/null || continue; "
        f'$p {" ".join(flags)} "{code}"; s=$?; '
        f"case $s in 2|{NO_PYTHON}|126|127) ;; *) exit $s;; esac; done"
    )
    # The boot code waits on descriptor 3 meanwhile, where no profile or module reads it.
    try_modules = (
        ". /etc/profile; "
        f'for m in $(module -t avail 2>&1 | cut -d"(" -f1 | grep -iE "{_PYTHON_MODULE}" | '
        'sort -frV); do module load $m && eval "$1" <&3; module unload $m; done; '
        f"exit {NO_PYTHON}"
    )
    line = (
        f'eval "$1"; command -v bash >/dev/null || exit {NO_PYTHON}; '
        'exec bash -c "$2" bash "$1" 3<&0 </dev/null'
    )
    return f"sh -c '{line}' sh '{try_pythons}' '{try_modules}'"


@cache
def _files() -> dict[str, bytes]:
    contents = {name: Path(path).read_bytes() for name, path in _sources().items()}
    return {"gpuferry/__init__.py": b"", **contents}


@cache
def _sources() -> dict[str, str]:
    found = {}
    for part in ("agent", "core", "runtime"):
        for folder, subfolders, names in os.walk(_PACKAGE / part):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(name for name in names if name.endswith(".py")):
                found[f"gpuferry{folder[len(str(_PACKAGE)) :]}/{name}"] = f"{folder}/{name}"
    # Found, not imported: NVIDIA's binding for the agent, and cloudpickle for remote functions.
    if (nvml := find_spec("pynvml")) and nvml.origin and nvml.origin.endswith("pynvml.py"):
        found["pynvml.py"] = nvml.origin
    if (pickler := find_spec("cloudpickle")) and pickler.origin:
        folder = os.path.dirname(pickler.origin)
        for name in sorted(name for name in os.listdir(folder) if name.endswith(".py")):
            found[f"gpuferry/runtime/cloudpickle/{name}"] = f"{folder}/{name}"
    return found
