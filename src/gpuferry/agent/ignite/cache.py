"""What `--shards ignite:CACHE[:PORT]` names."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuferry.agent.errors import UsageError

USER, PASSWORD, OWNER = "IGNITE_USER", "IGNITE_PASSWORD", "IGNITE_OWNER"
CA_FILE, CERT_FILE, KEY_FILE = TLS_FILES = ("IGNITE_CA_FILE", "IGNITE_CERT_FILE", "IGNITE_KEY_FILE")

_PREFIX = "ignite:"
_USUAL_PORT = 10800


class Cache(NamedTuple):
    name: str
    port: int

    @classmethod
    def named_by(cls, shards: str | None) -> Cache | None:
        """None for a pattern of files."""
        if not shards or not shards.startswith(_PREFIX):
            return None
        match = re.fullmatch(r"([^:].*?)(?::([0-9]+))?", shards[len(_PREFIX) :])
        if not match:
            raise UsageError(f"{shards!r} names no cache", "ignite:CACHE, or ignite:CACHE:PORT")
        port = int(match[2] or _USUAL_PORT)
        if not 0 < port < 65536:
            raise UsageError(f"{port} is not a port", f"that for thin clients, often {_USUAL_PORT}")
        return cls(match[1], port)
