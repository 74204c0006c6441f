"""The calls that the coordinator can make on a node.

These calls cross releases, since a coordinator or node that is restarted runs the newest agent.
So their names and arguments never change.
"""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from typing import Any, Mapping, Sequence

from gpuferry.agent.distributed import network, peers
from gpuferry.agent.distributed.cluster_spec import ClusterSpec
from gpuferry.agent.distributed.coordinator import profiling
from gpuferry.agent.distributed.data import ignite, mirror, shards
from gpuferry.agent.distributed.data.checkpoint_reads import CheckpointReads
from gpuferry.agent.distributed.node.gatekeeper import Gatekeeper
from gpuferry.agent.distributed.node.gpus import NodeGpus
from gpuferry.agent.distributed.node.task_supervisor import Order
from gpuferry.agent.distributed.node.tasks import Tasks, gpus_given_to, supervisors_of
from gpuferry.agent.distributed.peers import Peer
from gpuferry.agent.store import logs
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree
from gpuferry.core.model.ignite import Cache
from gpuferry.core.model.state import KILL, Outcome, State
from gpuferry.core.model.topology import EVALUATOR, NO_LAUNCHER, TF, Endpoint
from gpuferry.core.rpc.dispatch import Dispatcher, methods_of
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import records, threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import this_machine
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name
from gpuferry.core.system.waiting import PollInterval
from gpuferry.runtime.services import gates

STREAMS = ("notes", "stdout", "stderr")
EXPOSED = "exposed.json"  # why no port here can be private, which a restarted node must still know

_SHORTEST_POLL_S = 0.01
_STAY = "stay"  # a file, so that a restarted node knows when it was last asked to stay


