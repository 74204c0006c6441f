"""`ferry show`"""

from contextlib import suppress

import click

from gpuferry import backends
from gpuferry.agent.errors import FerryError
from gpuferry.agent.quantities import count_of
from gpuferry.cli import parameters, views
from gpuferry.cli.output import print_json, print_table, voice
from gpuferry.jobs import diagnosis, status


@click.command()
@parameters.job_argument
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def show(job: str, on: str | None, as_json: bool, **_: bool) -> None:
    """Show a job's state, and why it waits or failed."""
    found = parameters.find_job(job, on)
    current = next(iter(status.refresh([found], voice)), found)
    if (report := current.report) is None:
        raise FerryError(f"job {found.id} has not reached {found.target.name}")
    if report["state"] == "failed" and not report["reason"]:
        with suppress(FerryError), backends.connect(current.target) as backend:
            if explained := diagnosis.diagnose(backend.storage, current):
                report = {**report, **explained._asdict()}
    if as_json:
        print_json(views.as_json(current._replace(report=report)))
        return
    packages = count_of(len(report["packages"]), "package")
    rows = {
        "job": report["id"],
        "name": report["name"],
        "state": views.state(report),
        "reason": report["reason"],
        "try": report["hint"],
        "command": views.command(report),
        "target": report["target"],
        "slurm job": report.get("slurm_job"),
        "nodes": report.get("login") and ", ".join(report["hosts"]),
        "folder": f"{views.host_of_folder(report)}:{report['folder']}",
        "gpus": ", ".join(f"{gpu['index']} ({gpu['name']})" for gpu in report["gpus"]),
        "python": report["python"] and f"{report['python']}, with {packages} (--json lists them)",
        "attempt": report["attempt"] > 1 and report["attempt"],
        **{key: views.local_time(report[key]) for key in ("submitted", "started", "ended")},
        "time": views.run_time(report),
    }
    print_table([(key, str(value)) for key, value in rows.items() if value and value != "-"])
