"""Starts ssh ahead of the imports, on the guess that `ferry run` goes where it went last time.

The guess is made only while a connection to that host is open, and nothing is sent until the link
has asked for the very same command. So a wrong guess costs an empty session, and no login.
"""

import fcntl
import os
import zlib
from contextlib import suppress

from gpuferry.link import socket_files
from gpuferry.link.carrier import Carrier


class _HeadStart:
    """The early ssh. It is a global, since it begins before there is anything to hand it to."""

    def __init__(self) -> None:
        self._note: str | None = None
        self._noted: list[str] = []
        self._begun: list[tuple[int, Carrier]] = []  # at most one, with the lock on its seat

    def begin(self, arguments: list[str]) -> None:
        if not (folder := socket_files.private_folder()):
            return
        with suppress(OSError, ValueError):
            self._note = f"{folder}/{_situation(arguments):08x}.last"
            with open(self._note, "rb") as note:
                self._noted = os.fsdecode(note.read()).split("\0")
            seat, login, *command = self._noted
            if socket_files.is_connected(folder, login):
                lock = socket_files.open_lock(f"{folder}/{seat}")
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._begun.append((lock, Carrier(command)))
                except OSError:
                    os.close(lock)

    def hand_over(self) -> Carrier | None:
        """Give the early process to the first caller, and free its session slot for that caller."""
        try:
            lock, carrier = self._begun.pop()
        except IndexError:
            return None
        os.close(lock)
        return carrier

    def note(self, seat: str, login: str, command: list[str]) -> None:
        """Record the process's first command, as the one to guess next time."""
        path, self._note = self._note, None
        if path and self._noted != (words := [seat, login, *command]):
            with suppress(OSError):
                with open(draft := f"{path}.{os.getpid()}", "wb") as note:
                    note.write(os.fsencode("\0".join(words)))
                os.replace(draft, path)

    def abandon(self) -> None:
        if carrier := self.hand_over():
            carrier.discard()


def _situation(arguments: list[str]) -> int:
    """Return a hash of what mostly decides the target."""
    pairs = zip(["", *arguments], arguments, strict=False)
    target = [word for before, word in pairs if before == "--on" or word.startswith("--on=")]
    variables = [os.environ.get(name) for name in ("FERRY_SSH", "FERRY_HOME")]
    return zlib.crc32(ascii((os.getcwd(), target, variables)).encode())


head_start = _HeadStart()
