import pytest

from tests.bed.gpus import StandInGpus


@pytest.fixture
def pool(lab):
    """Three hosts on this machine's loopback, with a GPU each, as the default target."""
    lab.configure('default = "lab"\n[targets.lab]\non = ["a", "b", "c"]')
    return {n: lab.host(n, gpus=StandInGpus(lab.folder / f"gpus-{n}", 1)) for n in "abc"}
