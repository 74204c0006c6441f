"""Finding the warmer that suits a job, and starting one where there is none."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

from gpuferry.agent.env import own_copies
from gpuferry.agent.run.launch import Launch
from gpuferry.agent.run.warm import Cold, conditions, prelude
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import files
from gpuferry.core.system.processes import Process, is_same_user
from gpuferry.core.system.records import Json

IDLE_S = 900
_TRIES = 3  # one to retire a warmer, one to start the next, and one for losing a race


class _Need(NamedTuple):
    python: str
    modules: Sequence[str]
    variables: dict[str, str]
    root: str

    @property
    def address(self) -> str:
        """Not by the variables: a warmer with others is replaced, so that they do not pile up."""
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "pid")]
        key = json.dumps([os.geteuid(), spaces, __file__, self.root, self.python, self.modules])
        return f"\0gpuferry-warm-{files.digest_of(key.encode())[:24]}"

    @property
    def framework(self) -> str:
        packages = (name.partition(".")[0] for name in self.modules)
        return next(package for package in packages if package in prelude.FRAMEWORKS)


def connect(
    job: Job, launch: Launch, pause: Callable[[float], None], note: Callable[[str], None]
) -> socket.socket:
    """A line to a fork that waits to become this job. Raises `Cold` if there should be none."""
    _check_kind(job)
    command, folders = _import_context(job, launch)
    modules = prelude.imports_ahead(command, folders, job.task.work.resolve(), launch.variables)
    variables = conditions.shared_variables(launch, job.path)
    if name := conditions.relative_variable(variables, launch.folder):
        raise Cold(f"the variable {name} names a path in the project")
    need = _Need(launch.command[0], modules, variables, str(job.root.path))
    present = conditions.of(variables)
    change = None
    for tries_left in reversed(range(_TRIES)):
        with ExitStack() as unless_suitable:
            line = unless_suitable.enter_context(socket.socket(socket.AF_UNIX))
            if _reach(line, need, present):
                why = f"{change} has changed" if change else "later jobs with --warm can skip this"
                note(f"importing {need.framework}: {why}")
            if not (greeting := _await_greeting(line, pause)):
                continue
            if file := conditions.shadowing_file(greeting["looked_up"], folders, launch.folder):
                raise Cold(f"the project's {file.name} would be used in importing {need.framework}")
            change = conditions.first_change(greeting["conditions"], present, greeting["stamps"])
            if not change and greeting["objection"]:
                raise Cold(greeting["objection"])
            if not change:
                unless_suitable.pop_all()
                return line
            if tries_left:
                _retire(greeting["pid"], pause)
    raise Cold(f"{change} keeps changing" if change else "the warm process keeps ending")


def _check_kind(job: Job) -> None:
    plan = job.plan
    if plan.shape:
        raise Cold("it is a distributed job")
    if not plan.in_python or (plan.command[0] == "-m" and plan.command[1].startswith("_ferry")):
        raise Cold("it is not a Python script or module")
    if plan.setup or plan.modules:
        raise Cold(f"{'--setup' if plan.setup else '--module'} has to run before the import")
    if any(package.build_key for package in plan.stack.local_packages):
        raise Cold("a package of the project is installed for each job")
    if own_copies.is_in_use(job):
        raise Cold("it has its own copy of the environment")
    if job.sweep and plan.variables != job.sweep.plan.variables:
        raise Cold("each trial has its own variables")
    if job.secrets():
        raise Cold("its secrets would outlive it in the process that is kept")


def _import_context(job: Job, launch: Launch) -> tuple[list[str], list[Path]]:
    """The command with its script's real path, and the project's folders on `sys.path`."""
    command = list(job.plan.command)
    first = launch.folder
    if command[0] != "-m":
        script = (launch.folder / command[0]).resolve()
        command[0], first = str(script), script.parent
    folders = [first, *conditions.own_folders(launch, job.path)]
    return command, [folder.resolve() for folder in folders]


def _reach(line: socket.socket, need: _Need, present: dict[str, str]) -> bool:
    """True if a warmer had to be started. It is handed a socket with this line already waiting."""
    if line.connect_ex(need.address) == 0:
        return False
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(need.address)
        except OSError:  # another job was quicker
            line.connect_ex(need.address)
            return False
        listener.listen(socket.SOMAXCONN)
        line.connect(need.address)
        order = {
            "listener": listener.fileno(),
            "modules": need.modules,
            "conditions": present,
            "root": need.root,
            "idle_s": IDLE_S,
        }
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            subprocess.Popen(
                [need.python, "-c", "__import__('_ferry_warmer').main()"],
                cwd="/",
                env={**need.variables, "FERRY_WARMER": json.dumps(order)},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
    return True


def _await_greeting(line: socket.socket, pause: Callable[[float], None]) -> Json | None:
    """None if the warmer has gone."""
    try:
        if not is_same_user(line):
            return None
        while not select.select([line], [], [], 0.2)[0]:
            pause(0)
        with line.makefile("rb") as incoming:
            greeting: Json = json.loads(incoming.readline())
    except (OSError, ValueError):
        return None
    return greeting


def _retire(pid: int, pause: Callable[[float], None]) -> None:
    """The jobs that it has forked go on without it."""
    if warmer := Process.find(pid):
        warmer.signal(signal.SIGKILL)
        while warmer.is_alive:
            pause(0.01)
