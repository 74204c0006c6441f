"""The `ferry` command. Each command parses, calls the library, and prints."""

import gc
import os
import sys


def main() -> None:
    gc.disable()  # imports make many objects and no garbage
    if sys.argv[1:2] == ["run"]:
        from gpuferry.cli import head_start

        head_start.begin(sys.argv[2:])
    from gpuferry.cli.app import run_command

    gc.freeze()
    gc.enable()
    status = run_command(sys.argv[1:])
    # Threads that wait on ssh or on the terminal are not worth waiting for.
    os._exit(status)
