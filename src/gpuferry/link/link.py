"""A connection to one host's agent, which reconnects when it has to."""

import io
import os
import selectors
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, TypeVar

from gpuferry.core.rpc.protocol import Channel, Connection
from gpuferry.core.system import files, records, threads
from gpuferry.core.system.errors import AGAIN, FerryError, LaneLost, LinkCut, LinkLost, NotYet
from gpuferry.core.system.records import Json
from gpuferry.core.system.waiting import duration_s
from gpuferry.link import bundle
from gpuferry.link.head_start import head_start
from gpuferry.link.process import TransportProcess
from gpuferry.link.transport import Transport, Unprepared
from gpuferry.plan import homes

_Result = TypeVar("_Result")

PATIENCE_S = 120
_WORTH_LANES_BYTES = 12 * 10**6  # a smaller transfer is over before the lanes are open
_MOST_FIRST_TRIES = 3
_SILENCE_S = 9  # of silence before a link is checked, and again before it is given up


class _AgentUnknown(LinkLost):
    """The host no longer has the agent that it had last time."""


class _LinkSilent(LinkCut):
    """The host has stopped answering, and has been waited for already."""


class Link:
    """Carries calls to an agent. It connects in the background, and takes calls meanwhile."""

    def __init__(self, transport: Transport, root: str) -> None:
        self.name = transport.name
        self.on_trouble: Callable[[str], None] = lambda _: None
        self.patience_s: float = PATIENCE_S  # how long a call is retried when the link fails
        self._transport = transport
        self._root = root
        key = files.digest_of(os.fsencode(f"{transport.name}\0{root}"))[:24]
        self._memory_path = homes.cache_folder() / "hosts" / f"{key}.json"
        self.memory: Json = records.read_cache(self._memory_path)
        self._connecting = threading.Lock()
        self._closed = False
        self.has_connected = self.expects_job = False
        self._session = self._connect()

    @property
    def is_up(self) -> bool:
        return self._session.was_ready and not self._session.failure

    def remember(self, **facts: Any) -> None:
        """Cache facts that save a round trip next time, as guesses that the host then checks."""
        if any(self.memory.get(key) != value for key, value in facts.items()):
            self.memory = {**self.memory, **facts}
            with suppress(OSError):
                files.private_folder(self._memory_path.parent)
                records.write(self._memory_path, self.memory)

    def open(self, operation: str, **arguments: Any) -> Channel:
        with self._connecting:
            if self._closed:
                raise FerryError(f"the link to {self.name} is closed")
            if self._session.was_used and isinstance(self._session.failure, LinkLost):
                self._session.close()
                self._session = self._connect()
            session = self._session
        return session.open(operation, arguments)

    def tell(self, operation: str, **arguments: Any) -> None:
        """Make a call whose answer, and whose failure, nobody waits for."""
        self._session.connection.open(operation, **arguments)

    @contextmanager
    def with_lanes(self, channel: Channel) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes, now and then, how many more bytes `channel` will carry.

        A call that turns out to be large gets more sessions. The block has to last until it ends.
        """
        session = self._session
        is_settled = session.has_lost_a_lane

        def expect(size: int) -> None:
            nonlocal is_settled
            if not is_settled and size + 2 * channel.carried_bytes >= _WORTH_LANES_BYTES:
                from gpuferry.link.lane_sessions import lanes_for

                is_settled = True
                lanes.enter_context(lanes_for(channel, self._transport))

        try:
            with ExitStack() as lanes:
                yield expect
        except LaneLost:
            session.has_lost_a_lane = True  # the site may end every extra session, so open no more
            raise

    def call(self, operation: str, **arguments: Any) -> Any:
        """Make a call that does no harm if it is made twice."""

        def once() -> Any:
            with self.open(operation, **arguments) as channel:
                return channel.result()

        return self.persist(once, self.patience_s)

    def persist(
        self,
        action: Callable[[], _Result],
        patience_s: float = PATIENCE_S,
        longest_backoff_s: float = 10,
    ) -> _Result:
        """Repeat `action` when a link that has worked fails, for `patience_s` of each outage.

        A link that has never worked gets two more tries if it reached the host and was then cut.
        """
        outage_began, backoff_s, waiting_for, failures = None, 0.0, "", 0
        while True:
            try:
                return action()
            except _AgentUnknown:
                continue
            except NotYet as delay:
                if delay.message != waiting_for:
                    self.on_trouble(waiting_for := delay.message)
                time.sleep(0.25)
            except Unprepared:
                if not self._prepare():
                    raise
            except LinkLost as error:
                failures += 1
                was_cut = isinstance(error, LinkCut) and not isinstance(error, _LinkSilent)
                is_worth_a_try = self.has_connected or (was_cut and failures < _MOST_FIRST_TRIES)
                if outage_began is None or self._session.was_ready:
                    outage_began, backoff_s = time.monotonic(), 0.0
                if not is_worth_a_try or time.monotonic() - outage_began > patience_s:
                    raise
                if not backoff_s:
                    self.on_trouble(f"lost the connection to {self.name}; trying again")
                backoff_s = min(max(backoff_s * 1.5, 0.25), longest_backoff_s)
                time.sleep(backoff_s)

    def close(self) -> None:
        self._closed, self.on_trouble = True, lambda _: None
        self._session.close()
        self._transport.close()

    def _prepare(self) -> bool:
        with self._connecting:
            if isinstance(self._session.failure, Unprepared):  # else another thread has prepared it
                for_job, self.expects_job = self.expects_job, False
                if not self._transport.prepare(self.on_trouble, for_job=for_job):
                    return False
                self._session.close()
                self.remember(bundle=None)
                self._session = self._connect()
        return True

    def _connect(self) -> "_Session":
        def on_answer(ready: bool) -> None:
            self.has_connected |= ready
            self.remember(bundle=bundle.digest() if ready else None)

        session = _Session(self._transport, on_answer)
        session.boot(self._root, send_bundle=self.memory.get("bundle") != bundle.digest())
        return session


class _WatchedPipe(io.RawIOBase):
    """A transport's output, which ends when heartbeats stop and the transport finds the link dead.

    It watches bytes, since on a slow link a whole frame can take minutes.
    """

    def __init__(self, pipe: IO[bytes], transport: Transport) -> None:
        self.was_dropped = False
        self._pipe = pipe
        self._transport = transport
        self._silence_s = duration_s("link-silence", _SILENCE_S)
        self._selector = selectors.DefaultSelector()
        self._selector.register(pipe, selectors.EVENT_READ)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (self.was_dropped or self._selector.select(self._silence_s)):
            self.was_dropped = self._transport.drop_if_dead(self._silence_s)
        return 0 if self.was_dropped else os.readv(self._pipe.fileno(), [buffer])

    def close(self) -> None:
        self._selector.close()
        self._pipe.close()
        super().close()


class _Session:
    """One run of a transport's command."""

    def __init__(self, transport: Transport, on_answer: Callable[[bool], None]) -> None:
        self.was_ready = False
        self.was_used = False
        self.has_lost_a_lane = False
        self._transport = transport
        self._on_answer = on_answer
        self._marker = f"gpuferry-{os.urandom(8).hex()}"
        started = _start(transport)
        self._process, self._stderr = started.process, started.stderr
        self._pipe = _WatchedPipe(started.output, transport)
        self._input, self._output = started.input, io.BufferedReader(self._pipe)
        self.connection = Connection(self._input.fileno())

    @property
    def failure(self) -> FerryError | None:
        return self.connection.failure

    def boot(self, root: str, *, send_bundle: bool) -> None:
        packed = bundle.packed() if send_bundle else b""
        code = bundle.boot_code(
            "boot",
            name=self._transport.name,
            root=root,
            bundle=bundle.digest(),
            files=bundle.file_count(),
            bundle_bytes=len(packed),
            marker=self._marker,
            lingers=self._transport.agent_may_linger,
        )
        threads.in_background(self._read)
        with suppress(BrokenPipeError):
            files.write_all(self._input.fileno(), code + packed)

    def open(self, operation: str, arguments: Json) -> Channel:
        self.was_used = True
        return self.connection.open(operation, **arguments)

    def close(self) -> None:
        self.connection.fail(LinkLost(f"the link to {self._transport.name} was closed"))
        if not self.was_ready:
            self._process.terminate()  # ssh may be waiting at a prompt
        self.connection.close_output(self._input.close)

    def _read(self) -> None:
        answer = self._await_answer()
        self._transport.settled()
        if answer in ("ready", "unknown"):
            self.was_ready = answer == "ready"
            self._on_answer(self.was_ready)
        if self.was_ready:
            with suppress(ValueError, KeyError, TypeError):  # a garbled frame ends the session
                self.connection.read_until_closed(self._output)
        self.connection.fail(self._why_ended(answer))

    def _await_answer(self) -> str | None:
        for line in self._output:
            if line.startswith(self._marker.encode()):
                return line.decode(errors="replace").strip().partition(" ")[2]
        return None

    def _why_ended(self, answer: str | None) -> FerryError:
        name = self._transport.name
        try:
            exit_status = self._process.wait(0 if self._pipe.was_dropped else 2)
        except subprocess.TimeoutExpired:
            self._process.terminate()
            exit_status = self._process.wait()
        with self._stderr, self._output:
            stderr = os.pread(self._stderr.fileno(), 64 * 1024, 0).decode(errors="replace")
        if self._pipe.was_dropped:
            return _LinkSilent(f"cannot reach {name}: it has stopped answering", AGAIN)
        if answer == "unknown":
            return _AgentUnknown(f"{name} no longer has ferry's agent")
        if answer and answer.startswith("failed "):
            hint = self._transport.unwritable_root_hint
            return FerryError(f"on {name}: {answer.partition(' ')[2]}", hint)
        if self.was_ready and "Traceback (most recent" in stderr:
            return FerryError(f"ferry's agent crashed on {name}:\n{stderr.strip()}")
        return self._transport.explain(exit_status, stderr)


def _start(transport: Transport) -> TransportProcess:
    early, command = head_start.hand_over(), transport.command()
    if early and early.command == command:
        return early
    if early:
        early.discard()
    try:
        return TransportProcess(command)
    except OSError as error:
        hint = "install OpenSSH, or correct FERRY_SSH"
        raise FerryError(f"cannot run {command[0]}: {error.strerror}", hint) from None
