"""What has to be true after a drill. Each check yields what is not."""

import re
from dataclasses import replace

from tests.drill import job as program
from tests.drill.evidence import DISTRIBUTED, SINGLE, SWEEP
from tests.drill.ground import KUBERNETES

_STOPPED = (125, 137, 141, 143, 1)  # lost, killed, or with nobody to read its pipe
_GAP = re.compile(r"warning: .*missing from (its|the) log")
_CRASH = re.compile(r"a bug in ferry|agent failed|agent crashed|Traceback|the client hung")


def ran_once_as_sent(case, evidence):
    attempts = [run.attempt for run in case.runs]
    if len(set(attempts)) < len(attempts) or len({run.job for run in case.runs}) > 1:
        yield f"it ran twice, as attempts {attempts}"
    if len(attempts) > len(case.order.statuses):
        yield f"it had {len(attempts)} attempts, which is more than it was allowed"
    may_repeat = case.order.kind == DISTRIBUTED or _has_suffered(case, evidence)
    if any(run.status == 0 for run in case.runs[:-1]) and not may_repeat:
        yield "it was started again after it had succeeded"
    if any(run.misread for run in case.runs):
        yield "it was not given the files and packages that it was submitted with"
    if case.runs and case.was_refused:
        yield "it was refused, and ran all the same"
    elif case.runs and not case.job:
        yield "it ran, and `ls` does not know of it"


def is_accounted_for(case, evidence):
    if case.job and not (case.report or case.is_gone):
        yield "ferry never said how it ended"
    if case.is_gone and case.job not in evidence.cleaned and not _was_cleaned_on_kubernetes(case):
        yield "it has vanished, and not by `clean`"
    if not any(part.runs for part in case.parts or [case]) and not _says_why(case):
        yield "it never ran, and ferry does not say why"


def record_is_true(case, evidence):
    """After the last `clean`, the laptop has all that is left of a job."""
    if case.job and not case.record:
        yield "the laptop has no record of it"
    elif case.record and case.report:
        kept, told = (
            [r[k] for k in ("state", "exit_code")] for r in (case.record.report, case.report)
        )
        if kept != told:
            yield f"its record says {kept}, and ferry said {told}"


def state_is_true(case, evidence):
    last = case.runs[-1] if case.runs else None
    status = last and last.status
    is_bereaved = _has_suffered(case, evidence)
    may_be_cut_short = case.order.cancel_after_s is not None or is_bereaved
    if last and status is None and not may_be_cut_short:
        yield "it was stopped, and nobody had asked for that"
    if case.exit_status not in (None, status, *[125] * (status != 0), *_STOPPED * may_be_cut_short):
        yield f"ferry exited with {case.exit_status}, and the job with {status}"
    if not (report := case.report):
        return
    state, code = report["state"], report["exit_code"]
    if case.job in evidence.evicted and state == "failed" and "pod" in (report["reason"] or ""):
        return  # with whatever status its TERM has led to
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


def sweep_state_is_true(case, evidence):
    for trial in case.parts:
        if trial.record:
            yield from state_is_true(replace(trial, report=trial.record.report), evidence)
        elif trial.runs and case.job:
            yield f"the laptop has no record of {trial.order.name}"
    yield from _whole_state_is_true(case, evidence)


def distributed_state_is_true(case, evidence):
    """One worker's failure stops the other, so the job's status is that of either."""
    if (
        (report := case.report)
        and report["state"] == "failed"
        and not _has_suffered(case, evidence)
    ):
        statuses = [run.status for worker in case.parts for run in worker.runs[-1:]]
        if report["exit_code"] not in (None, *statuses):
            yield f"it reads failed with {report['exit_code']}, and its workers with {statuses}"
        if not report["reason"] or (report["exit_code"] is None and statuses == [0, 0]):
            yield f"it reads failed ({report['reason']}), and its workers ended with {statuses}"
    if report and report["state"] == "lost" and not _has_suffered(case, evidence):
        yield f"it reads lost ({report['reason']}), with its keepers and its coordinator alive"
    yield from _whole_state_is_true(case, evidence)


