"""What `doctor` and `bench` have found."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from gpuferry.checks import history, page
from gpuferry.web import answers

_MOST_RUNS = 20


def results(request: Request) -> Response:
    runs = sorted(history.every(history.BENCH), key=lambda run: run["measured"], reverse=True)
    return answers.html(
        request,
        "checks.html",
        checkups=sorted(history.every(history.DOCTOR), key=lambda checkup: checkup["host"]),
        runs=runs[:_MOST_RUNS],
        bench=page,
    )


ROUTES: list[BaseRoute] = [Route("/checks", results)]
