"""The first code that runs on a host: unpack the agent if it is new here, and hand over to it.

This file is sent as text ahead of every connection and run with nothing else of ours in reach.
After it come a line of JSON and, if that line says so, the bundle.
"""

from __future__ import annotations

import json
import os
import sys


def boot() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    packed = sys.stdin.buffer.read(order["bundle_bytes"])
    root = os.path.join(os.path.expanduser("~"), os.path.expanduser(order["root"]))
    folder = os.path.join(root, "agents", order["bundle"])
    try:
        if packed and not os.path.isdir(folder):
            unpack(packed, root, folder)
        if not os.path.isdir(folder):
            answer = "unknown"
        elif os.stat(os.path.dirname(folder)).st_uid != os.geteuid():
            answer = f"failed {root} belongs to another user"
        else:
            answer = "ready"
    except OSError as error:
        answer = f"failed cannot write to {root}: {error.strerror}"
    # The marker parts whatever the login printed from the protocol.
    os.write(1, f"\n{order['marker']} {answer}\n".encode(errors="replace"))
    if answer == "ready":
        sys.path.insert(0, folder)
        from gpuferry.agent.server import serve

        serve(os.path.realpath(root))


def unpack(packed: bytes, root: str, folder: str) -> None:
    import shutil
    import zlib

    os.makedirs(root, 0o700, exist_ok=True)
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    draft = f"{folder}.{os.urandom(6).hex()}.tmp"
    try:
        for name, text in json.loads(zlib.decompress(packed)).items():
            os.makedirs(os.path.dirname(os.path.join(draft, name)), exist_ok=True)
            with open(os.path.join(draft, name), "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
        os.rename(draft, folder)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not os.path.isdir(folder):  # else another login was quicker
            raise


if __name__ == "__main__":
    boot()
