"""The first code that runs on a host: find or unpack the agent, and hand the connection to it.

This file is sent as text ahead of every connection, followed by a call of `boot`. The user is
waiting, so it imports next to nothing. It reads no further than it must, since another process may
take the stream over.
"""

import _socket
import os
import sys
import zlib


def boot(name: str, root: str, bundle: str, bundle_bytes: int, marker: str, lingers: bool) -> None:
    packed = b""
    while len(packed) < bundle_bytes:
        packed += os.read(0, bundle_bytes - len(packed)) or sys.exit(1)
        os.write(1, b"\n")  # shows that a slow link is alive
    root = os.path.realpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(root)))
    folder = os.path.join(root, "agents", bundle)
    answer = install(packed, root, folder)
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


def install(packed: bytes, root: str, folder: str) -> str:
    try:
        if packed and not os.path.isdir(folder):
            unpack(packed, root, folder)
    except OSError as error:
        return f"failed cannot write to {root}: {error.strerror}"
    if not os.path.isdir(folder):
        return "unknown"
    if os.stat(os.path.dirname(folder)).st_uid != os.geteuid():
        return f"failed {root} belongs to another user"
    return "ready"


def unpack(packed: bytes, root: str, folder: str) -> None:
    import json
    import shutil

    os.makedirs(root, 0o700, exist_ok=True)
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    temporary = f"{folder}.{os.urandom(6).hex()}.tmp"
    try:
        for name, text in json.loads(zlib.decompress(packed)).items():
            os.makedirs(os.path.dirname(os.path.join(temporary, name)), exist_ok=True)
            with open(os.path.join(temporary, name), "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
        os.rename(temporary, folder)
    except OSError:
        shutil.rmtree(temporary, ignore_errors=True)
        if not os.path.isdir(folder):  # else another login was quicker
            raise


def standby_address(folder: str) -> str:
    """Return an address unique to this login's variables, so a fork is as good as a new start."""
    login = os.fsencode(repr((folder, sys.executable, sorted(os.environ.items()))))
    return f"\0gpuferry-{os.geteuid()}-{zlib.crc32(login):x}{zlib.adler32(login):x}"


def hand_over(address: str) -> bool:
    """Give our standard streams to a standby, if there is one, and wait until it is done."""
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
