"""Chooses and loads a site's modules, with Lmod, Environment Modules or `uenv`."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from typing import Sequence

from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.this_agent import host_name

AUTO = "auto"

# `module` and `uenv` are shell functions, defined in profiles that a plain ssh command never reads.
# CSCS has an unrelated program named `uenv`, so the module loader is detected by `uenv-avail`.
_DEFINE = """\
shopt -s expand_aliases
if ! type module >/dev/null 2>&1 && ! type uenv-avail >/dev/null 2>&1; then
    ferry_path=$PATH
    for ferry_file in /etc/profile ~/.bash_profile ~/.profile; do
        [ -r "$ferry_file" ] && . "$ferry_file" >/dev/null 2>&1 </dev/null
    done
    PATH=$ferry_path:$PATH
fi
"""
# A batch script counts on the functions of the shell from which it was submitted.
DEFINE_FUNCTIONS = f"{_DEFINE}export -f module ml _module_raw 2>/dev/null; true"
_HAS_UENV = "type uenv-avail >/dev/null 2>&1"
_LIST = f"if {_HAS_UENV}; then uenv-avail; else module -t avail; fi 2>&1"


def load_command(names: Sequence[str]) -> str:
    words = " ".join(map(shlex.quote, names))
    load = f"if {_HAS_UENV}; then uenv verbose {words}; else module load {words}; fi"
    return f"{_DEFINE}{load} >&2"


def variables_from(names: Sequence[str]) -> dict[str, str]:
    """Return the variables that loading these modules sets or changes."""
    line = f"{load_command(names)}; env -0"
    listing = subprocess.run(["bash", "-c", line], stdin=subprocess.DEVNULL, capture_output=True)
    pairs = (entry.partition("=") for entry in os.fsdecode(listing.stdout).split("\0"))
    return {
        name: value
        for name, _, value in pairs
        if re.fullmatch(r"\w*PATH|CUD\w+|CC|CXX", name) and value != os.environ.get(name)
    }


def resolve(names: Sequence[str], cuda: str | None, cudnn: str | None) -> list[str]:
    """Return `names`, with `auto` replaced by the modules that have this CUDA and cuDNN."""
    if AUTO not in names or not cuda:
        return [name for name in names if name != AUTO]
    listing = subprocess.run(
        ["bash", "-c", _DEFINE + _LIST], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    offered = [re.sub(r"\(.*", "", word) for word in listing.stdout.split()]
    found = matching(offered, cuda, cudnn)
    return [module for name in names for module in (found if name == AUTO else [name])]


def matching(offered: Sequence[str], cuda: str, cudnn: str | None) -> list[str]:
    """Choose the oldest CUDA and cuDNN modules that have the major version and are new enough."""
    chosen = [_oldest_from(offered, "cuda(?:[-_]?toolkit)?", cuda, "CUDA")]
    if cudnn:
        major = cuda.partition(".")[0]
        for_cuda = [n for n in offered if _cuda_of_cudnn(n) in (None, major)]
        chosen.append(_oldest_from(for_cuda, r"cudnn(?:-\d+\.x)?", cudnn, "cuDNN"))
    return chosen


def _oldest_from(offered: Sequence[str], stem: str, version: str, label: str) -> str:
    least, versions = _numbers(version), {}
    for name in offered:
        if match := re.search(rf"(?:^|/){stem}[-/](\d+\.\d[\d.]*)", name, re.IGNORECASE):
            versions[name] = _numbers(match[1])
    fitting = [name for name, found in versions.items() if found[0] == least[0] and found >= least]
    if not fitting:
        listed = ", ".join(versions) or "none"
        raise FerryError(
            f"{host_name()} has no module with {label} {version}; it has {listed}",
            "no --module, so that ferry brings CUDA itself",
        )
    return min(fitting, key=versions.__getitem__)


def _cuda_of_cudnn(name: str) -> str | None:
    """Find the CUDA in `cudnn-11.x-8.6.0`, `cuDNN/8.6.0.163-CUDA-11.8.0` or `cudnn/8.9.7-12`."""
    match = re.search(r"cudnn-(\d+)\.x|(?:cuda[-_]?|\d-)(1\d)(?!\d)", name, re.IGNORECASE)
    return match[1] or match[2] if match else None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".") if part)
