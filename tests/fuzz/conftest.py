"""Every parser gives a value or its own error: no other exception, no hang, no huge memory.

To search further: `pytest tests/fuzz --hypothesis-profile deep --timeout 0`.
"""

import resource
from pathlib import Path

import pytest
from hypothesis import settings

_ROOM_BYTES = 400 * 10**6  # a frame may announce 268 MB

settings.register_profile(
    "deep", max_examples=5000, derandomize=False, deadline=None, database=None
)


@pytest.fixture(autouse=True)
def little_memory():
    """A parser that believes an absurd count gets a MemoryError, and the machine lives."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    usual, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + _ROOM_BYTES, hard))
    yield
    resource.setrlimit(resource.RLIMIT_AS, (usual, hard))
