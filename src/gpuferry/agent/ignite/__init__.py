"""Asking Apache Ignite where the partitions of a cache are."""
