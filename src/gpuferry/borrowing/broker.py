"""Holds a borrowed GPU: the job on the host, the wire to it, and the relay that the script dials.

Run as a module, it reads a line of options, prints how to reach the GPU or an error, and holds the
loan until its input has another line or ends.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs.reporter import ConsoleReporter, Reporter
from gpuferry.jobs.sessions import serving
from gpuferry.jobs.sessions.functions.packages import pin
from gpuferry.jobs.sessions.serving import Session
from gpuferry.plan import homes
from gpuferry.plan.spec import Spec
from gpuferry.runtime.services import gates, listening
from gpuferry.runtime.services.relay import Relay
from gpuferry.runtime.services.wire import Wire

PATIENCE_S = 12

_SILENCE_S = 2  # after this much silence, Ctrl-C treats the link as dead
_READ_AT_IMPORT = ("TF_ENABLE_ONEDNN_OPTS", "TF_CPP_MIN_LOG_LEVEL")
_WHICH_TENSORFLOW = """
import importlib.metadata as m
for name in "tensorflow", "tensorflow-cpu":
    try: print(name, m.version(name)); break
    except m.PackageNotFoundError: pass
"""
_WINDOW_S = 10
_BACKLOG_BYTES = 1024 * 1024  # with more in flight, the script is waiting for bandwidth
_PROMPT_S = 0.005


class Broker:
    """Relays the script's connections to the host, and reports when the host is lost."""

    def __init__(
        self, session: Session, gpus: list[Json], folder: str, reporter: ConsoleReporter
    ) -> None:
        self._session = session
        self._reporter = reporter
        self._wire = GaugedWire(PATIENCE_S, _round_trip_s(session), reporter)
        self._relay = Relay(session.connect(self._wire), folder)
        self._is_ending = False
        self.has_failed = False
        self.access = {"relay": self._relay.url, "folder": folder, "gpus": gpus}
        what = ", ".join(gpu.get("device_name", "GPU") for gpu in gpus) or "the CPU"
        distance = f"{self._wire.round_trip_s * 1000:.0f} ms away"
        reporter.say(f"/GPU:0 is {what} of {session.job.target.name}, {distance}")
        listening.in_background(self._serve)

    def on_ctrl_c(self, *, is_final: bool = False) -> None:
        """Cut a silent link, since a script that waits for the host cannot notice Ctrl-C."""

        def sever_if_silent() -> None:
            if is_final or _falls_silent(self._wire):
                self._is_ending = True
                self._relay.sever()

        listening.in_background(sever_if_silent)

    def end(self) -> None:
        self._is_ending = True
        is_heard = not self._wire.is_dead and self._wire.silence_s < _SILENCE_S
        if is_heard:
            self._relay.say_goodbye()
            self._session.has_ended.wait(5)
        self._session.stop(1)
        self._session.is_detached = True
        if is_heard and self._session.has_ended.is_set():
            with suppress(FerryError):
                self._session.discard()

    def _serve(self) -> None:
        self._relay.run()
        if self._is_ending:
            return
        self.has_failed = True
        host = self._session.job.target.name
        if self._wire.silence_s < PATIENCE_S and self._session.has_ended.wait(5):
            error = self._session.failure()
        else:
            error = FerryError(
                f"nothing has come from {host} for {PATIENCE_S} s, so its GPU is given up",
                "ferry run, which outlives any lost connection",
            )
        self._reporter.error(error.message, error.hint)


@contextmanager
def borrowed(typed: Json, python: str, reporter: ConsoleReporter) -> Iterator[Broker]:
    """Borrow a GPU for the block, for a script whose interpreter is `python`."""
    try:
        gates.prove_possible()
    except gates.Exposed as obstacle:
        raise _exposure("this machine", str(obstacle)) from None
    package, version = _tensorflow_of(python)
    with (
        TemporaryDirectory(dir=files.private_folder(homes.cache_folder().resolve())) as project,
        listening.socket_folder() as sockets,
        serving.started(spec := _spec(typed, Path(project), package, version), reporter) as session,
    ):
        details, host = session.details() or {}, session.job.target.name
        if "exposed" in details:
            raise _exposure(host, details["exposed"])
        if details["version"].split(".")[:2] != version.split(".")[:2]:
            raise FerryError(
                f"{spec.options.python} has TensorFlow {details['version']}, and not {version}",
                "leave out --python, and ferry brings the same version",
            )
        if not details["gpus"] and spec.options.gpus != (None, 0):
            hint = f"ferry doctor --on {host}; or --gpus 0 to borrow its CPU"
            raise FerryError(f"TensorFlow finds no GPU on {host}", hint)
        loan = Broker(session, details["gpus"], sockets, reporter)
        try:
            yield loan
        finally:
            loan.end()


