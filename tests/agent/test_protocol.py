"""Channels over one stream."""

import random
import socket
import threading
from contextlib import nullcontext

import pytest

from gpuferry.core.rpc.dispatch import Dispatcher
from gpuferry.core.rpc.protocol import WINDOW_BYTES, Connection
from gpuferry.core.system.errors import FerryError, LinkLost


def in_thread(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


@pytest.fixture
def connect():
    """Joins a client to a server that answers each call with `handler`."""
    ends = socket.socketpair()

    def join(handler):
        client, server = (Connection(end.fileno()) for end in ends)
        in_thread(client.read_until_closed, ends[0].makefile("rb"))
        in_thread(
            server.read_until_closed,
            ends[1].makefile("rb"),
            lambda channel, name, _: in_thread(handler, channel, name),
        )
        return client

    yield join
    for end in ends:
        end.shutdown(socket.SHUT_RDWR)


def test_a_stalled_upload_holds_up_no_other_call_and_fills_no_memory(connect):
    go_on, sent = threading.Event(), []
    noise = random.Random(0).randbytes(WINDOW_BYTES * 3 // 4)

    def handler(channel, name):
        if name == "upload":
            go_on.wait()
        channel.end(sum(map(len, channel)))

    def send():
        for _ in range(4):
            upload.send_bytes(noise)
            sent.append(len(noise))
        upload.end()

    client = connect(handler)
    upload = client.open("upload")
    in_thread(send).join(0.5)
    other = client.open("interrupt")
    other.end()
    assert other.result() == 0
    assert sum(sent) <= WINDOW_BYTES
    go_on.set()
    assert upload.result() == 4 * len(noise)


def test_an_error_keeps_its_hint(connect):
    client = connect(lambda channel, _: channel.abort(FerryError("no", "this")))
    with pytest.raises(FerryError, match="no") as caught:
        client.open("anything").result()
    assert caught.value.hint == "this"


def test_a_failed_connection_fails_present_and_future_calls(connect):
    client = connect(lambda *_: None)
    waiting = client.open("first")
    client.fail(LinkLost("gone"))
    for channel in (waiting, client.open("second")):
        with pytest.raises(LinkLost):
            channel.result()


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_call_can_wait_for_an_earlier_one_to_succeed(succeeds):
    ends, go_on, ran = socket.socketpair(), threading.Event(), []

    def handler(channel, name, arguments):
        if name == "first" and go_on.wait() and not succeeds:
            raise FerryError("refused")
        ran.append(name)

    client, server = (Connection(end.fileno()) for end in ends)
    in_thread(client.read_until_closed, ends[0].makefile("rb"))
    in_thread(server.read_until_closed, ends[1].makefile("rb"), Dispatcher(handler).start_call)
    second = client.open("second", after_call=client.open("first").number)
    client.open("other").result()
    go_on.set()
    with nullcontext() if succeeds else pytest.raises(FerryError, match="call before this one"):
        second.result()
    assert ran == (["other", "first", "second"] if succeeds else ["other"])
    for end in ends:
        end.shutdown(socket.SHUT_RDWR)
