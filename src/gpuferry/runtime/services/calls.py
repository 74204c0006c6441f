"""Making the calls that a client has pickled."""

from __future__ import annotations

import importlib.util
import linecache
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

_BUNDLED = os.path.join(os.path.dirname(os.path.dirname(__file__)), "cloudpickle", "__init__.py")
_MOST_WATCHED = 1000


def answer(connection: Connection) -> None:
    """A reply has whether it returned, the value's pickle, any traceback, and the files read."""
    cloudpickle = _clients_cloudpickle()
    functions: dict[str, Any] = {}  # kept, so that their globals last from call to call
    opened = _watch_reads()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for request in iter(connection.recv_bytes, b""):
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            reply = True, cloudpickle.dumps(_call(pickle.loads(request), functions)), ""
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        except BaseException as error:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            reply = False, _pickle_if_possible(cloudpickle, error), _traceback_of(error)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        connection.send_bytes(pickle.dumps((*reply, opened)))
        opened.clear()


def _call(request: dict[str, Any], functions: dict[str, Any]) -> Any:
    sys.path[:0] = [
        folder for folder in map(_in_project, request["path"]) if folder not in sys.path
    ]
    for name, lines in request["sources"].items():
        linecache.cache[name] = (0, None, lines, name)
    slot = request["slot"]
    function = pickle.loads(request["function"]) if request["function"] else functions[slot]
    if slot:
        functions[slot] = function
    arguments, keywords = pickle.loads(request["arguments"])
    return function(*arguments, **keywords)


def _watch_reads() -> list[str]:
    """Gathers the project's files that Python opens, so that the client can tell of an edit."""
    top = os.path.join(
        os.path.dirname(os.path.dirname(os.environ["FERRY_ATTEMPT_FOLDER"])), "work/"
    )
    opened: list[str] = []
    seen: set[str] = set()

    def on_event(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(details[0], (str, os.PathLike)):
            path = os.path.abspath(os.fsdecode(details[0]))
            if path.startswith(top) and path not in seen and len(seen) < _MOST_WATCHED:
                seen.add(path)
                opened.append(path[len(top) :])

    sys.addaudithook(on_event)
    return opened


def _in_project(folder: str, start: str = os.getcwd()) -> str:
    return os.path.normpath(os.path.join(start, folder))


def _pickle_if_possible(cloudpickle: Any, error: BaseException) -> bytes:
    try:
        return bytes(cloudpickle.dumps(error))
    except Exception:
        return b""


def _traceback_of(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _clients_cloudpickle() -> Any:
    """Its pickles name its own functions, so both ends need the same release."""
    spec: Any = importlib.util.spec_from_file_location("cloudpickle", _BUNDLED)
    module = sys.modules["cloudpickle"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
