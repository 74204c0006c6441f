"""The coordinator process, which runs one attempt of a distributed job.

The job's supervisor runs the coordinator as the job's program. The coordinator prints the tasks'
output, exits with the job's status, and passes the signals that it gets on to the tasks.
"""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any, NoReturn, Sequence

from gpuferry.agent.distributed import peers
from gpuferry.agent.distributed.coordinator import locality, profiling
from gpuferry.agent.distributed.coordinator.gang_scheduler import GangScheduler, TooFewNodes
from gpuferry.agent.distributed.coordinator.merged_log import MergedLog
from gpuferry.agent.distributed.coordinator.node_client import NodeClient, NodeLost
from gpuferry.agent.distributed.coordinator.progress import Progress
from gpuferry.agent.distributed.coordinator.task_group import TaskFailed, TaskGroup
from gpuferry.agent.distributed.coordinator.wind_down import (
    IDLE_S,
    EvaluatorFeed,
    wait_while_working,
)
from gpuferry.agent.run import stalls
from gpuferry.agent.run.runner import NodeFault
from gpuferry.agent.run.watch import WINDING_DOWN_S, out_of_time
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.agent.store.samples import Sampler
from gpuferry.core.model.state import CANCEL, INTERRUPT, KILL, Outcome, State
from gpuferry.core.model.topology import CHIEF, EVALUATOR, WORKER, TaskId, place_tasks, workers_on
from gpuferry.core.system import processes
from gpuferry.core.system.errors import FerryError, NoSuchJob, from_host_failure
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import Wakeup

_TICK_S = 0.5
_ADMISSION_POLL_S = 2
_MEASURABLE_SKEW_S = 0.05  # a smaller clock skew may be only a report's time in transit


class _Stopped(Exception):
    """The job's supervisor has stopped the attempt, and will record why."""


def coordinate(root: str, job_id: str) -> NoReturn:
    processes.set_name("ferry-coordinate")
    job = Job.open(Root(Path(root)), job_id)
    try:
        outcome = _Coordinator(job).run()
    except NoSuchJob:  # it was ended from outside as this process started
        outcome = Outcome(State.CANCELLED)
    if outcome.reason:
        try:
            job.task.write_using_ballast(job.task.last_attempt().cause_record, outcome._asdict())
        except OSError:  # the exit status still shows the failure
            job.task.last_attempt().mark_gap()
    os._exit(0 if outcome.state == State.SUCCEEDED else outcome.exit_code or FerryError.exit_status)


