"""`ferry gpus`, which shows who uses which GPU."""

import click

from gpuferry.backends.base import Backend
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, reporter
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.jobs import views
from gpuferry.jobs.connections import query_all
from gpuferry.plan.config import Target, UserConfig
from gpuferry.plan.spec import chosen_target


@click.command()
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def gpus(on: str | None, as_json: bool, **_: bool) -> int:
    """Show who uses which GPU. --on can name several hosts: gpu4,gpu6."""
    qualified: list[str] = []  # hosts that warned that their list may be incomplete

    def ask(backend: Backend, target: Target) -> list[Json]:
        def qualify(words: str) -> None:
            qualified.append(target.address)
            reporter.say(words)

        backend.link.on_trouble = qualify
        return backend.gpus()

    answers = query_all(UserConfig().members(chosen_target(on)), ask)
    rows = []
    for host, answer in answers.items():
        if isinstance(answer, FerryError):
            reporter.warn(f"{host}: {answer.message}")
        elif not answer and host not in qualified:
            reporter.say(f"{host} has no NVIDIA GPU")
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
    if rows := list(map(_row, gpus)):
        print_table([["HOST", "GPU", "MODEL", "MEMORY", "LOAD", "STATE", "USERS"], *rows])


def _print_partitions(gpus: list[Json]) -> None:
    columns = ("partition", "name", "free", "total", "broken")
    rows = [[str(kind[column]) for column in columns] for kind in views.by_model(gpus)]
    if rows:
        print_table([["PARTITION", "MODEL", "FREE", "TOTAL", "DOWN"], *rows])


def _row(gpu: Json) -> list[str]:
    load = "?" if gpu["load_percent"] is None else f"{gpu['load_percent']}%"
    figures = (gpu["index"], gpu["name"], views.gpu_memory(gpu), load, gpu["state"])
    return [gpu["host"], *map(str, figures), views.occupants(gpu)]
