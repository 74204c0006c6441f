"""Submits, follows and fetches jobs: everything that the commands do, short of printing."""
