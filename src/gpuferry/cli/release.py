"""`ferry release`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gpuferry import backends
from gpuferry.cli import booked, parameters
from gpuferry.cli.output import print_json, voice
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs import reserving
from gpuferry.plan import spec
from gpuferry.plan.config import UserConfig


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="All of yours.")
@parameters.run_options("on", "gpu-ids", "quiet", "verbose", gpu_ids="Those for these GPUs.")
@parameters.json_option
def release(ids: tuple[str, ...], everything: bool, as_json: bool, **given: Any) -> None:
    """Give up reservations: by id, by --gpu-ids, or your only one. Running jobs go on."""
    gpu_ids = spec.read_typed(parameters.typed(given), Path.cwd()).get("gpu_ids")
    target = spec.chosen_target(given["on"])
    pool = {member.address: member for member in UserConfig().members(target)}
    found = booked.on_hosts(list(pool.values()))
    chosen = [_named(name, found, target.name) for name in ids] or [r for r in found if r["mine"]]
    if gpu_ids:
        chosen = [each for each in chosen if {gpu["index"] for gpu in each["gpus"]} & set(gpu_ids)]
    if not chosen and not everything:
        raise FerryError(f"you have no such reservation on {target.name}", "ferry reservations")
    if len(chosen) > 1 and not (ids or everything):
        lines = "".join(f"\n    {each['id']}: {reserving.describe(each)}" for each in chosen)
        raise UsageError(f"that could be any of:{lines}", "one of these ids, or --all")
    for each in chosen if gpu_ids else ():
        if {gpu["index"] for gpu in each["gpus"]} - set(gpu_ids or ()):
            raise UsageError(
                f"reservation {each['id']} is of {reserving.describe(each)}, "
                "and goes only as a whole",
                f"ferry release {each['id']}, and reserve what you still need",
            )
    for each in chosen:
        with backends.connect(pool[each["host"]]) as backend:
            backend.agent.host.release(each["id"])
        voice.say(f"released {reserving.describe(each)}")
    if as_json:
        print_json(list(map(booked.as_json, chosen)))


def _named(name: str, found: Sequence[Json], where: str) -> Json:
    matches = [each for each in found if name and each["id"].startswith(name)]
    own = [each for each in matches if each["mine"]]
    if len(own) == 1:
        return own[0]
    if matches and not own:
        raise FerryError(f"reservation {name} is {matches[0]['user']}'s", "ask them to release it")
    raise UsageError(
        f"{name} names no single reservation on {where}",
        "ferry reservations; --on HOST for another host; --gpu-ids for a GPU's number",
    )
