"""A drill's figures, and the whole story for whoever has to find a fault."""

import time
from collections import Counter

from tests.drill import checks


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
        yield f"{case.order}\n  {case.job} exit {case.exit_status}\n  {case.runs}\n  {case.report}"
        yield from (f"  {part.order.name}: {part.runs}" for part in case.parts)
    for command, words in evidence.complaints:
        yield f"{command}\n{words}"
    for began, ended, name in sorted(faults):
        clock = time.strftime("%H:%M:%S", time.gmtime(began))
        yield f"{clock}.{int(began % 1 * 1000):03} {name} for {ended - began:.1f} s"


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
