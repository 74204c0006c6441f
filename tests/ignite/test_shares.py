import json
import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuferry import runtime
from gpuferry.agent.distributed.data.ignite import look
from gpuferry.core.model import ignite
from gpuferry.core.model.ignite import Cache, Census, View
from gpuferry.core.system.errors import FerryError
from gpuferry.runtime.library.gpuferry.ignite import _fits
from tests.bed import needs

CACHE = Cache("rows", 10800)


def view(node, topology=(2, 1)):
    addresses = {"y": ["127.0.0.1:10800", "10.0.0.2:10800"]}
    return View(node, {}, topology, {"x": [0, 2], "y": [1]}, addresses, 3)


def test_a_node_gets_one_worker_and_a_host_without_partitions_none():
    views = [("a", None), ("b", view("y")), ("c", view("client")), ("d", view("x"))]
    assert ignite.readers(CACHE, [*views, ("d again", view("x"))]) == [1, 3]


def test_a_node_outside_is_named_by_an_address_that_tells_which():
    with pytest.raises(FerryError, match=r"1 partition \(1\) on 10.0.0.2:10800\n"):
        ignite.readers(CACHE, [("a", view("x"))])


def test_nothing_is_planned_from_two_topologies():
    with pytest.raises(ignite.Disagreement):
        ignite.readers(CACHE, [("a", view("x")), ("b", view("y", (2, 0)))])


def test_fewer_rows_are_a_loss_only_if_the_nodes_have_changed():
    before = Census(["x", "y"], 2, 10)
    ignite.require_whole(CACHE, before, Census(["x", "y"], 2, 9))
    ignite.require_whole(CACHE, before, Census(["x"], 3, 10))
    for now in (Census(["v", "w"], 2, 9), Census(["x", "y"], 4, 9)):
        with pytest.raises(FerryError, match="9 of its 10 rows"):
            ignite.require_whole(CACHE, before, now)


def test_a_row_fits_only_types_that_keep_its_values():
    assert _fits((1, {"x": [1], "y": 2}), (0, {"x": [0.5], "y": 0.5})) and _fits([], ["a"])
    for value, like in ((0.5, 1), ([0.5], [1]), ((1, {"y": 0.5}), (0, {"y": 1})), (2, True)):
        assert not _fits(value, like)


@pytest.mark.parametrize("reply", [b"", b"HTTP/1.1 400 Bad Request\r\n", b"\x02\0\0\0\x01\x0c"])
def test_another_program_on_the_port_is_said_to_be_that(reply):
    def answer():
        with server.accept()[0] as line:
            line.recv(1024)
            line.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer).start()
        with pytest.raises(FerryError, match="does not answer as Ignite does"):
            look(Cache("rows", server.getsockname()[1]), {})


@pytest.fixture
def strangers_port():
    """A port on which another user listens, and a way to read what the next client sent to it."""
    needs.root()

    def heard():
        with server.accept()[0] as line:
            return line.recv(1024)

    with socket.create_server(("127.0.0.1", 0)) as server:
        os.fchown(server.fileno(), 60001, 60001)
        yield server.getsockname()[1], heard


LOGIN = {"IGNITE_USER": "me", "IGNITE_PASSWORD": "sesame"}


def test_the_password_goes_only_to_a_user_who_is_trusted(strangers_port):
    port, heard = strangers_port
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(heard)
        with pytest.raises(FerryError, match="IGNITE_OWNER=60001"):
            look(Cache("rows", port), LOGIN)
        assert first.result() == b""
        second = pool.submit(heard)
        with pytest.raises(FerryError, match="does not answer as Ignite does"):
            look(Cache("rows", port), {**LOGIN, "IGNITE_OWNER": "60001"})
        assert b"sesame" in second.result()


@pytest.mark.heavy
@pytest.mark.parametrize("planned_owner", [60002, 60001])
def test_a_worker_sends_no_password_to_a_user_who_took_the_port(strangers_port, planned_owner):
    port, heard = strangers_port
    source = {"address": "127.0.0.1", "port": port, "tls_files": {}, "owners": [planned_owner]}
    library = Path(runtime.__file__).with_name("library")
    env = {**LOGIN, "FERRY_IGNITE": json.dumps(source), "PYTHONPATH": library}
    script = "import gpuferry.ignite; gpuferry.ignite._cache().__enter__()"
    command = [needs.framework("tensorflow"), "-c", script]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as worker:
        is_trusted = planned_owner == 60001
        assert (b"sesame" in heard()) == is_trusted
        assert ("has taken Ignite's port" in worker.stderr.read()) != is_trusted


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--shards=ignite:", "names no cache"),
        ("--shards=ignite:rows --ps=1", "mirrored workers"),
        ("--shards=ignite:rows:70000", "not a port"),
        ("--shards=ignite:rows --env=IGNITE_PASSWORD=x", "--secret IGNITE_PASSWORD"),
        ("--shards=ignite:rows --env=IGNITE_USER=me", "without IGNITE_PASSWORD"),
        ("--shards=ignite:rows --env=IGNITE_CERT_FILE=me.pem", "without IGNITE_CA_FILE"),
    ],
)
def test_what_could_not_connect_is_refused(lab, options, words):
    assert words in lab.ferry("run", *options.split(), "--", "true", status=2).stderr
