"""Forwarding a job's ports over the link, to this machine's loopback only."""

import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from gpuferry.agent import tunnel
from gpuferry.agent.errors import FerryError
from gpuferry.agent.facts import network_identity
from gpuferry.backends.base import Backend
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.link import Link


@contextmanager
def forwarded(
    backend: Backend, job_id: str, ports: Sequence[Sequence[int]], reporter: Reporter
) -> Iterator[None]:
    same_network = backend.facts().network == network_identity() is not None
    with ExitStack() as listeners:
        for here, there in ports:
            if same_network and here == there:
                reporter.say(f"port {there} of the job is at http://localhost:{here}")
                continue
            listener = listeners.enter_context(_listen(here))
            threading.Thread(
                target=_accept, args=(listener, backend.storage, job_id, there), daemon=True
            ).start()
            address = f"port {there} of the job is at http://localhost:{listener.getsockname()[1]}"
            if listener.getsockname()[1] == here:
                reporter.say(address)
            else:
                reporter.warn(f"port {here} is taken here, so {address}")
        yield


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))


def _accept(listener: socket.socket, link: Link, job_id: str, port: int) -> None:
    with suppress(OSError):
        while True:
            peer = listener.accept()[0]
            threading.Thread(target=_relay, args=(peer, link, job_id, port), daemon=True).start()


def _relay(peer: socket.socket, link: Link, job_id: str, port: int) -> None:
    with peer, suppress(FerryError), link.open("connect", job=job_id, port=port) as channel:
        tunnel.join(channel, peer)
        channel.result()
