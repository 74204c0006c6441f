"""Checking and scoring a target: `doctor` and `bench`."""
