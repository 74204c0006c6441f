"""Telling the user which of the project's files the job will not have."""

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuferry.agent import files, records
from gpuferry.jobs.reporter import Reporter
from gpuferry.plan import credentials, homes
from gpuferry.plan.listing import CREDENTIAL, IGNORED
from gpuferry.plan.spec import Spec

_MOST_NAMED = 12


def name_credentials(left_out: Mapping[str, str], spec: Spec, reporter: Reporter) -> None:
    """Name the credentials at every launch, and say how the job can have them."""
    paths = sorted(path for path, why in left_out.items() if why == CREDENTIAL)
    env_files = [path for path in paths if credentials.is_env_file(path.rpartition("/")[2])]
    if env_files:
        typed = shlex.quote(
            os.path.relpath(spec.project / env_files[0], spec.project / spec.folder)
        )
        reporter.warn(
            f"credentials are not sent: {_listed(env_files)}; "
            f"--env-file {typed} passes its variables on"
        )
    if others := [path for path in paths if path not in env_files]:
        reporter.warn(
            f"credentials are not sent: {_listed(others)}; "
            f"the line !{others[0]} in .ferryignore would send that one"
        )


def name_ignored(left_out: Mapping[str, str], spec: Spec, reporter: Reporter) -> None:
    """Name the ignored paths if one of them was not ignored at the project's last launch."""
    ignored = sorted(path for path, why in left_out.items() if why == IGNORED)
    key = files.digest_of(os.fsencode(spec.project))[:24]
    memo = homes.cache_folder() / "ignored" / f"{key}.json"
    named = records.read_cache(memo).get("paths", [])
    if new := set(ignored).difference(named):
        # The new ones first, and among them those nearest to the top, in case the line is cut.
        in_order = sorted(ignored, key=lambda path: (path not in new, path[:-1].count("/")))
        reporter.warn(
            f"ignored, so not sent: {_listed(in_order)}; "
            "a line !PATH in .ferryignore sends one, and --data PATH a data set"
        )
    if ignored != named and not spec.options.dry_run:
        with suppress(OSError):
            files.private_folder(memo.parent)
            records.write(memo, {"paths": ignored})


def _listed(paths: Sequence[str]) -> str:
    rest = len(paths) - _MOST_NAMED
    more = f" and {rest:,} more (see --dry-run)" if rest > 0 else ""
    return ", ".join(paths[:_MOST_NAMED]) + more
