"""`ferry clean`"""

import click

from gpuferry import backends
from gpuferry.agent.errors import LinkLost, UsageError
from gpuferry.agent.quantities import count_of, format_size
from gpuferry.agent.records import Json
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, voice
from gpuferry.jobs import index
from gpuferry.plan.config import UserConfig
from gpuferry.plan.spec import chosen_target
from gpuferry.plan.units import parse_duration


@click.command()
@parameters.optional_jobs_argument
@click.option("--older-than", metavar="DURATION", help="Only jobs that ended this long ago.")
@click.option("--force", is_flag=True, help="Also outputs never fetched, and --cache folders.")
@parameters.run_options("on", "dry-run", "quiet", "verbose")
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

    Running jobs are kept, and so are outputs that were never fetched.
    """
    older_than_s = parse_duration(older_than, likely_units=("hours", "days")) if older_than else 0
    named = [parameters.find_job(reference, on) for reference in jobs]
    if len({job.target.place for job in named}) > 1:
        raise UsageError("these jobs are on different targets", "one command for each")
    target = named[0].target if named else chosen_target(on)
    choices = {"older_than_s": older_than_s, "force": force, "dry_run": dry_run}
    result: Json = {"removed": [], "kept": [], "freed_bytes": 0}
    last = None
    for host in UserConfig().members(target):
        try:
            with backends.connect(host) as backend:
                done = backend.storage.call("clean", only=[job.id for job in named], **choices)
            if done != last:  # hosts that share a home give the same account of it
                result = {key: value + done[key] for key, value in result.items()}
            last = done
        except LinkLost as error:
            if not target.is_pool:
                raise
            voice.warn(f"skipping {host.name}: {error.message}")
    for job_id in () if dry_run else result["removed"]:
        index.forget(job_id)
    if as_json:
        print_json({"target": target.name, **result})
        return
    for kept in result["kept"]:
        voice.say(f"keeping job {kept['id']}: {kept['reason']}")
    removed, freed = count_of(len(result["removed"]), "job"), format_size(result["freed_bytes"])
    print(
        f"would remove {removed} and free {freed}"
        if dry_run
        else f"removed {removed} and freed {freed}",
        "on",
        target.name,
    )
