"""Handing a call on to the agent that is beside a job."""

from __future__ import annotations

import threading
from typing import Any

from gpuferry.agent.errors import FerryError
from gpuferry.agent.protocol import Channel, Connection


def relay(channel: Channel, onward: Connection, operation: str, **arguments: Any) -> Any:
    """Make the same call there, and pass along what either end sends."""
    with onward.open(operation, **arguments) as inner:

        def pass_in() -> None:
            try:
                _copy(channel, inner)
                inner.end()
            except FerryError as error:
                inner.abort(error)

        threading.Thread(target=pass_in, daemon=True).start()
        _copy(inner, channel)
        return inner.result()


def _copy(source: Channel, sink: Channel) -> None:
    for item in source:
        if isinstance(item, bytes):
            sink.send_bytes(item)
        else:
            sink.send(item)
