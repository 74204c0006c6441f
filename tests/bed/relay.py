"""A TCP relay that can delay, stall and cut a link, since not every kernel has netem."""

import ctypes
import math
import queue
import socket
import threading
import time
from contextlib import contextmanager, suppress

from tests.bed.waiting import eventually


class Relay:
    def __init__(self, port, round_trip_s=0.0, network=None):
        """`network` is the file of the namespace in which `port` is."""
        self._network = network
        self.round_trip_s = round_trip_s
        self._thawing = threading.Condition()
        self._stall_at = math.inf
        self.sent = self.received = 0  # bytes, as the client sees them
        self._target = port
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        _start(self._accept)

    @contextmanager
    def stalling_after(self, more_bytes):
        """Yields a function that waits for the stall. The link flows again after the block."""
        self._stall_at = self.sent + self.received + more_bytes
        yield lambda: eventually(self._is_stalled)
        self.thaw()

    def freeze(self):
        self._stall_at = 0

    def thaw(self):
        with self._thawing:
            self._stall_at = math.inf
            self._thawing.notify_all()

    def cut(self):
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _is_stalled(self):
        return self.sent + self.received >= self._stall_at

    def _accept(self):
        if self._network:
            with open(self._network) as namespace:  # for this thread alone
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                try:
                    server = socket.create_connection(("127.0.0.1", self._target))
                except ConnectionError:
                    client.close()
                    continue
                for source, sink, counter in (client, server, "sent"), (server, client, "received"):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    in_flight = queue.SimpleQueue()
                    _start(self._read, source, in_flight, counter)
                    _start(self._write, sink, in_flight)
                self._sockets += [client, server]  # last, since `cut` may close them at once

    def _read(self, source, in_flight, counter):
        with suppress(OSError):
            while data := source.recv(256 * 1024):
                with self._thawing:
                    self._thawing.wait_for(lambda: not self._is_stalled())
                setattr(self, counter, getattr(self, counter) + len(data))
                in_flight.put((time.monotonic() + self.round_trip_s / 2, data))
        in_flight.put((0, b""))

    def _write(self, sink, in_flight):
        with suppress(OSError):
            for due, data in iter(in_flight.get, (0, b"")):
                if (early_s := due - time.monotonic()) > 0:
                    time.sleep(early_s)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def _start(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()
