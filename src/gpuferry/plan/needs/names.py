"""Maps the name of an import or of a conda package to its name on PyPI, by `names.toml`."""

import re
from functools import cache
from pathlib import Path

from gpuferry.core.system.records import Json
from gpuferry.plan import textfiles


def for_import(module: str) -> str | None:
    """Return the package that provides a dotted module name, if that is beyond doubt."""
    table, parts = _table(), module.split(".")
    for name in (".".join(parts[:length]) for length in range(len(parts), 0, -1)):
        if name in table["imports"]:
            return str(table["imports"][name])
        if name in table["same"]:
            return name.replace("_", "-").lower()
    return None


def for_conda(name: str) -> str | None:
    table = _table()
    known = {
        other.replace("_", "-").lower() for other in (*table["same"], *table["imports"].values())
    }
    spelled = name.replace("_", "-")
    return table["conda"].get(name) or (spelled if spelled in known else None)


def is_conda_plumbing(name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in _table()["conda-plumbing"])


@cache
def _table() -> Json:
    return textfiles.read_toml(Path(__file__).with_name("names.toml"))
