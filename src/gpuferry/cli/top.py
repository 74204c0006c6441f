"""`ferry top`, which shows GPUs, queues and jobs, in a layout that does not rely on colour."""

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import click
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from gpuferry.cli import parameters
from gpuferry.cli.output import print_json
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import FAILED_STATES, WAITING_STATES, State
from gpuferry.core.system.quantities import count_of, format_duration
from gpuferry.core.system.records import Json
from gpuferry.jobs import views
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.monitor import Host, Monitor
from gpuferry.jobs.reporter import printable
from gpuferry.link.ssh import SshTransport

_REDRAW_S = 0.5
_FIRST_ANSWERS_S, _ALL_ANSWERS_S = 1, 10
_STYLES = {
    **dict.fromkeys(("free", State.SUCCEEDED), "green"),
    **dict.fromkeys(("busy", State.RUNNING), "cyan"),
    **dict.fromkeys(("reserved", "stalled", *WAITING_STATES), "yellow"),
    **dict.fromkeys(("broken", *FAILED_STATES), "red"),
}
_MARKS = {"free": "·", "busy": "█", "reserved": "r", "broken": "x"}
_BAR = 10
_ENDED_SHOWN = 3
_LEAST_FOR_JOBS = 6
_QUEUE_COLUMNS = {"QUEUE": 14, "#": -3, "USER": 12, "JOB": 10, "GPUS": 8, "WAITED": 0}
_JOB_COLUMNS = {"JOB": 8, "NAME": 16, "STATE": 15, "TARGET": 10, "TIME": -7, "GPU": 0}

_Cell = tuple[str, int, str]  # text, width (negative to align right), style


@click.command()
@parameters.run_options("on", "quiet", "verbose")
@parameters.json_option
def top(on: str | None, as_json: bool, **_: bool) -> None:
    """Watch the GPUs, the queues and your jobs on all your targets. q ends it.

    Without a terminal, it prints them once.
    """
    console = Console(highlight=False)
    is_live = console.is_terminal and not (as_json or console.is_dumb_terminal)
    SshTransport.may_prompt = not is_live  # the live screen would read a password as key presses
    with Monitor(on, reads_all_first=not is_live) as monitor:
        if not is_live:
            monitor.await_first_answers(_ALL_ANSWERS_S)
            _print_once(monitor, console, as_json)
            return
        monitor.await_first_answers(_FIRST_ANSWERS_S)
        screen = Live(console=console, screen=True, auto_refresh=False)
        with suppress(KeyboardInterrupt), _single_keys(), screen:
            while True:
                lines = screen_lines(monitor.hosts(), monitor.jobs(), *console.size)
                screen.update(Group(*lines), refresh=True)
                if b"q" in _keys_within(_REDRAW_S).lower():
                    return


def _print_once(monitor: Monitor, console: Console, as_json: bool) -> None:
    hosts, jobs = monitor.hosts(), monitor.jobs(all_of_them=True)
    if not as_json:
        for line in screen_lines(hosts, jobs, console.width, None):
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


