"""`ferry gpus`"""

import click

from gpuferry.agent.errors import FerryError
from gpuferry.agent.records import Json
from gpuferry.backends.base import Backend
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, voice
from gpuferry.jobs import monitor, views
from gpuferry.jobs.survey import survey
from gpuferry.plan.config import Target, UserConfig
from gpuferry.plan.spec import chosen_target


@click.command()
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def gpus(on: str | None, as_json: bool, **_: bool) -> int:
    """Show who uses which GPU. --on can name several hosts: gpu4,gpu6."""
    qualified: list[str] = []  # those that could not show all

    def ask(backend: Backend, target: Target) -> list[Json]:
        def qualify(words: str) -> None:
            qualified.append(target.address)
            voice.say(words)

        backend.storage.on_trouble = qualify
        return backend.gpus()

    answers = survey(UserConfig().members(chosen_target(on)), ask)
    rows = []
    for host, answer in answers.items():
        if isinstance(answer, FerryError):
            voice.warn(f"{host}: {answer.message}")
        elif not answer and host not in qualified:
            voice.say(f"{host} has no NVIDIA GPU")
        else:
            rows += [{"host": host, **gpu} for gpu in answer]
    if as_json:
        print_json(rows)
    else:
        _print_hosts([gpu for gpu in rows if "partitions" not in gpu])
        _print_partitions([gpu for gpu in rows if "partitions" in gpu])
    none_answered = all(isinstance(answer, FerryError) for answer in answers.values())
    return FerryError.exit_status if none_answered else 0


def _print_hosts(gpus: list[Json]) -> None:
    if gpus:
        print_table(
            [["HOST", "GPU", "MODEL", "MEMORY", "LOAD", "STATE", "USERS"], *map(_row, gpus)]
        )


def _print_partitions(gpus: list[Json]) -> None:
    columns = ("partition", "name", "free", "total", "broken")
    rows = [[str(kind[column]) for column in columns] for kind in monitor.by_model(gpus)]
    if rows:
        print_table([["PARTITION", "MODEL", "FREE", "TOTAL", "DOWN"], *rows])


def _row(gpu: Json) -> list[str]:
    load = "?" if gpu["load_percent"] is None else f"{gpu['load_percent']}%"
    figures = (gpu["index"], gpu["name"], views.gpu_memory(gpu), load, gpu["state"])
    return [gpu["host"], *map(str, figures), views.occupants(gpu)]
