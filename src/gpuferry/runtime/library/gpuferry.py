"""What `import gpuferry` gives a job whose environment does not have the package itself."""

import json
import os


def shards() -> "list[str]":
    """The absolute paths of this worker's partitions, in a job started with `--shards`."""
    if "FERRY_SHARDS" not in os.environ:
        raise RuntimeError("this is no worker of a job started with `ferry run --shards GLOB`")
    with open(os.environ["FERRY_SHARDS"], encoding="utf-8") as listing:
        return list(json.load(listing))
