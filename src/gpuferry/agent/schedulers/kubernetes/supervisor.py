"""The supervisor in a pod, which Kubernetes can take away."""

from __future__ import annotations

import os

from gpuferry.agent.env.environments import Environment
from gpuferry.agent.run import launch
from gpuferry.agent.run.streams import Streams
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.run.watch import Watch
from gpuferry.agent.schedulers import node_facts
from gpuferry.agent.schedulers.kubernetes import folder
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import kubernetes
from gpuferry.core.model.kubernetes import RETRY_HINT
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system.errors import FerryError


def eviction(job: Job) -> Outcome:
    """A pod is told no more than this. A client that sees it end learns the rest."""
    hint = f"ferry resume {job.id}; {RETRY_HINT}"
    return Outcome(State.FAILED, None, "its pod was deleted or evicted", hint, may_retry=True)


def disappearance(job: Job) -> Outcome:
    reason = "its pod ended without a word, as when it runs out of memory or its node fails"
    return job.lost(reason)._replace(may_retry=True)


class PodSupervisor(Supervisor):
    _has_gpus = False

    @property
    def _is_evicted(self) -> bool:
        return folder.eviction_notice(self._job).exists()

    def _prepare(self) -> Environment:
        if not (self._has_gpus or self._is_distributed):  # whose nodes each look for themselves
            self._update(gpus=node_facts.given_gpus(self._job))
            self._has_gpus = True
            self._note(
                f"pod {os.environ[kubernetes.POD_NAME]} runs on {os.environ[kubernetes.NODE_NAME]}"
                + "".join(f", GPU {gpu['index']} ({gpu['name']})" for gpu in self._status.gpus)
            )
        return super()._prepare()

    def _take_gpus(self) -> None:
        """Kubernetes has, before this process began."""
        if self._is_distributed:
            from gpuferry.agent.distributed import supervisor

            self._update(state=State.QUEUED, reason="it waits for its other pods")
            supervisor.await_nodes(self._job, self._pause)

    def _gpu_variables(self) -> dict[str, str]:
        return launch.for_gpus(self._status.gpus, self._job.plan)

    def _new_watch(self, streams: Streams | None) -> Watch:
        return _PodWatch(self._job, self._attempt, self._wakeup, None, streams)

    def _pause(self, seconds: float) -> None:
        super()._pause(seconds)
        if self._is_evicted:
            raise FerryError("its pod was taken away before it could start")

    def _retries_here(self, outcome: Outcome) -> bool:
        return self._deserves_retry(outcome) and not self._is_evicted

    def _is_for_the_next_pod(self, outcome: Outcome) -> bool:
        if not self._is_evicted or self._job.firmest_request():
            return False
        return self._deserves_retry(outcome) or not self._attempt.start()

    def _conclude(self, outcome: Outcome) -> None:
        if not self._is_for_the_next_pod(outcome):
            super()._conclude(outcome)
        elif self._attempt.start():
            self._attempt.record_verdict(outcome)


class _PodWatch(Watch):
    def _decide(self) -> None:
        is_running = self._exit_code is None and self._verdict is None
        if is_running and folder.eviction_notice(self._job).exists():
            self._condemn(eviction(self._job))
        super()._decide()