def _falls_silent(wire: Wire) -> bool:
    """Say whether the wire goes silent. Data that arrives at first may predate a freeze."""
    proof_after = time.monotonic() + _SILENCE_S
    while (silence_s := wire.silence_s) < _SILENCE_S:
        if time.monotonic() - silence_s > proof_after:
            return False
        time.sleep(_SILENCE_S - silence_s)
    return True


def _spec(typed: Json, project: Path, package: str, version: str) -> Spec:
    """Return the spec of the host's job, which gets nothing of the user's project."""
    spec = serving.spec_for("borrow", typed)
    options = spec.options._replace(data=(), link={}, cache=(), from_=None)
    if not (options.gpus or options.gpu_ids):
        options = options._replace(gpus=(None, 1))
    variables = {name: os.environ[name] for name in _READ_AT_IMPORT if name in os.environ}
    requirement = pin(package, version, on_cpu=options.gpus == (None, 0))
    (project / "requirements.txt").write_text(requirement)
    extras = options.with_ if "with" in typed else ()
    options = options._replace(env={**variables, **options.env}, with_=extras)
    return spec._replace(project=project, stands_in_for=spec.project, folder="", options=options)


def _tensorflow_of(python: str) -> tuple[str, str]:
    try:
        done = subprocess.run([python, "-c", _WHICH_TENSORFLOW], capture_output=True, text=True)
    except OSError as error:
        raise UsageError(
            f"cannot run {python}: {error.strerror}", "another --local-python"
        ) from None
    package, _, version = done.stdout.strip().rpartition("\n")[2].partition(" ")
    if not version:
        raise FerryError(
            f"{python} has no TensorFlow, and a borrowing script runs here",
            "pip install tensorflow-cpu, or --local-python with an environment that has it",
        )
    return package, version


def _exposure(where: str, why: str) -> FerryError:
    return FerryError(
        f"TensorFlow's port cannot be kept private on {where}: {why}",
        "ferry run, ferry notebook or gpuferry.remote",
    )


def _round_trip_s(session: Session) -> float:
    def once() -> float:
        began = time.monotonic()
        session.backend.agent.now()
        return time.monotonic() - began

    return min(once(), once())


def _serve_a_parent(typed: Json) -> None:
    reporter = ConsoleReporter(quiet=typed.get("quiet", False), verbose=typed.get("verbose", False))
    is_lent = threading.Event()

    def await_parent() -> None:
        sys.stdin.readline()
        if not is_lent.is_set():
            os.kill(os.getpid(), signal.SIGINT)

    parent = listening.in_background(await_parent)
    try:
        with borrowed(typed, sys.executable, reporter) as loan:
            signal.signal(signal.SIGINT, lambda *_: loan.on_ctrl_c())
            is_lent.set()
            print(json.dumps(loan.access), flush=True)
            parent.join()
    except FerryError as error:
        print(json.dumps({"error": [error.message, error.hint]}), flush=True)


class GaugedWire(Wire):
    """A wire that recommends `ferry run`, once, if the script spends most of its time waiting."""

    def __init__(self, patience_s: float, round_trip_s: float, reporter: Reporter) -> None:
        super().__init__(patience_s)
        self.round_trip_s = round_trip_s
        self._reporter = reporter
        self._began = self._sent_at = self._answered_at = time.monotonic()
        self._waited_s = 0.0
        self._has_advised = False

    def receive(self, timeout_s: float = float("inf")) -> bytes | None:
        message, now = super().receive(timeout_s), time.monotonic()
        if self._answered_at <= self._sent_at < now - 0.8 * self.round_trip_s:
            self._answered_at = now  # the first reply to the last send, about a round trip later
        return message

    def send(self, message: bytes) -> None:
        now = time.monotonic()
        if self.backlog_bytes > _BACKLOG_BYTES:
            self._waited_s += min(now - self._sent_at, 1)
        elif self._sent_at < self._answered_at > now - _PROMPT_S:
            self._waited_s += self.round_trip_s
        self._sent_at = now
        if now - self._began > _WINDOW_S:
            self._advise(min(self._waited_s / (now - self._began), 0.99))
            self._began, self._waited_s = now, 0
        super().send(message)

    def _advise(self, share: float) -> None:
        if share > 0.5 and not self._has_advised:
            self._has_advised = True
            self._reporter.warn(
                f"the script waits for the link {share:.0%} of the time; "
                "`ferry run` would be much faster"
            )


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError):
        _serve_a_parent(json.loads(sys.stdin.readline()))
    os._exit(0)
