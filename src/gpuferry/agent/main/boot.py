"""The first code that runs on a host: find or unpack the agent, and hand the connection to it.

This file is sent as text ahead of every connection, followed by a call of `boot`, or for a lane
of `hand_over`. The user is waiting, so it imports next to nothing. It reads no further than it
must, since another process may take the stream over.
"""

import _socket
import os
import sys
import zlib


def boot(
    name: str, root: str, bundle: str, files: int, bundle_bytes: int, marker: str, lingers: bool
) -> None:
    packed = b""
    while len(packed) < bundle_bytes:
        packed += os.read(0, bundle_bytes - len(packed)) or sys.exit(1)
        os.write(1, b"\n")  # shows that a slow link is alive
    root = os.path.realpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(root)))
    folder = os.path.join(root, "agents", bundle)
    answer = install(packed, root, folder, files)
    # The marker separates whatever the login printed from the protocol.
    os.write(1, f"\n{marker} {answer}\n".encode(errors="replace"))
    if answer != "ready":
        return
    os.environ["_FERRY_HOST"] = name
    address = standby_address(folder) if lingers else None
    if not (address and hand_over(address)):
        sys.path.insert(0, folder)
        from gpuferry.agent.main.standby import start_serving

        start_serving(root, address)


def install(packed: bytes, root: str, folder: str, files: int) -> str:
    try:
        if not is_usable(os.path.dirname(folder)):
            return f"failed {root} belongs to another user"
        if count_sources(folder) < files:  # a purge of old files may have taken only some
            if not packed:
                return "unknown"
            unpack(packed, root, folder)
    except OSError as error:
        return f"failed cannot write to {root}: {error.strerror}"
    try:  # noqa: SIM105, since contextlib is slow to import
        os.utime(folder)  # tells `clean` that this agent is in use
    except OSError:
        pass
    return "ready"


def count_sources(folder: str) -> int:
    count = 0
    for _, subfolders, names in os.walk(folder):
        subfolders[:] = set(subfolders) - {"__pycache__"}
        count += sum(name.endswith(".py") for name in names)
    return count


def is_usable(agents: str) -> bool:
    """Say whether the folder is absent or belongs to this user.

    Some volumes give all files one other owner, so a probe shows which owner this user's files get.
    """
    if not os.path.exists(agents) or (owner := os.stat(agents).st_uid) == os.geteuid():
        return True
    if not os.access(agents, os.W_OK):
        return False
    probe = temporary_name(f"{agents}/owner")
    os.mkdir(probe, 0o700)
    try:
        return os.lstat(probe).st_uid == owner
    finally:
        os.rmdir(probe)


def temporary_name(path: str) -> str:
    return f"{path}.{os.urandom(6).hex()}.tmp"


def unpack(packed: bytes, root: str, folder: str) -> None:
    import json
    import shutil

    os.makedirs(root, 0o700, exist_ok=True)
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    temporary, texts = temporary_name(folder), json.loads(zlib.decompress(packed))
    try:
        for name, text in texts.items():
            os.makedirs(os.path.dirname(f"{temporary}/{name}"), exist_ok=True)
            with open(f"{temporary}/{name}", "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
        try:
            os.rename(temporary, folder)
        except OSError:
            # The folder exists: another login was quicker, or a purge has left part of it. Jobs may
            # still run from it, so add only the missing files.
            for name in texts:
                if not os.path.exists(f"{folder}/{name}"):
                    os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
                    os.rename(f"{temporary}/{name}", f"{folder}/{name}")
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def standby_address(folder: str) -> str:
    """Return the standby agent's socket address for this agent, Python and set of variables.

    Only logins that agree in all three share a standby, so its fork is as good as a new agent.
    """
    login = os.fsencode(repr((folder, sys.executable, sorted(os.environ.items()))))
    return f"\0gpuferry-{os.geteuid()}-{zlib.crc32(login):x}{zlib.adler32(login):x}"


def hand_over(address: str) -> bool:
    """Give our standard streams to the agent at `address`, if any, and wait until it is done."""
    standby = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in (0, 1, 2))
    try:
        standby.connect(address)
        credentials = standby.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        if int.from_bytes(credentials[4:8], sys.byteorder) != os.geteuid():
            return False
        standby.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
        taken = standby.recv(1)
        standby.recv(1)
    except OSError:
        return False
    finally:
        standby.close()
    return bool(taken)
