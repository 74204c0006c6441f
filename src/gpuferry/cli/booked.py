"""Reservations as the commands show them."""

from collections.abc import Sequence

from gpuferry.agent.records import Json
from gpuferry.cli.output import voice
from gpuferry.jobs import survey, views
from gpuferry.plan.config import Target


def on_hosts(targets: Sequence[Target]) -> list[Json]:
    answers = survey.survey(targets, lambda backend, _: backend.reservations())
    found = survey.answered(answers, voice.warn)
    return [{"host": host, **each} for host, listed in found.items() for each in listed]


def as_json(reservation: Json) -> Json:
    return {**reservation, **{key: views.iso_time(reservation[key]) for key in ("from", "until")}}


def warn_of_those_in_the_way(reservation: Json) -> None:
    for obstacle in reservation["in_the_way"] if reservation["mine"] else ():
        voice.warn(f"on {reservation['host']}, {obstacle}; ferry stops nothing for a reservation")
