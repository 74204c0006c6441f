"""A project's needs, before any host is considered."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuferry.agent.plan import LocalPackage
from gpuferry.agent.records import Json, from_json


class Needs(NamedTuple):
    source: str = "nothing"
    python: str | None = None  # a version or a specifier
    requirements: Sequence[str] = ()
    constraints: Sequence[str] = ()
    index_options: Sequence[str] = ()
    local_packages: Sequence[LocalPackage] = ()
    warnings: Sequence[str] = ()

    @classmethod
    def from_json(cls, record: Json) -> "Needs":
        packages = [from_json(LocalPackage, package) for package in record["local_packages"]]
        return from_json(cls, record)._replace(local_packages=packages)
