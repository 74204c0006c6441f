"""A job's pod from its start to its end: one index of one Kubernetes Job.

Its exit status is for Kubernetes, which replaces a pod that fails. So it is 0 whenever the job
needs no other pod, however the job itself has ended.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpuferry.agent import files, naming, processes
from gpuferry.agent.errors import FerryError, NoSuchJob, from_host_failure
from gpuferry.agent.jobs import KILL, Job, Outcome
from gpuferry.agent.kubernetes import contents, ticket
from gpuferry.agent.kubernetes.door import Door
from gpuferry.agent.kubernetes.home import Home, Volume
from gpuferry.agent.kubernetes.supervisor import disappearance
from gpuferry.agent.kubernetes.tenancy import OVER, WANTED
from gpuferry.agent.kubernetes.ticket import Ticket
from gpuferry.agent.launcher import Launcher
from gpuferry.agent.processes import Process
from gpuferry.agent.root import Root
from gpuferry.agent.wakeup import Wakeup

_TICK_S = 0.1
_DYING_S = 5
_LINGERING_S = 2  # for a client to read from the pod why it is being taken away


def occupy(root_path: str, bundle: str, job_id: str, first: str) -> NoReturn:
    root, given = Root(Path(root_path)), Ticket.mounted()
    index = int(first) + int(os.environ["JOB_COMPLETION_INDEX"])
    naming.call_host(f"ferry-{job_id}-{index}")
    if not os.access(os.path.expanduser("~"), os.W_OK):  # as for a user that the image lacks
        os.environ["HOME"] = str(files.private_folder(Path("/tmp/home")))
    launcher = Launcher(root.path, is_sheltered=True)  # while there are no threads
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    try:
        if given.holder:
            from gpuferry.agent.kubernetes.courier import Courier

            home: Home = Courier(root, job_id, index, given, bundle)
        else:
            home = Volume(root, job_id, index)
        door = Door(given.key)
        jobs = home.enter(os.environ[ticket.POD_NAME], door.address)
        door.open(root, launcher, home.flush)
        needs_successor = _Pod(home, jobs, launcher).run()
    except NoSuchJob:
        os._exit(0)
    except (FerryError, OSError) as error:
        print(f"ferry: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(needs_successor)


class _Pod:
    def __init__(self, home: Home, jobs: list[Job], launcher: Launcher) -> None:
        self._home = home
        self._jobs = jobs
        self._launcher = launcher
        self._node = jobs[0] if jobs[0].plan.is_node else None
        self._served = None if jobs[-1].plan.is_node else jobs[-1]  # if its supervisor is here
        self._is_told_to_end = False

    def run(self) -> bool:
        """Whether the job needs another pod in this one's place."""
        if self._home.standing() == WANTED:
            self._start()
        while self._is_needed() and self._home.standing() == WANTED and not self._is_told_to_end:
            if self._node and self._node.state().state == "lost":  # it had no coordinator for long
                self._start_node(self._node)
            self._pause()
        is_cut_short = self._is_needed() and self._home.standing() != OVER
        if is_cut_short:
            self._evict()
        self._kill_the_rest()
        self._home.leave(is_cut_short=is_cut_short)
        time.sleep(_LINGERING_S * is_cut_short)
        return is_cut_short and self._is_needed()

    def _is_needed(self) -> bool:
        return self._served is None or self._served.state().is_active

    def _start(self) -> None:
        try:
            self._home.unpack()
        except (FerryError, OSError) as failure:
            if self._served is None:
                raise
            error = from_host_failure(failure, naming.host_name())
            files.private_folder(self._served.task.path)
            self._served.finish(Outcome("failed", None, error.message, error.hint))
            return
        self._wakeup = Wakeup(signal.SIGCHLD)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_told_to_end", True))
        if self._served:
            _show_secrets(self._served)
            _take_over(self._served)
            self._launcher.start(self._served, again=True)
        if self._node and self._is_needed():
            self._start_node(self._node)

    def _start_node(self, node: Job) -> None:
        from gpuferry.agent.distributed.node import renew

        renew(node)
        _show_secrets(node)
        self._launcher.start(node, again=True)

    def _evict(self) -> None:
        """Give the job its time to save. The coordinator's tasks get their TERM through it."""
        self._home.expect_end()
        deadline = time.monotonic() + self._jobs[-1].plan.grace_s + _DYING_S
        if self._node:
            (self._node.path / "endpoint.json").unlink(missing_ok=True)
        saving = set() if self._served else self._processes()
        for process in saving:
            process.signal(signal.SIGTERM)
        if self._served:
            ticket.eviction_notice(self._served).touch()
        while time.monotonic() < deadline and (
            any(process.is_alive for process in saving) or self._is_supervised()
        ):
            self._pause()

    def _is_supervised(self) -> bool:
        holder = self._served and self._served.task.supervisor.last_holder()
        return bool(holder and holder.is_alive)

    def _kill_the_rest(self) -> None:
        """No successor may start while any of them lives."""
        deadline = time.monotonic() + _DYING_S
        stewards = [job.task.supervisor.last_holder() for job in contents.tasks_in(self._jobs)]
        if self._node and any(steward and steward.is_alive for steward in stewards):
            self._node.request(KILL)
        while time.monotonic() < deadline and (
            left := self._processes() or [s for s in stewards if self._node and s and s.is_alive]
        ):
            for process in left:
                process.signal(signal.SIGUSR1 if process in stewards else signal.SIGKILL)
            time.sleep(_TICK_S)

    def _processes(self) -> set[Process]:
        tasks = contents.tasks_in(self._jobs)
        return {process for task in tasks for process in task.task.last_attempt().processes()}

    def _pause(self) -> None:
        self._home.standing()
        self._wakeup.sleep(_TICK_S)
        processes.reap_children()


def _show_secrets(job: Job) -> None:
    with suppress(FileExistsError):
        ((job.sweep or job).path / "secrets.json").symlink_to(
            f"{ticket.SECRET_FOLDER}/secrets.json"
        )


def _take_over(job: Job) -> None:
    """Whatever ran in an earlier pod is over."""
    job.task.supervisor.revoke()
    earlier = job.task.last_attempt()
    if earlier.start():
        why = earlier.verdict() or earlier.cause() or disappearance(job)
        if earlier.has_succeeded():
            why = Outcome("succeeded", 0)
        if earlier.number > job.plan.retries or not why.may_retry:
            job.finish(why)
            return
        job.task.attempt(earlier.number + 1).note(
            f"{why.reason or 'it failed'}; starting attempt {earlier.number + 1}"
            f" of {job.plan.retries + 1}"
        )
    hosts = [os.environ[ticket.NODE_NAME]]
    job.task.write_state(job.task.state()._replace(state="preparing", reason=None, hosts=hosts))
