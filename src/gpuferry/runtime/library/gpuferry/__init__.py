"""What `import gpuferry` gives a job whose environment does not have the package itself."""

import json
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def shards() -> "list[Any]":
    """Return this worker's partitions under `--shards`: absolute paths, or Ignite's numbers."""
    if "FERRY_SHARDS" not in os.environ:
        raise RuntimeError("this is no worker of a job started with `ferry run --shards GLOB`")
    with open(os.environ["FERRY_SHARDS"], encoding="utf-8") as listing:
        return list(json.load(listing))


class FerryError(Exception):
    pass


def __getattr__(name: str) -> "Any":
    if name == "ignite":
        return __import__(__name__ + ".ignite", fromlist=["dataset"])
    if name not in ("remote", "RemoteFunction", "Executor", "borrow", "Loan", "run", "Job"):
        raise AttributeError("module 'gpuferry' has no attribute " + repr(name))
    return getattr(__import__("_ferry_in_place"), name)
