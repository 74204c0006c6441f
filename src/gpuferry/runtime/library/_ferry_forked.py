"""Makes a fork of the warm process look like a new interpreter, and runs the job in it."""

import fcntl
import importlib
import io
import os
import runpy
import sys
import termios
import time
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any, Dict, List, Sequence


def become_job(request: Dict[str, Any], earlier: Dict[str, str], printed: Sequence[bytes]) -> None:
    """Run the job. `earlier` and `printed` are the warm process's initial variables and output."""
    _take_streams(request)
    os.chdir(request["folder"])
    _take_variables(earlier, request["variables"])
    python, *arguments = request["command"]
    set_name(os.path.basename(python))
    _take_arguments(python, arguments)
    sys.modules["_ferry_job"].enter()
    _reseed()
    _reset_process_facts()
    for standard, output in enumerate(printed, 1):
        with suppress(OSError):
            os.write(standard, output)
    _run(arguments)


def set_name(name: str) -> None:
    with suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(name)


def _take_streams(request: Dict[str, Any]) -> None:
    """Take over the job's streams, and wait until the shim has claimed the attempt."""
    os.setsid()
    if request["terminal"] is not None:
        fcntl.ioctl(request["terminal"], termios.TIOCSCTTY, 0)
    for standard, descriptor in enumerate(request["standard"]):
        os.dup2(descriptor, standard)
    # Make a new sys.stdin, since the old object has cached that it is seekable.
    raw = io.FileIO(0, closefd=False)
    raw.name = "<stdin>"
    stdin = io.TextIOWrapper(io.BufferedReader(raw), sys.stdin.encoding, sys.stdin.errors, "\n")
    vars(sys).update(stdin=stdin, __stdin__=stdin)
    for descriptor in set(request["descriptors"]) - {request["gate"], *request["inherited"]}:
        os.close(descriptor)
    if not os.read(request["gate"], 1):
        os._exit(1)
    os.close(request["gate"])


def _take_variables(earlier: Dict[str, str], wanted: Dict[str, str]) -> None:
    """Apply only the differences, since the import has set some variables of its own."""
    for name in earlier.keys() - wanted.keys() - {"LC_CTYPE"}:  # Python sets LC_CTYPE by itself
        os.environ.pop(name, None)
    os.environ.update(wanted.items() - earlier.items())


def _take_arguments(python: str, arguments: List[str]) -> None:
    is_module = arguments[0] == "-m"
    sys.argv[:] = ["-m", *arguments[2:]] if is_module else arguments
    getattr(sys, "orig_argv", [])[:] = [python, *arguments]
    first = os.getcwd() if is_module else os.path.dirname(os.path.realpath(arguments[0]))
    # Skip the first entry, ferry's start-up folder, which removes itself from sys.path.
    given = [os.path.abspath(entry) for entry in os.environ["PYTHONPATH"].split(os.pathsep)[1:]]
    sys.path[:] = [first, *dict.fromkeys([*given, *sys.path])]
    importlib.invalidate_caches()


def _reseed() -> None:
    """Renew the random state that the import created, so that forks differ."""
    modules = sys.modules
    if "random" in modules:
        modules["random"].seed()
    if "numpy.random" in modules:
        modules["numpy.random"].seed()
    if hasattr(modules.get("torch"), "default_generator"):
        modules["torch"].default_generator.seed()
    if "multiprocessing.process" in modules:
        process: Any = modules["multiprocessing.process"]
        process.current_process().authkey = os.urandom(32)
        process.ORIGINAL_DIR = os.getcwd()


def _reset_process_facts() -> None:
    """Reset the start time and the thread id that the standard library noted at import."""
    if "logging" in sys.modules:
        space = vars(sys.modules["logging"])
        is_in_ns = isinstance(space["_startTime"], int)  # from Python 3.13
        space["_startTime"] = int(time.time() * 1e9) if is_in_ns else time.time()
    if "threading" in sys.modules:
        sys.modules["threading"].main_thread()._native_id = os.getpid()


def _run(arguments: List[str]) -> None:
    try:
        if arguments[0] == "-m":
            vars(runpy)["_run_module_as_main"](arguments[1])  # what `python -m` calls
        else:
            path = arguments[0]
            path = os.path.join(os.getcwd(), path) if sys.version_info >= (3, 9) else path
            loader, space = SourceFileLoader("__main__", path), vars(sys.modules["__main__"])
            space.update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), space)
    except SystemExit:
        raise
    except BaseException as error:
        failure = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
    else:
        return
    sys.excepthook(type(failure), failure, failure.__traceback__)
    sys.exit(130 if isinstance(failure, KeyboardInterrupt) else 1)
