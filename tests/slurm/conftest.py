import pytest


@pytest.fixture
def slurm(lab):
    """A cluster without accounting, which is the default target."""
    return lab.cluster()
