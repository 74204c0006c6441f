"""Reserves GPUs on one host, and describes reservations."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpuferry.backends.base import Backend
from gpuferry.core.model.gpu import GpuRequest
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs.submit import inputs
from gpuferry.plan import planner, spec
from gpuferry.plan.config import Target
from gpuferry.plan.options import Options, merge
from gpuferry.plan.times import as_typed, format_moment, parse_moment
from gpuferry.plan.units import parse_duration


class ReservationRequest(NamedTuple):
    """A reservation as the user asked for it, before a host is chosen."""

    options: Options
    at: str | None
    length_s: float
    note: str

    @classmethod
    def read(cls, typed: Json, at: str | None, length: str, note: str) -> "ReservationRequest":
        options = merge(spec.read_typed(typed, Path.cwd()))
        length_s = parse_duration(length, likely_units=("minutes", "hours"))
        spec.check_gpus(options)
        if not length_s or options.gpus == (None, 0):
            raise UsageError("that would reserve nothing")
        if not (options.gpus or options.gpu_ids):
            options = options._replace(gpus=(None, 1))
        return cls(options, at, length_s, note)

    def request_on(self, backend: Backend, target: Target) -> GpuRequest:
        """Return the GPUs to ask that host for. Raise if it could never grant them."""
        backend.reservations()  # raises on a target with a scheduler, which takes no reservations
        return planner.choose_gpus(self.options, target, backend.facts())

    def submit(self, backend: Backend, request: GpuRequest, deadline: float | None = None) -> Json:
        """Ask for the reservation. The answer has it under `made`, or else is a refusal.

        The host reserves nothing after `deadline`, a time on this machine's monotonic clock.
        """
        now = backend.agent.now() if self.at or deadline else 0
        return backend.agent.host.reserve(
            inputs.new_id(),
            records.to_json(request),
            parse_moment(self.at, now) if self.at else None,
            self.length_s,
            self.note,
            not_after=deadline and now + deadline - time.monotonic(),
        )


def refusal(by_host: Mapping[str, Json]) -> FerryError:
    lines = "".join(
        f"\n    {rival['user']} has {describe({**rival, 'host': host})}"
        for host, answer in by_host.items()
        for rival in answer["rivals"]
    )
    slots = [(answer["next_slot"], host) for host, answer in by_host.items() if answer["next_slot"]]
    hint = "a shorter --for, or other GPUs"
    if slots:
        slot, host = min(slots)
        hint = f"--at {as_typed(slot)}; the next free slot is {format_moment(slot)}, on {host}"
    return FerryError(f"that time is taken:{lines}", hint)


def gpu_ids(reservation: Json) -> str:
    return ",".join(str(gpu["index"]) for gpu in reservation["gpus"]) or "?"


def describe(reservation: Json) -> str:
    window = f"from {format_moment(reservation['from'])} to {format_moment(reservation['until'])}"
    note = f" ({reservation['note']})" if reservation["note"] else ""
    return f"GPU {gpu_ids(reservation)} on {reservation['host']} {window}{note}"
