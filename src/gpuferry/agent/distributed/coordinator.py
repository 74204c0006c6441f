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

from gpuferry.agent import processes, records
from gpuferry.agent.distributed import causes, locality, peers, profiling
from gpuferry.agent.distributed.ensemble import Ensemble, TaskFailed
from gpuferry.agent.distributed.evaluation import Feed
from gpuferry.agent.distributed.member import Member, NodeLost
from gpuferry.agent.distributed.merged_log import MergedLog
from gpuferry.agent.distributed.muster import Muster, TooFewNodes
from gpuferry.agent.distributed.progress import Progress
from gpuferry.agent.distributed.shape import CHIEF, EVALUATOR, WORKER, Seat, Shape, cast, workers_on
from gpuferry.agent.errors import FerryError, from_host_failure
from gpuferry.agent.jobs import CANCEL, INTERRUPT, KILL, Job, Outcome
from gpuferry.agent.naming import host_name
from gpuferry.agent.quantities import count_of
from gpuferry.agent.root import Root
from gpuferry.agent.sampling import Sampler
from gpuferry.agent.wakeup import Wakeup
from gpuferry.agent.watch import WINDING_DOWN_S, out_of_time

_TICK_S = 0.5
_IDLE_S = 10  # after which a task that outlives the chief is taken to wait for ever
_IDLE_SHARE = 0.05  # of a processor
_LINGERING_S = 600
_ADMISSION_POLL_S = 2


class _Stopped(Exception):
    """By the job's supervisor, which knows why."""


def coordinate(root: str, job_id: str) -> NoReturn:
    processes.set_name("ferry-coordinate")
    job = Job(Root(Path(root)), job_id)
    outcome = _Coordinator(job).run()
    if outcome.reason:
        records.write(job.task.last_attempt().cause_record, outcome._asdict())
    os._exit(outcome.exit_code or int(outcome.state != "succeeded"))


