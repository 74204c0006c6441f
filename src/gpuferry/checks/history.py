"""Stores the results of `doctor` and `bench` on this machine."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from gpuferry.core.system import files, records
from gpuferry.core.system.errors import NewerFormat
from gpuferry.core.system.records import Json
from gpuferry.plan import homes

DOCTOR, BENCH = "doctor", "bench"


def every(kind: str) -> list[Json]:
    """Return the stored results. A later release's are skipped, so that `bench` does not fail."""
    folder, found = homes.state_folder() / kind, []
    for name in files.names_in(folder):
        with suppress(NewerFormat):
            found.append(records.read(folder / name))
    return list(filter(None, found))


def keep(kind: str, name: str, result: Json) -> None:
    records.write(files.private_folder(homes.state_folder() / kind) / f"{name}.json", result)


def keep_findings(host: str, findings: Sequence[Json]) -> None:
    """Store a host's findings in place of its earlier ones."""
    with suppress(OSError):
        name = files.digest_of(os.fsencode(host))[:16]
        keep(DOCTOR, name, {"host": host, "checked": time.time(), "findings": findings})
