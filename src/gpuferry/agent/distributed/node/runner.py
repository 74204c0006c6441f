"""The process that runs one machine's part of a distributed job: a node.

The node builds the environment, and then answers the coordinator's calls. If the coordinator falls
silent, the node stops its tasks and gives back its GPUs.
"""

from __future__ import annotations

import resource
import time
from contextlib import suppress
from typing import Callable, Sequence

from gpuferry.agent.distributed import network, peers
from gpuferry.agent.distributed.node import keras
from gpuferry.agent.distributed.node.gpus import LeasedGpus, NodeGpus
from gpuferry.agent.distributed.node.server import EXPOSED, NodeServer
from gpuferry.agent.distributed.node.task_supervisor import supervise_task
from gpuferry.agent.distributed.node.tasks import Tasks, gpus_given_to, tasks_of
from gpuferry.agent.env import provision
from gpuferry.agent.run.runner import JobRunner, serve
from gpuferry.agent.run.spawning import ForkServer
from gpuferry.agent.store import working_copy
from gpuferry.agent.store.endings import finish
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import wait_for_cleaning
from gpuferry.core.model.gpu import GpuRequest
from gpuferry.core.model.plan import HOST
from gpuferry.core.model.state import Outcome, State, Status
from gpuferry.core.model.topology import Endpoint, node_id
from gpuferry.core.model.uv_query import WHEEL_FOLDERS
from gpuferry.core.system import records
from gpuferry.core.system.errors import DISK_FULL, NoSuchJob
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import Wakeup, duration_s

FindGpus = Callable[[], Sequence[Json]]  # returns the GPUs that a scheduler gave the node

_TICK_S = 1
# How long a node waits for its first coordinator, unless the job's supervisor asks it to stay.
FIRST_CALL_S = duration_s("first-call", 3600)
_TIMEOUTS_BEFORE_EXIT = 3
_LONGEST_ABSENCE_S = 3600


class _Abandoned(Exception):
    """No coordinator has called for too long."""


def endpoint_of(node: Job) -> Endpoint | None:
    record = records.read(node.path / "endpoint.json")
    return records.from_json(Endpoint, record) if record else None


def make_node(whole: Job, number: int) -> Job:
    """Create the folder of a node that a scheduler will start. A server's node gets no GPU."""
    plan = whole.plan.for_node(node_id(whole.id, number))._replace(host=host_name())
    if number >= whole.plan.topology.most_nodes:
        plan = plan._replace(gpus=GpuRequest())
    return Job.create(whole.root, plan, {})


def renew(node: Job) -> None:
    """Reset a node's folder for reuse, once everything that ran in it has ended."""
    for name in ("endpoint.json", EXPOSED):  # they describe the machine, which may change
        (node.path / name).unlink(missing_ok=True)
    node.stop_requests.drop_all()
    for each in (node, *tasks_of(node)):
        each.task.supervisor.revoke()
        each.task.write_status(Status() if each is node else Status(State.LOST))


def serve_node(node: Job, allocated: FindGpus) -> None:
    """Become the runner of a node that a scheduler has started."""
    serve(node, lambda wakeup: NodeRunner(node, wakeup, allocated))


