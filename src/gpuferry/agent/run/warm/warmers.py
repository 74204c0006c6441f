"""Finds or starts a warmer: a process that has imported a job's framework and can fork it.

A warmer suits a job only if all that its imports may have depended on is unchanged: the variables,
the process's settings and the files that were read. These are its conditions.
"""

from __future__ import annotations

import json
import os
import re
import select
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

from gpuferry.agent.env import writable_copy
from gpuferry.agent.run.launch import Launch
from gpuferry.agent.run.warm import ColdStart, prelude
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import files
from gpuferry.core.system.processes import Process, is_same_user
from gpuferry.core.system.records import Json

IDLE_S = 900
_TRIES = 3  # one to retire a warmer, one to start the next, and one for losing a race
_LISTENING_S = 2
_SEARCH_PATHS = ("PATH", "PYTHONPATH")
_OF_ONE_JOB = re.compile(
    r"FERRY_(JOB|ATTEMPT|ATTEMPT_FOLDER|PROJECT_FOLDER|ROLE|INDEX|LEASE(_DEVICES)?|SITE)"
    r"|(OLD)?PWD|SSH_\w+|XDG_SESSION_ID|KRB5CCNAME"
)
_READ_AT_IMPORT = re.compile(r"LD_|KERAS|TF_|(PY)?TORCH|JAX|XLA|MPL|MATPLOTLIB|XDG_|TMPDIR|HOME")
_GPUS = "CUDA_VISIBLE_DEVICES"
_SETTINGS_OF_A_PROCESS = ("Umask", "Groups", "Cpus_allowed")


class _WarmerSpec(NamedTuple):
    """What a job needs a warmer to have imported, and with which Python and variables."""

    python: str
    modules: Sequence[str]
    variables: dict[str, str]
    root: str

    @property
    def address(self) -> str:
        """The warmer's socket address. It ignores the variables, so warmers do not pile up."""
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
    """Return a socket to a fork that waits to become this job, or raise `ColdStart`."""
    _check_kind(job)
    command, folders = _import_context(job, launch)
    modules = prelude.imports_ahead(command, folders, job.task.work.resolve(), launch.variables)
    variables = _shared_variables(launch, job.path)
    if name := _relative_variable(variables, launch.folder):
        raise ColdStart(f"the variable {name} names a path in the project")
    spec = _WarmerSpec(launch.command[0], modules, variables, str(job.root.path))
    conditions = _hash_conditions(variables)
    change = None
    for tries_left in reversed(range(_TRIES)):
        with ExitStack() as unless_suitable:
            connection = unless_suitable.enter_context(socket.socket(socket.AF_UNIX))
            if _connect_or_start(connection, spec, conditions):
                why = f"{change} has changed" if change else "later jobs with --warm can skip this"
                note(f"importing {spec.framework}: {why}")
            if not (greeting := _await_greeting(connection, pause)):
                continue
            if file := _shadowing_file(greeting["looked_up"], folders, launch.folder):
                raise ColdStart(
                    f"the project's {file.name} would be used in importing {spec.framework}"
                )
            change = _first_change(greeting["conditions"], conditions, greeting["stamps"])
            if not change and greeting["objection"]:
                raise ColdStart(greeting["objection"])
            if not change:
                unless_suitable.pop_all()
                return connection
            if tries_left:
                _retire(greeting["pid"], pause)
    raise ColdStart(f"{change} keeps changing" if change else "the warm process keeps ending")


def _check_kind(job: Job) -> None:
    plan = job.plan
    if plan.shape:
        raise ColdStart("it is a distributed job")
    if plan.container:
        raise ColdStart("it runs in a container")
    if not plan.in_python or (plan.command[0] == "-m" and plan.command[1].startswith("_ferry")):
        raise ColdStart("it is not a Python script or module")
    if plan.setup or plan.modules:
        raise ColdStart(f"{'--setup' if plan.setup else '--module'} has to run before the import")
    if any(package.build_key for package in plan.stack.local_packages):
        raise ColdStart("a package of the project is installed for each job")
    if writable_copy.is_in_use(job):
        raise ColdStart("it has its own copy of the environment")
    if job.sweep and plan.variables != job.sweep.plan.variables:
        raise ColdStart("each trial has its own variables")
    if job.secrets.variables():
        raise ColdStart("its secrets would outlive it in the process that is kept")


def _import_context(job: Job, launch: Launch) -> tuple[list[str], list[Path]]:
    """Return the command with its script's real path, and the project's folders on `sys.path`."""
    command = list(job.plan.command)
    first = launch.folder
    if command[0] != "-m":
        script = (launch.folder / command[0]).resolve()
        command[0], first = str(script), script.parent
    folders = [first, *_own_folders(launch, job.path)]
    return command, [folder.resolve() for folder in folders]


