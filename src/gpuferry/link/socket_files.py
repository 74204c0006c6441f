"""Finds the sockets of ssh's shared connections, and the locks beside them."""

import _socket  # importing `socket` takes 2 ms longer
import os
import stat
from contextlib import closing, suppress

# A socket's path has at most 103 bytes on macOS. Ours adds 52 to the folder's, and ssh 17 more.
_MAX_FOLDER_BYTES = 34


def private_folder() -> str | None:
    """Return the sockets' folder, on local disk and short whatever the user's name and home."""
    for parent in filter(None, (os.environ.get("XDG_RUNTIME_DIR"), "/tmp", "/var/tmp")):
        folder = os.path.join(parent, f"ferry-{os.geteuid()}")
        is_plain = all(letter.isalnum() or letter in "_/.-" for letter in folder)
        if len(os.fsencode(folder)) > _MAX_FOLDER_BYTES or not is_plain:
            continue
        try:
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            info = os.lstat(folder)
        except OSError:
            continue
        if (info.st_uid, info.st_mode) == (os.geteuid(), stat.S_IFDIR | 0o700):
            return folder
    return None


def live_socket(folder: str, login: str) -> str | None:
    """Return the socket of this login, if one answers."""
    with suppress(FileNotFoundError):  # the system removes XDG_RUNTIME_DIR at the last logout
        paths = (f"{folder}/{name}" for name in os.listdir(folder) if name.startswith(f"{login}-"))
        return next(filter(answers, paths), None)
    return None


def answers(path: str) -> bool:
    """Say whether a socket has a listener. The file outlasts an ssh that was killed."""
    with suppress(OSError), closing(_socket.socket(_socket.AF_UNIX)) as probe:
        probe.setblocking(False)
        probe.connect(path)
        return True
    return False


def open_lock(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
