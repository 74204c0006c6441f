"""Runs one task of a distributed job, by the orders that its node leaves in a folder.

attempts/K/order.json     the attempt, GPUs and variables; the task prepares and reports `queued`
attempts/K/wiring.json    the cluster's addresses, once all tasks are ready; the task then starts
"""

from __future__ import annotations

import math
import signal
import time
from typing import NamedTuple, Sequence

from gpuferry.agent.distributed import cluster_spec, peers
from gpuferry.agent.distributed.cluster_spec import ClusterSpec
from gpuferry.agent.run import runner
from gpuferry.agent.run.allocation import Allocation, RunningAttempt
from gpuferry.agent.run.launch import Launch
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import CANCEL, Outcome, State
from gpuferry.core.model.topology import CHIEF, EVALUATOR, SECRET, TaskId
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json

_SERVER = ("-m", "_ferry_tf_server")
_NODE_GONE = "its node's supervisor is gone"


class Order(NamedTuple):
    attempt: int  # the attempt of the whole job
    restarts: int  # this task's own restarts within that attempt
    gpus: Sequence[Json]
    variables: dict[str, str]
    works_with_chief: bool  # the task shares the chief's working copy

    @classmethod
    def of(cls, attempt: Attempt) -> Order | None:
        record = records.read(attempt.path / "order.json")
        return records.from_json(cls, record) if record else None

    def place(self, attempt: Attempt) -> None:
        records.write(files.private_folder(attempt.path) / "order.json", self._asdict())


def supervise_task(root: Root, task_id: str) -> None:
    job = Job.open(root, task_id)
    runner.serve(job, lambda wakeup: Supervisor(job, wakeup, _TaskAllocation))


class _TaskAllocation(Allocation):
    """A task's share of its node. The coordinator decides about its start, grace and retries."""

    def __init__(self, runner: JobRunner) -> None:
        super().__init__(runner)
        job, order = self._job, Order.of(runner.attempt)
        assert order
        self._order = order
        self._topology = job.plan.topology
        self._node_lock = Job.open(job.root, job.id.partition(":")[0]).task.supervisor
        self._patience_s = peers.silence_s(job)
        self._node_seen_at = time.monotonic()
        # Slurm's SIGTERM is meant for the task's script.
        signal.signal(signal.SIGTERM, lambda *_: None)
        if self._topology.runs_servers and job.task.role not in (CHIEF, EVALUATOR):
            job.plan = job.plan._replace(command=_SERVER, in_python=True)

    def check(self) -> None:
        if self._is_node_gone():
            raise FerryError(_NODE_GONE)

    def prepare(self) -> None:
        """Choose the working copy: the chief's, an earlier run's, or a new one."""
        job, task = self._job, self._job.task
        if self._order.works_with_chief and not task.shares_sandbox:
            if task.sandbox.exists():  # set aside the task's own copy from an earlier attempt
                task.sandbox.rename(task.sandbox.with_name(f"work.{self._runner.attempt.number}"))
            task.sandbox.symlink_to(Job.open(job.root, self._topology.job).task.sandbox)
        elif not task.work.exists() and (earlier := self._predecessor()):
            job.plan = job.plan._replace(cargo=job.plan.cargo._replace(resumed_job=earlier.id))
            task.record_borrowed(earlier.task.borrowed())

    def acquire(self) -> None:
        self._runner.update(gpus=self._order.gpus)

    def complete(self, command: Launch) -> Launch:
        """Wait until all tasks are ready, and add the variables that describe the other tasks."""
        folder = self._runner.attempt.path
        self._runner.update(state=State.QUEUED)
        while not (record := records.read(folder / "wiring.json")):
            self._runner.pause(0.5)
        spec, variables = records.from_json(ClusterSpec, record), command.variables
        task_id = TaskId(self._job.task.role, self._job.task.index, "")
        gpu_count = len(self._order.gpus)
        del variables[SECRET]
        variables.update(
            cluster_spec.variables_for(self._topology, task_id, spec, gpu_count, variables),
            **self._order.variables,
            FERRY_JOB=self._topology.job,
            FERRY_ATTEMPT=str(self._order.attempt + self._order.restarts),
            FERRY_CLUSTER=str(folder / "cluster.json"),
        )
        if self._topology.is_private:
            variables["FERRY_GATES"] = str(folder)
        if spec.shards is not None:
            variables["FERRY_SHARDS"] = str(folder / "shards.json")
        if self._topology.may_profile:
            variables[f"FERRY_PROFILE_{self._topology.launcher.upper()}"] = "1"
        return command

    def poll(self, running: RunningAttempt) -> None:
        # Only the coordinator knows how long the task has to save its work.
        is_saving = running.exit_code is None and self._job.stop_requests.strongest() == CANCEL
        running.grace_s = math.inf if is_saving else self._job.plan.grace_s
        if self._is_node_gone():  # without its node, nobody could tell the task to stop
            running.stop(Outcome(State.LOST, None, _NODE_GONE))
            running.kill()

    def can_run_again(self, outcome: Outcome) -> bool:
        return False

    def _is_node_gone(self) -> bool:
        if time.monotonic() - self._node_seen_at > 1 and self._node_lock.is_held():
            self._node_seen_at = time.monotonic()
        return time.monotonic() - self._node_seen_at > self._patience_s

    def _predecessor(self) -> Job | None:
        """Return the task that this one replaces, on a lost node or in the resumed job, if here."""
        root, name = self._job.root, self._job.task.path.name
        for whole in filter(None, (self._topology.job, self._topology.resumes)):
            found = [w for w in root.jobs.glob(f"{whole}n*/0/{name}/work") if not w.is_symlink()]
            if found:
                latest = max(found, key=lambda work: (work.parent / "attempts").stat().st_mtime)
                return Job.open(root, f"{latest.parents[2].name}:{name}")
        return None
