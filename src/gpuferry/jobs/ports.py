"""Forwards a job's ports over the link, to this machine's loopback, for this user alone."""

import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from gpuferry.backends.base import Backend
from gpuferry.core.model.facts import network_identity
from gpuferry.core.rpc import relay
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.threads import in_background
from gpuferry.jobs.reporter import Reporter
from gpuferry.runtime.services import tcp_table


@contextmanager
def forwarded(
    backend: Backend, job_id: str, ports: Sequence[Sequence[int]], reporter: Reporter
) -> Iterator[None]:
    network = network_identity()
    same_network = network is not None and network == backend.facts().network
    with ExitStack() as listeners:
        for here, there in ports:
            if same_network and here == there:
                reporter.say(f"port {there} of the job is at http://localhost:{here}")
                continue
            dial = partial(backend.agent.open_port, job_id, there)
            listener = listeners.enter_context(listen(dial, here))
            address = f"port {there} of the job is at http://localhost:{listener.getsockname()[1]}"
            if listener.getsockname()[1] == here:
                reporter.say(address)
            else:
                reporter.warn(f"port {here} is taken here, so {address}")
        yield


def listen(dial: Callable[[], Channel], port: int) -> socket.socket:
    """Listen on `port`, or on another if it is taken, and relay until the socket is closed."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    in_background(_accept, listener, dial)
    return listener


def _accept(listener: socket.socket, dial: Callable[[], Channel]) -> None:
    with suppress(OSError):
        while True:
            in_background(_relay, listener.accept()[0], dial)


def _relay(peer: socket.socket, dial: Callable[[], Channel]) -> None:
    with peer, suppress(FerryError, OSError):
        # Only Linux lists the owners of sockets.
        if sys.platform != "linux" or tcp_table.is_from_this_user(peer):
            with dial() as channel:
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                relay.join(channel, peer)
                channel.result()
