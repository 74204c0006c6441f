"""GPUs by host, and who waits for them."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from gpuferry.web import answers


def overview(request: Request) -> Response:
    return answers.html(request, "gpus.html", hosts=answers.monitor_of(request).hosts())


ROUTES: list[BaseRoute] = [Route("/", overview)]
