"""`--warm`: a job forked from a process that has already imported its framework."""


class ColdStart(Exception):
    """Why a forked job could behave differently from a new interpreter."""
