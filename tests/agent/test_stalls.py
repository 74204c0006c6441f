"""Jobs that make no progress, and quiet ones that do."""

from collections import Counter
from unittest.mock import Mock

import pytest

from gpuferry.agent.run import stalls
from gpuferry.agent.run.stalls import Activity, Lull, LullDetector, StallWatch, Work
from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import NodeTask
from gpuferry.core.system import records
from tests.bed.browser import start_ui
from tests.bed.waiting import eventually
from tests.web.test_pages import text_of

IDLE, COMPUTING, STOPPED = Lull(True, False), Lull(False, False), Lull(True, True)


@pytest.mark.parametrize(
    ("each_second", "lull"),
    [
        ({}, IDLE),
        ({"processor_s": 0.01, "moved_bytes": 1000}, IDLE),
        ({"processor_s": 0.1}, COMPUTING),
        ({"moved_bytes": 100_000}, COMPUTING),
        ({"is_gpu_busy": True}, COMPUTING),
        ({"has_stopped_process": True}, STOPPED),
        ({"log_bytes": 1}, None),
    ],
)
def test_a_task_is_judged_by_its_last_window(each_second, lull):
    detector = LullDetector(60)

    def after(seconds):
        total = Counter({name: seconds * growth for name, growth in each_second.items()})
        work = Work(total["processor_s"], total["moved_bytes"])
        flags = total["is_gpu_busy"], total["has_stopped_process"]
        return Activity(seconds, total["log_bytes"], work, *flags)

    found = [detector.add(after(seconds)) for seconds in range(1, 200)]
    assert set(found[:60]) == {None} and set(found[60:]) == {lull}


@pytest.mark.parametrize(
    ("lulls", "in_lockstep", "is_stalled"),
    [
        ((IDLE, IDLE), True, True),
        ((IDLE, STOPPED), False, True),
        ((COMPUTING, STOPPED), True, True),  # the first spins in an all-reduce
        ((COMPUTING, STOPPED), False, False),
        ((COMPUTING, IDLE), True, False),  # the first evaluates, and the second waits for it
        ((None, STOPPED), True, False),
    ],
)
def test_a_job_is_stalled_when_no_task_gets_on(lulls, in_lockstep, is_stalled):
    by_task = dict(zip("ab", lulls, strict=True))
    assert stalls.are_stalled(by_task, in_lockstep=in_lockstep) == is_stalled
    assert stalls.stopped_task(by_task) == ("b" if STOPPED in lulls else None)


@pytest.mark.heavy
def test_a_stall_shows_while_it_lasts(lab):
    lab.shorten_waits("stall=2")
    gate, wait = lab.gate()
    lab.write("job.py", f"{wait.replace('.02', '.5')}\nwhile True: pass")
    job = lab.detach("job.py")
    eventually(lambda: "stalled" in lab.ferry("ls").stdout)
    assert "no output or work for" in lab.ferry("show", job).stdout
    assert (shown := lab.json("show", job))["state"] == "running" and shown["stalled_since"]
    assert "stalled" in lab.ferry("top").stdout
    _, link = start_ui(lab)
    eventually(lambda: "stalled" in text_of(link, "jobs"))
    assert "no output or work for" in text_of(link, f"jobs/{job}")
    gate.touch()
    eventually(lambda: not lab.json("show", job)["stalled_since"])


@pytest.mark.heavy
def test_the_limit_retries_a_stalled_job_and_spares_one_that_computes_quietly(lab):
    script = """
        import os, time
        if os.environ["FERRY_ATTEMPT"] == "1": time.sleep(300)
        end = time.time() + 5
        while time.time() < end: pass
    """
    done = lab.ferry("run", "--stall-limit=2s", "--retries=1", lab.write("job.py", script))
    assert "it made no progress for 2s; starting attempt 2 of 2" in done.stderr


@pytest.mark.heavy
def test_the_warning_starts_a_line_of_its_own_after_a_prompt(lab):
    terminal = lab.terminal("run", "--stall-limit=2s", lab.write("job.py", "input('name? ')").name)
    terminal.expect_exact("name? \r\nwarning: no output or work")
    terminal.expect_exact("it made no progress for 2s")


def test_a_restarted_supervisor_does_not_leave_its_predecessors_lull_standing(tmp_path):
    job, attempt = Mock(NodeTask, plan=Mock(stall_limit_s=60)), Attempt(tmp_path, 1)
    records.write(attempt.lull_record, {"lull": IDLE})
    StallWatch(job, attempt)
    assert not records.read(attempt.lull_record)
