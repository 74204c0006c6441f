"""A job's resources in a pod, which Kubernetes can take away."""

from __future__ import annotations

import os

from gpuferry.agent.run.allocation import Allocation, RunningAttempt
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.schedulers import node_facts
from gpuferry.agent.schedulers.kubernetes import folder
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import kubernetes
from gpuferry.core.model.kubernetes import RETRY_HINT, HolderAccess
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system.errors import FerryError


def eviction(job: Job) -> Outcome:
    """Return the outcome of an eviction. Only a client that watches the pod learns the cause."""
    hint = f"ferry resume {job.id}; {RETRY_HINT}"
    return Outcome(State.FAILED, None, "its pod was deleted or evicted", hint, may_retry=True)


def disappearance(job: Job) -> Outcome:
    reason = "its pod ended without a word, as when it runs out of memory or its node fails"
    return job.lost(reason)._replace(may_retry=True)


class PodAllocation(Allocation):
    """A pod's GPUs, which it has from its start. After an eviction, the next pod retries."""

    def __init__(self, runner: JobRunner) -> None:
        super().__init__(runner)
        self._has_gpus = False
        # Without a shared volume, copies of earlier attempts' outputs would vanish with the pod.
        self.keeps_attempts = not HolderAccess.mounted().holder

    @property
    def _is_evicted(self) -> bool:
        return folder.eviction_notice(self._job).exists()

    def check(self) -> None:
        if self._is_evicted:
            raise FerryError("its pod was taken away before it could start")

    def prepare(self) -> None:
        # A distributed job's nodes each find their own GPUs.
        if not (self._has_gpus or self._is_distributed):
            gpus = node_facts.given_gpus(self._job)
            self._runner.update(gpus=gpus)
            self._has_gpus = True
            self._runner.note(
                f"pod {os.environ[kubernetes.POD_NAME]} runs on {os.environ[kubernetes.NODE_NAME]}"
                + "".join(f", GPU {gpu['index']} ({gpu['name']})" for gpu in gpus)
            )

    def acquire(self) -> None:
        """Wait for the other pods of a distributed job."""
        if self._is_distributed:
            from gpuferry.agent.distributed.membership import await_nodes

            self._runner.update(state=State.QUEUED, reason="it waits for its other pods")
            await_nodes(self._job, self._runner.pause)

    def poll(self, running: RunningAttempt) -> None:
        if running.exit_code is None and running.verdict is None and self._is_evicted:
            running.stop(eviction(self._job))

    def can_run_again(self, outcome: Outcome) -> bool:
        return not self._is_evicted

    def release(self, outcome: Outcome) -> Outcome | None:
        attempt = self._runner.attempt
        if self._is_evicted and not self._job.is_asked_to_stop():
            if not attempt.start():
                return None
            if self.deserves_retry(outcome):
                attempt.record_verdict(outcome)
                return None
        if self._is_distributed:
            from gpuferry.agent.distributed.membership import dismiss_nodes

            dismiss_nodes(self._job)
        return outcome
