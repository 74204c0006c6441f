"""Run a training script on a remote GPU host with one command.

The public surface is the `ferry` command, and what `__all__` names. Every module is private.
"""

__all__ = ["shards"]
__version__ = "0.1.0"


def shards() -> list[str]:
    """The absolute paths of this worker's partitions, in a job started with `--shards`."""
    from gpuferry.runtime.library import gpuferry as inside

    return inside.shards()
