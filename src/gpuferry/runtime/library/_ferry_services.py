"""Exposes the package `runtime.services` under a name that a job's own gpuferry cannot hide."""

import os

__path__ = [os.path.join(os.path.dirname(os.path.dirname(__file__)), "services")]
