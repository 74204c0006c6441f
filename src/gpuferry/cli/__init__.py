"""The `ferry` command. Each command parses, calls the library, and prints."""

import gc
import os
import sys
from contextlib import suppress

# Imports make many objects and no garbage; the usual 700 would spend a launch's time looking.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        status = _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        from gpuferry.cli.output import voice

        status = voice.failure(error)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    # Threads that wait on ssh or on the terminal are not worth waiting for.
    os._exit(status)


def _dispatch(arguments: list[str]) -> int:
    from gpuferry.cli import shortcut

    if line := shortcut.read(arguments):
        from gpuferry.cli.starting import start_new

        return start_new(line, as_json=False)
    from gpuferry.cli.app import run_command

    return run_command(arguments)
