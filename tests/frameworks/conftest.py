import pytest


@pytest.fixture(autouse=True)
def quiet(lab):
    (lab.project / "ferry.toml").write_text('env = ["TF_CPP_MIN_LOG_LEVEL=2"]\n')


@pytest.fixture(params=["pool", "slurm"])
def place(request, lab):
    """Three nodes with no GPU to ask for. Gives what cuts the power of one, by its name."""
    with open(lab.project / "ferry.toml", "a") as settings:
        settings.write("gpus = 0")
    if request.param == "pool":
        hosts = {host.name: host for host in lab.machines("n1", "n2", "n3")}
        return lambda name: hosts[name].stop()
    cluster = lab.cluster(settings="PartitionName=all Nodes=n[1-3] Default=YES\nSlurmdTimeout=10")
    return cluster.cut_power
