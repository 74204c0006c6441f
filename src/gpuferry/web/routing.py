"""Routes whose work may wait for a host, without keeping the browser waiting.

A browser opens only six connections to a server, so a few held by a hung host would stop the whole
page. The work therefore runs in a thread. If it takes long, the answer is 204, and the page repeats
the request, which then waits for the same thread. A form's `request_id` identifies its repeats.
"""

import asyncio
import math
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.records import Json
from gpuferry.core.system.threads import in_background
from gpuferry.core.system.waiting import duration_s
from gpuferry.web import responses

FORM_LIMIT_S = duration_s("form-limit", 20)
_VIEW_LIMIT_S = 60
_HOLD_S = 1
_VIEW_LASTS_S, _OUTCOME_LASTS_S = 2, 600


class Work:
    """One call in a thread of its own."""

    def __init__(self, action: Callable[[], Any], lasts_s: float) -> None:
        self.began = time.monotonic()
        self.expires = math.inf  # the time after which the result is discarded
        self.future: Future[Any] = Future()
        in_background(self._run, action, lasts_s)

    async def ends_soon(self) -> bool:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        timer = loop.call_later(_HOLD_S, ended.set)
        self.future.add_done_callback(
            lambda _: loop.is_closed() or loop.call_soon_threadsafe(ended.set)
        )
        await ended.wait()
        timer.cancel()
        return self.future.done()

    def _run(self, action: Callable[[], Any], lasts_s: float) -> None:
        try:
            self.future.set_result(action())
        except Exception as error:
            self.future.set_exception(error)
        self.expires = time.monotonic() + lasts_s


def view(path: str, render: Callable[[Request], Response]) -> Route:
    """Route a page. When it is asked for as a fragment, `render` may wait for hosts."""

    async def endpoint(request: Request) -> Response:
        if not responses.is_fragment(request):
            return await asyncio.to_thread(render, request)
        # Work begun before a host went silent may never end, so the key changes when one does.
        away = tuple(host.name for host in responses.monitor_of(request).hosts() if host.trouble)
        key = str(request.url), away
        work = _join(request, key, lambda: render(request), _VIEW_LASTS_S)
        is_done = await work.ends_soon()
        if not is_done and time.monotonic() < work.began + _VIEW_LIMIT_S:
            return Response(status_code=204)
        request.app.state.work.pop(key, None)
        if not is_done:
            raise FerryError(
                f"the host has not given this in {_VIEW_LIMIT_S} s, so it is asked again"
            )
        response: Response = work.future.result()
        return response

    return Route(path, endpoint)


def action(
    path: str, act: Callable[[Request, Json], Json], if_late: str, limit_s: float = FORM_LIMIT_S
) -> Route:
    """Route a form to `act`, which takes its fields and returns `message` or `go`.

    `if_late` tells the user where things stand when the time limit has passed.
    """

    async def endpoint(request: Request) -> Response:
        try:
            fields = {name: str(value).strip() for name, value in (await request.json()).items()}
            key = request.url.path, fields["request_id"]
        except (ValueError, AttributeError, KeyError):
            raise UsageError("the request is not a form of this page") from None
        work = _join(request, key, lambda: act(request, fields), _OUTCOME_LASTS_S)
        if await work.ends_soon():
            return JSONResponse(work.future.result())
        if time.monotonic() > work.began + limit_s:
            raise FerryError(f"the host has not answered in {limit_s:.0f} s. {if_late}")
        return Response(status_code=204)

    return Route(path, endpoint, methods=["POST"])


def _join(request: Request, key: Hashable, action: Callable[[], Any], lasts_s: float) -> Work:
    under_way: dict[Hashable, Work] = request.app.state.work
    for old in [old for old, work in under_way.items() if work.expires < time.monotonic()]:
        del under_way[old]
    if key not in under_way:
        under_way[key] = Work(action, lasts_s)
    return under_way[key]
