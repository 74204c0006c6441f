"""A drill's figures, and the whole story for whoever has to find a fault."""

import re
import time
from collections import Counter

from tests.drill import checks

_MOST_SUSPECTS = 3


def figures(evidence, faults):
    cases = evidence.cases
    accepted = [case for case in cases if case.job]
    return {
        "submitted": Counter(map(_reception, cases)),
        "accepted by": Counter(case.order.target for case in accepted),
        "kinds": Counter(case.order.kind for case in accepted),
        "environments": Counter("built" if case.order.package else "none" for case in accepted),
        "ended": Counter(map(_ending, accepted)),
        "logs": Counter(map(_log, accepted)),
        "faults": Counter(name.replace("_", " ") for *_, name in faults),
    }


def story(evidence, faults):
    for case in evidence.cases:
        yield from _facts(case)
    for command, words in evidence.complaints:
        yield f"{command}\n{words}"
    yield from map(_fault, sorted(faults))


def of_suspects(evidence, faults, violations):
    """The story of the first few jobs with a violation, for a log that is all one will have."""
    names = set(re.findall(r"(?m)^job\d+", "\n".join(violations)))
    for case in [case for case in evidence.cases if case.order.name in names][:_MOST_SUSPECTS]:
        yield from _facts(case)
        said = [pair for pair in evidence.complaints if pair[0].startswith(f"{case.order.name}:")]
        yield from (f"  {command}\n{words[-600:]}" for command, words in dict.fromkeys(said))
        yield f"  it was sent at {_clock(case.began)}"
        yield from (_fault(f) for f in sorted(faults) if f[1] > case.began and f[0] < case.ended)


def _facts(case):
    yield f"{case.order}\n  {case.job} exit {case.exit_status}\n  {case.runs}\n  {case.report}"
    yield from (f"  {part.order.name}: {part.runs}" for part in case.parts)


def _fault(fault):
    began, ended, name = fault
    return f"{_clock(began)} {name} for {ended - began:.1f} s"


def _clock(moment):
    return time.strftime("%H:%M:%S", time.gmtime(moment)) + f".{int(moment % 1 * 1000):03}"


def _reception(case):
    return "accepted" if case.job else "refused" if case.was_refused else "cut off"


def _ending(case):
    if not case.report:
        return "cleaned before its state was asked for"
    if case.report["state"] != "failed":
        return case.report["state"]
    if case.report["exit_code"] is None:
        return "could not start"
    return "failed as planned" if case.report["exit_code"] == 3 else "failed through a fault"


def _log(case):
    if not case.record:
        return "missing"
    records = filter(None, [case.record, *(part.record for part in case.parts)])
    return "with a gap that ferry named" if any(map(checks.has_recorded_gap, records)) else "whole"
