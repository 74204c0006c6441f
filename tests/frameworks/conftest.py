import pytest


@pytest.fixture(params=["pool", "slurm"])
def place(request, lab):
    """Three nodes with no GPU to ask for. Gives what cuts the power of one, by its name."""
    (lab.project / "ferry.toml").write_text("gpus = 0")
    if request.param == "pool":
        hosts = {host.name: host for host in lab.machines("n1", "n2", "n3")}
        return lambda name: hosts[name].stop()
    cluster = lab.cluster(settings="PartitionName=all Nodes=n[1-3] Default=YES\nSlurmdTimeout=10")
    return cluster.cut_power
