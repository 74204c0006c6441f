"""Tells the holder what Kubernetes says of its jobs, and deletes the objects of ended ones."""

import threading
from contextlib import suppress

from gpuferry.backends.kubernetes import manifests
from gpuferry.backends.kubernetes.holder import HolderTransport
from gpuferry.backends.kubernetes.observation import View, is_running
from gpuferry.core.system import records, threads
from gpuferry.core.system.errors import FerryError
from gpuferry.link.client import AgentClient

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 15.0


class JobWatcher:
    """Polls Kubernetes while the link is open, since following a job only asks the holder."""

    def __init__(self, agent: AgentClient, transport: HolderTransport) -> None:
        self._link, self._holder = agent.link, agent.kubernetes
        self._kubectl = transport.kubectl
        self._selector = f"{manifests.HOLDER_LABEL}={transport.site.holder},{manifests.JOB_LABEL}"
        self._looking = threading.Lock()
        self._is_stopped = threading.Event()
        self._pause_s = _SHORTEST_PAUSE_S
        threads.in_background(self._keep_looking)

    def look(self) -> None:
        with self._looking:
            self._look_at(self._holder.unsettled_jobs())

    def hurry(self) -> None:
        """Poll at the shortest interval again, as after a submission."""
        self._pause_s = _SHORTEST_PAUSE_S

    def stop(self) -> None:
        """Stop polling, after a last look at the ended jobs so that they leave nothing behind."""
        self._is_stopped.set()
        with self._looking, suppress(FerryError):
            self._look_at(self._holder.ended_jobs())

    def delete(self, job_ids: list[str], *, waits: bool) -> None:
        names = list(map(manifests.name_of, job_ids))
        jobs = [f"job/{name}{suffix}" for name in names for suffix in ("", "-ps")]
        secrets = [f"secret/{name}" for name in names]
        if waits:  # waiting needs the right to list, which a user may lack for Secrets
            self._kubectl.delete(jobs, waits=True)
        self._kubectl.delete(secrets if waits else [*jobs, *secrets], waits=False)

    def present(self) -> dict[str, bool]:
        """Map each job that has a Job, known to the holder or not, to whether a pod of it runs."""
        view = View.take(self._kubectl, self._selector)
        ids = {job["metadata"]["labels"][manifests.JOB_LABEL] for job in view.jobs}
        return {job: any(map(is_running, view.of_job(job).pods)) for job in ids}

    def _keep_looking(self) -> None:
        while not self._is_stopped.wait(0.2):
            with suppress(FerryError, OSError):
                self._holder.wait_for_change(self._pause_s)
                with self._looking:
                    if self._link.is_up and not self._is_stopped.is_set():
                        self._pause_s = min(self._pause_s * 1.2, _LONGEST_PAUSE_S)
                        self._look_at(self._holder.poll_unsettled_jobs())

    def _look_at(self, job_ids: list[str]) -> None:
        """Tell the holder what Kubernetes says of these jobs, and delete the ended ones' objects.

        The ids are fetched before the view is taken, so a new job's Job cannot be missing from it.
        """
        if not job_ids:
            return
        view = View.take(self._kubectl, self._selector)
        statuses = {job: records.to_json(view.of_job(job).observed()) for job in job_ids}
        if ended := self._holder.report_observed(statuses):
            self.delete(list(ended), waits="cancelled" in ended.values())
            self._holder.mark_deleted(list(ended))
