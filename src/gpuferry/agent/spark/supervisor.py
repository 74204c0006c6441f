"""The supervisor on the edge host. The job's program is a coordinator, as on any other target."""

from __future__ import annotations

from gpuferry.agent import processes
from gpuferry.agent.distributed import lead
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import Job, Outcome
from gpuferry.agent.spark.driver import Driver
from gpuferry.agent.streams import Streams
from gpuferry.agent.supervisor import Supervisor
from gpuferry.agent.wakeup import Wakeup
from gpuferry.agent.watch import Watch


class DrivingSupervisor(Supervisor):
    def __init__(self, job: Job, wakeup: Wakeup) -> None:
        super().__init__(job, wakeup)
        assert job.plan.engine
        self._driver = None if job.plan.engine.is_in_session else Driver(job)
        self._has_lost_a_node = False

    def _take_gpus(self) -> None:
        """Spark gives them to the nodes. One executor's end is that of the whole stage."""
        if self._driver and (self._has_lost_a_node or not self._driver.is_alive()):
            self._dismiss_nodes()
            lead.forget_nodes(self._job)
            self._driver.start()
        self._update(state="queued", reason="it waits for Spark's executors")
        self._note("waiting for Spark's executors")
        lead.await_nodes(self._job, self._pause_while_driven)

    def _pause_while_driven(self, seconds: float) -> None:
        self._pause(seconds)
        processes.reap_children()
        if self._driver and not self._driver.is_alive():
            raise self._driver.failure()
        if not (self._driver or self._job.accepted_by.is_alive):
            raise FerryError("the Spark session that was to start it has ended")

    def _retries_here(self, outcome: Outcome) -> bool:
        self._has_lost_a_node = bool(outcome.lost_node)
        return self._deserves_retry(outcome) and bool(self._driver or not outcome.lost_node)

    def _dismiss_nodes(self) -> None:
        super()._dismiss_nodes()
        if self._driver:
            with self._job.task.supervisor.beating():
                self._driver.stop()

    def _gpu_variables(self) -> dict[str, str]:
        return {}

    def _new_watch(self, streams: Streams | None) -> Watch:
        return Watch(self._job, self._attempt, self._wakeup, None, streams)
