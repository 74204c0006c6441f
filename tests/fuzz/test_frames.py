"""The protocol between a client and an agent."""

import io
import json
import tempfile
import zlib
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpuferry.core.rpc import protocol
from gpuferry.core.rpc.protocol import (
    BYTES,
    CREDIT,
    DEFLATED,
    END,
    ERROR,
    MESSAGE,
    OPEN,
    Connection,
)
from gpuferry.core.system.errors import FerryError, LinkLost
from gpuferry.core.system.files import CHUNK_BYTES
from tests.fuzz import damage

CALL = {"operation": "logs", "arguments": {"job": "abc"}}
REPORT = {"kind": "NoSuchJob", "message": "no such job", "hint": "ferry ls"}


def frame(kind, payload):
    payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    return protocol.HEADER.pack(kind, 1, len(payload)) + payload


def heard_by_a_caller(stream):
    with tempfile.TemporaryFile() as output:
        connection = Connection(output.fileno())
        channel = connection.open("anything")
        connection.read_until_closed(io.BytesIO(stream))
        connection.fail(LinkLost("the stream has ended"))
        return list(channel), channel.result()


def heard_by_a_callee(stream):
    calls = []
    with tempfile.TemporaryFile() as output:
        connection = Connection(output.fileno())
        connection.read_until_closed(io.BytesIO(stream), lambda *call: calls.append(call))
        connection.fail(LinkLost("the stream has ended"))
        return [(name, arguments, list(channel)) for channel, name, arguments in calls]


DEFLATED_LOG = zlib.compress(b"step 1\n" * 100)
BODY = frame(MESSAGE, {"end": 1}) + frame(BYTES, b"x") + frame(DEFLATED, DEFLATED_LOG)
frames = st.one_of(
    st.builds(frame, st.just(OPEN), damage.records(CALL)),
    st.builds(frame, st.just(ERROR), damage.records(REPORT)),
    st.builds(frame, st.just(DEFLATED), damage.binaries(DEFLATED_LOG)),
    st.builds(frame, st.integers(OPEN, CREDIT), damage.json_values | st.binary()),
)
streams = st.lists(frames, max_size=4).map(b"".join) | damage.binaries(
    BODY + frame(CREDIT, b"\1") + frame(END, [1]), BODY + frame(ERROR, REPORT)
)


@given(streams)
@example(frame(END, b"[" * 100_000))
@example(frame(MESSAGE, b"[" * 100_000))
@example(frame(MESSAGE, [1]))
@example(frame(ERROR, {**REPORT, "hint": 1}))
def test_a_caller_gets_messages_and_bytes_or_an_error(stream):
    try:
        items, _ = heard_by_a_caller(stream + frame(END, None))
    except FerryError as error:
        assert isinstance(str(error), str)
    else:
        assert all(isinstance(item, dict | bytes) for item in items)


@given(st.sampled_from([b"", frame(OPEN, CALL)]), streams)
@example(frame(OPEN, CALL), frame(OPEN, CALL))
@example(b"", frame(OPEN, {**CALL, "arguments": 1}))
def test_a_callee_gets_only_whole_calls(opening, stream):
    with suppress(FerryError):
        for name, arguments, _ in heard_by_a_callee(opening + stream + frame(END, None)):
            assert isinstance(name, str) and isinstance(arguments, dict)


@pytest.mark.parametrize(
    "deflated", [DEFLATED_LOG[:-6], zlib.compress(bytes(CHUNK_BYTES + 1))], ids=["cut", "too long"]
)
def test_part_of_a_chunk_never_passes_for_all_of_it(deflated):
    with pytest.raises(FerryError, match="garbled"):
        heard_by_a_caller(frame(DEFLATED, deflated) + frame(END, None))


messages = st.dictionaries(st.text(max_size=4), st.none() | st.integers() | st.text(max_size=4))
chunks = st.builds(bytes.__mul__, st.binary(min_size=1, max_size=8), st.integers(1, 2000))


@given(st.text(), st.lists(messages | chunks, max_size=4))
@example("whole chunk", [bytes(CHUNK_BYTES)])
def test_what_is_sent_arrives(name, items):
    with tempfile.TemporaryFile() as output:
        channel = Connection(output.fileno()).open(name, job="abc")
        for item in items:
            (channel.send_bytes if isinstance(item, bytes) else channel.send)(item)
        channel.end()
        output.seek(0)
        assert heard_by_a_callee(output.read()) == [(name, {"job": "abc"}, items)]
