"""A job's pod from its start to its end: one index of one Kubernetes Job.

Its exit status is for Kubernetes, which replaces a pod that fails. So it is 0 whenever the job
needs no other pod, however the job itself has ended.
"""

from __future__ import annotations

import os
import pwd
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, NoReturn

from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.schedulers.kubernetes import folder
from gpuferry.agent.schedulers.kubernetes.allocation import disappearance
from gpuferry.agent.schedulers.kubernetes.pod_lease import OVER, WANTED
from gpuferry.agent.schedulers.kubernetes.pod_server import PodServer
from gpuferry.agent.schedulers.kubernetes.storage import JobStorage, Volume
from gpuferry.agent.store.endings import finish
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model import kubernetes
from gpuferry.core.model.kubernetes import HolderAccess
from gpuferry.core.model.state import KILL, Outcome, State, deserves_retry
from gpuferry.core.system import files, processes, this_agent
from gpuferry.core.system.errors import FerryError, NoSuchJob, from_host_failure
from gpuferry.core.system.processes import Process
from gpuferry.core.system.waiting import Wakeup

_TICK_S = 0.1
_DYING_S = 5
_LINGERING_S = 2  # lets a client read from the pod why it is being taken away


def occupy(
    root: Root,
    bundle: str,
    job_id: str,
    first: str,
    fork_server: Callable[[], Spawner],
) -> NoReturn:
    given = HolderAccess.mounted()
    index = int(first) + int(os.environ["JOB_COMPLETION_INDEX"])
    this_agent.set_host_name(f"ferry-{job_id}-{index}")
    _make_up_for_an_unknown_user()
    spawner = fork_server()  # forking is safe only before any thread starts
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    try:
        if given.holder:
            from gpuferry.agent.schedulers.kubernetes.sync_client import SyncClient

            storage: JobStorage = SyncClient(root, job_id, index, given, bundle)
        else:
            storage = Volume(root, job_id, index)
        server = PodServer(root, given.key, storage)
        jobs = storage.enter(os.environ[kubernetes.POD_NAME], server.address)
        server.start()
        needs_successor = _Pod(storage, jobs, spawner).run()
    except NoSuchJob:
        os._exit(0)
    except (FerryError, OSError) as error:
        print(f"ferry: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(needs_successor)


def _make_up_for_an_unknown_user() -> None:
    """Provide a home and a name, without which PyTorch fails, for a uid that the image lacks."""
    if not os.access(os.path.expanduser("~"), os.W_OK):
        os.environ["HOME"] = str(files.private_folder(Path("/tmp/home")))
    try:
        name = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        name = "ferry"
    os.environ.setdefault("USER", name)


class _Pod:
    def __init__(self, storage: JobStorage, jobs: list[Job], spawner: Spawner) -> None:
        self._storage = storage
        self._jobs = jobs
        self._spawner = spawner
        self._node = jobs[0] if jobs[0].plan.is_node else None
        # This is None unless the job's supervisor runs in this pod.
        self._served = None if jobs[-1].plan.is_node else jobs[-1]
        self._is_told_to_end = False

    def run(self) -> bool:
        """Run the pod's jobs. Return whether they need another pod in this one's place."""
        if self._storage.lease_state() == WANTED:
            self._start()
        while (
            self._is_needed() and self._storage.lease_state() == WANTED and not self._is_told_to_end
        ):
            if self._node and self._node.status().state == State.LOST:
                self._start_node(self._node)  # it gave up waiting for a coordinator
            self._pause()
        is_cut_short = self._is_needed() and self._storage.lease_state() != OVER
        if is_cut_short:
            self._evict()
        self._kill_the_rest()
        self._storage.leave(is_cut_short=is_cut_short)
        if is_cut_short:
            time.sleep(_LINGERING_S)
        return is_cut_short and self._is_needed()

    def _is_needed(self) -> bool:
        return self._served is None or self._served.status().is_active

    def _start(self) -> None:
        try:
            self._storage.unpack()
        except (FerryError, OSError) as failure:
            if self._served is None:
                raise
            error = from_host_failure(failure, this_agent.host_name())
            files.private_folder(self._served.task.path)
            finish(self._served, Outcome(State.FAILED, None, error.message, error.hint))
            return
        self._wakeup = Wakeup(signal.SIGCHLD)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_told_to_end", True))
        if self._served:
            _show_secrets(self._served)
            _take_over(self._served)
            self._spawner.start(self._served, again=True)
        if self._node and self._is_needed():
            self._start_node(self._node)

    def _start_node(self, node: Job) -> None:
        from gpuferry.agent.distributed.node.runner import renew

        renew(node)
        _show_secrets(node)
        self._spawner.start(node, again=True)

    def _evict(self) -> None:
        """Send the job TERM, and wait out its grace period so that it can save its work.

        In the pod that has the job's supervisor, the supervisor is told instead and stops the job.
        """
        self._storage.expect_end()
        deadline = time.monotonic() + self._jobs[-1].plan.grace_s + _DYING_S
        if self._node:
            (self._node.path / "endpoint.json").unlink(missing_ok=True)
        saving = set() if self._served else self._processes()
        for process in saving:
            process.signal(signal.SIGTERM)
        if self._served:
            folder.eviction_notice(self._served).touch()
        while time.monotonic() < deadline and (
            any(process.is_alive for process in saving) or self._is_supervised()
        ):
            self._pause()

    def _is_supervised(self) -> bool:
        holder = self._served and self._served.task.supervisor.last_holder()
        return bool(holder and holder.is_alive)

    def _kill_the_rest(self) -> None:
        """Kill what is left, since no successor may start while any of it lives."""
        deadline = time.monotonic() + _DYING_S
        runners = [job.task.supervisor.last_holder() for job in folder.tasks_in(self._jobs)]
        if self._node and any(runner and runner.is_alive for runner in runners):
            self._node.stop_requests.make(KILL)
        while time.monotonic() < deadline and (
            left := self._processes() or [s for s in runners if self._node and s and s.is_alive]
        ):
            for process in left:
                process.signal(signal.SIGUSR1 if process in runners else signal.SIGKILL)
            time.sleep(_TICK_S)

    def _processes(self) -> set[Process]:
        tasks = folder.tasks_in(self._jobs)
        return {process for task in tasks for process in task.task.last_attempt().processes()}

    def _pause(self) -> None:
        self._storage.lease_state()
        self._wakeup.sleep(_TICK_S)
        processes.reap_children()


def _show_secrets(job: Job) -> None:
    with suppress(FileExistsError):
        ((job.sweep or job).path / "secrets.json").symlink_to(
            f"{kubernetes.SECRET_FOLDER}/secrets.json"
        )


def _take_over(job: Job) -> None:
    """Close the attempt of an earlier pod, and end the job if no retry is due."""
    job.task.supervisor.revoke()
    earlier = job.task.last_attempt()
    if earlier.start():
        why = earlier.verdict() or earlier.cause() or disappearance(job)
        if earlier.has_succeeded():
            why = Outcome(State.SUCCEEDED, 0)
        if not deserves_retry(why, earlier.number, job.plan.retries):
            finish(job, why)
            return
        later = job.task.attempt(earlier.number + 1)
        if earlier.exit_code() is None:
            later.note("warning: the last lines of the earlier pod may be missing from the log")
        later.note(
            f"{why.reason or 'it failed'}; starting attempt {earlier.number + 1}"
            f" of {job.plan.retries + 1}"
        )
    hosts = [os.environ[kubernetes.NODE_NAME]]
    job.task.write_status(
        job.task.status()._replace(state=State.PREPARING, reason=None, hosts=hosts)
    )
