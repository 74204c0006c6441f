"""Serves the page on a loopback port, and only to a browser that has its link."""

import base64
import hashlib
import hmac
import logging
import secrets
import socket
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import FileResponse, PlainTextResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpuferry.core.system.errors import FerryError
from gpuferry.jobs.monitor import Monitor
from gpuferry.web import charts, responses
from gpuferry.web.pages import calendar, comparison, job, outputs, overviews

# The hash of an empty style element. Plotly makes one, and adds its rules by script.
_NO_STYLE = f"sha256-{base64.b64encode(hashlib.sha256().digest()).decode()}"
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' '{_NO_STYLE}'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Server:
    def __init__(self, monitor: Monitor, port: int | None) -> None:
        try:
            self._listener = socket.create_server(("127.0.0.1", port or 0))
        except OSError as error:
            raise FerryError(
                f"cannot listen on port {port}: {error.strerror}", "no --port"
            ) from None
        port, token = self._listener.getsockname()[1], secrets.token_urlsafe(24)
        pages = (overviews, job, comparison, outputs, calendar)
        routes = [route for page in pages for route in page.ROUTES]
        library, lasting = charts.library_path(), {"Cache-Control": "private, max-age=86400"}
        routes.append(Route("/plotly.js", lambda _: FileResponse(library, headers=lasting)))
        routes.append(Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))))
        app = Starlette(
            routes=[Mount(f"/{token}", routes=routes)],
            exception_handlers={FerryError: responses.failure, 404: responses.failure},
        )
        app.state.monitor, app.state.base = monitor, f"/{token}"
        app.state.work = {}  # see `routing`
        app.state.reports = {}  # what hosts have said of trials and of failures, by job
        app.state.run_mark = secrets.token_urlsafe(12)
        self._app = Guard(app, token, port, app.state.run_mark)
        self.link = f"http://127.0.0.1:{port}/{token}/"

    def serve(self) -> None:
        settings = uvicorn.Config(
            self._app,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=1,
        )
        # A download that breaks off is left unfinished on purpose, and has its own warning.
        logging.getLogger("uvicorn.error").addFilter(lambda r: "completing" not in r.getMessage())
        uvicorn.Server(settings).run([self._listener])


class Guard:
    """Refuses requests without the token or from other pages, and adds security headers.

    The token is the first part of every path. It is not a cookie, because a browser would send that
    to every other port on loopback too.
    """

    def __init__(self, app: ASGIApp, token: str, port: int, run_mark: str) -> None:
        self._app = app
        self._token = token.encode()
        # The page recognises this server by the mark, which no request contains.
        self._run_mark = run_mark
        self._hosts = [f"{name}:{port}" for name in ("127.0.0.1", "localhost")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if not objection:
                    headers["Ferry-Run"] = self._run_mark
            await send(message)

        objection = self._objection(scope)
        app = PlainTextResponse(objection, 403) if objection else self._app
        await app(scope, receive, send_guarded)

    def _objection(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        if headers.get("host") not in self._hosts:  # as in DNS rebinding
            return f"This page answers only as {' or '.join(self._hosts)}."
        origin, is_change = headers.get("origin"), scope["method"] not in ("GET", "HEAD")
        if (origin or is_change) and origin != f"http://{headers['host']}":
            return "This page takes no requests from other pages."
        if not hmac.compare_digest(scope["raw_path"][1:].partition(b"/")[0], self._token):
            return "Open the whole link that `ferry ui` has printed. Each run has a new one."
        return None
