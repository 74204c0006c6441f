"""Each check passes a true story, and fails one in which its own promise is broken."""

import errno
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpuferry.agent.store import error_log
from gpuferry.agent.store.root import Root
from tests.bed.waiting import eventually
from tests.drill import checks, leftovers
from tests.drill import job as program
from tests.drill.evidence import Case, Evidence, Order, Record, Run, outputs_in, runs_in

RUN = Run(1, "abc", printed=2, saved=True, status=0)
REPORT = {"state": "succeeded", "exit_code": 0, "reason": None, "attempt": 1}
LOGS = {s: "".join(program.line("job1", 1, s, n) for n in (0, 1)) for s in ("stdout", "stderr")}
OUTPUTS = {p: program.content("job1", p, n) for p, n in (("results/metrics", 100), ("model", 1000))}
TRUE = Case(Order("job1"), job="abc", report=REPORT, exit_status=0, runs=[RUN], outputs=OUTPUTS)
KEPT = Record({**REPORT, "log_gap": False}, **LOGS)
TRUE = replace(TRUE, **LOGS, record=KEPT)
FAILED_PART = replace(TRUE, runs=[replace(RUN, status=3)], stdout=None)
OF_A_SWEEP = {"order": Order("job1", kind="sweep"), "runs": [], "parts": [TRUE, TRUE]}
OF_WORKERS = {**OF_A_SWEEP, "order": Order("job1", kind="distributed")}


def problems(*, evidence=(), **changes):
    return "\n".join(checks.violations(Evidence([replace(TRUE, **changes)], **dict(evidence))))


def set_aside(before_attempt):
    return {f"before-attempt-{before_attempt}/{path}": data for path, data in OUTPUTS.items()}


def test_a_true_story_passes():
    assert not problems(outputs=set_aside(before_attempt=2))
    assert not problems()
    assert not problems(**OF_A_SWEEP) and not problems(**OF_WORKERS)
    gap = "warning: a disk was full, so lines of job abc may be missing from its log\n"
    assert not problems(stdout="", stderr=gap)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"runs": [RUN, RUN]}, "ran twice"),
        ({"runs": [RUN, replace(RUN, attempt=2)]}, "more than it was allowed"),
        ({"runs": [RUN, replace(RUN, attempt=2)]}, "after it had succeeded"),
        ({"runs": [replace(RUN, misread=True)]}, "not given the files"),
        ({"was_refused": True}, "ran all the same"),
        ({"job": None}, "`ls` does not know"),
        ({"report": None}, "never said how it ended"),
        ({"report": None, "is_gone": True}, "has vanished"),
        ({"runs": [], "report": {**REPORT, "state": "failed"}}, "does not say why"),
        ({"runs": [replace(RUN, status=None)]}, "it was stopped"),
        ({"runs": [replace(RUN, status=3)]}, "reads succeeded"),
        ({"runs": [replace(RUN, status=3)], "report": None}, "exited with 0, and the job with 3"),
        ({"exit_status": 125}, "exited with 125, and reports"),
        ({"report": {**REPORT, "state": "running"}}, "still running"),
        ({"report": {**REPORT, "state": "cancelled"}}, "reads cancelled"),
        ({"report": {**REPORT, "state": "lost", "reason": "killed"}}, "reads lost"),
        ({"report": {**REPORT, "state": "failed", "exit_code": None}}, "as never started"),
        (
            {
                "order": Order("job1", statuses=(3, 0)),
                "runs": [replace(RUN, status=3)],
                "report": {**REPORT, "state": "failed", "exit_code": 3},
            },
            "was not retried",
        ),
        ({"stdout": LOGS["stdout"][:-1]}, "stdout lacks"),
        ({"stderr": LOGS["stderr"] * 2}, "stderr has more"),
        ({"record": None}, "has no record"),
        ({"record": replace(KEPT, stdout="")}, "record's stdout lacks"),
        ({"record": replace(KEPT, report={**KEPT.report, "exit_code": 3})}, "its record says"),
        ({**OF_A_SWEEP, "parts": [TRUE, FAILED_PART]}, "its parts ended with [0, 3]"),
        ({**OF_A_SWEEP, "parts": [TRUE, replace(TRUE, record=None)]}, "no record of job1"),
        ({**OF_WORKERS, "parts": [TRUE, replace(TRUE, outputs={})]}, "model is missing"),
        ({**OF_WORKERS, "report": {**REPORT, "state": "lost"}}, "its coordinator alive"),
        ({**OF_WORKERS, "report": {**REPORT, "state": "failed", "exit_code": 4}}, "failed with 4"),
        ({"outputs": {}}, "model is missing"),
        ({"outputs": set_aside(before_attempt=1)}, "model is missing"),
        ({"outputs": {**OUTPUTS, "model": OUTPUTS["model"][:-1]}}, "model is damaged"),
        ({"runs": [replace(RUN, shared="n1-0")]}, "shared GPU n1-0"),
        ({"evidence": {"complaints": [("ls", "error: a bug in ferry: KeyError")]}}, "KeyError"),
        ({"evidence": {"leftovers": ["process 7"]}}, "left behind"),
    ],
)
def test_a_broken_promise_is_found(changes, problem):
    assert problem in problems(**changes)


