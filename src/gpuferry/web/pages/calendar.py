"""The page with a week of reservations, on which the user books and releases GPUs."""

import re
import time
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from gpuferry.core.model.plan import HOST
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs import reserving
from gpuferry.jobs.monitor import Host
from gpuferry.plan.times import format_moment
from gpuferry.web import responses, routing

_DAYS = 7
_LEAST_WIDTH, _WIDE_ENOUGH = 0.3, 12  # a bar's width to be visible, and to hold its label
_AS_ON_THE_FORM = {"--for": "length", "--at": "start", "--gpu-ids": "GPUs", "--gpus": "GPUs"}


class Bar(NamedTuple):
    """A reservation in a lane. Its measures are in percent of the week."""

    reservation: Json
    left: float
    width: float
    room: float  # the distance to the next bar, which the label may use

    @property
    def label(self) -> str:
        return ": ".join(filter(None, (self.reservation["user"], self.reservation["note"])))

    @property
    def has_label_inside(self) -> bool:
        return self.width > min(_WIDE_ENOUGH, self.room / 2)


class Week(NamedTuple):
    days: Sequence[date]
    bounds: Sequence[float]  # the start of each day, and the end of the last

    @classmethod
    def beginning(cls, first: date) -> "Week":
        days = [first + timedelta(n) for n in range(_DAYS + 1)]
        return cls(days[:-1], [datetime(day.year, day.month, day.day).timestamp() for day in days])

    def percent(self, moment: float) -> float:
        """Return where a moment lies in the week. Days are equally wide, even as clocks change."""
        spans = zip(self.bounds, self.bounds[1:], strict=False)
        days = sum(min(max((moment - start) / (end - start), 0), 1) for start, end in spans)
        return round(100 * days / _DAYS, 3)

    def bars(self, host: Host, uuid: str) -> list[Bar]:
        spans = [
            (each, left, max(right - left, _LEAST_WIDTH))
            for each in host.reservations or ()
            if uuid in each["uuids"]
            and (right := self.percent(each["until"])) > (left := self.percent(each["from"]))
        ]
        ends = [*(left for _, left, _ in spans[1:]), 100]
        return [
            Bar(each, left, width, max(end - left, width))
            for (each, left, width), end in zip(spans, ends, strict=False)
        ]


def calendar(request: Request) -> Response:
    number = request.query_params.get("week", "")
    ahead = int(number) if re.fullmatch(r"[0-9]{1,2}", number) else 0
    now = datetime.now().astimezone()
    return responses.html(
        request,
        "calendar.html",
        hosts=list(filter(_may_have_bookings, responses.monitor_of(request).hosts())),
        week=Week.beginning(now.date() + timedelta(_DAYS * ahead)),
        ahead=ahead,
        now=now,
        moment=format_moment,
        gpu_ids=_gpu_ids,
    )


def _may_have_bookings(host: Host) -> bool:
    if host.target.scheduler != HOST:
        return False
    return bool(host.last_gpus or host.trouble or host.remark or not host.heard)


def _gpu_ids(reservation: Json, host: Host) -> str:
    """Name the reserved GPUs from the last reading, so that a failing driver does not matter."""
    known = [gpu for gpu in host.last_gpus if gpu["uuid"] in reservation["uuids"]]
    return reserving.gpu_ids({"gpus": known})


def book(request: Request, fields: Json) -> Json:
    monitor, target = responses.monitor_of(request), _host(request, fields).target
    deadline = time.monotonic() + routing.FORM_LIMIT_S
    which = fields.get("gpus", "").lower() or "any 1"
    typed = {"gpus": which[3:]} if which.startswith("any") else {"gpu-ids": which}
    at, length, note = (fields.get(key, "") for key in ("at", "for", "note"))
    try:
        wanted = reserving.ReservationRequest.read(typed, at, length, note)
        backend = monitor.backend(target)
        answer = wanted.submit(backend, wanted.request_on(backend, target), deadline)
    except FerryError as error:
        # A hint about --gpus is meant for a job, not for a reservation.
        hint = "" if "--gpus" in (error.hint or "") else error.hint or ""
        raise type(error)(_with_form_labels(error.message), _with_form_labels(hint)) from None
    if "made" not in answer:
        # The message quotes other users' notes, so it is not relabelled.
        refusal = reserving.refusal({target.name: answer})
        raise FerryError(refusal.message, _with_form_labels(refusal.hint or ""))
    monitor.refresh(target)
    made = {"host": target.name, **answer["made"]}
    warnings = "".join(f" Just now, {obstacle}." for obstacle in made["in_the_way"])
    return {"message": f"Booked {reserving.describe(made)}.{warnings}"}


def release(request: Request, fields: Json) -> Json:
    monitor, host = responses.monitor_of(request), _host(request, fields)
    own = [r for r in host.reservations or () if r["id"] == fields.get("id") and r["mine"]]
    if not own:
        raise UsageError(f"you have no such reservation on {host.name}")
    monitor.backend(host.target).agent.host.release(own[0]["id"])
    monitor.refresh(host.target)
    return {"message": f"Released {reserving.describe({**own[0], 'host': host.name})}."}


def _host(request: Request, fields: Json) -> Host:
    """Return the host that the form names, if it is one of the user's own."""
    for host in responses.monitor_of(request).hosts():
        if host.target.address == fields.get("host"):
            return host
    raise UsageError("choose a host")


def _with_form_labels(text: str) -> str:
    return re.sub("|".join(_AS_ON_THE_FORM), lambda option: _AS_ON_THE_FORM[option[0]], text)


ROUTES: list[BaseRoute] = [
    Route("/calendar", calendar),
    routing.action("/calendar/book", book, "Unless it had booked by then, it never will."),
    routing.action("/calendar/release", release, "The calendar will show if it was released."),
]
