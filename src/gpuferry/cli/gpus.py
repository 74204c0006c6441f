"""`ferry gpus`"""

import click

from gpuferry.agent.errors import FerryError
from gpuferry.agent.records import Json
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, voice
from gpuferry.jobs.survey import survey
from gpuferry.plan.config import UserConfig
from gpuferry.plan.spec import chosen_target


@click.command()
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def gpus(on: str | None, as_json: bool, **_: bool) -> int:
    """Show who uses which GPU. --on can name several hosts: gpu4,gpu6."""
    answers = survey(UserConfig().members(chosen_target(on)))
    rows = []
    for host, answer in answers.items():
        if isinstance(answer, FerryError):
            voice.warn(f"{host}: {answer.message}")
        elif not answer:
            voice.say(f"{host} has no NVIDIA GPU")
        else:
            rows += [{"host": host, **gpu} for gpu in answer]
    if as_json:
        print_json(rows)
    elif rows:
        print_table(
            [["HOST", "GPU", "MODEL", "MEMORY", "LOAD", "STATE", "USERS"], *map(_row, rows)]
        )
    none_answered = all(isinstance(answer, FerryError) for answer in answers.values())
    return FerryError.exit_status if none_answered else 0


def _row(gpu: Json) -> list[str]:
    used, total = (
        "?" if gpu[key] is None else f"{gpu[key] / 1024:.1f}"
        for key in ("memory_used_mib", "memory_total_mib")
    )
    load = "?" if gpu["load_percent"] is None else f"{gpu['load_percent']}%"
    note = gpu["fault"] or ", ".join(gpu["users"])
    return [
        gpu["host"],
        str(gpu["index"]),
        gpu["name"],
        f"{used}/{total} GiB",
        load,
        gpu["state"],
        note,
    ]
