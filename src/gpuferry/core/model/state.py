"""The states of a job, the requests that stop one, and how an attempt ended."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple, Sequence

from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import format_duration
from gpuferry.core.system.records import Json

INTERRUPT, CANCEL, KILL = REQUESTS = ("interrupt", "cancel", "kill")  # from mildest to strongest
WARNING = "warning: "  # begins a note that even --quiet shows
PAGE_OF_JOBS = 200  # reports per answer, so that neither side holds every report in memory

# A new state would need a new format, so a trial that fell behind is cancelled with this reason.
STOPPED_EARLY = "it was stopped early"

_TIME_LIMIT_STATUS = 124
_SIGNALS = {  # by their numbers on Linux
    1: ("HUP", "as when a terminal closes"),
    4: ("ILL", "so a library was probably built for a newer processor, such as one with AVX"),
    6: ("ABRT", "by which native code ends itself after a failed check"),
    7: ("BUS", "as when shared memory (/dev/shm) or a mapped file's disk is full"),
    8: ("FPE", "an arithmetic fault in native code, such as a division by zero"),
    9: ("KILL", "as when the host runs out of memory, or an administrator ends it"),
    11: ("SEGV", "a crash in native code, such as a mismatched CUDA library"),
    13: ("PIPE", "because it wrote to a program that had ended"),
    15: ("TERM", "which someone or something other than ferry sent"),
    24: ("XCPU", "at the host's limit on processor time"),
    25: ("XFSZ", "at the host's limit on the size of a file"),
}


class State(str, Enum):
    """Where a job is in its life. Records and messages hold the value."""

    PREPARING = "preparing"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    LOST = "lost"

    def __str__(self) -> str:
        return self.value


WAITING_STATES = (State.PREPARING, State.QUEUED)
ACTIVE_STATES = (*WAITING_STATES, State.RUNNING)
FAILED_STATES = (State.FAILED, State.TIMEOUT, State.LOST)


class Status(NamedTuple):
    """A task's state and what goes with it, as its `state.json` holds them."""

    state: State = State.PREPARING
    exit_code: int | None = None
    gpus: Sequence[Json] = ()
    started: float | None = None
    ended: float | None = None
    reason: str | None = None  # what the task waits for, or why it ended
    hint: str | None = None
    hosts: Sequence[str] = ()  # where a scheduler has put the task
    allocation: str | None = None  # the scheduler's own id for the allocation
    trials: dict[str, int] | None = None  # of a sweep that has run: how many ended in each state

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def label(self) -> str:
        return label_of(self.state, self.reason)

    @property
    def exit_status(self) -> int:
        """Return the status with which ferry exits for a job that has ended in this way."""
        if self.state == State.TIMEOUT:
            return _TIME_LIMIT_STATUS
        # No status, or success from a job that ferry had to stop, is ferry's failure to run it.
        if self.exit_code is None or (self.state == State.FAILED and not self.exit_code):
            return FerryError.exit_status
        return self.exit_code

    @classmethod
    def from_json(cls, record: Json) -> Status:
        status = records.from_json(cls, record)
        return status._replace(state=State(status.state))


def label_of(state: State, reason: str | None) -> str:
    """Return the state as tables show it, in which a trial that fell behind is `stopped`."""
    is_stopped = state == State.CANCELLED and (reason or "").startswith(STOPPED_EARLY)
    return "stopped" if is_stopped else state.value


def ending_in_words(status: Status) -> str:
    """Return what follows the job's name in a sentence about its end."""
    words = {
        "failed": f"failed with status {status.exit_code}" if status.exit_code else "failed",
        "cancelled": "was cancelled",
        "stopped": "was stopped",
        "timeout": "timed out",
        "lost": "was lost",
    }
    return words.get(status.label, status.label)


def signal_in_words(exit_code: int | None) -> str | None:
    """Explain an exit status that stands for a signal."""
    name, meaning = _SIGNALS.get((exit_code or 0) - 128, (None, None))
    return name and f"it was ended by the signal SIG{name}, {meaning}"


class Outcome(NamedTuple):
    """How one attempt ended, and whether another attempt could do better."""

    state: State
    exit_code: int | None = None
    reason: str | None = None
    hint: str | None = None
    may_retry: bool = False
    lost_node: str | None = None  # the hosts that were lost or found broken, joined by commas

    @classmethod
    def from_json(cls, record: Json) -> Outcome:
        return records.from_json(cls, record)._replace(state=State(record["state"]))


class Stall(NamedTuple):
    """A running job's lack of progress."""

    since: float
    task: str | None = None  # the task that probably holds up the others, with its host

    def describe(self, now: float) -> str:
        cause = f"; {self.task} is the likely cause" if self.task else ""
        return f"no output or work for {format_duration(now - self.since)}{cause}"


def deserves_retry(
    outcome: Outcome, attempt: int, retries: int, stop_request: str | None = None
) -> bool:
    """Say whether a job runs again after its attempt number `attempt` ended with `outcome`."""
    return outcome.may_retry and attempt <= retries and not stop_request
