"""Defines the ledger at one moment: who holds GPUs, who has reserved them, and who waits."""

from __future__ import annotations

from typing import NamedTuple, Sequence


class LeaseRecord(NamedTuple):
    name: str  # of its ledger entry
    uid: int
    gpus: Sequence[str] | None  # None for a later release's entry, which may mean any GPU
    job: str = ""
    share_mib: int | None = None  # of each GPU; None for all of it

    def covers(self, uuid: str) -> bool:
        return self.gpus is None or uuid in self.gpus


class Reservation(NamedTuple):
    id: str
    uid: int
    gpus: Sequence[str]
    start: float
    end: float
    note: str = ""

    def overlaps(self, gpus: Sequence[str], start: float, end: float) -> bool:
        """Say whether this reservation covers any of `gpus` during part of the window.

        Windows include their start and exclude their end. An empty window is one instant.
        """
        meets = self.start < end or self.start <= start
        return meets and start < self.end and any(uuid in self.gpus for uuid in gpus)


class Request(NamedTuple):
    """A waiting job's request for GPUs. With `copies`, it stands for the trials of a sweep."""

    job: str
    ticket: float  # when the job joined the queue, which sets its order
    candidates: Sequence[str]  # the UUIDs of the GPUs that would do
    number: int
    share_mib: int | None = None
    limit_s: float | None = None
    copies: int = 1
    ignored: Sequence[str] = ()  # the names of processes that do not keep this job off a GPU


class UserQueue(NamedTuple):
    """The jobs that one user has waiting, as that user's dispatcher publishes them."""

    name: str  # of its ledger entry
    uid: int
    since: float  # when the user began to wait, or a lease of theirs last began or ended
    requests: Sequence[Request]
    kept_since: float | None = None  # since when GPUs kept for this user have made others wait


class LedgerSnapshot(NamedTuple):
    leases: Sequence[LeaseRecord] = ()
    reservations: Sequence[Reservation] = ()
    queues: Sequence[UserQueue] = ()

    def leases_on(self, uuid: str) -> list[LeaseRecord]:
        return [lease for lease in self.leases if lease.covers(uuid)]

    def holders_of(self, uuid: str) -> set[int]:
        return {lease.uid for lease in self.leases_on(uuid)}

    def with_queue(self, queue: UserQueue) -> LedgerSnapshot:
        return self._replace(queues=[*self.queues, queue])

    def without(self, name: str) -> LedgerSnapshot:
        """Return the snapshot without the entry called `name`."""
        return LedgerSnapshot(
            [lease for lease in self.leases if lease.name != name],
            [reservation for reservation in self.reservations if reservation.id != name],
            [queue for queue in self.queues if queue.name != name],
        )
