"""In a pod that shares no volume: fetching the job's folder from the holder, and sending it back.

States and logs go at once, and the working copies every few seconds. The job never waits for
either, and goes on while the holder is out of reach.
"""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Callable, Sequence, TypeVar

from gpuferry.agent.distributed import peers
from gpuferry.agent.schedulers.kubernetes import copying, folder
from gpuferry.agent.schedulers.kubernetes.pod_lease import WANTED
from gpuferry.agent.schedulers.kubernetes.storage import JobStorage
from gpuferry.agent.store import scanning, working_copy
from gpuferry.agent.store.intake import Intake
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model import tree
from gpuferry.core.model.kubernetes import HOLDER_PORT, HolderAccess
from gpuferry.core.model.topology import Endpoint
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, records, threads
from gpuferry.core.system.errors import FerryError, LinkLost
from gpuferry.core.system.records import Json
from gpuferry.core.system.waiting import PollInterval

_T = TypeVar("_T")

_SILENCE_S = 30
_ARRIVING_S = 120  # how long a new pod tries to reach the holder
# How long a pod waits for an absent holder, unless waiting longer could save its outputs.
_ABSENCE_S = 3600
_FULL_DISK_PAUSE_S = 15
_SHORTEST_POLL_S = 0.01
_WORK_EVERY_S = 5
_RESTS_PER_ROUND = 4  # so that copying takes at most a fifth of the time
_LONGEST_ROUND_S = 150
_REMOVALS_WAIT_S = 600


def ask_holder_for_turn(
    job_id: str, access: HolderAccess, bundle: str, notify_url: str | None
) -> bool:
    """Wait through the holder for a step's turn. Return False if the step ended without one."""
    while True:
        peer = _until_answered(partial(_dial, job_id, access, bundle), access)
        with suppress(LinkLost):  # as when the holder is replaced
            return bool(peer.call("await_turn", notify_url=notify_url))
        time.sleep(1)


def _dial(job_id: str, access: HolderAccess, bundle: str) -> peers.Peer:
    holder = Endpoint(job_id, "holder", [access.holder or ""], HOLDER_PORT)
    opening = f"{bundle} {job_id}".ljust(64).encode()  # which `holder.hand_over` reads
    return peers.dial(holder, access.key.encode(), _SILENCE_S, opening)


def _until_answered(action: Callable[[], _T], access: HolderAccess) -> _T:
    """Retry an exchange with the holder, and raise once the holder is unreachable for too long."""
    began = time.monotonic()
    while True:
        try:
            return action()
        except LinkLost as error:
            # A Service with no pod refuses connections, whereas a NetworkPolicy drops them.
            is_away = access.is_durable and "refused" in error.message
            if time.monotonic() - began > (_ABSENCE_S if is_away else _ARRIVING_S):
                raise LinkLost(f"it cannot reach the holder pod: {error.message}") from None
            time.sleep(1)


