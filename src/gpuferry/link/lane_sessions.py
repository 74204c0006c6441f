"""Opens the extra ssh sessions that serve one call as lanes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from gpuferry.core.rpc.lanes import Lanes
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, threads
from gpuferry.link import bundle
from gpuferry.link.process import TransportProcess
from gpuferry.link.transport import Transport

_MOST_LANES = 4


@contextmanager
def lanes_for(channel: Channel, transport: Transport) -> Iterator[None]:
    """Open lanes in the background. The call goes on meanwhile, and does without those that fail.

    The block has to last until the call has ended.
    """
    name, lanes = f"gpuferry-{os.urandom(12).hex()}", Lanes(channel)
    with ExitStack() as held:
        commands = list(filter(None, (transport.lane_command(held) for _ in range(_MOST_LANES))))
        if commands:
            channel.connection.open("accept_lanes", call=channel.number, name=name).close()
        for command in commands:
            with suppress(OSError):
                session = TransportProcess(command)
                held.callback(session.process.terminate)
                threads.in_background(_run, session, lanes, name)
        with channel:  # closed before the lanes, so that their end is not taken for a failure
            yield


def _run(session: TransportProcess, lanes: Lanes, name: str) -> None:
    with suppress(OSError), session.stderr, session.process:
        files.write_all(session.input.fileno(), bundle.boot_code("hand_over", address=f"\0{name}"))
        if f"{name}\n".encode() in session.output:  # `in` reads the output up to that line
            lanes.carry(session.output, session.input.fileno())
