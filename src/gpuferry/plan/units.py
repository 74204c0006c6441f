"""Parses durations, sizes and GPU versions as people type them."""

import math
import re

from gpuferry.core.system.errors import UsageError

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
LONGEST_S = 36500 * 86400
_LARGEST_MIB = 1024**3

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = rf"({_NUMBER})\s*([a-z]+)\s*"


def parse_duration(text: str, *, likely_units: tuple[str, str] = ("seconds", "minutes")) -> float:
    """Return the seconds in `90m`, `1h30m`, `2 hours`, `01:30:00` or Slurm's `1-00:00:00`."""
    seconds = _seconds_in(text, likely_units)
    if seconds > LONGEST_S:
        raise UsageError(f"{text.strip()} is more than 100 years", "a shorter time")
    return seconds


def _seconds_in(text: str, likely_units: tuple[str, str]) -> float:
    typed = text.strip().lower()
    if re.fullmatch(_NUMBER, typed):
        one, other = likely_units
        raise UsageError(
            f"{typed} could be {one} or {other}", f"{typed}{one[0]} or {typed}{other[0]}"
        )
    if match := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", typed):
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
        return sum(float(count or 0) * seconds for count, seconds in parts)
    terms = re.findall(_TERM, typed) if re.fullmatch(f"(?:{_TERM})+", typed) else []
    if terms and all(unit in _UNITS for _, unit in terms):
        return sum(float(count) * _UNITS[unit] for count, unit in terms)
    raise UsageError(f"{text!r} is not a duration", "90m, 1h30m or 1-00:00:00")


def parse_size(text: str) -> int:
    """Return the MiB in `20G`, `20GB` or `20 GiB`. All are binary, as sizes of memory are."""
    typed = text.strip()
    if re.fullmatch(_NUMBER, typed):
        raise UsageError(f"{typed} could be megabytes or gigabytes", f"{typed}M or {typed}G")
    match = re.fullmatch(rf"({_NUMBER})\s*([mgt])(?:i?b?)", typed.lower())
    if not match or not float(match[1]):
        raise UsageError(f"{text!r} is not a size", "500M, 20G or 1.5T")
    size_mib = float(match[1]) * 1024.0 ** "mgt".index(match[2])
    if size_mib > _LARGEST_MIB:
        raise UsageError(f"{typed} is more than 1024T", "a smaller size")
    return math.ceil(size_mib)


def parse_driver(text: str) -> str:
    if not re.fullmatch(r"[0-9]{3}(\.[0-9]{1,9})*", text):
        raise UsageError(f"{text} is not a driver's version", "550.54.14, as nvidia-smi shows it")
    return text


def parse_capability(text: str) -> str:
    if not (match := re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])", text)):
        raise UsageError(f"{text} is not a compute capability", "8.6, or sm_86")
    return f"{match[1]}.{match[2]}"
