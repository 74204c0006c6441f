"""The coordinator: one attempt of a distributed job.

To the job's supervisor it is the job's program. Its output is the tasks', its exit status is the
job's, and the signals that it gets are meant for them.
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
from gpuferry.agent.distributed.coordinator import causes, locality, profiling
from gpuferry.agent.distributed.coordinator.evaluation import Feed
from gpuferry.agent.distributed.coordinator.gang_scheduler import GangScheduler, TooFewNodes
from gpuferry.agent.distributed.coordinator.merged_log import MergedLog
from gpuferry.agent.distributed.coordinator.node_client import NodeClient, NodeLost
from gpuferry.agent.distributed.coordinator.progress import Progress
from gpuferry.agent.distributed.coordinator.task_group import TaskFailed, TaskGroup
from gpuferry.agent.run.sampling import Sampler
from gpuferry.agent.run.watch import WINDING_DOWN_S, out_of_time
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import CANCEL, INTERRUPT, KILL, Outcome, State
from gpuferry.core.model.topology import (
    CHIEF,
    EVALUATOR,
    WORKER,
    TaskId,
    Topology,
    cast,
    workers_on,
)
from gpuferry.core.system import processes, records
from gpuferry.core.system.errors import FerryError, from_host_failure
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.wakeup import Wakeup

_TICK_S = 0.5
_IDLE_S = 10  # after which a task that outlives the chief is taken to wait for ever
_IDLE_SHARE = 0.05  # of a processor
_LINGERING_S = 600
_ADMISSION_POLL_S = 2


class _Stopped(Exception):
    """By the job's supervisor, which knows why."""


def coordinate(root: str, job_id: str) -> NoReturn:
    processes.set_name("ferry-coordinate")
    job = Job.open(Root(Path(root)), job_id)
    outcome = _Coordinator(job).run()
    if outcome.reason:
        records.write(job.task.last_attempt().cause_record, outcome._asdict())
    os._exit(outcome.exit_code or int(outcome.state != State.SUCCEEDED))


