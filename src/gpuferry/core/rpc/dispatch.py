"""Answers calls: each runs in its own thread, and its result or error goes back to the caller."""

from __future__ import annotations

import time
from threading import Thread
from typing import Any, Callable

from gpuferry.core.rpc.protocol import CREDIT, Channel, Connection
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError, LinkLost, from_host_failure
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import duration_s

Handler = Callable[[Channel, str, Json], Any]  # from a call's name and arguments to its result

_WIND_DOWN_S = 30


def methods_of(*services: object) -> Handler:
    """Return a handler that answers the call NAME with the first `on_NAME` among the services.

    The method gets the channel and the call's arguments. Its arguments and its result are JSON.
    """

    def handle(channel: Channel, name: str, arguments: Json) -> Any:
        for service in services:
            if method := getattr(service, f"on_{name}", None):
                return method(channel, **arguments)
        raise LookupError(f"there is no call named {name}")

    return handle


class Dispatcher:
    """Runs the calls that arrive on one connection, so that a slow one holds up no other.

    A call with the argument `after_call`, a channel's number, starts only once that call has
    returned without an error. So a caller need not spend a round trip on waiting for it.
    """

    def __init__(self, handler: Handler, place: str | None = None) -> None:
        self._handler = handler
        self._place = place or host_name()  # for error messages
        self._running: dict[int, Thread] = {}  # by channel
        self._failed: set[int] = set()

    def start_call(self, channel: Channel, name: str, arguments: Json) -> None:
        running = {number: call for number, call in self._running.items() if call.is_alive()}
        running[channel.number] = threads.in_background(self._answer, channel, name, arguments)
        self._running = running

    def wait(self, timeout_s: float | None = None) -> None:
        """Wait for the calls that are still running."""
        began = time.monotonic()
        for call in self._running.values():
            call.join(timeout_s and max(began + timeout_s - time.monotonic(), 0))

    def _answer(self, channel: Channel, name: str, arguments: Json) -> None:
        try:
            if earlier := arguments.pop("after_call", None):
                self._await_success(earlier)
            channel.end(self._handler(channel, name, arguments))
        except Exception as error:
            self._failed.add(channel.number)
            channel.abort(from_host_failure(error, self._place))
        finally:
            channel.close()

    def _await_success(self, number: int) -> None:
        if call := self._running.get(number):
            call.join()
        if number in self._failed:
            raise FerryError("the call before this one has failed")


def serve_stdio(handler: Handler) -> None:
    """Answer calls on stdin and stdout until the caller goes away."""
    connection, dispatcher = Connection(1), Dispatcher(handler)
    threads.in_background(_send_heartbeats, connection)
    with open(0, "rb", closefd=False) as requests:
        connection.read_until_closed(requests, dispatcher.start_call)
    connection.fail(LinkLost("the client is gone"))
    dispatcher.wait(_WIND_DOWN_S)


def _send_heartbeats(connection: Connection) -> None:
    """Send empty frames, so that the caller can tell a quiet link from a dead one."""
    while True:
        time.sleep(duration_s("link-heartbeat", 5))
        connection.write(CREDIT, 0, b"")
