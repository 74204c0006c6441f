"""`ferry clean`"""

import click

from gpuferry import backends
from gpuferry.agent.errors import LinkLost, UsageError
from gpuferry.agent.quantities import count_of, format_size
from gpuferry.agent.records import Json
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, voice
from gpuferry.jobs import forgetting
from gpuferry.plan.config import Target, UserConfig
from gpuferry.plan.spec import chosen_target
from gpuferry.plan.units import parse_duration


@click.command()
@parameters.optional_jobs_argument
@click.option("--older-than", metavar="DURATION", help="Only jobs that ended this long ago.")
@click.option("--force", is_flag=True, help="Also outputs never fetched, and --cache folders.")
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

    Running jobs are kept, and so are outputs that were never fetched.
    """
    older_than_s = parse_duration(older_than, likely_units=("hours", "days")) if older_than else 0
    named = [parameters.find_job(reference, on) for reference in jobs]
    targets = {(job.pool or job.target).place: job.pool or job.target for job in named}
    if len(targets) > 1:
        raise UsageError("these jobs are on different targets", "one command for each")
    target = next(iter(targets.values()), None) or chosen_target(on)
    choices: Json = {
        "only": [job.id for job in named],
        "older_than_s": older_than_s,
        "force": force,
    }
    if target.is_pool:  # a distributed job's outputs on one host are found through another's folder
        kept = _clean(target, {**choices, "dry_run": True})["kept"]
        choices["kept_elsewhere"] = [job["id"] for job in kept]
    result = _clean(target, {**choices, "dry_run": dry_run})
    if not dry_run:
        forgetting.forget(result["removed"])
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


def _clean(target: Target, choices: Json) -> Json:
    accounts: list[Json] = []
    for host in UserConfig().members(target):
        try:
            with backends.connect(host) as backend:
                backend.storage.on_trouble = voice.say
                account = backend.clean(**choices)
        except LinkLost as error:
            if not target.is_pool:
                raise
            voice.warn(f"skipping {host.name}: {error.message}")
        else:
            accounts += [account] * (account not in accounts)  # hosts can share a home
    return {
        "removed": list(dict.fromkeys(name for each in accounts for name in each["removed"])),
        "kept": list({job["id"]: job for each in accounts for job in each["kept"]}.values()),
        "freed_bytes": sum(each["freed_bytes"] for each in accounts),
    }