class _Coordinator:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._shape: Topology = job.plan.topology
        self._attempt = job.task.last_attempt()
        self._signals: list[int] = []
        self._wakeup = Wakeup(signal.SIGUSR1, signal.SIGHUP)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._signals.append(number))
        self._log = MergedLog(self._attempt)
        self._members = [
            NodeClient(job, endpoint, self._attempt.number, self._log, _wake)
            for endpoint in self._shape.endpoints
        ]
        self._gang_scheduler = GangScheduler(job, self._members, self._pause, self._on_waiting)
        self._task_group = TaskGroup(job, self._attempt.number, self._members, self._pause)
        self._feed = Feed(job, self._task_group)
        earlier = Progress.of(job)
        self._progress = Progress(
            self._attempt.number,
            started=earlier.started,
            tasks=earlier.tasks,
            former=earlier.former,
        )
        self._is_stopping = False
        self._interrupted_at = -math.inf
        self._deadline = math.inf
        self._admissions_at = 0.0

    @property
    def _is_interrupted(self) -> bool:
        """A script can shrug off Ctrl-C, and a failure long after is then a failure."""
        return time.monotonic() - self._interrupted_at < WINDING_DOWN_S

    def run(self) -> Outcome:
        try:
            self._start()
            outcome = self._supervise()
        except _Stopped:
            outcome = Outcome(State.CANCELLED, 128 + (self._signals or [signal.SIGINT])[-1])
        except TaskFailed as failure:
            outcome = self._blame(failure.seat)
        except NodeLost as loss:
            outcome = causes.of_loss(self._job, loss)
        except TooFewNodes as shortage:
            outcome = self._job.lost(shortage.message)
        except Exception as failure:
            error = from_host_failure(failure, host_name())
            outcome = Outcome(State.FAILED, None, self._job.redact(error.message), error.hint)
        # A lost node shows first as an error in the tasks that depended on it.
        # Once the training has succeeded, the tasks that remain have nothing to save.
        grace_s = self._job.plan.grace_s
        self._stop_all(min(grace_s, _IDLE_S) if outcome.state == State.SUCCEEDED else grace_s)
        lost = next((member for member in self._task_group.nodes if member.is_lost), None)
        if lost and outcome.state == State.FAILED and outcome.may_retry:
            self._save(culprit=None)
            outcome = causes.of_loss(self._job, NodeLost(lost))
        elif outcome.state == State.CANCELLED and self._task_group.seats:
            chiefs = self._task_group.status(self._task_group.seats[0]).exit_code
            outcome = outcome._replace(exit_code=outcome.exit_code if chiefs is None else chiefs)
        self._log.flush(is_final=True)
        return outcome

    def _start(self) -> None:
        shape, task_group = self._shape, self._task_group
        candidates = [member for member in self._members if not member.endpoint.is_for_servers]
        least, most = shape.nodes, shape.most_nodes
        if shape.shards:
            is_first = self._attempt.number == 1
            present = self._gang_scheduler.attendance(candidates, needs_all=is_first)
            task_group.shares = locality.share_out(self._job, present, self._pause)
            candidates = [member for member in present if member.id in task_group.shares]
            least = most = len(candidates)
        elif shape.servers and self._attempt.number > 1:  # any number of workers trains alike
            least = max(min(least, self._gang_scheduler.survivors(candidates)), 1)
        crew = self._gang_scheduler.gather(candidates, least, most)
        seats = cast(shape, [m.id for m in crew.workers], [m.id for m in crew.servers])
        self._log.marks_lines = len(seats) > 1
        task_group.connect(seats, crew.leases)
        for line in self._announcements(len(crew.workers)):
            self._attempt.note(line)
        task_group.start(seats)
        self._save(is_running=True, reason=None, started=self._progress.started or time.time())
        self._deadline = time.monotonic() + (self._job.plan.time_limit_s or math.inf)
        self._feed.begin()
        profiling.serve_requests(self._job, task_group)

    def _announcements(self, nodes: int) -> list[str]:
        task_group = self._task_group
        lines = [task_group.whereabouts(task_group.seats)]
        has_gpus = any(map(task_group.gpus, task_group.with_role(WORKER)))
        if has_gpus and not all(map(task_group.gpus, task_group.with_role(EVALUATOR))):
            lines.append("the evaluator's node has no GPU to spare, so it runs on the CPU")
        if has_gpus and len(task_group.nodes) > 1:
            with_rdma = [member.host for member in task_group.nodes if member.report["has_rdma"]]
            if len(with_rdma) == len(task_group.nodes):
                lines.append("every node has RDMA, for NCCL to use")
            elif with_rdma:
                lines.append(f"only {', '.join(with_rdma)} has RDMA, so NCCL uses plain sockets")
        if nodes < self._shape.nodes and not self._shape.shards:
            lines.append(f"warning: going on with workers on only {count_of(nodes, 'node')}")
        return lines

    def _supervise(self) -> Outcome:
        task_group, chief = self._task_group, self._task_group.seats[0]
        sampler = Sampler(self._job.task)
        while True:
            for member in task_group.nodes:
                if member.is_lost:
                    raise NodeLost(member)
            needed = [chief] if self._shape.servers else task_group.with_role(WORKER)
            if all(task_group.status(seat).state == State.SUCCEEDED for seat in needed):
                return self._wind_down()
            if self._is_interrupted:
                if not task_group.status(chief).is_active and self._failed():
                    raise _Stopped
            elif failed := self._failed():
                self._recover(failed)
            if time.monotonic() > self._deadline:
                return out_of_time(self._job)
            self._admit_workers()
            sampler.take_if_due(task_group.sample)
            self._pause(_TICK_S)

    def _failed(self) -> list[TaskId]:
        states = {seat: self._task_group.status(seat) for seat in self._task_group.seats}
        return [
            seat
            for seat, status in states.items()
            if not status.is_active
            and status.state != State.SUCCEEDED
            and seat != self._feed.given_up
        ]

    def _recover(self, failed: Sequence[TaskId]) -> None:
        """Start again those that the others can do without for a while, or raise."""
        task_group, retries = self._task_group, self._job.plan.retries
        alone = (EVALUATOR, WORKER) if self._shape.servers else (EVALUATOR,)
        if any(seat.role not in alone for seat in failed):
            # An earlier failure may be slower to be reported.
            self._pause_for(_TICK_S, unless_ended=task_group.seats)
            vital = [seat for seat in self._failed() if seat.role not in alone]
            raise TaskFailed(causes.first_of(task_group, vital))
        for seat in failed:
            cause, restarts = (
                causes.of_task(self._job, task_group, seat),
                task_group.restarts.get(seat, 0),
            )
            if restarts < retries:
                self._attempt.note(
                    f"{cause.reason}; starting it again ({restarts + 1} of {retries})"
                )
                task_group.restart(seat)
            elif seat.role == EVALUATOR:
                self._attempt.note(f"warning: {cause.reason}; the training goes on without it")
                self._feed.given_up = seat
            else:
                raise TaskFailed(seat)

    def _admit_workers(self) -> None:
        shape, task_group = self._shape, self._task_group
        place = len(task_group.with_role(WORKER)) // shape.workers_per_node
        if not shape.is_elastic or place >= shape.most_nodes or self._is_interrupted:
            return
        if time.monotonic() < self._admissions_at:
            return
        self._admissions_at = time.monotonic() + _ADMISSION_POLL_S
        if newcomer := self._gang_scheduler.one_more(task_group.nodes):
            member, lease = newcomer
            seats = workers_on(shape, member.id, place)
            try:
                task_group.admit(seats, lease)
            except FerryError as error:
                self._attempt.note(f"warning: {member.host} cannot join: {error.message}")
                self._gang_scheduler.pass_over(member)
            else:
                self._attempt.note(f"admitted {task_group.whereabouts(seats)}")

    def _wind_down(self) -> Outcome:
        """The training is done. What still computes may finish; what only serves never would."""
        task_group = self._task_group
        self._feed.end()
        roles = (EVALUATOR,) if self._shape.runs_servers else (EVALUATOR, WORKER)
        began, used = time.monotonic(), dict.fromkeys(task_group.with_role(*roles), -math.inf)
        while busy := [seat for seat in used if task_group.status(seat).is_active]:
            now = {seat: task_group.report(seat).get("processor_s", 0) for seat in busy}
            is_idle = all(now[seat] - used[seat] < _IDLE_S * _IDLE_SHARE for seat in busy)
            if is_idle or time.monotonic() - began > _LINGERING_S:
                self._attempt.note(f"the chief has ended; stopping {task_group.whereabouts(busy)}")
                break
            used = now
            self._pause_for(_IDLE_S, unless_ended=busy)
        # Those that lose their servers as the chief ends have not spoilt its work.
        for seat in task_group.with_role(EVALUATOR):
            if task_group.status(seat).state == State.FAILED:
                return self._blame(seat)._replace(may_retry=False)
        return Outcome(State.SUCCEEDED, 0)

    def _stop_all(self, grace_s: float) -> None:
        """The chief first, since it needs the servers to save its work."""
        task_group, self._is_stopping = self._task_group, True
        if signal.SIGTERM in self._signals:
            grace_s = math.inf  # the job's supervisor sees to the time
        for seats in (task_group.with_role(CHIEF), task_group.seats):
            for request, patience_s in ((CANCEL, grace_s), (KILL, 2 * peers.silence_s(self._job))):
                task_group.ask(seats, request)
                self._pause_for(patience_s, unless_ended=seats)
        self._save()

    def _blame(self, seat: TaskId) -> Outcome:
        if self._task_group.member(seat).is_lost:
            return causes.of_loss(self._job, NodeLost(self._task_group.member(seat)))
        self._save(culprit=seat.name)
        return causes.of_task(self._job, self._task_group, seat)

    def _pause_for(self, seconds: float, unless_ended: Sequence[TaskId]) -> None:
        deadline, state = time.monotonic() + seconds, self._task_group.status
        while (left_s := deadline - time.monotonic()) > 0:
            if not any(state(seat).is_active for seat in unless_ended):
                return
            self._pause(min(left_s, _TICK_S))

    def _pause(self, seconds: float) -> None:
        """Until there is news. Raises if the job is to stop."""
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
            roles = (CHIEF,) if self._shape.servers else (WORKER,)
            self._task_group.ask(self._task_group.with_role(*roles), INTERRUPT)

    def _on_waiting(self, reason: str) -> None:
        if reason != self._progress.reason:
            self._attempt.note(reason)
            self._save(reason=reason)

    def _save(self, **changes: Any) -> None:
        tasks = list(map(self._task_group.describe, self._task_group.seats))
        progress = self._progress.with_tasks(tasks)._replace(**changes)
        if progress != self._progress:
            self._progress = progress.save(self._job)


def _wake() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
