"""The page with a week of reservations, on which the user books and releases GPUs."""

import re
import time
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs import reserving
from gpuferry.jobs.monitor import Host
from gpuferry.plan.times import format_moment
from gpuferry.web import responses

_DAYS = 7
_AS_ON_THE_FORM = {"--for": "length", "--at": "start", "--gpu-ids": "GPUs", "--gpus": "GPUs"}


class Week(NamedTuple):
    days: Sequence[date]
    bounds: Sequence[float]  # each day's midnight, and the last one's end

    @classmethod
    def beginning(cls, first: date) -> "Week":
        days = [first + timedelta(n) for n in range(_DAYS + 1)]
        return cls(days[:-1], [datetime(day.year, day.month, day.day).timestamp() for day in days])

    def percent(self, moment: float) -> float:
        """Return where a moment lies in the week. Days are equally wide, even as clocks change."""
        spans = zip(self.bounds, self.bounds[1:], strict=False)
        days = sum(min(max((moment - start) / (end - start), 0), 1) for start, end in spans)
        return round(100 * days / _DAYS, 3)

    def bars(self, host: Host, uuid: str) -> list[Json]:
        return [
            {**each, "left": left, "width": width}
            for each in host.reservations or ()
            if any(gpu["uuid"] == uuid for gpu in each["gpus"])
            and (width := self.percent(each["until"]) - (left := self.percent(each["from"]))) > 0
        ]


def calendar(request: Request) -> Response:
    number = request.query_params.get("week", "")
    ahead = int(number) if re.fullmatch(r"[0-9]{1,2}", number) else 0
    hosts = responses.monitor_of(request).hosts()
    return responses.html(
        request,
        "calendar.html",
        hosts=[host for host in hosts if host.reservations is not None and host.gpus],
        unknown=[host for host in hosts if host.trouble or not host.heard],
        week=Week.beginning(date.today() + timedelta(_DAYS * ahead)),
        ahead=ahead,
        now=time.time(),
        moment=format_moment,
        gpu_ids=reserving.gpu_ids,
    )


def book(request: Request, fields: Json) -> Json:
    monitor, target = responses.monitor_of(request), _host(request, fields).target
    try:
        which = fields.get("gpus", "").lower() or "any 1"
        typed = {"gpus": which[3:]} if which.startswith("any") else {"gpu-ids": which}
        at, length, note = (fields.get(key, "") for key in ("at", "for", "note"))
        wanted = reserving.ReservationRequest.read(typed, at, length, note)
        backend = monitor.backend(target)
        answer = wanted.submit(backend, wanted.request_on(backend, target))
        if "made" not in answer:
            raise reserving.refusal({target.address: answer})
    except FerryError as error:
        hint = "" if "--gpus" in (error.hint or "") else error.hint or ""  # that is for a job
        raise type(error)(_in_its_words(error.message), _in_its_words(hint)) from None
    monitor.refresh(target)
    made = {"host": target.address, **answer["made"]}
    warnings = "".join(f" Just now, {obstacle}." for obstacle in made["in_the_way"])
    return {"message": f"Booked {reserving.describe(made)}.{warnings}"}


def release(request: Request, fields: Json) -> Json:
    monitor, host = responses.monitor_of(request), _host(request, fields)
    own = [r for r in host.reservations or () if r["id"] == fields.get("id") and r["mine"]]
    if not own:
        raise UsageError(f"you have no such reservation on {host.name}")
    monitor.backend(host.target).agent.host.release(own[0]["id"])
    monitor.refresh(host.target)
    return {"message": f"Released {reserving.describe({**own[0], 'host': host.target.address})}."}


def _host(request: Request, fields: Json) -> Host:
    """Return the host that the form names, if it is one of the user's own."""
    for host in responses.monitor_of(request).hosts():
        if host.target.address == fields.get("host"):
            return host
    raise UsageError("choose a host")


def _in_its_words(text: str) -> str:
    return re.sub("|".join(_AS_ON_THE_FORM), lambda option: _AS_ON_THE_FORM[option[0]], text)


ROUTES: list[BaseRoute] = [
    Route("/calendar", calendar),
    responses.action("/calendar/book", book),
    responses.action("/calendar/release", release),
]
