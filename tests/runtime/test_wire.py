"""The wire, over connections that break wherever they like."""

import random
import socket
import threading

import pytest

from gpuferry.runtime.services.listening import in_background
from gpuferry.runtime.services.wire import Wire, WireDead


class Brittle:
    def __init__(self, connection, lasts_bytes):
        self._connection, self._left = connection, lasts_bytes
        self.recv, self.shutdown = connection.recv, connection.shutdown

    def sendall(self, data):
        self._connection.sendall(data[: self._left])
        self._left -= len(data)
        if self._left <= 0:
            self.shutdown(socket.SHUT_RDWR)
            raise BrokenPipeError


@pytest.mark.parametrize("seed", range(3))
def test_messages_arrive_once_and_in_order_through_any_breaks(seed):
    chance, ends, breaks = random.Random(seed), [Wire(30, 600_000), Wire(30, 600_000)], []
    messages = [chance.randbytes(chance.choice([0, 1, 500, 700_000])) for _ in range(60)]

    def keep_connecting():
        while not ends[0].is_dead:
            one, other = socket.socketpair()
            with one, other:
                far = in_background(ends[1].carry, Brittle(other, chance.randrange(2_000_000)))
                ends[0].carry(Brittle(one, chance.randrange(2_000_000)))
                far.join()
            breaks.append(1)

    connector = in_background(keep_connecting)
    in_background(lambda: [ends[1].send(ends[1].receive()) for _ in messages])
    in_background(lambda: list(map(ends[0].send, messages)))
    assert [ends[0].receive() for _ in messages] == messages
    assert len(breaks) > 3
    ends[0].close()
    connector.join()


def test_silence_ends_it_for_a_reader_and_for_a_blocked_writer():
    wire = Wire(0.2, window_bytes=1)
    wire.send(b"fills the window")
    for action in (lambda: wire.send(b"more"), wire.receive):
        with pytest.raises(WireDead):
            action()


def test_a_sender_waits_for_a_slow_reader():
    (one, other), ends, sent = socket.socketpair(), [Wire(30, 100_000), Wire(30)], threading.Event()
    with one, other:
        carriers = [in_background(ends[0].carry, one), in_background(ends[1].carry, other)]
        in_background(lambda: (ends[0].send(bytes(1_000_000)), sent.set()))
        assert not sent.wait(0.2)
        assert len(ends[1].receive()) == 1_000_000 and sent.wait(30)
        ends[0].close()
        for carrier in carriers:
            carrier.join()
