"""The supervisor, which takes one job from its folder to its final state on any scheduler."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import partial
from typing import Callable

from gpuferry.agent.env import provision, writable_copy
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.run import gpu_proof, launch, pipelines, shim
from gpuferry.agent.run.allocation import Deferred, NewAllocation
from gpuferry.agent.run.launch import Launch
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.streams import Streams
from gpuferry.agent.run.watch import Watch
from gpuferry.agent.store import earlier_attempts, working_copy
from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import wait_for_cleaning
from gpuferry.core.model.plan import Kind
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system import files
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import Wakeup, duration_s

_PAUSE_BEFORE_RETRY_S = duration_s("retry-pause", 1)
_FULL_DISK_PATIENCE_S = 60


class Supervisor(JobRunner):
    """Prepares, starts, watches and retries a job. An `Allocation` does the scheduler's part."""

    def __init__(self, job: Job, wakeup: Wakeup, new_allocation: NewAllocation) -> None:
        super().__init__(job, wakeup)
        self._allocation = new_allocation(self)

    def run(self) -> None:
        try:
            outcome = self._run_attempts()
        except Deferred:
            return
        except Exception as failure:
            if self.attempt.start():
                raise  # the job may well be running: a successor will adopt it
            outcome = self.outcome_of(failure)
        with suppress(OSError), self.job.task.supervisor.beating():
            writable_copy.release(self.job, self.note)
        if final := self._allocation.release(outcome):
            self.finish(final)

    def leave(self) -> None:
        super().leave()
        self._allocation.after_leaving()

    def pause(self, seconds: float) -> None:
        super().pause(seconds)
        self._allocation.check()

    def _run_attempts(self) -> Outcome:
        outcome = self._watch(None) if self.attempt.start() else self._run_patiently()
        while self._allocation.deserves_retry(outcome) and self._allocation.can_run_again(outcome):
            why = outcome.reason or f"it exited with status {outcome.exit_code}"
            self.attempt = self.job.task.attempt(self.attempt.number + 1)
            most = self.job.plan.retries + 1
            self.note(f"{why}; starting attempt {self.attempt.number} of {most}")
            self.sleep(_PAUSE_BEFORE_RETRY_S)
            outcome = self._run_patiently()
        # Comparing outputs can take seconds, which an allocation that is ending does not have.
        if outcome.state != State.TIMEOUT and not self._allocation.deserves_retry(outcome):
            self._drop_unchanged_outputs(self.attempt.number - 1)
        return outcome

    def _run_patiently(self) -> Outcome:
        """Run an attempt. If the job has run or queued before, wait a while on a full disk."""
        may_wait = self.status.started or self.status.state == State.QUEUED
        deadline = time.monotonic() + _FULL_DISK_PATIENCE_S
        while True:
            try:
                return self._run_attempt()
            except OSError as error:
                is_passing = error.errno in DISK_FULL and time.monotonic() < deadline
                if self.attempt.start() or not (may_wait and is_passing):
                    raise
            self.sleep(_PAUSE_BEFORE_RETRY_S)

    def _run_attempt(self) -> Outcome:
        if is_next_step := bool(self.job.plan.after) and not self.status.started:
            self._allocation.require_turn()
        self._allocation.prepare()
        with self.job.task.supervisor.beating():
            wait_for_cleaning(self.job.root)
            working_copy.make(self.job, lambda: self.pause(0.2))
            environment = provision.provide(self.job, self.pause, self.note)
        if is_next_step:
            pipelines.wait_for_turn(self)
        if self.status.started:
            self._keep_last_outputs()
        self.pause(0)  # a job that was cancelled before it had a supervisor must not start
        self.job.require_secrets()  # again, since the wait for its turn may have been long
        self._allocation.acquire()
        # Skip the check on a retry by root, since the job itself may have written to its data.
        if not (self.status.started and os.geteuid() == 0):
            with self.job.task.supervisor.beating():
                working_copy.check_data(self.job, lambda: self.pause(0.2))
        command = self._allocation.complete(self._command(environment))
        # A distributed job's tasks run in the container, but its coordinator does not.
        if self.job.plan.kind is not Kind.DISTRIBUTED:
            command = launch.contained(self.job, environment, command)
        start = self._warm_start(command) if self.job.plan.warm else shim.start
        self.job.task.lay_ballast()
        streams = Streams(self.job.plan, self.attempt)
        try:
            started = self.status.started or time.time()
            self.update(state=State.RUNNING, started=started, reason=None)
            start(self.job, self.attempt, command, streams)
            if not self.attempt.start():
                raise FerryError(f"could not start the job on {host_name()}", "ferry clean")
            return self._watch(streams)
        finally:
            streams.close()

    def _keep_last_outputs(self) -> None:
        """Copy what the last attempt left, before this one can overwrite it."""
        if self.attempt.number > 1 and self._allocation.keeps_attempts:
            self._drop_unchanged_outputs(self.attempt.number - 2)
            with suppress(OSError), self.job.task.supervisor.beating():
                earlier_attempts.keep(self.job, self.attempt.number - 1)

    def _drop_unchanged_outputs(self, number: int) -> None:
        """Keep only those copies of an attempt's outputs that the next attempt has replaced."""
        if number > 0 and number in earlier_attempts.numbers(self.job):
            with suppress(OSError), self.job.task.supervisor.beating():
                if count := earlier_attempts.drop_unchanged(self.job, number):
                    self.note(
                        f"attempt {number + 1} replaced {count_of(count, 'file')}; "
                        f"ferry pull {self.job.id} --attempt {number} fetches what was there"
                    )

    def _command(self, environment: Environment) -> Launch:
        if self.job.plan.kind is Kind.DISTRIBUTED:
            return launch.coordinator(self.job, self.attempt)
        gpus, check = self._allocation.gpu_variables(), partial(self.pause, 0)
        with self.job.task.supervisor.beating():
            gpu_proof.prove(self.job, self.attempt, environment, gpus, check)
            environment = writable_copy.if_needed(self.job, environment, check, self.note)
        check()
        return launch.prepare(self.job, self.attempt, environment, gpus)

    def _warm_start(self, command: Launch) -> Callable[[Job, Attempt, Launch, Streams], None]:
        from gpuferry.agent.run.warm import ColdStart, handover, warmers

        try:
            warmer = warmers.connect(self.job, command, self.pause, self.note)
        except ColdStart as why:
            self.note(f"starting cold: {why}")
            if (sweep := self.job.sweep) and self.job.number == sweep.trial_numbers()[0]:
                sweep.task.attempt(1).note(f"starting cold: {why}")
            return shim.start
        return partial(handover.start, warmer)

    def _watch(self, streams: Streams | None) -> Outcome:
        """Watch the attempt to its end. `streams` is None if an earlier supervisor started it."""
        self._allocation.on_running(is_adopted=streams is None)
        # Sync the plan and its trees only now, so that the user does not wait for it at launch.
        with suppress(OSError):
            files.sync((self.job.sweep or self.job).path / "job.json")
            for digest in self.job.plan.cargo.trees:
                files.sync(BlobStore(self.job.root).path(digest))
        watch = Watch(self.job, self.attempt, self.wakeup, self._allocation, streams)
        return self._allocation.judge(watch, watch.until_ended())
