"""Warm starts (`--warm`): forking a job from a process that has already imported its framework."""


class ColdStart(Exception):
    """The job must start cold. The message says why a fork could differ from a new interpreter."""
