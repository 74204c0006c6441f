"""Who gets an answer, and what a browser may do with it.

The token is the first part of every path. A cookie would also go to every other port on loopback.
"""

import hmac

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Refuses requests without the token or from other pages, and adds security headers.

    The token is the first part of every path. A cookie would also go to every other port on
    loopback.
    """

    def __init__(self, app: ASGIApp, token: str, port: int, run_mark: str) -> None:
        self._app = app
        self._token = token.encode()
        self._run_mark = run_mark  # by which the page knows this server; no request has it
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
        if headers.get("host") not in self._hosts:  # as when a stranger's name leads here
            return f"This page answers only as {' or '.join(self._hosts)}."
        origin, is_change = headers.get("origin"), scope["method"] not in ("GET", "HEAD")
        if (origin or is_change) and origin != f"http://{headers['host']}":
            return "This page takes no requests from other pages."
        if not hmac.compare_digest(scope["raw_path"][1:].partition(b"/")[0], self._token):
            return "Open the whole link that `ferry ui` has printed. Each run has a new one."
        return None
