"""Spreads one call's frames over further byte streams, called lanes.

An ssh session has at most 2 MB under way, which limits its speed over any distance. Sessions on one
connection each have that much, and need no further login. A frame on a lane carries its place in
the call, so the callers see one ordered stream, and the connection stays free for other calls.
"""

from __future__ import annotations

import os
from queue import SimpleQueue
from typing import IO

from gpuferry.core.rpc.protocol import Channel, Frame, read_frames, write_frame
from gpuferry.core.system import threads
from gpuferry.core.system.errors import LaneLost


class Lanes:
    """The lanes of one call, at either end. The caller closes them once it has the result."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._outbox: SimpleQueue[Frame | None] = SimpleQueue()  # bounded by the call's credit

    def carry(self, source: IO[bytes], output: int) -> None:
        """Use these streams as a lane, until the other end closes them."""
        threads.in_background(self._write, os.dup(output))
        self._channel.divert(self._outbox.put)
        try:
            for frame in read_frames(source):
                self._channel.deliver_in_order(frame)
        finally:
            self._outbox.put(None)
            self._abort_call()

    def _write(self, output: int) -> None:
        try:
            for frame in iter(self._outbox.get, None):
                write_frame(output, frame)
        except OSError:
            self._abort_call()
        finally:
            os.close(output)

    def _abort_call(self) -> None:
        """End a call that is still going, since frames may have been lost with the lane."""
        if self._channel.is_open:
            self._channel.abort(LaneLost("one of a transfer's ssh sessions has ended"))
