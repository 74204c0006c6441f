"""How long an agent trusts what `sacct` has said of the jobs that `squeue` has dropped."""

import pytest

from gpuferry.agent.schedulers.slurm import commands, queue


@pytest.fixture
def answers(monkeypatch):
    """What `sacct` is to answer, call by call. `squeue` lists nothing."""
    due = []

    def ask_sacct(*_):
        if isinstance(answer := due.pop(0), Exception):
            raise answer
        return {job: queue.Entry(state, "/folder") for job, state in answer.items()}

    monkeypatch.setattr(queue, "_ask_sacct", ask_sacct)
    monkeypatch.setattr(commands, "table", lambda *_, **__: [])
    return due


def test_a_question_that_got_no_answer_is_asked_again(tmp_path, answers):
    answers += [{"1": "FAILED"}, commands.Unreachable("slurmdbd is down"), {"2": "NODE_FAIL"}]
    slurm = queue.Queue(tmp_path, None)
    assert slurm.sacct_entry("1", list).state == "FAILED"
    with pytest.raises(commands.Unreachable):
        slurm.sacct_entry("2", list)
    assert slurm.sacct_entry("2", list).state == "NODE_FAIL"


def test_a_prefetched_answer_lapses_with_another_agents_snapshot(tmp_path, answers):
    answers += [{"1": "FAILED", "2": "RUNNING"}, {"2": "NODE_FAIL"}]
    slurm = queue.Queue(tmp_path, None)
    slurm.sacct_entry("1", lambda: ["2"])
    shared = queue.Queue(tmp_path, None).ask()
    assert slurm.look(30).asked >= shared.asked
    assert slurm.sacct_entry("2", list).state == "NODE_FAIL"