class NodeServer:
    """Answers the coordinator, and streams the node's state to it."""

    def __init__(self, job: Job, tasks: Tasks, *, has_been_called: bool) -> None:
        self.gpus = NodeGpus()
        self._job = job
        self._tasks = tasks
        self._report: Json = {"is_ready": False, "failure": None, "note": None}
        self._variables: dict[str, str] = {}
        self._ports: list[network.Port] = []
        self._attempt = 0
        self._coordinator: Peer | None = None
        self._alone_since = time.monotonic() if has_been_called else None
        self._changed = threading.Event()
        self._is_ready_or_failed = threading.Event()
        self._fencing = threading.Lock()
        self._held_ports: dict[int, socket.socket] = {}
        self._gatekeeper = Gatekeeper(tasks, self._set_waiting)
        self._checkpoint_reads: CheckpointReads | None = None
        if job.plan.topology.is_private:
            threads.in_background(self._gatekeeper.run)

    @property
    def alone_s(self) -> float | None:
        """The seconds since a coordinator was last heard, or None before the first."""
        if self._coordinator:
            return 0
        return self._alone_since and time.monotonic() - self._alone_since

    @property
    def asked_to_stay_at(self) -> float:
        """When the job's supervisor last said that a coordinator is still to come, or 0."""
        with suppress(OSError):
            return (self._job.path / _STAY).stat().st_mtime
        return 0

    def set_address(self, address: str, interfaces: Mapping[str, str]) -> None:
        self._address = address
        self._update_report(
            interfaces=interfaces, has_rdma=network.has_rdma(), machine=this_machine()
        )

    def set_ready(self, variables: dict[str, str]) -> None:
        self._variables = variables
        self._update_report(is_ready=True)
        self._is_ready_or_failed.set()

    def set_failed(self, outcome: Outcome) -> None:
        self._update_report(failure=outcome._asdict())
        self._is_ready_or_failed.set()

    def set_note(self, text: str) -> None:
        self._update_report(note=text)

    def record_processes(self, starting: Sequence[Job] = ()) -> None:
        """Have the lease last as long as the tasks do, also if this process is killed."""
        supervisors = supervisors_of([*self._tasks.started().values(), *starting])
        self.gpus.record(self._tasks.check_processes() | supervisors)

    def serve(self, peer: Peer) -> None:
        """Answer one connection. Only the latest attempt's coordinator may give orders."""

        def handle(channel: Channel, name: str, arguments: Json) -> Any:
            try:
                if name == "caller":
                    return peer.ends[1]
                if name == "watch":
                    self._accept_coordinator(peer, arguments["attempt"])
                elif name not in ("stay", "dismiss") and peer is not self._coordinator:
                    raise FerryError("a later attempt has taken this node over")
                return methods_of(self)(channel, name, arguments)
            finally:
                self._changed.set()

        peer.serve(Dispatcher(handle))
        with self._fencing:
            if peer is self._coordinator:
                silent_s = peers.silence_s(self._job) if peer.fell_silent else 0
                self._coordinator, self._alone_since = None, time.monotonic() - silent_s

    def on_watch(self, channel: Channel, attempt: int, offsets: dict[str, dict[str, int]]) -> None:
        """Stream the logs, and a report after each change. `offsets` are by task and run."""
        sees_chief = (self._job.root.jobs / self._job.plan.topology.job).exists()
        sent, pace = None, PollInterval(_SHORTEST_POLL_S)
        while True:
            tasks, had_news = self._tasks.of_attempt(attempt), False
            # Before the logs are read, so that a task's last output comes before its end.
            reports = {name: self._tasks.report(name, task) for name, task in tasks.items()}
            for name, task in tasks.items():
                run, has_ended = task.task.attempt(reports[name]["run"]), reports[name]["ended"]
                place = offsets.setdefault(f"{name}/{run.number}", {})
                had_news |= logs.send_news(channel, run, STREAMS, place, has_ended, task=name)
            if (report := {**self._report, "tasks": reports, "sees_chief": sees_chief}) != sent:
                channel.send({**(sent := report), "now": time.time()})
            if self._changed.wait(pace.delay_s(had_news)):
                self._changed.clear()
                pace.hurry()
            channel.sleep(0)

    def on_partitions(self, _: Channel, pattern: str) -> Any:
        return shards.find(os.environ.get(shards.STAGED, pattern))

    def on_ignite(self, _: Channel) -> Json | None:
        plan = self._job.plan
        cache = Cache.named_by(plan.topology.shards)
        view = cache and ignite.look(cache, {**plan.variables, **self._job.secrets.variables()})
        return view._asdict() if view else None

    def on_obstacle(self, _: Channel, in_line: bool) -> str | None:
        try:
            return self.gpus.obstacle(in_line=in_line)
        except FerryError as error:  # a spare may take this node's place
            self.set_failed(Outcome(State.FAILED, None, error.message))
            return error.message

    def on_take(self, _: Channel, with_one_more: bool) -> Json | None:
        if not self.gpus.take(with_one_more=with_one_more):
            return None
        for_workers = min(self._job.plan.gpus.number, len(self.gpus.gpus))
        return {"gpus": self.gpus.gpus, "for_workers": for_workers}

    def on_give_back(self, _: Channel) -> None:
        self.gpus.give_back()

    def on_keep_gpus(self, _: Channel, uuids: list[str]) -> None:
        self.gpus.keep_only(uuids)

    def on_open_ports(self, _: Channel, count: int) -> list[int]:
        """Reserve ports for tasks. They listen, so they can be probed, until the tasks start."""
        earlier, settings = self._ports, self._job.plan.variables
        for port in earlier:
            port.listener.close()
            port.mark.close()
        while self._held_ports:
            self._held_ports.popitem()[1].close()
        self._ports = [network.reserve(self._address, settings) for _ in range(count)]
        return [port.number for port in self._ports]

    def on_probe(self, _: Channel, targets: list[Any], is_patient: bool) -> network.Findings:
        nodes = [(records.from_row(Endpoint, row), ports) for row, ports in targets]
        return network.probe(nodes, peers.secret_of(self._job), is_patient=is_patient)

    def on_require_privacy(self, _: Channel, others: list[Any]) -> None:
        endpoints = [records.from_row(Endpoint, row) for row in others]
        secret, silence_s = peers.secret_of(self._job), peers.silence_s(self._job)
        try:
            network.require_privacy(endpoints, secret, silence_s)
        except network.NoPrivacy as refusal:
            if self._job.plan.topology.launcher != NO_LAUNCHER:
                raise
            # With no launcher, only a task that starts a server has to fail.
            records.write(self._job.path / EXPOSED, {"reason": refusal.message})

    def on_vouch(self, _: Channel, connections: list[Any]) -> None:
        self._gatekeeper.vouch_for(gates.Connection(*row) for row in connections)

    def on_prepare(self, _: Channel, task: str, **order: Any) -> int:
        self._is_ready_or_failed.wait()  # a restarted node has yet to find its tasks' variables
        if not self._report["is_ready"]:
            raise FerryError(self._report["failure"]["reason"])
        variables = dict(self._variables)
        if exposed := records.read(self._job.path / EXPOSED):
            variables["FERRY_EXPOSED"] = exposed["reason"]
        return self._tasks.prepare(task, Order(**order, variables=variables))

    def on_mirror(
        self,
        channel: Channel,
        task: str,
        listing: Json,
        attempt: int | None,
        inherited: Json | None = None,
    ) -> None:
        job, on_arrival = self._tasks[task], None
        if job.task.role == EVALUATOR:
            self._checkpoint_reads = self._checkpoint_reads or CheckpointReads()
            on_arrival = self._checkpoint_reads.expect
        offered = mirror.Listing(tree.from_json(listing), tree.from_json(inherited or {}))
        mirror.receive(job, channel, offered, attempt, on_arrival)

    def on_is_evaluator_behind(self, _: Channel) -> bool:
        return bool(self._checkpoint_reads and self._checkpoint_reads.is_behind())

    def on_wire(self, _: Channel, tasks: list[str], wiring: Json) -> None:
        started = self._tasks.started()
        starting = [self._tasks[name] for name in tasks if name not in started]
        self.gpus.require(gpus_given_to(starting))
        self.record_processes(starting)
        for port in self._ports:
            port.listener.close()
        spec = records.from_json(ClusterSpec, wiring)
        for name in tasks:
            self._hold_port(self._tasks[name], spec)
            self._tasks.set_cluster_spec(name, spec)

    def on_ask(self, _: Channel, tasks: list[str], request: str) -> None:
        self._tasks.ask(tasks, request)

    def on_profile(self, channel: Channel, task: str, seconds: float) -> None:
        profiling.capture(self._tasks[task], channel, seconds)

    def on_stay(self, _: Channel) -> None:
        (self._job.path / _STAY).touch(0o600)

    def on_dismiss(self, _: Channel) -> None:
        self._tasks.kill_all()
        self.gpus.give_back()
        self._job.stop_requests.make(KILL)
        os.kill(os.getpid(), signal.SIGUSR1)
        # The process exits meanwhile, and the closed connection is the caller's answer.
        time.sleep(peers.DIALLING_S)

    def _hold_port(self, task: Job, spec: ClusterSpec) -> None:
        """Bind a framework's port, so that no stranger's server or ungated server can take it."""
        topology, role, number = self._job.plan.topology, task.task.role, task.task.index
        port = int(spec.cluster[role][number].rpartition(":")[2])
        is_reserved = any(reserved.number == port for reserved in self._ports)
        is_served = topology.launcher == TF or (topology.launcher != NO_LAUNCHER and number == 0)
        if topology.is_private and is_served and is_reserved and port not in self._held_ports:
            self._held_ports[port] = gates.bind(port, is_exclusive=True)

    def _accept_coordinator(self, peer: Peer, attempt: int) -> None:
        """Make `peer` the coordinator, and kill whatever an earlier attempt left running."""
        with self._fencing:
            if attempt < self._attempt:
                raise FerryError("a later attempt has taken this node over")
            earlier, self._coordinator, self._attempt = self._coordinator, peer, attempt
        if earlier:
            earlier.hang_up()

        def has_leftovers() -> bool:
            return bool(self._tasks.active().keys() - self._tasks.of_attempt(attempt).keys())

        if has_leftovers():
            self._tasks.kill_all()
        if has_leftovers():
            reason = f"a process on {host_name()} cannot be killed, as when a GPU's driver hangs"
            self.set_failed(Outcome(State.FAILED, None, reason))

    def _set_waiting(self, connections: Sequence[gates.Connection]) -> None:
        # The time makes the report change, so it is sent again and the vouching is renewed.
        self._update_report(waiting=connections, waiting_at=int(time.time()))

    def _update_report(self, **changes: object) -> None:
        self._report.update(changes)
        self._changed.set()