def _connect_or_start(
    connection: socket.socket, spec: _WarmerSpec, conditions: dict[str, str]
) -> bool:
    """Connect to the warmer, or start one with this connection already waiting and return True."""
    if connection.connect_ex(spec.address) == 0:
        return False
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(spec.address)
        except OSError:  # another job was quicker, and may not be listening yet
            deadline = time.monotonic() + _LISTENING_S
            while connection.connect_ex(spec.address) and time.monotonic() < deadline:
                time.sleep(0.005)
            return False
        listener.listen(socket.SOMAXCONN)
        connection.connect(spec.address)
        settings = {
            "listener": listener.fileno(),
            "modules": spec.modules,
            "conditions": conditions,
            "root": spec.root,
            "idle_s": IDLE_S,
        }
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            subprocess.Popen(
                [spec.python, "-c", "__import__('_ferry_warmer').main()"],
                cwd="/",
                env={**spec.variables, "FERRY_WARMER": json.dumps(settings)},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
    return True


def _await_greeting(connection: socket.socket, pause: Callable[[float], None]) -> Json | None:
    """Read the warmer's greeting. Return None if the warmer has gone."""
    try:
        if not is_same_user(connection):
            return None
        while not select.select([connection], [], [], 0.2)[0]:
            pause(0)
        with connection.makefile("rb") as incoming:
            greeting: Json = json.loads(incoming.readline())
    except (OSError, ValueError):
        return None
    return greeting


def _retire(pid: int, pause: Callable[[float], None]) -> None:
    """Kill a warmer. The jobs that it has forked go on without it."""
    if warmer := Process.find(pid):
        warmer.signal(signal.SIGKILL)
        while warmer.is_alive:
            pause(0.01)


def _own_folders(launch: Launch, job_folder: Path) -> list[Path]:
    """Return the entries of PYTHONPATH that lead into this job's folder."""
    entries = launch.variables.get("PYTHONPATH", "").split(os.pathsep)
    return [launch.folder / entry for entry in entries if _is_own(entry, job_folder)]


def _shared_variables(launch: Launch, job_folder: Path) -> dict[str, str]:
    """Return the job's variables, without those that are specific to this job or its login."""
    shared = {
        name: value for name, value in launch.variables.items() if not _OF_ONE_JOB.fullmatch(name)
    }
    for name in filter(shared.__contains__, _SEARCH_PATHS):
        entries = shared[name].split(os.pathsep)
        shared[name] = os.pathsep.join(path for path in entries if not _is_own(path, job_folder))
    return shared


def _hash_conditions(variables: Mapping[str, str]) -> dict[str, str]:
    """Return a hash of each condition, keyed by the words with which a message names it."""
    values = {f"the variable {name}": value for name, value in variables.items() if name != _GPUS}
    # Only the number matters: a framework reads which GPUs at its first operation, after the fork.
    values["the number of GPUs"] = str(len(re.findall("[^,]+", variables.get(_GPUS, ""))))
    status = Path("/proc/self/status").read_text().splitlines()
    settings = "".join(line for line in status if line.startswith(_SETTINGS_OF_A_PROCESS))
    limits = Path("/proc/self/limits").read_text()
    values["a setting of your login"] = f"{settings}{limits}{os.nice(0)}"
    return {what: files.digest_of(os.fsencode(value))[:16] for what, value in values.items()}


def _first_change(
    then: Mapping[str, str], now: Mapping[str, str], stamps: Mapping[str, str | None]
) -> str | None:
    """Name a condition or a file that has changed since the warmer's imports, if any has."""
    changed = sorted(what for what in {*then, *now} if then.get(what) != now.get(what))
    touched = (path for path, stamp in stamps.items() if _stamp(path) != stamp)
    return changed[0] if changed else next(touched, None)


def _shadowing_file(looked_up: Sequence[str], folders: Sequence[Path], cwd: Path) -> Path | None:
    """Return a file of the project that a cold import would load in place of the warmer's."""
    wanted = set(looked_up)
    if "matplotlib" in wanted and (cwd / "matplotlibrc").exists():
        return cwd / "matplotlibrc"
    for folder in filter(Path.is_dir, folders):
        for name in sorted(name for name in os.listdir(folder) if name.split(".")[0] in wanted):
            if name.endswith((".py", ".pyc", ".so")) or (folder / name / "__init__.py").exists():
                return folder / name
    return None


def _relative_variable(variables: Mapping[str, str], cwd: Path) -> str | None:
    """Return a variable that is read at import and names a path inside the job."""
    for name in filter(_READ_AT_IMPORT.match, variables):
        paths = filter(None, variables[name].split(os.pathsep))
        if any(not os.path.isabs(path) and os.path.exists(cwd / path) for path in paths):
            return name
    return None


def _is_own(entry: str, job_folder: Path) -> bool:
    return not os.path.isabs(entry) or f"{entry}/".startswith(f"{job_folder}/")


def _stamp(path: str) -> str | None:
    """Stamp a file as the warmer does. The ctime is left out: it changes when uv links the file."""
    try:
        info = os.stat(path)
    except OSError:
        return None
    return f"{info.st_ino} {info.st_size} {info.st_mtime_ns}"
