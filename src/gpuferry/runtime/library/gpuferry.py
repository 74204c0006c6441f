"""What `import gpuferry` gives a job whose environment does not have the package itself."""

import json
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def shards() -> "list[str]":
    """The absolute paths of this worker's partitions, in a job started with `--shards`."""
    if "FERRY_SHARDS" not in os.environ:
        raise RuntimeError("this is no worker of a job started with `ferry run --shards GLOB`")
    with open(os.environ["FERRY_SHARDS"], encoding="utf-8") as listing:
        return list(json.load(listing))


class FerryError(Exception):
    pass


def remote(function: "Any" = None, **_: object) -> "Any":
    """A job is already where the GPU is, so the function is called in place."""
    return __import__("_ferry_in_place").InPlace(function) if function else remote


def borrow(*_: object, **__: object) -> "Any":
    """A job has its own GPU."""
    return __import__("_ferry_in_place").NoLoan()
