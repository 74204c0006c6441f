"""Runs one job: its supervisor, the processes around that, and its streams."""
