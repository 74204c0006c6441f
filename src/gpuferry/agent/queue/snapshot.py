"""What the ledger says at one moment: who holds, who has reserved, and who waits."""

from __future__ import annotations

from typing import NamedTuple, Sequence


class LeaseRecord(NamedTuple):
    name: str  # of its entry
    uid: int
    gpus: Sequence[str] | None  # None: an entry from a later release, which may mean any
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
        """Windows include their start and not their end. An empty one is that instant."""
        meets = self.start < end or self.start <= start
        return meets and start < self.end and any(uuid in self.gpus for uuid in gpus)


class Request(NamedTuple):
    """A waiting job, or with `copies`, the trials of a sweep."""

    job: str
    ticket: float
    candidates: Sequence[str]  # the GPUs that would do
    number: int
    share_mib: int | None = None
    limit_s: float | None = None
    copies: int = 1


class UserQueue(NamedTuple):
    name: str  # of its entry
    uid: int
    since: float  # it began to wait, or a lease of its user's last began or ended
    requests: Sequence[Request]
    kept_since: float | None = None  # others have been turned away from GPUs that are kept for it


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
        return LedgerSnapshot(
            [lease for lease in self.leases if lease.name != name],
            [reservation for reservation in self.reservations if reservation.id != name],
            [queue for queue in self.queues if queue.name != name],
        )
