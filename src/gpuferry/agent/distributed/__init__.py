"""Distributed jobs: one coordinator, and on each machine a node that runs tasks for it."""