def test_the_witness_sees_a_shared_gpu_and_a_wrong_input(tmp_path):
    (tmp_path / "input").write_bytes(program.content("job1", "input", 4096))
    env = {"FERRY_JOB": "abc", "FERRY_ATTEMPT": "1", "CUDA_VISIBLE_DEVICES": "0"}

    def start(name, seconds):
        command = [sys.executable, program.__file__, tmp_path, name, seconds, "10", "3"]
        return subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.DEVNULL)

    with start("job1", "600") as holder:
        eventually(lambda: any(run.printed for run in runs_in(tmp_path / "job1")))
        status = start("job2", "0").wait()
        holder.kill()
    [first], [second] = runs_in(tmp_path / "job1"), runs_in(tmp_path / "job2")
    assert (first.shared, first.misread, first.status) == (None, False, None)
    assert (second.shared, second.misread, second.status, status) == ("host-0", True, 3, 3)
    assert outputs_in(tmp_path)["model"] == program.content("job2", "model", 10)


def test_leftovers_are_seen(lab):
    host = lab.host(gpus=lab.gpus(1))
    job = lab.until(lab.detach("--on", "gpu6", "--", "sleep", "300"), "running")["id"]
    ground = SimpleNamespace(lab=lab, cluster=SimpleNamespace(run=lambda *_: "7 PENDING"))
    for what in ("(job)", "(keeper)", "(supervisor)", "(guard)", "Slurm job 7"):
        eventually(lambda what=what: what in " ".join(leftovers.still_going(ground)))
    assert leftovers.in_ledger(host.ledger)
    assert str(host.root / "jobs" / job) in leftovers.on_host(host.root)

    lab.ferry("cancel", job)
    lab.ferry("clean", "--on", "gpu6")
    assert not leftovers.on_host(host.root) + leftovers.in_ledger(host.ledger)
    for folder in (host.root / "claims", lab.home):
        (folder / f".x.{os.urandom(6).hex()}.tmp").touch()
    assert len(leftovers.on_host(host.root)) == len(leftovers.on_laptop(lab.home)) == 1


def test_an_error_in_a_hosts_log_counts_unless_it_is_a_full_disk(tmp_path):
    root = Root(tmp_path)
    for error in (OSError(errno.ENOSPC, "No space left on device"), KeyError("gpus")):
        try:
            raise error
        except Exception:
            error_log.record(root, "a supervisor")
        if isinstance(error, OSError):
            os.truncate(root.error_log, root.error_log.stat().st_size - 30)
    [found] = leftovers.in_error_log(tmp_path)
    assert found.endswith("KeyError: 'gpus'") and "OSError" not in found
