"""Reads an Apache Ignite cache, in a job started with `--shards ignite:CACHE`."""

from gpuferry.runtime.library.gpuferry.ignite import dataset

__all__ = ["dataset"]
