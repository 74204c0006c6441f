"""The `ferry` command. Each subcommand parses its arguments, calls the library, and prints."""

import gc
import os
import signal
import sys
from contextlib import suppress

from gpuferry.core.system.errors import NOT_ON_WINDOWS

# Imports make many objects and no garbage, so collecting after the usual 700 would slow a launch.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> None:
    if sys.platform == "win32":
        print(f"error: {NOT_ON_WINDOWS}", file=sys.stderr)
        sys.exit(125)
    from gpuferry.link.head_start import head_start

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGTERM, _end_as_on_ctrl_c)
    try:
        if sys.argv[1:2] in (["run"], ["pull"]):  # ssh starts while click and the rest are imported
            head_start.begin(sys.argv[1:])
        from gpuferry.cli.app import run_command

        status = run_command(sys.argv[1:])
    except KeyboardInterrupt as interrupt:
        status = 128 + (signal.SIGTERM if interrupt.args else signal.SIGINT)
    except Exception as error:
        from gpuferry.cli.output import reporter

        status = reporter.failure(error)
    head_start.abandon()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    # Exit at once, without joining the threads that are blocked on ssh or on the terminal.
    os._exit(status)


def _end_as_on_ctrl_c(*_: object) -> None:
    """Treat TERM as Ctrl-C, so that half-submitted jobs and ferry's own probes are withdrawn."""
    raise KeyboardInterrupt("terminated")