class SyncClient(JobStorage):
    """The job's folder is on the pod's own disk, and is copied to the holder in the background."""

    def __init__(
        self, root: Root, job_id: str, index: int, access: HolderAccess, bundle: str
    ) -> None:
        self._root = root
        self._index = index
        self._access = access
        self._dial = partial(_dial, job_id, access, bundle)
        self._peer: peers.Peer | None = None
        self._lease_state = WANTED
        self._jobs: list[Job] = []
        self._copies = copying.Copies(root.path)
        self._removed_at = time.monotonic()
        self._is_ending = False
        self._first_problem = ""
        self._connecting, self._recording, self._working = (threading.Lock() for _ in range(3))

    def enter(self, pod: str, address: Sequence[object]) -> list[Job]:
        self._identity = {"index": self._index, "pod": pod, "address": address}
        _until_answered(self._inherit, self._access)
        self._jobs = [Job.open(self._root, name) for name in self._job_ids]
        threads.in_background(self._keep_watching)
        threads.in_background(self._keep_sending_records)
        return self._jobs

    def unpack(self) -> None:
        _until_answered(self._fetch_blobs, self._access)
        for task in folder.tasks_in(self._jobs):
            if task.task.work.is_dir() and not task.task.shares_sandbox:
                working_copy.add_mounts(task, task.task.work, lambda: None)
        threads.in_background(self._keep_sending_work)

    def lease_state(self) -> str:
        return self._lease_state

    def flush(self) -> None:
        self._send_work()

    def expect_end(self) -> None:
        self._is_ending = True

    def leave(self, *, is_cut_short: bool) -> None:
        """Send the only copy of the last outputs, waiting if the holder is away or full."""
        self._is_ending, answered_at = True, time.monotonic()
        # A holder on a scratch disk that stays away this long is gone, and so are its files.
        while self._access.is_durable or time.monotonic() - answered_at < _ABSENCE_S:
            try:
                may_put, answered_at = self._connected().call("may_put"), time.monotonic()
                if may_put:
                    self._send_work(is_last=True)
                    self._send_records(is_last=True)
                self._connected().call("leave", is_cut_short=is_cut_short)
                return
            except FerryError as error:
                self._warn_once(error)
                # Each try fills a full disk again, which other jobs need for their logs.
                time.sleep(2 if isinstance(error, LinkLost) else _FULL_DISK_PAUSE_S)
        raise FerryError(f"its outputs could not be delivered: {self._first_problem}")

    def _warn_once(self, error: FerryError | OSError) -> None:
        problem = error.message if isinstance(error, FerryError) else str(error)
        if not self._first_problem:
            self._first_problem, served = problem, self._jobs[-1]
            source = f"{self._identity['pod']}:{served.task.work}"
            is_hopeless = isinstance(error, LinkLost) and not self._access.is_durable
            warning = (
                f"warning: its outputs do not reach the holder for now ({problem}); at its end the "
                f"pod waits {'an hour' if is_hopeless else 'until they do'}, and meanwhile they "
                f"can be had by kubectl cp {source} DIR"
            )
            print(warning, file=sys.stderr, flush=True)
            served.task.last_attempt().note(warning)

    def _inherit(self) -> None:
        with self._open("inherit") as channel:
            self._copies.add_received(copying.receive(channel, self._root.path, lambda _: None))

    def _fetch_blobs(self) -> None:
        with self._open("supply") as channel:
            intake = Intake(self._root, channel, self._jobs[-1].id)
            for job in self._jobs:
                intake.fetch_blobs([*job.plan.cargo.trees, *job.plan.blobs])
                # Nothing cleans a pod's own store, so no pin is needed. Nor is a check for space,
                # since a full disk evicts the pod.
                intake.fetch_for(job.plan, check_space=lambda _: None, pin=lambda _: None)
            channel.end()
            channel.result()

    def _keep_watching(self) -> None:
        while True:
            with suppress(FerryError, OSError), self._open("watch") as channel:
                for news in channel.messages():
                    self._take(news)
            time.sleep(1)

    def _take(self, news: Json) -> None:
        self._lease_state, served = news["lease_state"], self._jobs[-1]
        if news["request"]:
            served.stop_requests.make(news["request"])
            served.wake_runner()
        for node, endpoint in news["endpoints"].items():
            path = files.private_folder(self._root.jobs / tree.check_path(node) / "0")
            if endpoint:
                records.write(path / "endpoint.json", endpoint)
            else:
                (path / "endpoint.json").unlink(missing_ok=True)

    def _keep_sending_records(self) -> None:
        pace = PollInterval(_SHORTEST_POLL_S)
        while True:
            try:
                time.sleep(pace.delay_s(had_news=self._send_records()))
            except (FerryError, OSError):
                time.sleep(1)

    def _keep_sending_work(self) -> None:
        time.sleep(_WORK_EVERY_S)
        while not self._is_ending:
            began = time.monotonic()
            try:
                self._send_work()
            except (FerryError, OSError) as error:
                self._warn_once(error)
            took_s = min(time.monotonic() - began, _LONGEST_ROUND_S)
            time.sleep(max(_WORK_EVERY_S, _RESTS_PER_ROUND * took_s))

    def _send_records(self, *, is_last: bool = False) -> bool:
        with self._recording:
            present, served = folder.records_of(self._jobs), self._jobs[-1]
            if not is_last:  # the job's end must not arrive before its outputs
                ends = [served.task.last_attempt().exit_record]
                ends += [] if served.status().is_active else [served.task.path / "state.json"]
                for end in ends:
                    present.pop(folder.path_in_root(served, end), None)
            endpoint = folder.path_in_root(self._jobs[0], self._jobs[0].path / "endpoint.json")
            gone = (
                [endpoint] if endpoint in self._copies.entries and endpoint not in present else []
            )
            if not (changed := self._copies.outdated(present)) and not gone:
                return False
            with self._open("put") as channel:
                sent = copying.send(
                    channel, self._root.path, changed, self._copies.entries, is_log=folder.is_log
                )
                self._commit(channel, sent, gone)
            return True

    def _send_work(self, *, is_last: bool = False) -> None:
        with self._working:
            self._connected()
            present, tasks = folder.work_of(self._jobs), folder.tasks_in(self._jobs)
            tops = [folder.path_in_root(task, task.task.sandbox) for task in tasks]
            gone = [
                path
                for path in list(self._copies.entries)
                if path not in present and tree.is_under(path, tops)
            ]
            if not (changed := self._copies.outdated(present)) and not gone:
                self._removed_at = time.monotonic()
                return
            in_use = set() if is_last else set().union(*map(scanning.open_for_writing, tasks))
            with self._open("put") as channel:
                sent = copying.send(
                    channel, self._root.path, changed, self._copies.entries, being_written=in_use
                )
                # An old checkpoint stays until all that replaces it has arrived.
                if (
                    sent.is_whole
                    or is_last
                    or time.monotonic() - self._removed_at > _REMOVALS_WAIT_S
                ):
                    self._removed_at = time.monotonic()
                else:
                    gone = []
                self._commit(channel, sent, gone)

    def _commit(self, channel: Channel, sent: copying.Round, removed: Sequence[str]) -> None:
        copying.conclude(channel, removed)
        channel.result()
        self._copies.add_sent(sent, removed)

    def _open(self, operation: str, **arguments: object) -> Channel:
        return self._connected().connection.open(operation, **arguments)

    def _connected(self) -> peers.Peer:
        with self._connecting:
            if self._peer is None or self._peer.connection.failure:
                peer = self._dial()
                reply = peer.call("enter", **self._identity)
                self._job_ids, self._lease_state = reply["jobs"], reply["lease_state"]
                # A round may have taken effect without its answer arriving, and a holder whose
                # node failed may have lost the latest ones.
                self._copies.reconcile(tree.from_json(peer.call("copies")))
                self._peer = peer
            return self._peer
