"""The supervisor: takes one job from its folder to its final state.

It keeps nothing that the folder does not say, so one that is killed can be replaced at any point.
"""

from __future__ import annotations

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuferry.agent import (
    environments,
    files,
    keeper,
    launch,
    processes,
    proving,
    spares,
    workspace,
)
from gpuferry.agent.environments import Environment
from gpuferry.agent.errors import FerryError, from_host_failure
from gpuferry.agent.gpus import granting
from gpuferry.agent.gpus.ledger import Lease, Ledger
from gpuferry.agent.jobs import CANCEL, INTERRUPT, KILL, Job, Outcome
from gpuferry.agent.naming import host_name
from gpuferry.agent.pins import wait_for_cleaning
from gpuferry.agent.root import Root
from gpuferry.agent.store import Store
from gpuferry.agent.streams import Streams
from gpuferry.agent.wakeup import Wakeup
from gpuferry.agent.watch import Watch

_PAUSE_BEFORE_RETRY_S = 1
_SIGNALS = {INTERRUPT: signal.SIGINT, CANCEL: signal.SIGTERM, KILL: signal.SIGKILL}


class _Cancelled(Exception):
    """A request to stop came while no attempt was running."""


def supervise(root: str, job_id: str) -> None:
    wakeup = Wakeup(signal.SIGCHLD, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
    job = Job(Root(Path(root)), job_id)
    if job.task.supervisor.take() and job.task.state().is_active:
        processes.set_name("ferry-supervise")
        processes.adopt_orphans()
        _Supervisor(job, wakeup).run()


class _Supervisor:
    def __init__(self, job: Job, wakeup: Wakeup) -> None:
        self._job = job
        self._wakeup = wakeup
        self._state = job.task.state()
        self._attempt = job.task.last_attempt()
        self._lease: Lease | None = None
        self._last_note = ""

    def run(self) -> None:
        try:
            outcome = self._adopt() if self._attempt.start() else self._run_attempt()
            while self._deserves_retry(outcome):
                self._move_to_next_attempt(outcome)
                outcome = self._run_attempt()
        except _Cancelled:
            exit_code = 128 + _SIGNALS[self._job.firmest_request() or CANCEL]
            outcome = Outcome("cancelled", exit_code, "it was cancelled before it started")
        except Exception as failure:
            if self._attempt.start():
                raise  # the job may well be running: a successor will adopt it
            error = from_host_failure(failure, host_name())
            outcome = Outcome("failed", None, self._job.redact(error.message), error.hint)
        if self._lease:
            self._lease.release()
        self._finish(outcome)

    def _run_attempt(self) -> Outcome:
        environment = self._prepare()
        if self._job.plan.gpus.number and not self._lease:
            self._take_gpus()
        with self._job.task.supervisor.beating():
            proving.prove(
                self._job, self._attempt, environment, self._state.gpus, lambda: self._pause(0)
            )
        self._pause(0)
        uuids = [gpu["uuid"] for gpu in self._state.gpus]
        command = launch.prepare(self._job, self._attempt, environment, uuids)
        self._job.task.lay_ballast()
        streams = Streams(self._job.plan, self._attempt)
        try:
            self._update(state="running", started=self._state.started or time.time(), reason=None)
            keeper.start(self._job, self._attempt, command, streams)
            if not self._attempt.start():
                raise FerryError(f"could not start the job on {host_name()}", "ferry clean")
            with suppress(OSError):
                spares.make_in_background(self._job)
            return self._watch(streams)
        finally:
            streams.close()

    def _prepare(self) -> Environment:
        with self._job.task.supervisor.beating():
            wait_for_cleaning(self._job.root)
            workspace.make(self._job, lambda: self._pause(0.2))
            return environments.provide(self._job, self._pause, self._note)

    def _take_gpus(self) -> None:
        def on_wait(reason: str) -> None:
            if reason != self._state.reason:
                self._update(state="queued", reason=reason, gpus=[])
                self._note(reason)

        self._lease, gpus = granting.acquire(
            self._job.plan.gpus, self._job.id, self._pause, on_wait
        )
        self._update(gpus=[{"index": gpu.id, "uuid": gpu.uuid, "name": gpu.name} for gpu in gpus])
        self._note("using " + ", ".join(f"GPU {gpu.id} ({gpu.name})" for gpu in gpus))

    def _adopt(self) -> Outcome:
        """Take over an attempt that an earlier supervisor started."""
        if self._state.gpus and self._attempt.processes():
            # Its processes are on these GPUs already, so there is nothing to contend for.
            uuids = [gpu["uuid"] for gpu in self._state.gpus]
            self._lease = Ledger().publish(self._job.id, uuids, self._job.plan.submitted)
        return self._watch(None)

    def _watch(self, streams: Streams | None) -> Outcome:
        with suppress(OSError):
            store = Store(self._job.root)
            # Not earlier, when the user would wait for it.
            files.sync(self._job.path / "job.json")
            for digest in self._job.plan.cargo.trees:
                files.sync(store.path(digest))
        return Watch(self._job, self._attempt, self._wakeup, self._lease, streams).until_ended()

    def _deserves_retry(self, outcome: Outcome) -> bool:
        return (
            outcome.may_retry
            and self._attempt.number <= self._job.plan.retries
            and not self._job.firmest_request()
        )

    def _move_to_next_attempt(self, outcome: Outcome) -> None:
        why = outcome.reason or f"it exited with status {outcome.exit_code}"
        self._attempt = self._job.task.attempt(self._attempt.number + 1)
        self._note(
            f"{why}; starting attempt {self._attempt.number} of {self._job.plan.retries + 1}"
        )
        deadline = time.monotonic() + _PAUSE_BEFORE_RETRY_S
        while (left_s := deadline - time.monotonic()) > 0:
            self._pause(left_s)

    def _finish(self, outcome: Outcome) -> None:
        while self._job.path.exists():
            with suppress(OSError):  # a full disk or an absent file server may recover
                self._job.finish(outcome)
                return
            time.sleep(5)

    def _pause(self, seconds: float) -> None:
        self._job.task.supervisor.beat()
        if seconds:
            self._wakeup.sleep(seconds)
        if self._job.firmest_request():
            raise _Cancelled

    def _update(self, **changes: Any) -> None:
        self._state = self._state._replace(**changes)
        self._job.task.write_state(self._state)

    def _note(self, text: str) -> None:
        if text != self._last_note:
            self._last_note = text
            self._attempt.note(text)
