"""Sends a host whatever it asks for during one call, and shows the progress."""

from collections.abc import Sequence
from contextlib import ExitStack

from gpuferry.core.rpc import supply
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.rpc.supply import Advance, Supplier
from gpuferry.core.system.quantities import format_size
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.link import WORTH_LANES_BYTES, Link


def upload(
    link: Link, channel: Channel, supplier: Supplier, unasked: Sequence[str], reporter: Reporter
) -> None:
    """Send the `unasked` blobs, and then answer the host's requests until the call ends."""
    supply.send_unasked(channel, supplier, unasked)
    advance: Advance = lambda _: None  # noqa: E731
    has_lanes = has_waited = False
    with ExitStack() as lanes, ExitStack() as progress:
        for message in channel.messages():
            if message.get("is_waiting") and not has_waited:
                has_waited = True
                reporter.say("waiting for files that another launch is sending")
            if "coming" in message:
                if message["had"]:
                    reporter.say(
                        f"going on with an earlier upload, {format_size(message['had'])} in"
                    )
                if message["coming"] >= WORTH_LANES_BYTES and not has_lanes:
                    has_lanes = True
                    lanes.enter_context(link.widened(channel))
                verb = "sending the changes to" if message["is_delta"] else "sending"
                progress.close()
                advance = progress.enter_context(reporter.progress(verb, message["coming"]))
            supply.answer(channel, supplier, message, advance)
