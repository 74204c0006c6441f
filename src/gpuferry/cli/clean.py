"""`ferry clean`, which frees disk on a target."""

from collections.abc import Sequence

import click

from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, reporter
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.quantities import count_of, format_size
from gpuferry.core.system.records import Json
from gpuferry.jobs import cleaning
from gpuferry.plan.spec import chosen_target
from gpuferry.plan.units import parse_duration

_WORDS = {
    "jobs": "the folders of {}",
    "data": "the data set {}, which a later job has to send again",
    "code": "code and inherited files that only those jobs used",
    "uploads": "other files that were sent, and that no job uses",
    "cache": "the --cache folders {}",
    "downloads": "downloaded packages, Pythons and tools",
    "environment": "an environment ({}), which a later job has to build again",
    "image": "an image ({}), which a later job has to pull again",
    "holder": "the holder, with any Service and volume that ferry made for it",
    "leftovers": "leftovers, such as unfinished uploads",
}


@click.command()
@parameters.optional_jobs_argument
@click.option("--older-than", metavar="DURATION", help="Only jobs that ended this long ago.")
@click.option("--force", is_flag=True, help="Also outputs that you lack, and --cache folders.")
@parameters.run_options(
    "on", "dry-run", "quiet", "verbose", dry_run="Say what would go, and remove nothing."
)
@parameters.json_option
def clean(
    jobs: tuple[str, ...],
    older_than: str | None,
    force: bool,
    on: str | None,
    dry_run: bool,
    as_json: bool,
    **_: bool,
) -> None:
    """Free disk on a target: finished jobs, and what only they used.

    Each job's logs are fetched first. Running jobs are kept, and so are outputs of which you have
    no whole copy. Without JOB or --older-than, environments that no running job uses go too.
    """
    older_than_s = parse_duration(older_than, likely_units=("hours", "days")) if older_than else 0
    named = parameters.find_parts(jobs, on)
    targets = {(job.pool or job.target).place: job.pool or job.target for job in named}
    if len(targets) > 1:
        raise UsageError("these jobs are on different targets", "one command for each")
    target = next(iter(targets.values()), None) or chosen_target(on)
    choices = cleaning.Choices([job.id for job in named], older_than_s, force, dry_run)
    result = cleaning.clean(target, choices, reporter)
    if as_json:
        print_json({"target": target.name, **result})
        return
    for kept in result["kept"]:
        reporter.say(f"keeping job {kept['id']}: {kept['reason']}")
    removed, freed = count_of(len(result["removed"]), "job"), format_size(result["freed_bytes"])
    outcome = f"would remove {removed} and free" if dry_run else f"removed {removed} and freed"
    print(f"{outcome} {freed} on {target.name}")
    print_table([_row(part, result["removed"]) for part in result["freed"]])


def _row(part: Json, job_ids: Sequence[str]) -> tuple[str, str]:
    name = " ".join(job_ids) if part["kind"] == "jobs" else part["name"]
    return f"{format_size(part['bytes']):>10}", _WORDS[part["kind"]].format(name)