class _Coordinator:
    def __init__(self, job: Job) -> None:
        assert job.plan.shape
        self._job = job
        self._shape: Shape = job.plan.shape
        self._attempt = job.task.last_attempt()
        self._signals: list[int] = []
        self._wakeup = Wakeup(signal.SIGUSR1, signal.SIGHUP)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._signals.append(number))
        self._log = MergedLog(self._attempt)
        self._members = [
            Member(job, endpoint, self._attempt.number, self._log, _wake)
            for endpoint in self._shape.endpoints
        ]
        self._muster = Muster(job, self._members, self._pause, self._on_waiting)
        self._ensemble = Ensemble(job, self._attempt.number, self._members, self._pause)
        self._feed = Feed(job, self._ensemble)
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
            outcome = Outcome("cancelled", 128 + (self._signals or [signal.SIGINT])[-1])
        except TaskFailed as failure:
            outcome = self._blame(failure.seat)
        except NodeLost as loss:
            outcome = causes.of_loss(self._job, loss)
        except TooFewNodes as shortage:
            outcome = self._job.lost(shortage.message)
        except Exception as failure:
            error = from_host_failure(failure, host_name())
            outcome = Outcome("failed", None, self._job.redact(error.message), error.hint)
        # A lost node shows first as an error in the tasks that depended on it.
        # Once the training has succeeded, the tasks that remain have nothing to save.
        grace_s = self._job.plan.grace_s
        self._stop_all(min(grace_s, _IDLE_S) if outcome.state == "succeeded" else grace_s)
        lost = next((member for member in self._ensemble.nodes if member.is_lost), None)
        if lost and outcome.state == "failed" and outcome.may_retry:
            self._save(culprit=None)
            outcome = causes.of_loss(self._job, NodeLost(lost))
        elif outcome.state == "cancelled" and self._ensemble.seats:
            chiefs = self._ensemble.state(self._ensemble.seats[0]).exit_code
            outcome = outcome._replace(exit_code=outcome.exit_code if chiefs is None else chiefs)
        self._log.flush(is_final=True)
        return outcome

    def _start(self) -> None:
        shape, ensemble = self._shape, self._ensemble
        candidates = [member for member in self._members if not member.endpoint.is_for_servers]
        least, most = shape.nodes, shape.most_nodes
        if shape.shards:
            is_first = self._attempt.number == 1
            present = self._muster.attendance(candidates, needs_all=is_first)
            ensemble.shares = locality.share_out(self._job, present, self._pause)
            candidates = [member for member in present if member.id in ensemble.shares]
            least = most = len(candidates)
        elif shape.servers and self._attempt.number > 1:  # any number of workers trains alike
            least = max(min(least, self._muster.survivors(candidates)), 1)
        crew = self._muster.gather(candidates, least, most)
        seats = cast(shape, [m.id for m in crew.workers], [m.id for m in crew.servers])
        self._log.marks_lines = len(seats) > 1
        ensemble.connect(seats, crew.leases)
        for line in self._announcements(len(crew.workers)):
            self._attempt.note(line)
        ensemble.start(seats)
        self._save(is_running=True, reason=None, started=self._progress.started or time.time())
        self._deadline = time.monotonic() + (self._job.plan.time_limit_s or math.inf)
        self._feed.begin()
        profiling.serve_requests(self._job, ensemble)

    def _announcements(self, nodes: int) -> list[str]:
        ensemble = self._ensemble
        lines = [ensemble.whereabouts(ensemble.seats)]
        has_gpus = any(map(ensemble.gpus, ensemble.with_role(WORKER)))
        if has_gpus and not all(map(ensemble.gpus, ensemble.with_role(EVALUATOR))):
            lines.append("the evaluator's node has no GPU to spare, so it runs on the CPU")
        if has_gpus and len(ensemble.nodes) > 1:
            with_rdma = [member.host for member in ensemble.nodes if member.report["has_rdma"]]
            if len(with_rdma) == len(ensemble.nodes):
                lines.append("every node has RDMA, for NCCL to use")
            elif with_rdma:
                lines.append(f"only {', '.join(with_rdma)} has RDMA, so NCCL uses plain sockets")
        if nodes < self._shape.nodes and not self._shape.shards:
            lines.append(f"warning: going on with workers on only {count_of(nodes, 'node')}")
        return lines

    def _supervise(self) -> Outcome:
        ensemble, chief = self._ensemble, self._ensemble.seats[0]
        sampler = Sampler(self._job.task)
        while True:
            for member in ensemble.nodes:
                if member.is_lost:
                    raise NodeLost(member)
            needed = [chief] if self._shape.servers else ensemble.with_role(WORKER)
            if all(ensemble.state(seat).state == "succeeded" for seat in needed):
                return self._wind_down()
            if self._is_interrupted:
                if not ensemble.state(chief).is_active and self._failed():
                    raise _Stopped
            elif failed := self._failed():
                self._recover(failed)
            if time.monotonic() > self._deadline:
                return out_of_time(self._job)
            self._admit_workers()
            sampler.take_if_due(ensemble.sample)
            self._pause(_TICK_S)

    def _failed(self) -> list[Seat]:
        states = {seat: self._ensemble.state(seat) for seat in self._ensemble.seats}
        return [
            seat
            for seat, state in states.items()
            if not state.is_active and state.state != "succeeded" and seat != self._feed.given_up
        ]

    def _recover(self, failed: Sequence[Seat]) -> None:
        """Start again those that the others can do without for a while, or raise."""
        ensemble, retries = self._ensemble, self._job.plan.retries
        alone = (EVALUATOR, WORKER) if self._shape.servers else (EVALUATOR,)
        if any(seat.role not in alone for seat in failed):
            # An earlier failure may be slower to be reported.
            self._pause_for(_TICK_S, unless_ended=ensemble.seats)
            vital = [seat for seat in self._failed() if seat.role not in alone]
            raise TaskFailed(causes.first_of(ensemble, vital))
        for seat in failed:
            cause, restarts = (
                causes.of_task(self._job, ensemble, seat),
                ensemble.restarts.get(seat, 0),
            )
            if restarts < retries:
                self._attempt.note(
                    f"{cause.reason}; starting it again ({restarts + 1} of {retries})"
                )
                ensemble.restart(seat)
            elif seat.role == EVALUATOR:
                self._attempt.note(f"warning: {cause.reason}; the training goes on without it")
                self._feed.given_up = seat
            else:
                raise TaskFailed(seat)

    def _admit_workers(self) -> None:
        shape, ensemble = self._shape, self._ensemble
        place = len(ensemble.with_role(WORKER)) // shape.workers_per_node
        if not shape.is_elastic or place >= shape.most_nodes or self._is_interrupted:
            return
        if time.monotonic() < self._admissions_at:
            return
        self._admissions_at = time.monotonic() + _ADMISSION_POLL_S
        if newcomer := self._muster.one_more(ensemble.nodes):
            member, lease = newcomer
            seats = workers_on(shape, member.id, place)
            try:
                ensemble.admit(seats, lease)
            except FerryError as error:
                self._attempt.note(f"warning: {member.host} cannot join: {error.message}")
                self._muster.pass_over(member)
            else:
                self._attempt.note(f"admitted {ensemble.whereabouts(seats)}")

    def _wind_down(self) -> Outcome:
        """The training is done. What still computes may finish; what only serves never would."""
        ensemble = self._ensemble
        self._feed.end()
        roles = (EVALUATOR,) if self._shape.runs_servers else (EVALUATOR, WORKER)
        began, used = time.monotonic(), dict.fromkeys(ensemble.with_role(*roles), -math.inf)
        while busy := [seat for seat in used if ensemble.state(seat).is_active]:
            now = {seat: ensemble.report(seat).get("processor_s", 0) for seat in busy}
            is_idle = all(now[seat] - used[seat] < _IDLE_S * _IDLE_SHARE for seat in busy)
            if is_idle or time.monotonic() - began > _LINGERING_S:
                self._attempt.note(f"the chief has ended; stopping {ensemble.whereabouts(busy)}")
                break
            used = now
            self._pause_for(_IDLE_S, unless_ended=busy)
        # Those that lose their servers as the chief ends have not spoilt its work.
        for seat in ensemble.with_role(EVALUATOR):
            if ensemble.state(seat).state == "failed":
                return self._blame(seat)._replace(may_retry=False)
        return Outcome("succeeded", 0)

    def _stop_all(self, grace_s: float) -> None:
        """The chief first, since it needs the servers to save its work."""
        ensemble, self._is_stopping = self._ensemble, True
        if signal.SIGTERM in self._signals:
            grace_s = math.inf  # the job's supervisor sees to the time
        for seats in (ensemble.with_role(CHIEF), ensemble.seats):
            for request, patience_s in ((CANCEL, grace_s), (KILL, 2 * peers.silence_s(self._job))):
                ensemble.ask(seats, request)
                self._pause_for(patience_s, unless_ended=seats)
        self._save()

    def _blame(self, seat: Seat) -> Outcome:
        if self._ensemble.member(seat).is_lost:
            return causes.of_loss(self._job, NodeLost(self._ensemble.member(seat)))
        self._save(culprit=seat.name)
        return causes.of_task(self._job, self._ensemble, seat)

    def _pause_for(self, seconds: float, unless_ended: Sequence[Seat]) -> None:
        deadline, state = time.monotonic() + seconds, self._ensemble.state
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
            self._ensemble.ask(self._ensemble.with_role(*roles), INTERRUPT)

    def _on_waiting(self, reason: str) -> None:
        if reason != self._progress.reason:
            self._attempt.note(reason)
            self._save(reason=reason)

    def _save(self, **changes: Any) -> None:
        tasks = list(map(self._ensemble.describe, self._ensemble.seats))
        progress = self._progress.with_tasks(tasks)._replace(**changes)
        if progress != self._progress:
            self._progress = progress.save(self._job)


def _wake() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
