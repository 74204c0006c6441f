import pytest


@pytest.fixture
def rig(lab):
    """Makes the default target a host with GPUs, and returns them."""

    def make(number, **options):
        gpus = lab.gpus(number)
        gpus.host = lab.host(gpus=gpus, **options)
        lab.configure('default = "gpu6"')
        return gpus

    return make
