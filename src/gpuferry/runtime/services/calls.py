"""Makes the function calls that a client has pickled."""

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


def answer(connection: Connection) -> None:
    """Make each call, and reply with whether it returned, the pickled value, and any traceback."""
    cloudpickle = _clients_cloudpickle()
    functions: dict[str, Any] = {}  # kept, so that their globals last from call to call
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
        connection.send_bytes(pickle.dumps(reply))


def _call(request: dict[str, Any], functions: dict[str, Any]) -> Any:
    sys.path[:0] = [
        folder for folder in map(_in_project, request["path"]) if folder not in sys.path
    ]
    if request["folder"] is not None:
        os.makedirs(_in_project(request["folder"]), exist_ok=True)
        os.chdir(_in_project(request["folder"]))
    if request["has_changes"] or request["folder"] is not None:
        importlib.invalidate_caches()
    for name, lines in request["sources"].items():
        linecache.cache[name] = (0, None, lines, name)
    slot = request["slot"]
    function = pickle.loads(request["function"]) if request["function"] else functions[slot]
    if slot:
        functions[slot] = function
    arguments, keywords = pickle.loads(request["arguments"])
    return function(*arguments, **keywords)


def _in_project(folder: str) -> str:
    return os.path.normpath(os.path.join(os.environ["FERRY_PROJECT_FOLDER"], folder))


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
    """Load the cloudpickle that the client sent, since both ends need the same release."""
    spec: Any = importlib.util.spec_from_file_location("cloudpickle", _BUNDLED)
    module = sys.modules["cloudpickle"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
