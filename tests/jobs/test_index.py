"""The client's list of jobs, which several commands change at once."""

from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import State
from gpuferry.jobs import index
from gpuferry.jobs.index import KnownJob
from gpuferry.plan.config import Target

RUNNING = JobReport("abcd2345", State.RUNNING)
JOB = KnownJob(RUNNING.id, 1.0, Target("gpu6", "gpu6"))


def test_a_late_report_does_not_bring_back_a_job_that_was_taken_off_the_list(project):
    index.save(JOB)
    index.forget(JOB.id)
    assert index.update(JOB, RUNNING).report == RUNNING
    assert index.load(JOB.id) is None


def test_a_job_from_another_computer_is_added_and_a_known_one_keeps_its_project(project):
    index.add(JOB, RUNNING)
    assert index.load(JOB.id).report.state == State.RUNNING
    index.save(JOB._replace(project="/home/me/paper"))
    assert index.add(JOB, RUNNING).project == index.load(JOB.id).project == "/home/me/paper"


def test_a_job_whose_folder_is_gone_is_lost_unless_it_had_ended():
    assert JOB._replace(report=RUNNING).lost_if_active().report.state == State.LOST
    ended = JOB._replace(report=RUNNING._replace(state=State.SUCCEEDED))
    assert ended.lost_if_active() == ended
