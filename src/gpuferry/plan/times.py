"""Times as people type them, in the zone of this machine."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from gpuferry.core.system.errors import UsageError
from gpuferry.plan.units import LONGEST_S, parse_duration

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_CLOCK = r"(noon|midnight)|(\d{1,2})(?:[:.h](\d\d))?(?::(\d\d))?\s*(?:([ap])\.?m\.?)?"
_LATENESS_S = 120  # at 14:01, `14:00` still means now
_EXAMPLES = "14:00, 'tomorrow 9:00', 'mon 2pm', 'in 2h' or 2030-01-31T14:00"


def parse_moment(text: str, now: float) -> float:
    """`now` is the host's, since a laptop's clock can be wrong."""
    typed = " ".join(text.lower().replace(",", " ").split())
    if typed == "now":
        return now
    if match := re.fullmatch(r"(?:in |\+)(.+)", typed):
        return now + parse_duration(match[1], likely_units=("minutes", "hours"))
    moment = (
        _from_iso(typed, text) if re.match(r"\d{4}-\d", typed) else _from_words(typed, text, now)
    )
    if moment < now - _LATENESS_S:
        raise UsageError(f"{text} is past: on the host it is {format_moment(now)}", "a later time")
    if moment > now + LONGEST_S:
        raise UsageError(f"{text} is more than 100 years away", "an earlier time")
    return moment


def format_moment(moment: float) -> str:
    return datetime.fromtimestamp(moment).astimezone().strftime("%a %Y-%m-%d %H:%M %Z")


def as_typed(moment: float) -> str:
    """In a form that `parse_moment` can read in only one way."""
    return datetime.fromtimestamp(moment).astimezone().isoformat(timespec="minutes")


def _from_iso(typed: str, text: str) -> float:
    day, clock = typed[:10], typed[11:].removeprefix("at ")
    with suppress(ValueError, OverflowError):
        if re.fullmatch(_CLOCK, clock):
            return _in_local_zone(datetime.combine(date.fromisoformat(day), _clock(clock, text)))
        if clock:
            clock = re.sub(
                r" ?(z|utc)$", "+00:00", re.sub(r" ?([-+]\d\d):?(\d\d)$", r"\1:\2", clock)
            )
            moment = datetime.fromisoformat(f"{day}T{clock}")
            return moment.timestamp() if moment.tzinfo else _in_local_zone(moment)
    raise UsageError(f"{text!r} is not a date with a time", _EXAMPLES)


def _from_words(typed: str, text: str, now: float) -> float:
    days = "|".join(["today", "tomorrow", *(f"{day[:3]}[a-z]*" for day in _WEEKDAYS)])
    named = re.search(rf"\b({days})\b", typed)
    clock = _clock(re.sub(rf"\b({days}|at|on)\b", "", typed, count=2).strip(), text)
    here = datetime.fromtimestamp(now - _LATENESS_S)
    today = datetime.fromtimestamp(now).date()
    if named and "midnight" in typed:
        raise UsageError(f"{text} could be that day's beginning or its end", "0:00 or 23:59")
    if named and named[1] in ("today", "tomorrow"):
        return _in_local_zone(datetime.combine(today + timedelta(named[1] == "tomorrow"), clock))
    coming = (datetime.combine(here.date() + timedelta(ahead), clock) for ahead in range(8))
    for moment in coming:
        if moment >= here and (not named or _WEEKDAYS[moment.weekday()][:3] == named[1][:3]):
            break
    return _in_local_zone(moment)


def _clock(typed: str, text: str) -> time:
    match = re.fullmatch(_CLOCK, typed)
    if match and match[1]:
        return time(12 if match[1] == "noon" else 0)
    if match and (match[3] or match[5]):
        hour, minute, second = (int(part or 0) for part in match.group(2, 3, 4))
        with suppress(ValueError):
            if not match[5]:
                return time(hour, minute, second)
            if 1 <= hour <= 12:
                return time(hour % 12 + 12 * (match[5] == "p"), minute, second)
    raise UsageError(f"{text!r} is not a time", _EXAMPLES)


def _in_local_zone(moment: datetime) -> float:
    first, second = (moment.replace(fold=fold).timestamp() for fold in (0, 1))
    if first == second:
        return first
    how = "comes twice" if first < second else "does not exist"
    raise UsageError(
        f"{moment:%Y-%m-%d %H:%M} {how}, since the clocks change then",
        " or ".join(f"--at {as_typed(each)}" for each in sorted((first, second))),
    )