class NodeRunner(JobRunner):
    """Keeps a node alive for as long as a coordinator talks to it."""

    def __init__(self, job: Job, wakeup: Wakeup, allocated: FindGpus | None = None) -> None:
        super().__init__(job, wakeup)
        self._topology = job.plan.topology
        self._allocated = allocated
        self._silence_s = peers.silence_s(job)
        # On a host, the wait for a coordinator counts from submission, even after a restart. Under
        # a scheduler it counts from now, since the job may have been queued.
        is_on_host = job.plan.scheduler == HOST
        self._began = (job.path / "job.json").stat().st_mtime if is_on_host else time.time()
        _let_rdma_pin_memory()
        # The coordinator waits only seconds for a node. Elsewhere a scheduler runs the watchdog.
        revives = job if is_on_host else None
        spawner = ForkServer(job.root, supervise_task, survives_logout=True, revives=revives)
        self._tasks = Tasks(job, spawner)
        self._server = NodeServer(job, self._tasks, has_been_called=bool(self.status.started))

    def run(self) -> None:
        try:
            self._open()
            self._get_ready()
            while True:
                self.pause(_TICK_S)
        except _Abandoned:
            outcome = Outcome(State.LOST, None, "the coordinating node fell silent")
            self._declare_job_lost()
        except Exception as failure:
            is_disk_full = isinstance(failure, OSError) and failure.errno in DISK_FULL
            if is_disk_full and self._allocated and not endpoint_of(self.job):
                raise  # without an endpoint no coordinator can be told, so the watchdog retries
            outcome = self.outcome_of(failure)
        self._tasks.kill_all()
        self._server.gpus.give_back()
        self.finish(outcome)

    def _open(self) -> None:
        settings, secret = self.job.plan.variables, peers.secret_of(self.job)
        names = network.interfaces(settings, only_loopback=self._topology.is_on_one_network)
        address = next(iter(names)) if len(names) == 1 else ""
        if earlier := endpoint_of(self.job):
            port = network.listen(address, earlier.port, again=True)
        else:
            port = network.reserve(address, settings)
        self._server.set_address(address, names)
        if self.job.plan.gpus.number and not self._allocated:
            self._server.gpus = LeasedGpus(self.job, gpus_given_to(self._tasks.started().values()))
        endpoint = Endpoint(self.job.id, host_name(), list(names), port.number)
        records.write(self.job.path / "endpoint.json", endpoint._asdict())
        self._port = port  # keeping a reference keeps the port's mark bound
        peers.accept_calls(port.listener, secret, self.job.id, self._silence_s, self._server.serve)

    def _get_ready(self) -> None:
        """Build the environment. On failure the node stays up, so the coordinator can report it."""
        try:
            if self._allocated:
                self._server.gpus = NodeGpus(self._allocated())
            wait_for_cleaning(self.job.root)
            stack = self.job.plan.stack
            if WHEEL_FOLDERS in stack.uv_settings or any(p.build_key for p in stack.local_packages):
                with self.job.task.supervisor.beating():
                    working_copy.make(self.job, lambda: self.pause(0.2))
            environment = provision.provide(self.job, self.pause, self.note)
            self._server.set_ready(keras.variables_for(self.job, environment, self.note))
        except _Abandoned:
            raise
        except Exception as failure:
            self.pause(0)
            self._server.set_failed(self.outcome_of(failure))

    def note(self, text: str) -> None:
        super().note(text)
        self._server.set_note(text)

    def pause(self, seconds: float) -> None:
        super().pause(seconds)
        gpus, alone_s = self._server.gpus, self._server.alone_s
        self._server.record_processes()
        if alone_s is None:
            if self.job.accepted_by.is_alive:  # the client may be uploading to another host
                self._began = time.time()
            if time.time() - max(self._began, self._server.asked_to_stay_at) > FIRST_CALL_S:
                raise _Abandoned
            return
        if not self.status.started or gpus.gpus != self.status.gpus:
            with suppress(OSError):
                self.update(state=State.RUNNING, started=time.time(), gpus=gpus.gpus)
        if alone_s > self._silence_s:
            # KILL rather than TERM, since a checkpoint saved now could overwrite the next
            # attempt's.
            self._tasks.kill_all()
            gpus.give_back()
        if alone_s > _TIMEOUTS_BEFORE_EXIT * self._silence_s:
            self._declare_job_lost()
            if not self._may_be_taken_back(alone_s):
                raise _Abandoned

    def _may_be_taken_back(self, alone_s: float) -> bool:
        """Say whether the job may be training on without this node, and want it when it returns."""
        plan = self.job.plan
        if not (plan.scheduler == HOST and plan.retries and self._topology.servers):
            return False
        with suppress(NoSuchJob, OSError):
            if not Job.open(self.job.root, self._topology.job).status().is_active:
                return False
        return alone_s < _LONGEST_ABSENCE_S

    def _declare_job_lost(self) -> None:
        """End the job as lost, if its folder is shared and its supervisor's heartbeat stopped."""
        with suppress(NoSuchJob, OSError):
            whole = Job.open(self.job.root, self._topology.job)
            claim = whole.task.supervisor
            is_dead = time.time() - claim.last_beat() > max(2 * self._silence_s, 10)
            if is_dead and whole.status().is_active and whole.plan.scheduler == HOST:
                claim.revoke()
                finish(whole, whole.lost(f"{whole.plan.host}, which coordinated it, fell silent"))


def _let_rdma_pin_memory() -> None:
    """Raise the limit on locked memory. Logins often get 64 KB, and Slurm passes that on."""
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
