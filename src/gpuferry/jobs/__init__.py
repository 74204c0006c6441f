"""Submitting, following and fetching jobs: everything that the commands do, short of printing."""
