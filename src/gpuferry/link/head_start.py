"""Starts ssh ahead of the imports, on the guess that a command goes where it went last time.

The guess is made only while a connection to that host is open, and nothing is sent until the link
has asked for the very same command. So a wrong guess costs an empty session, and no login.
"""

import fcntl
import os
import zlib
from contextlib import suppress

from gpuferry.link import socket_files
from gpuferry.link.process import TransportProcess


class _HeadStart:
    """Holds the ssh that is started early. It is a global, since no link exists yet to own it."""

    def __init__(self) -> None:
        self._note: str | None = None
        self._noted: list[str] = []
        # At most one process, with the lock on its session slot.
        self._begun: list[tuple[int, TransportProcess]] = []

    def begin(self, arguments: list[str]) -> None:
        if not (folder := socket_files.private_folder()):
            return
        with suppress(OSError, ValueError):
            self._note = f"{folder}/{_situation(arguments):08x}.last"
            with open(self._note, "rb") as note:
                self._noted = os.fsdecode(note.read()).split("\0")
            slot, login, *command = self._noted
            if socket_files.live_socket(folder, login):
                lock = socket_files.open_lock(f"{folder}/{slot}")
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._begun.append((lock, TransportProcess(command)))
                except OSError:
                    os.close(lock)

    def hand_over(self) -> TransportProcess | None:
        """Give the early process to the first caller, and free its session slot for that caller."""
        try:
            lock, started = self._begun.pop()
        except IndexError:
            return None
        os.close(lock)
        return started

    def note(self, slot: str, login: str, command: list[str]) -> None:
        """Record the process's first command, as the one to guess next time."""
        path, self._note = self._note, None
        if path and self._noted != (words := [slot, login, *command]):
            with suppress(OSError):
                with open(temporary := f"{path}.{os.getpid()}", "wb") as note:
                    note.write(os.fsencode("\0".join(words)))
                os.replace(temporary, path)

    def abandon(self) -> None:
        if started := self.hand_over():
            started.discard()


def _situation(arguments: list[str]) -> int:
    """Return a hash of what mostly decides the target."""
    pairs = zip(["", *arguments], arguments, strict=False)
    target = [word for before, word in pairs if before == "--on" or word.startswith("--on=")]
    variables = [os.environ.get(name) for name in ("FERRY_SSH", "FERRY_HOME")]
    return zlib.crc32(ascii((os.getcwd(), arguments[0], target, variables)).encode())


head_start = _HeadStart()
