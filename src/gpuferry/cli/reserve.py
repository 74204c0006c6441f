"""`ferry reserve`"""

from pathlib import Path
from typing import Any, NamedTuple

import click

from gpuferry import backends
from gpuferry.agent import records
from gpuferry.agent.errors import FerryError, UsageError
from gpuferry.agent.gpus.model import GpuRequest
from gpuferry.agent.records import Json
from gpuferry.backends.base import Backend
from gpuferry.cli import booked, parameters
from gpuferry.cli.output import print_json, voice
from gpuferry.jobs import orders, survey
from gpuferry.plan import gpus, spec
from gpuferry.plan.config import Target, UserConfig
from gpuferry.plan.moments import as_typed, format_moment, parse_moment
from gpuferry.plan.options import Options, merge
from gpuferry.plan.units import parse_duration


class _Host(NamedTuple):
    request: GpuRequest
    now: float


@click.command()
@click.option("--for", "length", metavar="DURATION", required=True, help="Such as 4h.")
@click.option("--at", metavar="TIME", help="14:00, 'tomorrow 9:00' or ISO. [default: now]")
@click.option("--note", metavar="TEXT", default="", help="For your colleagues.")
@parameters.run_options("on", "gpu-ids", "gpus", "gpu-memory", "quiet", "verbose")
@parameters.json_option
def reserve(length: str, at: str | None, note: str, as_json: bool, **given: Any) -> None:
    """Book GPUs on a shared host, now or ahead.

    Your jobs take them first, and other people's ferry jobs stay off. On a pool, the first host
    with room is booked.
    """
    length_s = parse_duration(length, likely_units=("minutes", "hours"))
    options = merge(spec.read_typed(parameters.typed(given), Path.cwd()))
    spec.check_gpus(options)
    if not length_s or options.gpus == (None, 0):
        raise UsageError("that would reserve nothing")
    pool = UserConfig().members(spec.chosen_target(options.on))
    answers = survey.survey(pool, lambda backend, target: _ask(backend, target, options))
    hosts, refusals = survey.answered(answers, voice.warn), {}
    for target in (target for target in pool if target.address in hosts):
        request, now = hosts[target.address]
        wish = {"name": orders.new_id(), "request": records.to_json(request), "note": note}
        with backends.connect(target) as backend:
            start = parse_moment(at, now) if at else None
            answer = backend.storage.call("reserve", start=start, length_s=length_s, **wish)
        if "made" in answer:
            _confirm({"host": target.address, **answer["made"]}, as_json)
            return
        refusals[target.address] = answer
    raise _refusal(refusals)


def _ask(backend: Backend, target: Target, options: Options) -> _Host:
    backend.reservations()  # which a scheduler refuses
    options = options if options.gpus or options.gpu_ids else options._replace(gpus=(None, 1))
    return _Host(gpus.choose(options, target, backend.facts()), backend.storage.call("now"))


def _confirm(reservation: Json, as_json: bool) -> None:
    voice.say(f"reserved {booked.describe(reservation)}; ferry release {reservation['id']} ends it")
    voice.say("a reservation binds only those who use ferry; to work on it by hand:")
    devices = ",".join(gpu["uuid"] for gpu in reservation["gpus"])
    if as_json:
        print_json({**booked.as_json(reservation), "cuda_visible_devices": devices})
    else:
        print(f"export CUDA_VISIBLE_DEVICES={devices}")
    booked.warn_of_those_in_the_way(reservation)


def _refusal(refusals: dict[str, Json]) -> FerryError:
    lines = "".join(
        f"\n    {rival['user']} has {booked.describe({**rival, 'host': host})}"
        for host, refusal in refusals.items()
        for rival in refusal["rivals"]
    )
    slots = [(r["next_slot"], host) for host, r in refusals.items() if r["next_slot"]]
    if not slots:
        return FerryError(f"that time is taken:{lines}", "a shorter --for, or other GPUs")
    slot, host = min(slots)
    return FerryError(
        f"that time is taken:{lines}",
        f"--at {as_typed(slot)}; the next free slot is {format_moment(slot)}, on {host}",
    )
