"""Checks and scores a target: `doctor` and `bench`."""
