"""Gates on this machine's loopback, and the store that Horovod's Gloo ranks use behind one."""

import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from gpuferry.core.system.this_agent import RUNTIME_FOLDER
from gpuferry.runtime.services import gates
from gpuferry.runtime.services.gates import Connection


@pytest.fixture
def port():
    with gates.build() as gate, gates.listen(number := gate.getsockname()[1]):
        yield number


def gets_through(port, source, admitted, destination="127.0.0.1"):
    """`admitted` makes the list of connections from the one that is about to be tried."""
    with socket.socket(socket.AF_INET6 if ":" in source else socket.AF_INET) as client:
        client.bind((source, 0))
        gates.admit(port, admitted(Connection(source, destination, client.getsockname()[1], port)))
        client.settimeout(0.1)  # loopback answers within the call, or not at all
        return client.connect_ex((destination, port)) == 0


@pytest.mark.parametrize(
    "change", [{"source": "127.0.0.3"}, {"destination": "127.0.0.3"}, {"source_port": 1}]
)
def test_a_connection_is_admitted_only_if_all_its_values_match(port, change):
    assert not gets_through(port, "127.0.0.2", lambda own: [own._replace(**change)])
    assert gets_through(port, "127.0.0.2", lambda own: [own._replace(**change), own])
    assert not gets_through(port, "127.0.0.2", lambda _: [])


def test_many_hosts_and_both_families_fit_one_program(port):
    others = [Connection(f"10.0.0.{n % 30}", "10.0.1.1", 1000 + n, port) for n in range(97)]
    others.append(Connection("::1", "::1", 1, port))
    assert gets_through(port, "127.0.0.1", lambda own: [*others, own])
    assert not gets_through(port, "127.0.0.1", lambda _: others)


def test_the_highest_ttl_gets_no_further_than_the_gate():
    with (
        gates.build() as gate,
        gates.listen(port := gate.getsockname()[1]) as server,
        socket.socket() as client,
    ):
        client.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, 255)
        client.connect(("127.0.0.1", port))
        assert select.select([gate, server], [], [], 5)[0] == [gate]


def test_a_kernel_that_ignores_the_program_is_found_out(monkeypatch):
    gates.prove_possible()
    monkeypatch.setattr(gates, "_steer", lambda *_: None)
    with pytest.raises(gates.Exposed):
        gates.prove_possible()


def test_a_gate_is_never_built_behind_a_server():
    with gates.listen(0) as server, pytest.raises(OSError, match="in use"):
        gates.build(server.getsockname()[1])


def test_of_two_gates_built_at_once_one_stands(monkeypatch):
    in_step, listeners_on = threading.Barrier(2), gates.listeners_on

    def once_both_have_looked(port):
        with suppress(threading.BrokenBarrierError):
            in_step.wait()
        found = listeners_on(port)
        with suppress(threading.BrokenBarrierError):
            in_step.wait()
        if len(found) == 2:
            in_step.abort()
        return found

    monkeypatch.setattr(gates, "listeners_on", once_both_have_looked)
    with gates.bind(0) as held, ThreadPoolExecutor() as pool:
        builds = [pool.submit(gates.build, held.getsockname()[1]) for _ in range(2)]
        [gate] = [build.result() for build in builds if not build.exception()]
        gate.close()


def test_a_failed_gate_leaves_the_ports_admissions_alone(port):
    with socket.socket() as client:
        client.bind(("127.0.0.1", 0))
        gates.admit(port, [Connection("127.0.0.1", "127.0.0.1", client.getsockname()[1], port)])
        with pytest.raises(OSError, match="in use"):
            gates.build(port)
        client.settimeout(0.1)
        assert client.connect_ex(("127.0.0.1", port)) == 0


def test_a_held_port_refuses_a_server_that_would_not_share_it():
    with gates.bind(0, is_exclusive=True) as held:
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", held.getsockname()[1]))
        gates.build(held.getsockname()[1]).close()


def test_the_gloo_stores_of_two_workers_share_their_values(monkeypatch):
    monkeypatch.syspath_prepend(f"{RUNTIME_FOLDER}/library")
    import _ferry_gloo
    import _ferry_pmi

    def ask(store, method, value=None):
        link = "http://{}:{}/global/0".format(*store.server_address)
        with build_opener(ProxyHandler({})).open(Request(link, value, method=method)) as answer:
            return answer.read()

    with ExitStack() as stack:

        def serving(server):
            threading.Thread(target=stack.enter_context(server).serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return server

        pmi = _ferry_pmi.Server(("127.0.0.1", 0), 2, 1)
        pmi.server_bind(), pmi.server_activate()
        lines = [socket.create_connection(serving(pmi).server_address)]
        lines.append(socket.create_connection(pmi.server_address))
        first, second = (serving(_ferry_gloo.Store(stack.enter_context(line))) for line in lines)
        with pytest.raises(HTTPError, match="404"):
            ask(second, "GET")
        ask(first, "PUT", b"an address\n\0=")
        assert ask(second, "GET") == b"an address\n\0="
