"""The one thing that a host's users share: advisory, on local disk, and never trusted.

Each user writes in a folder of their own, so nobody can forge or delete another's entry. To claim
something, publish, look again, and withdraw on conflict: of two rivals, one sees the other.
"""

from __future__ import annotations

import fcntl
import json
import os
import pwd
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Sequence

from gpuferry.agent.queue import entries, rule
from gpuferry.agent.queue.rule import GpuState
from gpuferry.agent.queue.snapshot import Holding, LedgerSnapshot, Request, Reservation, UserQueue
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.processes import Process, this_boot
from gpuferry.core.system.records import Json

_PREFIX = "gpuferry-ledger-"
_MAX_RECORDED_PROCESSES = 1000
_CLOCK_TICK_S = 0.03


class _OwnEntry:
    def __init__(self, folder: Path, name: str, body: Json) -> None:
        self.name = name
        self._record = folder / f"{name}.json"
        self._lock_path = folder / f"{name}.lock"
        self._body = {"gpus": [], "until": None, "boot": this_boot(), "processes": [], **body}
        # Locked before it gets its name, so that no reader takes it for abandoned.
        draft = records.temporary_name(self._lock_path)
        self.lock = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.fcntl(self.lock, entries.F_OFD_SETLK, entries.FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        os.fchmod(self.lock, 0o644)
        os.rename(draft, self._lock_path)
        try:
            self._write()
        except OSError:
            self.release()
            raise

    def exists(self) -> bool:
        return self._lock_path.exists()

    def beat(self) -> None:
        os.utime(self.lock)

    def release(self) -> None:
        self._record.unlink(missing_ok=True)
        self._lock_path.unlink(missing_ok=True)
        os.close(self.lock)

    def _write(self, **changes: object) -> None:
        records.write(self._record, {**self._body, **changes}, mode=0o644)
        self.beat()  # also because /var/tmp is swept of files that look old


class Lease(_OwnEntry):
    """In force while any process has its lock, or a process that it records lives."""

    @property
    def gpus(self) -> list[str]:
        return list(self._body["gpus"])

    def record(self, processes: Iterable[Process]) -> None:
        oldest = sorted(processes, key=lambda process: process.start)[:_MAX_RECORDED_PROCESSES]
        self._write(processes=[[process.pid, process.start] for process in oldest])


class PlaceInLine(_OwnEntry):
    """In force while it is locked and its holder beats, so a stopped one blocks nobody."""

    def show(self, waiter: UserQueue) -> None:
        wants = waiter.wants
        among = sorted({uuid for want in wants for uuid in want.candidates})
        rows = [[w.job, w.ticket, list(map(among.index, w.candidates)), *w[3:]] for w in wants]
        while len(json.dumps([among, rows])) > entries.MAX_ENTRY_BYTES - 1024:
            del rows[len(rows) // 2 :]  # the first are what matters to others
        self._write(since=waiter.since, kept_since=waiter.kept_since, among=among, wants=rows)


class Ledger:
    def __init__(self, top: Path | None = None) -> None:
        self.top = top or Path(os.environ.get("FERRY_LEDGER") or "/var/tmp")

    def board(self) -> LedgerSnapshot:
        dated = [entry for folder in self._folders() for entry in entries.read_folder(folder)]
        found = [entry for _, entry in sorted(dated, key=lambda pair: (pair[0], pair[1][0]))]
        return LedgerSnapshot(
            sorted((e for e in found if isinstance(e, Holding)), key=lambda entry: entry.name),
            [entry for entry in found if isinstance(entry, Reservation)],  # the oldest first
            sorted((e for e in found if isinstance(e, UserQueue)), key=lambda entry: entry.name),
        )

    def publish(self, want: Request, gpus: Sequence[str]) -> Lease:
        body = {"kind": entries.LEASE, "job": want.job, "gpus": list(gpus), "from": time.time()}
        body.update(memory_mib=want.share_mib, ticket=want.ticket)
        return Lease(self._own_folder(), f"{want.job}-{os.urandom(4).hex()}", body)

    def try_lease(self, want: Request, cards: Sequence[GpuState]) -> Lease | None:
        lease = self.publish(want, [card.uuid for card in cards])
        board, uid, now = self.board().without(lease.name), os.geteuid(), time.time()
        if all(
            rule.has_room(card, board.holdings, want.share_mib)
            and not rule.reservation_in_the_way(board, card.uuid, uid, want.limit_s, now)
            for card in cards
        ):
            return lease
        lease.release()
        return None

    def join_line(self) -> PlaceInLine:
        body = {"kind": entries.QUEUE, "from": time.time(), "since": 0, "among": [], "wants": []}
        return PlaceInLine(self._own_folder(), f"queue-{os.urandom(4).hex()}", body)

    def try_reserve(self, wanted: Reservation) -> bool:
        body: Json = {"kind": entries.RESERVATION, "gpus": list(wanted.gpus), "note": wanted.note}
        body.update({"from": wanted.start, "until": wanted.end})
        entry = _OwnEntry(self._own_folder(), wanted.id, body)
        time.sleep(_CLOCK_TICK_S)  # so that any rival that we do not see is dated later
        reservations = self.board().reservations
        if (
            next(
                (r for r in reservations if r.overlaps(wanted.gpus, wanted.start, wanted.end)), None
            )
            != wanted
        ):
            entry.release()
            return False
        os.close(entry.lock)
        return True

    def unreserve(self, reservation_id: str) -> None:
        for folder in self.own_folders():
            for suffix in (".json", ".lock"):
                (folder / f"{reservation_id}{suffix}").unlink(missing_ok=True)

    def own_folders(self) -> list[Path]:
        return list(filter(_is_ours, self._folders()))

    def _folders(self) -> list[Path]:
        try:
            return [self.top / name for name in os.listdir(self.top) if name.startswith(_PREFIX)]
        except FileNotFoundError:
            return []

    def _own_folder(self) -> Path:
        if folder := next(filter(_is_ours, self._folders()), None):
            return folder
        folder = self.top / f"{_PREFIX}{os.geteuid()}-{os.urandom(6).hex()}"
        try:
            with suppress(FileExistsError):
                self.top.mkdir(parents=True)
                self.top.chmod(0o1777)
            folder.mkdir(0o700)
        except PermissionError as error:
            raise FerryError(
                f"cannot write to the GPU ledger in {self.top} on {host_name()}: {error.strerror}",
                "set FERRY_LEDGER there to a local folder that all its users can write to",
            ) from error
        folder.chmod(0o755)
        return folder


def user_name(uid: int) -> str:
    try:
        return entries.printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return f"user {uid}"


def _is_ours(folder: Path) -> bool:
    try:
        info = folder.lstat()
    except FileNotFoundError:
        return False
    return (info.st_uid, stat.S_IFMT(info.st_mode), info.st_mode & 0o777) == (
        os.geteuid(),
        stat.S_IFDIR,
        0o755,
    )
