"""The supervisor: takes one job from its folder to its final state."""

from __future__ import annotations

import time
from abc import abstractmethod
from contextlib import suppress
from functools import partial
from typing import Callable

from gpuferry.agent.env import own_copies, provision
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.run import gpu_proof, launch, shim
from gpuferry.agent.run.launch import Launch
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.streams import Streams
from gpuferry.agent.run.watch import Watch
from gpuferry.agent.store import working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Attempt, Job
from gpuferry.agent.store.pins import wait_for_cleaning
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name

_PAUSE_BEFORE_RETRY_S = 1


class Supervisor(JobRunner):
    """Its subclasses know where GPUs come from."""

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
        with suppress(OSError), self._job.task.supervisor.beating():
            own_copies.release(self._job, self._note)
        self._conclude(outcome)

    def _conclude(self, outcome: Outcome) -> None:
        self._dismiss_nodes()
        self._finish(outcome)

    def _run_attempt(self) -> Outcome:
        environment = self._prepare()
        self._take_gpus()
        command = self._launch(environment)
        command = command._replace(inherited=self._inherited())
        start = self._warm_start(command) if self._job.plan.warm else shim.start
        self._job.task.lay_ballast()
        streams = Streams(self._job.plan, self._attempt)
        try:
            self._update(
                state=State.RUNNING, started=self._status.started or time.time(), reason=None
            )
            start(self._job, self._attempt, command, streams)
            if not self._attempt.start():
                raise FerryError(f"could not start the job on {host_name()}", "ferry clean")
            self._after_start()
            return self._watch(streams)
        finally:
            streams.close()

    def _warm_start(self, command: Launch) -> Callable[[Job, Attempt, Launch, Streams], None]:
        from gpuferry.agent.run.warm import Cold, handover, warmers

        try:
            return partial(
                handover.start, warmers.connect(self._job, command, self._pause, self._note)
            )
        except Cold as why:
            self._note(f"starting cold: {why}")
            if (sweep := self._job.sweep) and self._job.id == f"{sweep.id}.1":  # for them all
                sweep.task.attempt(1).note(f"starting cold: {why}")
            return shim.start

    def _launch(self, environment: Environment) -> Launch:
        if self._is_distributed:
            from gpuferry.agent.distributed import supervisor

            return supervisor.coordinator(self._job, self._attempt)
        gpus = self._gpu_variables()
        with self._job.task.supervisor.beating():
            gpu_proof.prove(self._job, self._attempt, environment, gpus, lambda: self._pause(0))
            environment = own_copies.if_needed(
                self._job, environment, lambda: self._pause(0), self._note
            )
        self._pause(0)
        return launch.prepare(self._job, self._attempt, environment, gpus)

    @property
    def _is_distributed(self) -> bool:
        return bool(self._job.plan.shape and not self._job.plan.is_node)

    def _dismiss_nodes(self) -> None:
        if self._is_distributed:
            from gpuferry.agent.distributed import supervisor

            with self._job.task.supervisor.beating():
                supervisor.dismiss_nodes(self._job)

    def _prepare(self) -> Environment:
        with self._job.task.supervisor.beating():
            wait_for_cleaning(self._job.root)
            working_copy.make(self._job, lambda: self._pause(0.2))
            return provision.provide(self._job, self._pause, self._note)

    @abstractmethod
    def _take_gpus(self) -> None:
        """Leaves them in the state."""

    @abstractmethod
    def _gpu_variables(self) -> dict[str, str]:
        """What keeps the job on them."""

    @abstractmethod
    def _new_watch(self, streams: Streams | None) -> Watch:
        """For the attempt that has started."""

    def _inherited(self) -> list[int]:
        """Descriptors that the job is to have."""
        return []

    def _after_start(self) -> None:
        """For what should not delay the job's first line."""

    def _adopt(self) -> Outcome:
        """Take over an attempt that an earlier supervisor started."""
        return self._watch(None)

    def _watch(self, streams: Streams | None) -> Outcome:
        with suppress(OSError):
            store = BlobStore(self._job.root)
            # Not earlier, when the user would wait for it.
            files.sync((self._job.sweep or self._job).path / "job.json")
            for digest in self._job.plan.cargo.trees:
                files.sync(store.path(digest))
        return self._new_watch(streams).until_ended()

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
