"""The `ferry` command. Each command parses, calls the library, and prints."""

import os
import sys


def main() -> None:
    from gpuferry.cli.app import run_command

    status = run_command(sys.argv[1:])
    # Threads that wait on ssh or on the terminal are not worth waiting for.
    os._exit(status)
