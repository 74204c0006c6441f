"""`ferry ui`, which serves the web page and opens it in a browser."""

import html
import os
import webbrowser
from contextlib import ExitStack, suppress

import click

from gpuferry.cli import parameters
from gpuferry.cli.output import reporter
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.threads import in_background
from gpuferry.jobs.monitor import Monitor
from gpuferry.plan import homes


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), help="On loopback. [default: any free one]")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@parameters.run_options("on", "quiet", "verbose")
def ui(on: str | None, port: int | None, no_browser: bool, **_: bool) -> None:
    """Show your GPUs, jobs and reservations on a local web page.

    Its link is the first line. Whoever has that link can act as you, until Ctrl-C.
    """
    try:
        from gpuferry.web import charts
        from gpuferry.web.server import Server

        charts.library_path()
    except ModuleNotFoundError as missing:
        raise FerryError(
            f"the page needs {missing.name}", "pip install '.[ui]' in a clone of ferry"
        ) from None
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        server = Server(stack.enter_context(Monitor(on)), port)
        print(server.link, flush=True)
        reporter.say("Ctrl-C ends the page; jobs go on")
        if not no_browser:
            open_privately(server.link, stack)
        server.serve()


def open_privately(link: str, stack: ExitStack) -> None:
    """Open a link in the browser through a private file, since anyone can read a command line."""
    page = files.private_folder(homes.cache_folder()) / f"link-{os.getpid()}.html"
    page.touch(0o600)
    page.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(link)}">')
    stack.callback(page.unlink, missing_ok=True)
    in_background(webbrowser.open, page.absolute().as_uri())
