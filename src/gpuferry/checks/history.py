"""What `doctor` and `bench` have found, kept on this machine."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from gpuferry.agent import files, records
from gpuferry.agent.records import Json
from gpuferry.plan import homes

DOCTOR, BENCH = "doctor", "bench"


def every(kind: str) -> list[Json]:
    folder = homes.state_folder() / kind
    return list(filter(None, (records.read(folder / name) for name in files.names_in(folder))))


def keep(kind: str, name: str, result: Json) -> None:
    records.write(files.private_folder(homes.state_folder() / kind) / f"{name}.json", result)


def keep_findings(host: str, findings: Sequence[Json]) -> None:
    """In place of that host's earlier ones."""
    with suppress(OSError):
        name = files.digest_of(os.fsencode(host))[:16]
        keep(DOCTOR, name, {"host": host, "checked": time.time(), "findings": findings})
