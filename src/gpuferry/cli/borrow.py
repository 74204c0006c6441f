"""`ferry borrow`, which runs a local TensorFlow script with a remote GPU."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click

from gpuferry.borrowing import broker, script
from gpuferry.cli import parameters
from gpuferry.cli.output import reporter
from gpuferry.cli.parameters import WhatCommand, what_parameters
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.plan.needs import imports
from gpuferry.plan.options import Commands
from gpuferry.plan.program import MODULE, SCRIPT, Program
from gpuferry.plan.projects import find_project

_DOUBLE_PRESS_S = 3


@click.command(cls=WhatCommand)
@click.option("--local-python", metavar="PATH", help="[default: the active environment's]")
@click.option("--unless-local", is_flag=True, help="Borrow only if this machine has no GPU.")
@parameters.options_of(Commands.BORROW)
@what_parameters
def borrow(
    what: tuple[str, ...], local_python: str | None, unless_local: bool, **given: Any
) -> int:
    """Run a TensorFlow script here, with a remote GPU as its /GPU:0.

    WHAT is a .py file or -m MODULE. Its files, plots and debugger stay on this machine.
    """
    program = _checked(Program(MODULE if given["as_module"] else SCRIPT, what))
    python = os.path.expanduser(local_python) if local_python else _active_python()
    if unless_local and script.has_own_gpu(python):
        reporter.say("this machine has a GPU, so none is borrowed")
        os.execvp(python, [python, *program.as_typed])
    with broker.borrowed(parameters.typed(given), python, reporter) as loan:
        variables = {**os.environ, script.ACCESS_VARIABLE: json.dumps(loan.access)}
        child = subprocess.Popen([python, script.__file__, *program.as_typed], env=variables)
        _pass_signals(loan, child)
        status = child.wait()
    if status and loan.has_failed:
        return FerryError.exit_status
    return 128 - status if status < 0 else status


def _checked(program: Program) -> Program:
    if not program.words:
        raise UsageError("there is nothing to run", "ferry borrow train.py")
    name, here = program.words[0], Path.cwd()
    if program.kind == SCRIPT and not name.endswith(".py"):
        hint = "gpuferry.borrow() in its first cell" if name.endswith(".ipynb") else "ferry run"
        raise UsageError(f"{name} is not a .py file", hint)
    if program.kind == SCRIPT and not os.path.isfile(name):
        raise UsageError(f"there is no file {name}")
    text, foreign = imports.own_code(find_project(here), here, program)
    uses_it = any(top.startswith(("tensorflow", "tf_", "keras", "sonnet")) for top in foreign)
    if text and not (uses_it or "tensorflow" in text):
        raise FerryError(
            f"{name} does not use TensorFlow, and only TensorFlow can borrow a GPU",
            "ferry run, or @gpuferry.remote on the function that needs one",
        )
    return program


def _active_python() -> str:
    for prefix in filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
        if os.path.exists(python := f"{prefix}/bin/python"):
            return python
    return shutil.which("python3") or sys.executable


def _pass_signals(loan: broker.Broker, child: "subprocess.Popen[bytes]") -> None:
    """Pass TERM to the script, and Ctrl-C to the loan. The script gets Ctrl-C from the terminal."""
    presses = [-float("inf")]

    def on_ctrl_c(*_: object) -> None:
        presses.append(time.monotonic())
        loan.on_ctrl_c(is_final=presses[-1] - presses[-2] < _DOUBLE_PRESS_S)

    signal.signal(signal.SIGINT, on_ctrl_c)
    signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
