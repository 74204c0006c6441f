"""Telling the user which of the project's files the job will not have."""

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuferry.core.model import tree
from gpuferry.core.system import files, records
from gpuferry.jobs.reporter import Reporter
from gpuferry.plan import credentials, homes
from gpuferry.plan.listing import CREDENTIAL, IGNORED, OUTSIDE
from gpuferry.plan.spec import Spec

_MOST_NAMED = 12
_WAYS_TO_SEND = {
    IGNORED: "a line !PATH in .ferryignore sends one, and --data PATH a data set",
    OUTSIDE: f"the job can write there; to read a file, copy it to {tree.PARENT}/, which means ..",
}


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


def name_the_rest(left_out: Mapping[str, str], spec: Spec, reporter: Reporter) -> None:
    """Name the paths of each kind, if one of them did not stay behind at the last launch."""
    key = files.digest_of(os.fsencode(spec.project))[:24]
    memo = homes.cache_folder() / "left-out" / f"{key}.json"
    named = set(records.read_cache(memo).get("paths", ()))
    paths = sorted(path for path, why in left_out.items() if why in _WAYS_TO_SEND)
    # The new ones first, and among them those nearest to the top, in case the line is cut.
    paths.sort(key=lambda path: (path in named, path[:-1].count("/")))
    for why, way in _WAYS_TO_SEND.items():
        if not named.issuperset(of_kind := [path for path in paths if left_out[path] == why]):
            reporter.warn(f"{why}, so not sent: {_listed(of_kind)}; {way}")
    if named != set(paths) and not spec.options.dry_run:
        with suppress(OSError):
            files.private_folder(memo.parent)
            records.write(memo, {"paths": paths})


def _listed(paths: Sequence[str]) -> str:
    rest = len(paths) - _MOST_NAMED
    more = f" and {rest:,} more (see --dry-run)" if rest > 0 else ""
    return ", ".join(paths[:_MOST_NAMED]) + more
