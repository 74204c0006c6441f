"""`ferry top`, which shows GPUs, queues and jobs. No word on its screen depends on its colour."""

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click
from rich.console import Console, Group
from rich.live import Live

from gpuferry.cli import parameters, top_screen
from gpuferry.cli.output import print_json
from gpuferry.jobs import views
from gpuferry.jobs.monitor.targets import Monitor
from gpuferry.link.ssh import SshTransport

_REDRAW_S = 0.5
_FIRST_ANSWERS_S, _ALL_ANSWERS_S = 1, 10


@click.command()
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def top(on: str | None, as_json: bool, **_: bool) -> None:
    """Watch the GPUs, the queues and your jobs on all your targets. q ends it.

    Without a terminal, it prints them once.
    """
    console = Console(highlight=False)
    is_live = console.is_terminal and not (as_json or console.is_dumb_terminal)
    SshTransport.may_prompt = not is_live  # or a password would be taken for keys
    with Monitor(on, reads_all_first=not is_live) as monitor:
        if not is_live:
            monitor.await_first_answers(_ALL_ANSWERS_S)
            _print_once(monitor, console, as_json)
            return
        monitor.await_first_answers(_FIRST_ANSWERS_S)
        screen = Live(console=console, screen=True, auto_refresh=False)
        with suppress(KeyboardInterrupt), _single_keys(), screen:
            while True:
                lines = top_screen.lines(monitor.hosts(), monitor.jobs(), *console.size)
                screen.update(Group(*lines), refresh=True)
                if b"q" in _keys_within(_REDRAW_S).lower():
                    return


def _print_once(monitor: Monitor, console: Console, as_json: bool) -> None:
    hosts, jobs = monitor.hosts(), monitor.jobs(all_of_them=True)
    if not as_json:
        for line in top_screen.lines(hosts, jobs, console.width, None):
            console.print(line, soft_wrap=True)
        return
    print_json(
        {
            "gpus": [
                {"target": host.name, "host": host.target.address, **gpu}
                for host in hosts
                for gpu in host.gpus
            ],
            "queue": [
                {"host": host.target.address, **row, "since": views.iso_time(row["since"])}
                for host in hosts
                for row in host.queue
            ],
            "jobs": [views.as_json(job) for job in jobs if job.is_active],
            "unreachable": {h.target.address: h.trouble.message for h in hosts if h.trouble},
            "remarks": {h.target.address: h.remark for h in hosts if h.remark},
        }
    )


@contextmanager
def _single_keys() -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    modes = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)


def _keys_within(seconds: float) -> bytes:
    if not sys.stdin.isatty():
        time.sleep(seconds)
    elif select.select([sys.stdin], [], [], seconds)[0]:
        return os.read(sys.stdin.fileno(), 64) or b"q"  # the terminal is gone
    return b""
