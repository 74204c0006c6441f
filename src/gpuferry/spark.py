"""Trains on the partitions of a Spark DataFrame, where they are."""

from gpuferry.api.dataframes import run

__all__ = ["run"]
