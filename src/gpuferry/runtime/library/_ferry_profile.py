"""Takes a trace when `ferry profile` leaves a request in the attempt's folder."""

import json
import os
import sys
import threading
import time
from typing import Any, Callable

_POLL_S = 0.25


def profile_tensorflow(tf: Any) -> None:
    _serve_requests(tf.profiler.experimental.start, tf.profiler.experimental.stop)


def profile_jax(jax: Any) -> None:
    def start(folder: str) -> None:
        # A trace starts the backend, after which `jax.distributed.initialize()` is too late.
        if not sys.modules["jax._src.xla_bridge"].backends_are_initialized():
            raise RuntimeError("it has not begun to compute")
        jax.profiler.start_trace(folder)

    _serve_requests(start, jax.profiler.stop_trace)


def _serve_requests(start: Callable[[str], Any], stop: Callable[[], Any]) -> None:
    attempt = os.environ["FERRY_ATTEMPT_FOLDER"]
    # A child process, such as a data loader, must not answer requests.
    for name in ("FERRY_PROFILE_TF", "FERRY_PROFILE_JAX"):
        os.environ.pop(name, None)

    def answer() -> None:
        with open(attempt + "/profile.json") as request:
            settings = json.load(request)
        os.unlink(request.name)
        folder, problem = os.path.join(attempt, settings["name"]), None
        try:
            start(folder)
            time.sleep(settings["seconds"])
            stop()
        except Exception as error:  # for example, the script is already profiling
            problem = str(error)
        with open(folder + "/.done", "w") as reply:
            json.dump({"problem": problem}, reply)
        os.rename(reply.name, folder + "/done.json")

    def keep_answering() -> None:
        while True:
            try:
                answer()
            except OSError:
                time.sleep(_POLL_S)

    threading.Thread(target=keep_answering, name="ferry-profile", daemon=True).start()
