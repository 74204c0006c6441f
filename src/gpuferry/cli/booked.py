"""Reservations as the commands show them."""

from collections.abc import Sequence

from gpuferry.cli.output import voice
from gpuferry.core.system.records import Json
from gpuferry.jobs import connections, views
from gpuferry.plan.config import Target


def on_hosts(targets: Sequence[Target]) -> list[Json]:
    answers = connections.query_all(targets, lambda backend, _: backend.reservations())
    found = connections.answered(answers, voice.warn)
    return [{"host": host, **each} for host, listed in found.items() for each in listed]


def as_json(reservation: Json) -> Json:
    return {**reservation, **{key: views.iso_time(reservation[key]) for key in ("from", "until")}}


def warn_of_those_in_the_way(reservation: Json) -> None:
    for obstacle in reservation["in_the_way"] if reservation["mine"] else ():
        voice.warn(f"on {reservation['host']}, {obstacle}; ferry stops nothing for a reservation")
