"""Serves the page on a loopback port, and only to a browser that has its link."""

import secrets
import socket
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from gpuferry.core.system.errors import FerryError
from gpuferry.jobs.monitor.targets import Monitor
from gpuferry.web import answers
from gpuferry.web.guard import Guard
from gpuferry.web.pages import calendar, checks, gpus, job, jobs, outputs


class Server:
    def __init__(self, monitor: Monitor, port: int | None) -> None:
        try:
            self._listener = socket.create_server(("127.0.0.1", port or 0))
        except OSError as error:
            raise FerryError(
                f"cannot listen on port {port}: {error.strerror}", "no --port"
            ) from None
        port, token = self._listener.getsockname()[1], secrets.token_urlsafe(24)
        routes = [
            route for page in (gpus, jobs, job, outputs, calendar, checks) for route in page.ROUTES
        ]
        routes.append(Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))))
        app = Starlette(
            routes=[Mount(f"/{token}", routes=routes)],
            exception_handlers={FerryError: answers.failure, 404: answers.failure},
        )
        app.state.monitor, app.state.base = monitor, f"/{token}"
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
        uvicorn.Server(settings).run([self._listener])
