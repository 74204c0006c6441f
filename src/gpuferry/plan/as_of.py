"""Parses the value of `--as-of`, and finds the day that `commit` stands for. Days are in UTC."""

import re
import time
from pathlib import Path

from gpuferry.core.system.errors import UsageError
from gpuferry.plan.values import Origin

COMMIT = "commit"

_FIRST_DAY = "2017-01-03"  # the first wheels for Python 3.6, the oldest that ferry builds with
_DAY_S = 24 * 3600


def parse(text: str, _: Origin | None = None) -> str:
    """Return `commit`, or a day as YYYY-MM-DD, so that days can be compared as strings."""
    if (text := text.strip()) == COMMIT:
        return text
    from datetime import date

    if not (match := re.fullmatch(r"([0-9]{4})-([0-9]{1,2})-([0-9]{1,2})", text)):
        raise UsageError(f"{text!r} is neither YYYY-MM-DD nor `commit`", "2021-03-31, or commit")
    try:
        day = date(*map(int, match.groups())).isoformat()
    except ValueError:
        raise UsageError(f"there is no day {text}", "year, month and day: 2021-03-31") from None
    if day > _day_at(time.time() + _DAY_S):  # east of UTC it may be tomorrow already
        raise UsageError(f"{day} is in the future", "an earlier day, or leave --as-of out")
    if day < _FIRST_DAY:
        raise UsageError(
            f"{day} is before there were wheels for Python 3.6, the oldest that ferry builds with",
            f"{_FIRST_DAY} or later",
        )
    return day


def day_of_commit(project: Path, commit: str = "HEAD") -> str:
    """Return the day on which that commit of the project's repository was made."""
    import shutil

    from gpuferry.plan.repository import Git

    top = next((f for f in (project, *project.parents) if (f / ".git").exists()), None)
    hint = "a day in its place, as in --as-of 2021-03-31"
    if not (top and shutil.which("git")):
        why = "git is not installed" if top else f"{project} is not in a git repository"
        raise UsageError(f"--as-of commit: {why}", hint)
    log = Git(top, "log", "-1", "--no-show-signature", "--format=%ct", commit, "--")
    if not (seconds := log.output(may_fail=True).strip()):
        raise UsageError(f"--as-of commit: git finds no commit {commit} in {top}", hint)
    try:
        return parse(_day_at(int(seconds)))
    except UsageError as error:
        raise UsageError(f"--as-of commit: {error.message}", hint) from None


def _day_at(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(moment))
