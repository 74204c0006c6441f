"""`ferry du`, which shows what takes up the disk on a target."""

import click

from gpuferry.backends.base import Backend
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, reporter
from gpuferry.core.system.quantities import count_of, format_size
from gpuferry.core.system.records import Json
from gpuferry.jobs import cleaning, connections, index, views
from gpuferry.plan.config import UserConfig
from gpuferry.plan.spec import chosen_target

_MOST_OF_A_KIND = 10


@click.command()
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def du(on: str | None, as_json: bool, **_: bool) -> None:
    """Show the disk and the files that ferry uses on a target, and what `clean` would free."""
    target, accounts = chosen_target(on), []
    for host in UserConfig().members(target):
        with connections.connect(host, reporter) as backend:
            accounts.append({"host": host.name, **_usage(backend)})
    freed = cleaning.clean(target, cleaning.Choices([], 0, force=False, dry_run=True), reporter)
    if as_json:
        would = {"clean_removes": freed["removed"], "clean_frees_bytes": freed["freed_bytes"]}
        print_json({"target": target.name, "hosts": accounts, **would})
        return
    for account in accounts:
        _print(account)
    jobs = count_of(len(freed["removed"]), "job")
    print(f"ferry clean would remove {jobs} and free {format_size(freed['freed_bytes'])}")


def _usage(backend: Backend) -> Json:
    usage = backend.agent.disk_usage()
    totals = {key: sum(part[key] for part in usage["parts"]) for key in ("bytes", "files")}
    return {**usage, **totals}


def _print(account: Json) -> None:
    by_kind: dict[str, list[Json]] = {}
    for part in sorted(account["parts"], key=lambda part: -part["bytes"]):
        by_kind.setdefault(part["kind"], []).append(part)
    rows = [("SIZE", "FILES", "KIND", "WHAT")]
    for parts in by_kind.values():
        rows += map(_row, parts[:_MOST_OF_A_KIND])
        if rest := parts[_MOST_OF_A_KIND:]:
            totals = {key: sum(part[key] for part in rest) for key in ("bytes", "files")}
            rows.append(_row({**rest[0], **totals, "name": f"and {len(rest):,} more"}))
    where = (
        f"{account['host']}:{account['root']}, where {format_size(account['free_bytes'])} is free"
    )
    print_table([*rows, _row({**account, "kind": "total", "name": where})])


def _row(part: Json) -> tuple[str, str, str, str]:
    name = part["name"]
    if part["kind"] == "job" and name.isalnum() and (job := index.load(name)) and job.report:
        name += f" ({job.report.name or views.command(job.report)[:40]})"
    return format_size(part["bytes"]), f"{part['files']:,}", part["kind"], name
