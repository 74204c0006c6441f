"""Finds the variables that a program reads, and that are set here but do not go with the job."""

import os
import re
from collections.abc import Container, Iterable

from gpuferry.plan.config import LOCAL, Target
from gpuferry.plan.options import Options

_READ_IN_PYTHON = r"""(?:environ(?:\.(?:get|setdefault)\(|\[)|getenv\()\s*["'](\w+)["']"""
_READ_IN_SHELL = r"\$\{?([A-Z][A-Z0-9_]+)"
_SET_IN_PYTHON = r"""environ\[\s*["']{0}["']\s*\]\s*=(?!=)"""
# An assignment that falls back on the old value, as `A=${A:-1}` does, leaves it in force.
_SET_IN_SHELL = _SET_IN_PYTHON + r"|\b{0}=(?!.*\$\{{?{0}\b)|\bfor {0} in"
# Variables that describe a machine or a login, or that are set for the job where it runs.
_OF_THE_MACHINE = re.compile(
    r"HOME|USER(NAME)?|LOGNAME|SHELL|(OLD)?PWD|HOSTNAME|LANG(UAGE)?|(COLOR)?TERM.*|DISPLAY|TZ|EDITOR"
    r"|TE?MP(DIR)?|COLUMNS|LINES|SHLVL|SCRATCH|WORK|CI|VIRTUAL_ENV|(LD_\w+|PYTHON|MAN)?PATH"
    r"|(LOCAL_)?RANK|WORLD_SIZE|MASTER_(ADDR|PORT)|TF_CONFIG|(?i:\w+_proxy)"
    r"|(LC|XDG|SSH|CUDA|NVIDIA|SLURM|CONDA|FERRY|UV|PIP|JAVA)_\w+"
)


def read_by(code: str, *, in_shell: bool) -> list[str]:
    """Return the names of the variables that the code reads, and does not set itself."""
    code = re.sub(r"(?m)^\s*#.*", "", code)
    read = re.findall(_READ_IN_PYTHON, code)
    read += re.findall(_READ_IN_SHELL, code) if in_shell else []
    assignment = _SET_IN_SHELL if in_shell else _SET_IN_PYTHON
    return [name for name in read if not re.search(assignment.format(name), code)]


def left_behind(
    names: Iterable[str], target: Target, options: Options, secrets: Container[str]
) -> list[str]:
    """Return the variables that are set here but not passed to the job. No value is read."""
    if target.address.rpartition(":")[2] == LOCAL:  # a local job inherits this shell's variables
        return []
    return [
        name
        for name in dict.fromkeys(names)
        if name in os.environ
        and not (name in options.env or name in secrets or _OF_THE_MACHINE.fullmatch(name))
        and not any(f"{name}=" in line for line in options.setup)
    ]


def describe(names: list[str]) -> tuple[str, str]:
    """Return what is wrong, and the options that pass the variables on without recording them."""
    are = "are" if names[1:] else "is"
    return (
        f"the program reads {', '.join(names)}, which {are} set here but not passed to the job",
        " ".join(f"--secret {name}" for name in names),
    )
