"""The supervisor of one run of one task. Its node has left the orders in the attempt's folder.

attempts/K/order.json     the node: who the task is; it then gets ready, and reads `queued`
attempts/K/wiring.json    the node, once all are ready: the task starts
"""

from __future__ import annotations

import json
import math
import signal
import time
from typing import NamedTuple, Sequence

from gpuferry.agent.distributed import cluster_spec, peers
from gpuferry.agent.distributed.cluster_spec import ClusterSpec
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.run import launch, runner
from gpuferry.agent.run.launch import Launch
from gpuferry.agent.run.streams import Streams
from gpuferry.agent.run.supervisor import Supervisor
from gpuferry.agent.run.watch import Watch
from gpuferry.agent.store.jobs import Attempt, Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.state import CANCEL, Outcome, State
from gpuferry.core.model.topology import CHIEF, EVALUATOR, SECRET, TaskId, Topology
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.core.system.wakeup import Wakeup

_SERVER = ("-m", "_ferry_tf_server")


class Order(NamedTuple):
    attempt: int  # the whole job's
    restarts: int  # of this task alone, within that
    gpus: Sequence[Json]
    variables: dict[str, str]
    works_with_chief: bool  # in the same working copy

    @classmethod
    def of(cls, attempt: Attempt) -> Order | None:
        record = records.read(attempt.path / "order.json")
        return records.from_json(cls, record) if record else None

    def place(self, attempt: Attempt) -> None:
        records.write(files.private_folder(attempt.path) / "order.json", self._asdict())


def wire(attempt: Attempt, told: ClusterSpec) -> None:
    """The script finds the first two by FERRY_CLUSTER and FERRY_SHARDS."""
    for name, value in (("cluster", told.cluster), ("shards", told.shards)):
        if value is not None:
            draft = records.temporary_name(attempt.path / name)
            draft.write_text(json.dumps(value))
            draft.replace(attempt.path / f"{name}.json")
    records.write(attempt.path / "wiring.json", told._asdict())


def supervise_task(root: Root, task_id: str) -> None:
    job = Job.open(root, task_id)
    runner.serve(job, lambda wakeup: TaskSupervisor(job, wakeup))


class TaskSupervisor(Supervisor):
    def __init__(self, job: Job, wakeup: Wakeup) -> None:
        super().__init__(job, wakeup)
        order = Order.of(self._attempt)
        assert order and job.plan.shape
        self._order = order
        self._shape: Topology = job.plan.shape
        self._node = _NodeWatch(job)
        signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm's is for the task
        if self._shape.runs_servers and job.task.role not in (CHIEF, EVALUATOR):
            job.plan = job.plan._replace(command=_SERVER, in_python=True)

    def _prepare(self) -> Environment:
        task = self._job.task
        if self._order.works_with_chief and not task.shares_sandbox:
            if task.sandbox.exists():  # it was another's in an earlier attempt
                task.sandbox.rename(task.sandbox.with_name(f"work.{self._attempt.number}"))
            task.sandbox.symlink_to(Job.open(self._job.root, self._shape.job).task.sandbox)
        elif not task.work.exists() and (earlier := self._predecessor()):
            cargo = self._job.plan.cargo._replace(resumed_job=earlier.id)
            self._job.plan = self._job.plan._replace(cargo=cargo)
            task.record_borrowed(earlier.task.borrowed())
        return super()._prepare()

    def _predecessor(self) -> Job | None:
        """This task on a lost node, or in the job that is resumed, if its folder is here."""
        root, name = self._job.root, self._job.task.path.name
        for whole in filter(None, (self._shape.job, self._shape.resumes)):
            found = [w for w in root.jobs.glob(f"{whole}n*/0/{name}/work") if not w.is_symlink()]
            if found:
                latest = max(found, key=lambda work: (work.parent / "attempts").stat().st_mtime)
                return Job.open(root, f"{latest.parents[2].name}:{name}")
        return None

    def _take_gpus(self) -> None:
        self._update(gpus=self._order.gpus)

    def _gpu_variables(self) -> dict[str, str]:
        return launch.for_gpus(self._order.gpus, self._job.plan)

    def _launch(self, environment: Environment) -> Launch:
        command = super()._launch(environment)
        self._update(state=State.QUEUED)
        while not (record := records.read(self._attempt.path / "wiring.json")):
            self._pause(0.5)
        told, variables = records.from_json(ClusterSpec, record), command.variables
        seat = TaskId(self._job.task.role, self._job.task.index, "")
        del variables[SECRET]
        variables.update(
            cluster_spec.variables_for(self._shape, seat, told, len(self._order.gpus), variables),
            **self._order.variables,
            FERRY_JOB=self._shape.job,
            FERRY_ATTEMPT=str(self._order.attempt + self._order.restarts),
            FERRY_CLUSTER=str(self._attempt.path / "cluster.json"),
        )
        if told.shards is not None:
            variables["FERRY_SHARDS"] = str(self._attempt.path / "shards.json")
        if self._shape.may_profile:
            variables[f"FERRY_PROFILE_{self._shape.launcher.upper()}"] = "1"
        return command

    def _pause(self, seconds: float) -> None:
        super()._pause(seconds)
        if self._node.is_gone():
            raise FerryError("its node's supervisor is gone")

    def _new_watch(self, streams: Streams | None) -> Watch:
        return _TaskWatch(self._job, self._attempt, self._wakeup, streams, self._node)

    def _retries_here(self, outcome: Outcome) -> bool:
        return False  # that is for the coordinator to say


class _NodeWatch:
    """Without its node, nobody could tell a task to stop."""

    def __init__(self, task: Job) -> None:
        self._claim = Job.open(task.root, task.id.partition(":")[0]).task.supervisor
        self._patience_s = peers.silence_s(task)
        self._seen_at = time.monotonic()

    def is_gone(self) -> bool:
        if time.monotonic() - self._seen_at > 1 and self._claim.is_held():
            self._seen_at = time.monotonic()
        return time.monotonic() - self._seen_at > self._patience_s


class _TaskWatch(Watch):
    def __init__(
        self, job: Job, attempt: Attempt, wakeup: Wakeup, streams: Streams | None, node: _NodeWatch
    ) -> None:
        super().__init__(job, attempt, wakeup, None, streams)
        self._node = node

    def _decide(self) -> None:
        # Only the coordinator knows how long the task has to save its work.
        is_saving = self._exit_code is None and self._job.firmest_request() == CANCEL
        self._grace_s = math.inf if is_saving else self._job.plan.grace_s
        if self._node.is_gone():
            self._condemn(Outcome(State.LOST, None, "its node's supervisor is gone"))
            self._kill_at = 0
        super()._decide()
