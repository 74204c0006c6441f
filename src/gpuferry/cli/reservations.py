"""`ferry reservations`"""

import click

from gpuferry.cli import booked, parameters
from gpuferry.cli.output import print_json, print_table, voice
from gpuferry.jobs import reserving
from gpuferry.plan.config import UserConfig
from gpuferry.plan.spec import chosen_target
from gpuferry.plan.times import format_moment


@click.command()
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def reservations(on: str | None, as_json: bool, **_: bool) -> None:
    """List everyone's reservations, and who is in the way of yours."""
    target = chosen_target(on)
    found = booked.on_hosts(UserConfig().members(target))
    if as_json:
        print_json(list(map(booked.as_json, found)))
    elif not found:
        voice.say(f"nothing is reserved on {target.name}")
    else:
        rows = [["ID", "HOST", "GPUS", "USER", "FROM", "UNTIL", "NOTE"]]
        for each in found:
            window = (format_moment(each[key]) for key in ("from", "until"))
            rows.append(
                [
                    each["id"],
                    each["host"],
                    reserving.gpu_ids(each),
                    each["user"],
                    *window,
                    each["note"],
                ]
            )
        print_table(rows)
    for each in found:
        booked.warn_of_those_in_the_way(each)
