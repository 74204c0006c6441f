"""Durations as people type them."""

import re

from gpuferry.agent.errors import UsageError

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = rf"({_NUMBER})\s*([a-z]+)\s*"


def parse_duration(text: str, *, likely_units: tuple[str, str] = ("seconds", "minutes")) -> float:
    """Seconds, from `90m`, `1h30m`, `2 hours`, `01:30:00` or Slurm's `1-00:00:00`."""
    typed = text.strip().lower()
    if re.fullmatch(_NUMBER, typed):
        one, other = likely_units
        raise UsageError(
            f"{typed} could be {one} or {other}", f"{typed}{one[0]} or {typed}{other[0]}"
        )
    if match := re.fullmatch(r"([0-9]+):([0-9]+)", typed):
        large, small = int(match[1]), int(match[2])
        raise UsageError(
            f"{typed} could be hours and minutes, or minutes and seconds",
            f"{large}h{small}m or {large}m{small}s",
        )
    if match := (
        re.fullmatch(r"([0-9]+)-([0-9]+)(?::([0-9]+))?(?::([0-9]+))?", typed)
        or re.fullmatch(r"()([0-9]+):([0-9]+):([0-9]+)", typed)
    ):
        parts = zip(match.groups(), (86400, 3600, 60, 1), strict=True)
        return float(sum(int(count or 0) * seconds for count, seconds in parts))
    terms = re.findall(_TERM, typed)
    if terms and not re.sub(_TERM, "", typed) and all(unit in _UNITS for _, unit in terms):
        return sum(float(count) * _UNITS[unit] for count, unit in terms)
    raise UsageError(f"{text!r} is not a duration", "90m, 1h30m or 1-00:00:00")
