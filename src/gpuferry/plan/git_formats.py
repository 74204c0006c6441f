"""Writing git's index and pack files, as gitformat-index(5) and gitformat-pack(5) define them.

Git's own commands cannot write these for files and objects that exist only on another machine.
"""

import hashlib
import struct
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

_OBJECT_TYPES = {"commit": 1, "tree": 2, "blob": 3, "tag": 4}
_ASSUME_UNCHANGED = 0x8000
_LONGEST_NAME = 0xFFF


class IndexEntry(NamedTuple):
    path: bytes
    mode: int
    object_id: str
    stage: int  # not 0 in a conflict
    size: int = 0
    mtime_s: int = 0
    is_assumed_unchanged: bool = False


def index(entries: Sequence[IndexEntry], algorithm: str) -> bytes:
    """Return an index of version 2. The entries must be in git's order."""
    parts = [struct.pack(">4sII", b"DIRC", 2, len(entries))]
    for entry in entries:
        flags = entry.stage << 12 | min(len(entry.path), _LONGEST_NAME)
        flags |= _ASSUME_UNCHANGED if entry.is_assumed_unchanged else 0
        row = struct.pack(">8xI12xI8xI", entry.mtime_s % 2**32, entry.mode, entry.size % 2**32)
        row += bytes.fromhex(entry.object_id) + struct.pack(">H", flags) + entry.path
        parts.append(row + bytes(8 - len(row) % 8))
    return _with_checksum(b"".join(parts), algorithm)


class Pack:
    """Objects that are to be stored together."""

    def __init__(self, algorithm: str) -> None:
        self._algorithm = algorithm
        self._objects: dict[bytes, bytes] = {}

    def add(self, kind: str, content: bytes) -> str:
        """Add an object, and return its id."""
        name = hashlib.new(self._algorithm, b"%s %d\0" % (kind.encode(), len(content)) + content)
        header, size = [_OBJECT_TYPES[kind] << 4 | len(content) & 0xF], len(content) >> 4
        while size:
            header[-1] |= 0x80
            header.append(size & 0x7F)
            size >>= 7
        self._objects[name.digest()] = bytes(header) + zlib.compress(content)
        return name.hexdigest()

    def files(self) -> dict[str, bytes]:
        """Return the pack and its index of version 1, by their paths inside `.git`."""
        names, rows = sorted(self._objects), []
        pack = bytearray(struct.pack(">4sII", b"PACK", 2, len(names)))
        for name in names:
            rows.append(struct.pack(">I", len(pack)) + name)
            pack += self._objects[name]
        checksum = hashlib.new(self._algorithm, pack).digest()
        first_bytes = [name[0] for name in names]
        fan_out = struct.pack(">256I", *(bisect_right(first_bytes, n) for n in range(256)))
        stem = f"objects/pack/pack-{checksum.hex()}"
        return {
            f"{stem}.pack": bytes(pack) + checksum,
            f"{stem}.idx": _with_checksum(b"".join([fan_out, *rows, checksum]), self._algorithm),
        }


def _with_checksum(content: bytes, algorithm: str) -> bytes:
    return content + hashlib.new(algorithm, content).digest()