def _whole_state_is_true(case, evidence):
    if not case.report:
        return
    state = case.report["state"]
    statuses = [part.runs[-1].status if part.runs else None for part in case.parts]
    is_undisturbed = case.order.cancel_after_s is None and not _has_suffered(case, evidence)
    if (state == "succeeded") != (statuses == [0, 0]) and (is_undisturbed or state == "succeeded"):
        yield f"it reads {state} ({case.report['reason']}), and its parts ended with {statuses}"
    if state == "cancelled" and case.order.cancel_after_s is None:
        yield "it reads cancelled, and nobody had asked for that"
    is_told = case.exit_status is not None and state != "cancelled"
    if is_told and (case.exit_status == 0) != (state == "succeeded"):
        yield f"ferry exited with {case.exit_status}, and reports {state}"


def logs_are_whole(case, evidence):
    if case.stdout is not None and not has_admitted_gap(case):
        yield from _logs_match(case, case, "its")
    if (record := case.record) and not has_recorded_gap(record):
        yield from _logs_match(case, record, "its record's")


def _logs_match(case, logs, whose):
    for stream in ("stdout", "stderr"):
        text = getattr(logs, stream)
        if stream == "stderr":
            text = "".join(re.findall(r"(?m)^job\w+ \d stderr .*\n", text))
        for run in case.runs:
            lines = [
                program.line(case.order.name, run.attempt, stream, number)
                for number in range(run.printed + 1)
            ]
            if not text.startswith(certain := "".join(lines[:-1])):
                yield f"{whose} {stream} lacks some of attempt {run.attempt}, and nothing says so"
                return
            text = text.removeprefix(certain)
            if run.status is None:  # it may have been stopped between printing and testifying
                text = text.removeprefix(lines[-1])
        if text:
            yield f"{whose} {stream} has more than it printed: {text[:60]!r}"


def outputs_are_whole(case, evidence):
    if not (case.job and case.runs and case.runs[-1].saved):
        return
    for path, size in (("results/metrics", 100), ("model", case.order.size)):
        # A worker's files are set aside for the next attempt, which may then fail to start.
        set_aside = case.outputs.get(f"before-attempt-{case.runs[-1].attempt + 1}/{path}")
        found = case.outputs.get(path, set_aside)
        if found != program.content(case.order.name, path, size):
            yield f"its {path} is {'missing' if found is None else 'damaged'}"


def gpu_was_its_own(case, evidence):
    return (f"it shared GPU {run.shared}" for run in case.runs if run.shared)


def has_recorded_gap(record):
    report = record.report
    return report["log_gap"] or report["state"] == "lost" or bool(_GAP.search(record.notes))


def has_admitted_gap(case):
    return bool(case.stderr and _GAP.search(case.stderr))


def violations(evidence):
    for case in evidence.cases:
        to_make = [(check, case) for check in (*_OF_EACH_JOB, _STATE[case.order.kind])]
        to_make += [(check, part) for part in case.parts or [case] for check in _OF_EACH_PART]
        for check, subject in to_make:
            for problem in check(subject, evidence):
                yield f"{subject.order.name} ({case.job} on {case.order.target}): {problem}"
    for command, words in evidence.complaints:
        if _CRASH.search(words):
            yield f"{command}: {words.strip()[-400:]}"
    for leftover in evidence.leftovers:
        yield f"left behind: {leftover}"


def _was_cleaned_on_kubernetes(case):
    """The holder's list of cleaned jobs goes with it, but `clean` first fetches the record."""
    return case.order.target == KUBERNETES and case.record


def _has_suffered(case, evidence):
    ids = {case.job, *(run.job[:8] for run in case.runs)} - {None}
    return bool(ids & (evidence.bereaved | evidence.evicted))


def _says_why(case):
    if report := case.report:
        return report["state"] == "cancelled" or (
            report["state"] != "succeeded" and report["reason"]
        )
    return case.stderr is None or re.search("error: |was cancelled", case.stderr)


_OF_EACH_JOB = (is_accounted_for, record_is_true)
_STATE = {SINGLE: state_is_true, SWEEP: sweep_state_is_true, DISTRIBUTED: distributed_state_is_true}
_OF_EACH_PART = (ran_once_as_sent, logs_are_whole, outputs_are_whole, gpu_was_its_own)