class _Coordinator:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._topology = job.plan.topology
        self._attempt = job.task.last_attempt()
        self._signals: list[int] = []
        self._wakeup = Wakeup(signal.SIGUSR1, signal.SIGHUP)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._signals.append(number))
        self._log = MergedLog(self._attempt)
        self._nodes = [
            NodeClient(job, endpoint, self._attempt.number, self._log, _wake)
            for endpoint in self._topology.endpoints
        ]
        self._gang_scheduler = GangScheduler(job, self._nodes, self._pause, self._on_waiting)
        self._task_group = TaskGroup(job, self._attempt.number, self._nodes, self._pause)
        self._feed = EvaluatorFeed(job, self._task_group)
        earlier = Progress.of(job)
        self._progress = Progress(
            self._attempt.number,
            started=earlier.started,
            tasks=earlier.tasks,
            former=earlier.former,
        )
        self._given_up: TaskId | None = None  # the evaluator, once it has failed for good
        self._is_stopping = False
        self._interrupted_at = -math.inf
        self._deadline = math.inf
        self._admissions_at = 0.0

    @property
    def _is_interrupted(self) -> bool:
        """Whether Ctrl-C was recent. A script can ignore it, and a later failure is real."""
        return time.monotonic() - self._interrupted_at < WINDING_DOWN_S

    @property
    def _has_ever_run(self) -> bool:
        """Whether all tasks have started once, so a later failure to start may be temporary."""
        return self._progress.started is not None

    def run(self) -> Outcome:
        outcome = self._try()
        # Once the training has succeeded, the tasks that remain have nothing to save.
        grace_s = self._job.plan.grace_s
        self._stop_all(min(grace_s, IDLE_S) if outcome.state == State.SUCCEEDED else grace_s)
        # A lost node shows first as an error in the tasks that depended on it.
        lost = self._task_group.lost_node
        if lost and outcome.state == State.FAILED and outcome.may_retry:
            self._save(culprit=None)
            outcome = _outcome_of_loss(self._job, NodeLost(lost))
        elif outcome.state == State.CANCELLED and self._task_group.tasks:
            chief_code = self._task_group.status(self._task_group.tasks[0]).exit_code
            if chief_code is not None:
                outcome = outcome._replace(exit_code=chief_code)
        if outcome.lost_node and (bad_hosts := self._gang_scheduler.bad_hosts()):
            outcome = outcome._replace(lost_node=bad_hosts)  # others may have been lost with it
        self._log.flush(is_final=True)
        return outcome

    def _try(self) -> Outcome:
        """Start the tasks, and return as soon as the attempt's outcome is known."""
        try:
            self._start()
            return self._supervise()
        except _Stopped:
            return Outcome(State.CANCELLED, 128 + (self._signals or [signal.SIGINT])[-1])
        except TaskFailed as failure:
            return self._blame(failure.task)
        except NodeLost as loss:
            return _outcome_of_loss(self._job, loss)
        except TooFewNodes as shortage:
            return self._outcome_of_shortage(shortage)
        except NodeFault as fault:
            bad_hosts = self._gang_scheduler.bad_hosts()
            return Outcome(State.FAILED, None, fault.message, fault.hint, True, bad_hosts)
        except Exception as failure:
            error = from_host_failure(failure, host_name())
            reason = self._job.secrets.redact(error.message)
            return Outcome(State.FAILED, None, reason, error.hint, may_retry=self._has_ever_run)

    def _outcome_of_shortage(self, shortage: TooFewNodes) -> Outcome:
        lost = self._job.lost(shortage.message)
        if not self._has_ever_run:  # so there is nothing to resume
            return lost._replace(state=State.FAILED, hint=f"ferry rerun {self._job.id}")
        # A pool has no further spare, but Slurm can allocate other nodes.
        bad_hosts = self._gang_scheduler.bad_hosts() if self._job.plan.batch else None
        return lost._replace(may_retry=bool(bad_hosts), lost_node=bad_hosts)

    def _start(self) -> None:
        topology, task_group = self._topology, self._task_group
        candidates = [node for node in self._nodes if not node.endpoint.is_for_servers]
        least, most = topology.nodes, topology.most_nodes
        if topology.shards:
            is_first = self._attempt.number == 1
            present = self._gang_scheduler.ready_nodes(candidates, needs_all=is_first)
            task_group.shares = locality.assign_partitions(self._job, present, self._pause)
            candidates = [node for node in present if node.id in task_group.shares]
            least = most = len(candidates)
        # With parameter servers, a retry can go on with fewer workers.
        elif topology.servers and self._attempt.number > 1:
            least = max(min(least, self._gang_scheduler.survivors(candidates)), 1)
        gang = self._gang_scheduler.gather(candidates, least, most)
        tasks = place_tasks(topology, [n.id for n in gang.workers], [n.id for n in gang.servers])
        self._log.marks_lines = len(tasks) > 1
        task_group.connect(tasks, gang.leases)
        for line in self._announcements(len(gang.workers)):
            self._attempt.note(line)
        task_group.start(tasks)
        self._save(is_running=True, reason=None, started=self._progress.started or time.time())
        self._deadline = time.monotonic() + (self._job.plan.time_limit_s or math.inf)
        self._feed.begin()
        profiling.serve_requests(self._job, task_group)

    def _announcements(self, node_count: int) -> list[str]:
        task_group = self._task_group
        lines = [task_group.describe_placement(task_group.tasks)]
        has_gpus = any(map(task_group.gpus, task_group.with_role(WORKER)))
        if has_gpus and not all(map(task_group.gpus, task_group.with_role(EVALUATOR))):
            lines.append("the evaluator's node has no GPU to spare, so it runs on the CPU")
        if has_gpus and len(task_group.nodes) > 1:
            with_rdma = [node.host for node in task_group.nodes if node.report["has_rdma"]]
            if len(with_rdma) == len(task_group.nodes):
                lines.append("every node has RDMA, for NCCL to use")
            elif with_rdma:
                lines.append(f"only {', '.join(with_rdma)} has RDMA, so NCCL uses plain sockets")
        if node_count < self._topology.nodes and not self._topology.shards:
            lines.append(f"warning: going on with workers on only {count_of(node_count, 'node')}")
        return lines

    def _supervise(self) -> Outcome:
        task_group, chief = self._task_group, self._task_group.tasks[0]
        sampler = Sampler(self._job.task)
        stall_record = stalls.StallRecord(self._job, self._attempt)
        while True:
            if lost := task_group.lost_node:
                raise NodeLost(lost)
            needed = [chief] if self._topology.servers else task_group.with_role(WORKER)
            if all(task_group.status(task).state == State.SUCCEEDED for task in needed):
                return self._wind_down()
            if self._is_interrupted:
                if not task_group.status(chief).is_active and self._failed():
                    raise _Stopped
            elif failed := self._failed():
                self._recover(failed)
            if time.monotonic() > self._deadline:
                return out_of_time(self._job)
            lulls = task_group.lulls()
            is_stalled = stalls.are_stalled(lulls, in_lockstep=not self._topology.servers)
            suspect = stalls.stopped_task(lulls)
            if stalled_outcome := stall_record.update(is_stalled=is_stalled, suspect=suspect):
                return stalled_outcome
            self._release_finished_gpus()
            self._admit_workers()
            sampler.take_if_due(task_group.sample)
            self._pause(_TICK_S)

    def _failed(self) -> list[TaskId]:
        states = {task: self._task_group.status(task) for task in self._task_group.tasks}
        return [
            task
            for task, status in states.items()
            if not status.is_active and status.state != State.SUCCEEDED and task != self._given_up
        ]

    def _recover(self, failed: Sequence[TaskId]) -> None:
        """Restart failed tasks that the others can do without for a while, or raise."""
        task_group, retries = self._task_group, self._job.plan.retries
        restartable = (EVALUATOR, WORKER) if self._topology.servers else (EVALUATOR,)
        if any(task.role not in restartable for task in failed):
            # An earlier failure may be slower to be reported.
            self._pause_for(_TICK_S, unless_ended=task_group.tasks)
            vital = [task for task in self._failed() if task.role not in restartable]
            raise TaskFailed(_first_to_fail(task_group, vital))
        for task in failed:
            cause = _outcome_of_task(self._job, task_group, task)
            restarts = task_group.restarts.get(task, 0)
            if restarts < retries:
                self._attempt.note(
                    f"{cause.reason}; starting it again ({restarts + 1} of {retries})"
                )
                task_group.restart(task)
            elif task.role == EVALUATOR:
                self._attempt.note(f"warning: {cause.reason}; the training goes on without it")
                self._given_up = task
            else:
                raise TaskFailed(task)

    def _admit_workers(self) -> None:
        topology, task_group = self._topology, self._task_group
        place = len(task_group.with_role(WORKER)) // topology.workers_per_node
        if not task_group.has_room or self._is_interrupted:
            return
        if time.monotonic() < self._admissions_at:
            return
        self._admissions_at = time.monotonic() + _ADMISSION_POLL_S
        if newcomer := self._gang_scheduler.take_spare(task_group.nodes):
            node, lease = newcomer
            tasks = workers_on(topology, node.id, place)
            try:
                task_group.admit(tasks, lease)
            except FerryError as error:
                self._attempt.note(f"warning: {node.host} cannot join: {error.message}")
                self._gang_scheduler.back_off(node)
            else:
                self._attempt.note(f"admitted {task_group.describe_placement(tasks)}")

    def _wind_down(self) -> Outcome:
        """After training, wait for tasks that have work left, but not for those that serve."""
        task_group = self._task_group

        def pause(seconds: float, remaining: Sequence[TaskId]) -> None:
            self._release_finished_gpus(is_over=True)
            self._pause_for(seconds, unless_ended=remaining)

        if self._topology.runs_servers:
            task_group.ask(task_group.with_role(WORKER), CANCEL)
        roles = (EVALUATOR,) if self._topology.runs_servers else (EVALUATOR, WORKER)
        tasks, note = task_group.with_role(*roles), self._attempt.note
        wait_while_working(task_group, tasks, self._feed, self._deadline, pause, note)
        # Workers may fail as the chief ends and their servers go. Only an evaluator counts.
        for task in task_group.with_role(EVALUATOR):
            if task_group.status(task).state in (State.FAILED, State.LOST):
                return self._blame(task)._replace(may_retry=False)
        return Outcome(State.SUCCEEDED, 0)

    def _release_finished_gpus(self, *, is_over: bool = False) -> None:
        """Free the GPUs of finished tasks, and once the training is over, of failed ones too."""
        states = {task: self._task_group.status(task) for task in self._task_group.tasks}
        self._task_group.release_gpus_of(
            [
                task
                for task, status in states.items()
                if not status.is_active
                and (is_over or status.state == State.SUCCEEDED or task == self._given_up)
            ]
        )

    def _stop_all(self, grace_s: float) -> None:
        """Stop every task, the chief first, since it needs the servers to save its work."""
        task_group, self._is_stopping = self._task_group, True
        if signal.SIGTERM in self._signals:
            grace_s = math.inf  # the job's supervisor enforces the grace period
        for tasks in (task_group.with_role(CHIEF), task_group.tasks):
            for request, patience_s in ((CANCEL, grace_s), (KILL, 2 * peers.silence_s(self._job))):
                task_group.ask(tasks, request)
                self._pause_for(patience_s, unless_ended=tasks)
        self._save()

    def _blame(self, task: TaskId) -> Outcome:
        if (node := self._task_group.node_of(task)).is_lost:
            return _outcome_of_loss(self._job, NodeLost(node))
        self._save(culprit=task.name)
        status = self._task_group.status(task)
        cannot_start = status.state == State.FAILED and not (status.started or self._has_ever_run)
        outcome = _outcome_of_task(self._job, self._task_group, task)
        return outcome._replace(may_retry=not cannot_start)

    def _pause_for(self, seconds: float, unless_ended: Sequence[TaskId]) -> None:
        deadline, state = time.monotonic() + seconds, self._task_group.status
        while (left_s := deadline - time.monotonic()) > 0:
            if not any(state(task).is_active for task in unless_ended):
                return
            self._pause(min(left_s, _TICK_S))

    def _pause(self, seconds: float) -> None:
        """Sleep until a node has news. Raise if the job is to stop."""
        self._save()
        self._wakeup.sleep(seconds)
        self._log.flush()
        if self._is_stopping:
            return
        if signal.SIGTERM in self._signals or (self._signals and not self._progress.is_running):
            raise _Stopped
        if self._signals:
            self._signals.clear()
            self._interrupted_at = time.monotonic()
            roles = (CHIEF,) if self._topology.servers else (WORKER,)
            self._task_group.ask(self._task_group.with_role(*roles), INTERRUPT)

    def _on_waiting(self, reason: str) -> None:
        if reason != self._progress.reason:
            self._attempt.note(reason)
            self._save(reason=reason)

    def _save(self, **changes: Any) -> None:
        described = list(map(self._task_group.describe, self._task_group.tasks))
        progress = self._progress.with_tasks(described)._replace(**changes)
        if progress != self._progress:
            self._progress = progress.save(self._job)


def _wake() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


def _first_to_fail(task_group: TaskGroup, failed: Sequence[TaskId]) -> TaskId:
    """Return the task that failed first. One failure causes others, so only that one counts."""

    def end(task: TaskId) -> float:
        skew_s = task_group.node_of(task).clock_ahead_s
        ended = task_group.status(task).ended or 0
        return ended - skew_s if abs(skew_s) > _MEASURABLE_SKEW_S else ended

    return min(failed, key=end)


def _outcome_of_task(job: Job, task_group: TaskGroup, task: TaskId) -> Outcome:
    status = task_group.status(task)
    who = f"{task.title} on {task_group.node_of(task).host}"
    if status.reason:
        reason = f"{who} failed: {status.reason}"
    elif status.exit_code == 128 + signal.SIGKILL:
        reason = f"{who} was killed"
    else:
        reason = f"{who} exited with status {status.exit_code}"
    hint = status.hint or f"ferry logs --role {task.role}:{task.number} {job.id}"
    return Outcome(State.FAILED, status.exit_code, reason, hint)


def _outcome_of_loss(job: Job, loss: NodeLost) -> Outcome:
    return job.lost(loss.message)._replace(may_retry=True, lost_node=loss.node.host)