def screen_lines(
    hosts: Sequence[Host], jobs: Sequence[KnownJob], width: int, height: int | None
) -> list[Text]:
    """Return the screen's lines, fitted to its size.

    If the GPUs do not fit, a host gets one line.
    """
    active = [job for job in jobs if job.is_active]
    shown = jobs[: len(active) + _ENDED_SHOWN]
    queue = _section(_QUEUE_COLUMNS, [line for host in hosts for line in _queue(host)])
    own = _section(_JOB_COLUMNS, [_job(job.last_report) for job in shown])
    gpus = [line for host in hosts for line in _host(host)]
    if height is not None:
        room = height - 1 - min(len(queue) + len(own), _LEAST_FOR_JOBS)
        if len(gpus) > room:
            gpus = _cut([_host_in_brief(host) for host in hosts], room)
        left = height - 1 - len(gpus)
        queue = _cut(queue, max(left - len(own), left // 3))
        own = _cut(own, left - len(queue))
    result = [_title(hosts, len(active), width, is_live=height is not None), *gpus, *queue, *own]
    for line in result:
        line.rstrip()
        if height is not None:
            line.truncate(width, overflow="ellipsis")
    return result


def _title(hosts: Sequence[Host], active: int, width: int, *, is_live: bool) -> Text:
    states = [gpu["state"] for host in hosts if not host.trouble for gpu in host.gpus]
    words = f"{states.count('free')} of {count_of(len(states), 'GPU')} free, "
    words += count_of(active, "active job")
    corner = time.strftime("%H:%M:%S") + ("  q ends" if is_live else "")
    return _row(
        (words, max(min(width, 80) - len(corner) - 1, len(words)), "bold"), (corner, 0, "dim")
    )


def _host(host: Host) -> Iterator[Text]:
    yield _row((host.name, 0, "bold"), _condition(host))
    dim = "dim" if host.trouble else ""
    if not host.is_cluster:
        yield from (_gpu(gpu, dim) for gpu in host.gpus)
        return
    for kind in views.by_model(host.gpus):
        down = f", {kind['broken']} down" if kind["broken"] else ""
        name = " ".join(filter(None, (kind["partition"], _model(kind["name"]))))
        free = f"{kind['free']} of {kind['total']} free{down}"
        yield _row(
            ("", 2, ""),
            (name, 31, dim),
            (free, 0, dim or (_STYLES["free"] if kind["free"] else "")),
        )


def _host_in_brief(host: Host) -> Text:
    states = [gpu["state"] for gpu in host.gpus]
    if host.trouble or not states:
        return _row((host.name, 14, "bold"), _condition(host))
    line = _row((host.name, 14, "bold"), (f"{states.count('free')}/{len(states)} free", -12, ""))
    for state in () if host.is_cluster else states:
        line.append(_MARKS[state], _STYLES[state])
    users = sorted({user for gpu in host.gpus for user in gpu["users"]})
    return line + _row(("", max(9 - len(states), 1), ""), (", ".join(users), 0, ""))


def _condition(host: Host) -> _Cell:
    if host.trouble:
        since = f"as of {format_duration(time.time() - host.heard)} ago: " if host.heard else ""
        return since + host.trouble.message, 0, "red"
    if not host.heard:
        return "connecting", 0, "dim"
    return host.remark or ("" if host.gpus else "no NVIDIA GPU"), 0, "dim"


def _gpu(gpu: Json, dim: str) -> Text:
    load, style = gpu["load_percent"], dim or _STYLES[gpu["state"]]
    filled = round((load or 0) * _BAR / 100)
    return _row(
        (str(gpu["index"]), -2, dim),
        (_model(gpu["name"]), 16, dim),
        ("█" * filled + "·" * (_BAR - filled), _BAR, style if filled else "dim"),
        ("?" if load is None else f"{load}%", -4, dim),
        (views.gpu_memory(gpu), -14, dim),
        (gpu["state"], 8, style),
        (views.occupants(gpu).removeprefix("reserved "), 0, dim),
    )


def _queue(host: Host) -> Iterator[Text]:
    for place, row in enumerate(host.queue, 1):
        yield _row(
            (host.name, 14, ""),
            (str(place), -3, ""),
            (row["user"], 12, "bold" if row["mine"] else ""),
            (row["job"], 10, ""),
            (views.wanted(row), 8, ""),
            (format_duration(time.time() - row["since"]), 0, ""),
        )


def _job(report: JobReport) -> Text:
    load, last = (report.usage or {}).get("gpu_percent"), views.tally(report)
    if report.state == State.QUEUED:
        last = last or (report.reason or "").rpartition("GPU: ")[2]
    elif report.stall:
        last = report.stall.task or views.stall(report) or ""
    elif load:
        last = f"{views.sparkline(load['course'][-12:], 100)} {load['mean']:.0f}%"
    return _row(
        (report.id, 8, ""),
        (report.name or views.command(report), 16, ""),
        (views.state(report), 15, _STYLES.get(views.tone(report), "")),
        (report.target, 10, ""),
        (views.run_time(report), -7, ""),
        (last, 0, ""),
    )


def _section(columns: dict[str, int], rows: list[Text]) -> list[Text]:
    headings = ((heading, width, "dim") for heading, width in columns.items())
    return [Text(), _row(*headings), *rows] if rows else []


def _cut(rows: list[Text], most: int) -> list[Text]:
    if len(rows) <= most:
        return rows
    return [*rows[: most - 1], Text(f"and {len(rows) - most + 1} more", "dim")] if most > 3 else []


def _model(name: str) -> str:
    return name.removeprefix("NVIDIA").lstrip(" -").removeprefix("GeForce ")


def _row(*cells: _Cell) -> Text:
    line = Text(no_wrap=True)
    for words, width, style in cells:
        cell = Text(printable(words).replace("\n", " "), style)
        if width:
            cell.truncate(abs(width), overflow="ellipsis")
            cell.align("left" if width > 0 else "right", abs(width))
        line.append_text(cell).append(" ")
    return line
