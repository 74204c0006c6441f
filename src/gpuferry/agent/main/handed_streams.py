"""Takes over the standard streams of another ssh session, which `boot.hand_over` sends."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
from contextlib import ExitStack, suppress

from gpuferry.core.rpc.lanes import Lanes
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, processes, threads

_STREAMS = struct.Struct("3i")
_F_SETPIPE_SZ = 1031  # `fcntl` has this constant only from Python 3.10 on
_PIPE_BYTES = 1024 * 1024


def receive_streams(boot: socket.socket) -> tuple[int, ...]:
    room = socket.CMSG_LEN(_STREAMS.size)
    [(_, _, streams)] = boot.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)[1]
    boot.send(b".")
    return _STREAMS.unpack(streams)


def accept_lanes(call: Channel, name: str) -> None:
    """Make each session that is handed to the socket `name` a lane, while the call runs."""
    lanes = Lanes(call)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        listener.settimeout(0.5)
        while call.is_open:
            with suppress(socket.timeout):
                threads.in_background(_serve_lane, listener.accept()[0], lanes, name)


def _serve_lane(boot: socket.socket, lanes: Lanes, name: str) -> None:
    with suppress(OSError, ValueError), boot, ExitStack() as closing:
        if not processes.is_same_user(boot):
            return
        source, output, _ = streams = receive_streams(boot)
        for stream in streams:
            closing.callback(os.close, stream)
            # This fails for a socket, or once the user's limit on pipe space is reached.
            with suppress(OSError):
                fcntl.fcntl(stream, _F_SETPIPE_SZ, _PIPE_BYTES)
        # This marker separates whatever the login printed from the frames.
        files.write_all(output, f"\n{name}\n".encode())
        with open(source, "rb", closefd=False) as frames:
            lanes.carry(frames, output)
