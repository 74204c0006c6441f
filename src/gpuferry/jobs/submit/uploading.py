"""Sends a host whatever it asks for during one call, and shows the progress."""

from collections.abc import Sequence
from contextlib import ExitStack

from gpuferry.core.rpc import supply
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.rpc.supply import Advance, Supplier
from gpuferry.core.system.quantities import format_size
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.link import Link


def upload(
    link: Link, channel: Channel, supplier: Supplier, unasked: Sequence[str], reporter: Reporter
) -> None:
    """Send the `unasked` blobs, and then answer the host's requests until the call ends."""
    supply.send_unasked(channel, supplier, unasked)
    show: Advance  # the progress of what is being sent
    has_waited = False

    def advance(size: int) -> None:
        show(size)
        expect(0)

    with link.with_lanes(channel) as expect, ExitStack() as progress:
        for message in channel.messages():
            if message.get("is_waiting") and not has_waited:
                has_waited = True
                reporter.say("waiting for files that another launch is sending")
            if "coming" in message:
                if had := message["had"]:
                    reporter.say(f"going on with an earlier upload, {format_size(had)} in")
                expect(0 if message["is_delta"] else message["coming"])
                verb = "sending the changes to" if message["is_delta"] else "sending"
                progress.close()
                show = progress.enter_context(reporter.progress(verb, message["coming"]))
            supply.answer(channel, supplier, message, advance)
