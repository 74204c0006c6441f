"""Names, finds and signals processes, safely against reused ids and shared homes."""

from __future__ import annotations

import os
import signal
import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Iterable, NamedTuple

if TYPE_CHECKING:
    import socket

MACHINE_OOM_COUNTER = "/proc/vmstat"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CREDENTIALS = struct.Struct("3i")  # process, user, group


class Process(NamedTuple):
    """A process's identity. A pid means nothing without its machine, boot and start time."""

    machine: str
    boot: str
    pid: int
    start: int

    @classmethod
    def find(cls, pid: int) -> Process | None:
        status = _read_status(pid)
        return cls(this_machine(), this_boot(), pid, status.start) if status else None

    @classmethod
    def current(cls) -> Process:
        process = cls.find(os.getpid())
        assert process
        return process

    @property
    def is_here(self) -> bool:
        return self.machine == this_machine()

    @property
    def predates_reboot(self) -> bool:
        return self.is_here and self.boot != this_boot()

    @property
    def is_alive(self) -> bool:
        """Whether the process is running. Always False for a process on another machine."""
        return Process.find(self.pid) == self

    @property
    def parent(self) -> Process | None:
        status = _read_status(self.pid)
        return Process.find(status.parent) if status else None

    @property
    def name(self) -> str:
        return name_of(self.pid)

    @property
    def processor_s(self) -> float:
        """The CPU time used by the process and its ended children."""
        with suppress(OSError):
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
            return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        return 0

    @property
    def resident_mib(self) -> float:
        with suppress(OSError):
            pages = int(Path(f"/proc/{self.pid}/statm").read_bytes().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE") / 2**20
        return 0

    @property
    def moved_bytes(self) -> int:
        """The bytes that the process and its ended children have read and written."""
        with suppress(OSError):
            _, read, _, written, *_ = Path(f"/proc/{self.pid}/io").read_bytes().split()
            return int(read) + int(written)
        return 0

    @property
    def is_stopped(self) -> bool:
        """Whether a signal or a debugger has stopped the process."""
        with suppress(OSError):
            state = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
            return state in b"Tt"
        return False

    def has_variable(self, name: str) -> bool:
        with suppress(OSError):
            return f"\0{name}=".encode() in b"\0" + Path(f"/proc/{self.pid}/environ").read_bytes()
        return False

    def survives(self, number: int) -> bool:
        """Say whether the process handles or ignores the signal."""
        with suppress(OSError):
            lines = Path(f"/proc/{self.pid}/status").read_bytes().splitlines()
            masks = (line[7:] for line in lines if line.startswith((b"SigCgt:", b"SigIgn:")))
            return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
        return False

    def signal(self, number: int) -> None:
        if self.is_alive:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)


@lru_cache(maxsize=None)
def this_machine() -> str:
    """Identify the machine by name and id: names can collide, and cloned machines share an id."""
    try:
        return f"{os.uname().nodename}/{Path('/etc/machine-id').read_text()[:8]}"
    except OSError:
        return f"{os.uname().nodename}/"


@lru_cache(maxsize=None)
def this_boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def owner_of(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def name_of(pid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace")[:-1]
    return ""


def process_tree(ancestors: Iterable[Process], mark: str) -> set[Process]:
    """Return `ancestors`, every process with `mark` in its environment, and all their descendants.

    Ancestry finds processes that cleared their environment, and the mark finds orphans.
    """
    statuses = {
        int(name): status
        for name in os.listdir("/proc")
        if name.isdigit() and (status := _read_status(int(name)))
    }
    children: dict[int, list[int]] = {}
    for pid, status in statuses.items():
        children.setdefault(status.parent, []).append(pid)
    pending = [process.pid for process in ancestors if process.is_alive]
    pending += [pid for pid in statuses if _has_mark(pid, mark)]
    found: set[int] = set()
    while pending:
        pid = pending.pop()
        if pid in statuses and pid not in found:
            found.add(pid)
            pending += children.get(pid, [])
    return {Process(this_machine(), this_boot(), pid, statuses[pid].start) for pid in found}


def set_name(name: str) -> None:
    """Set the name that `top` shows for this process."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends, instead of init."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def reap_children() -> tuple[dict[int, int], bool]:
    """Reap ended children. Return their shell-style exit statuses, and whether any is left."""
    ended: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return ended, False
        if not pid:
            return ended, True
        ended[pid] = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def cgroup_oom_counter() -> str | None:
    """Return the file that counts the out-of-memory kills in this process's control group."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        by_version = {"": f"{group}/memory.events", "memory": f"/memory{group}/memory.oom_control"}
        with suppress(KeyError, OSError):
            counter = f"/sys/fs/cgroup{by_version[controllers]}"
            if "oom_kill " in Path(counter).read_text():
                return counter
    return None


def oom_kills(counter: str | None) -> int:
    """Read a count of out-of-memory kills: a control group's, or `MACHINE_OOM_COUNTER`."""
    with suppress(KeyError, OSError):
        words = Path(counter).read_text().split() if counter else []
        return int(dict(zip(words[::2], words[1::2]))["oom_kill"])
    return 0


class _Status(NamedTuple):
    parent: int
    start: int


def _read_status(pid: int) -> _Status | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b")")[2].split()
    except OSError:
        return None
    # A zombie with threads left is still releasing what it held.
    if len(fields) < 20 or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return _Status(parent=int(fields[1]), start=int(fields[19]))


def _has_mark(pid: int, mark: str) -> bool:
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return os.fsencode(mark) in file.read().split(b"\0")
    except OSError:
        return False


def is_same_user(peer: socket.socket) -> bool:
    import socket  # slow to import, and the client does not need it

    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
