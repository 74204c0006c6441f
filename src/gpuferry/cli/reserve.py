"""`ferry reserve`"""

from pathlib import Path
from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import booked, parameters
from gpuferry.cli.output import print_json, voice
from gpuferry.core.system.records import Json
from gpuferry.jobs import connections, reserving
from gpuferry.plan import spec
from gpuferry.plan.config import UserConfig
from gpuferry.plan.options import merge


@click.command()
@click.option("--for", "length", metavar="DURATION", required=True, help="Such as 4h.")
@click.option("--at", metavar="TIME", help="14:00, 'tomorrow 9:00' or ISO. [default: now]")
@click.option("--note", metavar="TEXT", default="", help="For your colleagues.")
@parameters.run_options(
    "on",
    "gpu-ids",
    "gpus",
    "gpu-memory",
    "quiet",
    "verbose",
    gpus="Book any N. [default: 1]",
    gpu_ids="Book exactly these GPUs.",
)
@parameters.json_option
def reserve(length: str, at: str | None, note: str, as_json: bool, **given: Any) -> None:
    """Book GPUs on a shared host, now or ahead.

    Your jobs take them first, and other people's ferry jobs stay off. On a pool, the first host
    with room is booked.
    """
    options = merge(spec.read_typed(parameters.typed(given), Path.cwd()))
    wish = reserving.Wish.read(options, at, length, note)
    pool = UserConfig().members(spec.chosen_target(options.on))
    requests, refusals = (
        connections.answered(connections.query_all(pool, wish.request_on), voice.warn),
        {},
    )
    for target in (target for target in pool if target.address in requests):
        with backends.connect(target) as backend:
            answer = wish.submit(backend, requests[target.address])
        if "made" in answer:
            _confirm({"host": target.address, **answer["made"]}, as_json)
            return
        refusals[target.address] = answer
    raise reserving.refusal(refusals)


def _confirm(reservation: Json, as_json: bool) -> None:
    voice.say(
        f"reserved {reserving.describe(reservation)}; ferry release {reservation['id']} ends it"
    )
    voice.say("a reservation binds only those who use ferry; to work on it by hand:")
    devices = ",".join(gpu["uuid"] for gpu in reservation["gpus"])
    if as_json:
        print_json({**booked.as_json(reservation), "cuda_visible_devices": devices})
    else:
        print(f"export CUDA_VISIBLE_DEVICES={devices}")
    booked.warn_of_those_in_the_way(reservation)
