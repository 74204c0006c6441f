"""`ferry ls`"""

import click

from gpuferry.agent.records import Json
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, voice
from gpuferry.jobs import index, status, views
from gpuferry.jobs.ending import run_time
from gpuferry.plan.config import UserConfig

_FINISHED_SHOWN = 20
_COMMAND_WIDTH = 60


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Show every finished job.")
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def ls(everything: bool, on: str | None, as_json: bool, **_: bool) -> None:
    """List jobs, the newest first.

    With --on, all your jobs on that target, also those sent from another computer.
    """
    jobs = (
        status.discover(UserConfig().target(on), voice)
        if on
        else status.refresh(index.every(), voice)
    )
    if as_json:
        print_json([views.as_json(job) for job in jobs])
        return
    if not jobs:
        voice.say("no jobs yet; ferry run train.py starts one")
        return
    hidden = (
        set()
        if everything
        else {job.id for job in [j for j in jobs if not j.is_active][_FINISHED_SHOWN:]}
    )
    header = ["JOB", "NAME", "STATE", "TARGET", "GPUS", "SUBMITTED", "TIME", "COMMAND"]
    rows = [_row(job.report) for job in jobs if job.report and job.id not in hidden]
    table = [[*header, "NOTE"], *rows]
    print_table(table if any(row[-1] for row in rows) else [row[:-1] for row in table])
    if hidden:
        voice.say(f"and {len(hidden):,} older; --all shows them")


def _row(report: Json) -> list[str]:
    command = views.command(report)
    return [
        report["id"],
        report["name"] or "-",
        views.state(report),
        report["target"],
        ",".join(map(views.gpu, report["gpus"])) or "-",
        views.local_time(report["submitted"])[5:16],
        run_time(report),
        command if len(command) <= _COMMAND_WIDTH else f"{command[: _COMMAND_WIDTH - 3]}...",
        "; ".join(
            filter(None, (views.tally(report), report["state"] == "queued" and report["reason"]))
        ),
    ]
