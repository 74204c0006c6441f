"""What has to be true after a drill. Each check yields what is not."""

import re

from tests.drill import job as program

_STOPPED = (125, 137, 141, 143, 1)  # lost, killed, or with nobody to read its pipe
_GAP = re.compile(r"warning: .*missing from (its|the) log")
_CRASH = re.compile(r"a bug in ferry|agent failed|agent crashed|Traceback|the client hung")


def ran_once_or_says_why(case, evidence):
    attempts = [run.attempt for run in case.runs]
    if len(set(attempts)) < len(attempts) or len({run.job for run in case.runs}) > 1:
        yield f"it ran twice, as attempts {attempts}"
    if len(attempts) > len(case.order.statuses):
        yield f"it had {len(attempts)} attempts, which is more than it was allowed"
    if any(run.status == 0 for run in case.runs[:-1]) and case.job not in evidence.bereaved:
        yield "it was started again after it had succeeded"
    if any(run.misread for run in case.runs):
        yield "it was not given the files that it was submitted with"
    if case.runs and case.was_refused:
        yield "it was refused, and ran all the same"
    elif case.runs and not case.job and case.runs[0].job not in evidence.cleaned:
        yield "it ran, and `ls` does not know of it"
    if case.job and not (case.report or case.is_gone):
        yield "ferry never said how it ended"
    if case.is_gone and case.job not in evidence.cleaned:
        yield "it has vanished, and not by `clean`"
    if not case.runs and not _says_why(case):
        yield "it never ran, and ferry does not say why"


def state_is_true(case, evidence):
    last = case.runs[-1] if case.runs else None
    status = last and last.status
    is_bereaved = (last.job if last else case.job) in evidence.bereaved
    may_be_cut_short = case.order.cancel_after_s is not None or is_bereaved
    if last and status is None and not may_be_cut_short:
        yield "it was stopped, and nobody had asked for that"
    if case.exit_status not in (None, status, *[125] * (status != 0), *_STOPPED * may_be_cut_short):
        yield f"ferry exited with {case.exit_status}, and the job with {status}"
    if not (report := case.report):
        return
    state, code = report["state"], report["exit_code"]
    if state == "cancelled":
        if case.order.cancel_after_s is None:
            yield "it reads cancelled, and nobody had asked for that"
    elif state == "lost":
        if not is_bereaved or not report["reason"]:
            yield f"it reads lost ({report['reason']}), with status {status} and its keeper alive"
    elif state not in ("succeeded", "failed"):
        yield f"it is still {state}"
    elif state == "failed" and code is None:
        if not report["reason"] or (last and last.attempt == report["attempt"]):
            yield f"it reads as never started ({report['reason']}), and ended with {status}"
    elif (state == "succeeded", code) != (status == 0, status):
        yield f"it reads {state} with {code} ({report['reason']}), and ended with {status}"
    elif code and report["attempt"] < len(case.order.statuses) and not may_be_cut_short:
        yield "it failed, and was not retried"
    if case.exit_status is not None and case.exit_status != (125 if code is None else code):
        yield f"ferry exited with {case.exit_status}, and reports {state} with {code}"


def logs_are_whole(case, evidence):
    if case.stdout is None or has_admitted_gap(case):
        return
    has_lost_its_pipe = case.order.in_shell and is_lost(case)
    for stream in ("stdout", "stderr"):
        text = getattr(case, stream)
        if stream == "stderr":
            text = "".join(re.findall(r"(?m)^job\d+ .*\n", text))
        for run in case.runs:
            lines = [
                program.line(case.order.name, run.attempt, stream, number)
                for number in range(run.printed + 1)
            ]
            if not text.startswith(certain := "".join(lines[:-1])):
                if not (has_lost_its_pipe and certain.startswith(text)):
                    yield f"its {stream} lacks some of attempt {run.attempt}, and nothing says so"
                return
            text = text.removeprefix(certain)
            if run.status is None:  # it may have been stopped between printing and testifying
                text = text.removeprefix(lines[-1])
        if text:
            yield f"its {stream} has more than it printed: {text[:60]!r}"


def outputs_are_whole(case, evidence):
    if not (case.job and case.runs and case.runs[-1].saved):
        return
    for path, size in (("results/metrics", 100), ("model", case.order.size)):
        if case.outputs.get(path) != program.content(case.order.name, path, size):
            yield f"its {path} is {'damaged' if path in case.outputs else 'missing'}"


def gpu_was_its_own(case, evidence):
    return (f"it shared GPU {run.shared}" for run in case.runs if run.shared)


def is_lost(case):
    return bool(re.search(r"(?m)^ferry: job \w+ was lost", case.stderr or ""))


def has_admitted_gap(case):
    return bool(case.stderr and _GAP.search(case.stderr))


def violations(evidence):
    for case in evidence.cases:
        for check in _OF_EACH_JOB:
            for problem in check(case, evidence):
                yield f"{case.order.name} ({case.job} on {case.order.target}): {problem}"
    for command, words in evidence.complaints:
        if _CRASH.search(words):
            yield f"{command}: {words.strip()[-400:]}"
    for leftover in evidence.leftovers:
        yield f"left behind: {leftover}"


def _says_why(case):
    if report := case.report:
        return report["state"] == "cancelled" or (
            report["state"] != "succeeded" and report["reason"]
        )
    return case.stderr is None or re.search("error: |was cancelled", case.stderr)


_OF_EACH_JOB = (
    ran_once_or_says_why,
    state_is_true,
    logs_are_whole,
    outputs_are_whole,
    gpu_was_its_own,
)
