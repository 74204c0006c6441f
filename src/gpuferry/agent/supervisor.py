"""The supervisor: takes one job from its folder to its final state."""

from __future__ import annotations

import time
from contextlib import suppress

from gpuferry.agent import environments, files, keeper, launch, proving, spares, workspace
from gpuferry.agent.environments import Environment
from gpuferry.agent.errors import FerryError
from gpuferry.agent.gpus import granting
from gpuferry.agent.gpus.ledger import Lease, Ledger
from gpuferry.agent.jobs import Job, Outcome
from gpuferry.agent.naming import host_name
from gpuferry.agent.pins import wait_for_cleaning
from gpuferry.agent.steward import Steward
from gpuferry.agent.store import Store
from gpuferry.agent.streams import Streams
from gpuferry.agent.wakeup import Wakeup
from gpuferry.agent.watch import Watch

_PAUSE_BEFORE_RETRY_S = 1


class Supervisor(Steward):
    def __init__(self, job: Job, wakeup: Wakeup) -> None:
        super().__init__(job, wakeup)
        self._lease: Lease | None = None

    def run(self) -> None:
        try:
            outcome = self._adopt() if self._attempt.start() else self._run_attempt()
            while self._retries_here(outcome):
                self._move_to_next_attempt(outcome)
                outcome = self._run_attempt()
        except Exception as failure:
            if self._attempt.start():
                raise  # the job may well be running: a successor will adopt it
            outcome = self._outcome_of(failure)
        if self._lease:
            self._lease.release()
        self._finish(outcome)

    def _run_attempt(self) -> Outcome:
        environment = self._prepare()
        self._take_gpus()
        gpus = self._gpu_variables()
        with self._job.task.supervisor.beating():
            proving.prove(self._job, self._attempt, environment, gpus, lambda: self._pause(0))
        self._pause(0)
        command = launch.prepare(self._job, self._attempt, environment, gpus)
        self._job.task.lay_ballast()
        streams = Streams(self._job.plan, self._attempt)
        try:
            self._update(state="running", started=self._state.started or time.time(), reason=None)
            keeper.start(self._job, self._attempt, command, streams)
            if not self._attempt.start():
                raise FerryError(f"could not start the job on {host_name()}", "ferry clean")
            self._make_spare()
            return self._watch(streams)
        finally:
            streams.close()

    def _prepare(self) -> Environment:
        with self._job.task.supervisor.beating():
            wait_for_cleaning(self._job.root)
            workspace.make(self._job, lambda: self._pause(0.2))
            return environments.provide(self._job, self._pause, self._note)

    def _take_gpus(self) -> None:
        if self._lease or not self._job.plan.gpus.number:
            return

        def on_wait(reason: str) -> None:
            if reason != self._state.reason:
                self._update(state="queued", reason=reason, gpus=[])
                self._note(reason)

        self._lease, gpus = granting.acquire(
            self._job.plan.gpus, self._job.id, self._pause, on_wait
        )
        self._update(gpus=[{"index": gpu.id, "uuid": gpu.uuid, "name": gpu.name} for gpu in gpus])
        self._note("using " + ", ".join(f"GPU {gpu.id} ({gpu.name})" for gpu in gpus))

    def _gpu_variables(self) -> dict[str, str]:
        # UUIDs, because CUDA and nvidia-smi number GPUs differently.
        return launch.confined_to([gpu["uuid"] for gpu in self._state.gpus])

    def _make_spare(self) -> None:
        with suppress(OSError):
            spares.make_in_background(self._job)

    def _adopt(self) -> Outcome:
        """Take over an attempt that an earlier supervisor started."""
        self._regain_gpus()
        return self._watch(None)

    def _regain_gpus(self) -> None:
        if self._state.gpus and self._attempt.processes():
            # Its processes are on these GPUs already, so there is nothing to contend for.
            uuids = [gpu["uuid"] for gpu in self._state.gpus]
            self._lease = Ledger().publish(self._job.id, uuids, self._job.plan.submitted)

    def _watch(self, streams: Streams | None) -> Outcome:
        with suppress(OSError):
            store = Store(self._job.root)
            # Not earlier, when the user would wait for it.
            files.sync(self._job.path / "job.json")
            for digest in self._job.plan.cargo.trees:
                files.sync(store.path(digest))
        return self._new_watch(streams).until_ended()

    def _new_watch(self, streams: Streams | None) -> Watch:
        return Watch(self._job, self._attempt, self._wakeup, self._lease, streams)

    def _deserves_retry(self, outcome: Outcome) -> bool:
        return (
            outcome.may_retry
            and self._attempt.number <= self._job.plan.retries
            and not self._job.firmest_request()
        )

    def _retries_here(self, outcome: Outcome) -> bool:
        return self._deserves_retry(outcome)

    def _move_to_next_attempt(self, outcome: Outcome) -> None:
        why = outcome.reason or f"it exited with status {outcome.exit_code}"
        self._attempt = self._job.task.attempt(self._attempt.number + 1)
        self._note(
            f"{why}; starting attempt {self._attempt.number} of {self._job.plan.retries + 1}"
        )
        self._sleep(_PAUSE_BEFORE_RETRY_S)
