"""`python -m tests.releases.record RELEASE [SCENE...]` keeps what this code stores, for later ones.

Run it for a release that changes a format. It never replaces a snapshot. Slurm's needs root.
"""

import sys
import tempfile
from pathlib import Path

from gpuferry.core.system import files
from tests.bed.gpus import StandInGpus
from tests.bed.lab import Lab
from tests.bed.waiting import eventually
from tests.releases import snapshots

TRAIN = """
    import json, os, sys
    open("count", "a").write("x")
    print(open("count").read(), os.environ["FERRY_INDEX"], *sys.argv[1:])
    json.dump({"loss": int(sys.argv[1])}, open("metrics.json", "w"))
    sys.exit(sys.argv[1] == "3" and open("count").read() == "x")
"""
CONFIGURATION = """
    default = "big"

    [targets.big]
    on = "gpu6"
    time = "12h"
    env = { SITE = "north" }

    [targets.gpu6]
    root = "~/.gpuferry"
    allowed-gpu-ids = [1]

    [targets.lab]
    on = ["gpu4", "gpu6"]

    [targets.cluster]
    on = "slurm:login"
    partition = "gpu"
    driver = "550.54.14"
"""
PROJECT = 'on = "big"\nretries = 1\nenv = { EPOCHS = 5 }\noutputs = ["count"]\n'


def two_hosts(lab):
    for name in "ab":
        lab.host(name, gpus=StandInGpus(lab.folder / f"gpus-{name}", 1))


def sweep(lab):
    lab.host(gpus=lab.gpus(1))
    grid = ("--grid", "x=2,1,3", "--metric", "loss", "--no-pull")
    lab.ferry("sweep", "--on", "gpu6", "--name", "old", *grid, "train.py", "{x}", status=1)


def distributed(lab):
    two_hosts(lab)
    lab.ferry("run", "--on", "a,b", "--name", "old", "--nodes", "2", "--no-pull", "train.py", "1")
    eventually(lambda: "ferry-guard" not in lab.processes().values())


def slurm(lab):
    lab.cluster()
    lab.ferry("run", "--name", "old", "--gpus", "1", "--time", "5m", "--no-pull", "train.py", "1")


def sharing(lab):
    """One job runs, one waits, and the GPU is reserved."""
    host = lab.host(gpus=lab.gpus(1))
    lab.configure('default = "gpu6"')
    lab.ferry("reserve", "--gpu-ids", "0", "--at", "in 1d", "--for", "2h", "--note", "a deadline")
    share = ("--share", "--gpu-memory", "8G")
    lab.until(lab.detach("--name", "running", *share, "--", "sleep", "600"), "running")
    lab.detach("--name", "waiting", "--time", "1h", "train.py", "1")
    eventually(lambda: lab.json("show", "waiting")["place"])
    eventually(lambda: '"processes": [[' in "".join(map(Path.read_text, host.ledger.glob("*/*"))))


def laptop(lab):
    host = lab.host(gpus=lab.gpus(2))
    lab.configure(CONFIGURATION)
    lab.write("ferry.toml", PROJECT)
    lab.ferry("doctor", "--python", str(host.bin / "python3"), status=None)
    lab.ferry("clean", "--force")
    lab.ferry("run", "--name", "old", "train.py", "1")


SCENES = {scene.__name__: scene for scene in (sweep, distributed, slurm, sharing, laptop)}


def record(release, *scenes):
    for scene in scenes or SCENES:
        path = Path(__file__).with_name(release) / f"{scene}.json"
        if path.exists():
            continue
        lab = Lab(Path(tempfile.mkdtemp(prefix="ferry-record-")))
        try:
            lab.write("train.py", TRAIN)
            SCENES[scene](lab)
            path.parent.mkdir(exist_ok=True)
            path.write_text(snapshots.take(lab))
        finally:
            lab.close()
            files.remove(lab.folder)


if __name__ == "__main__":
    record(*sys.argv[1:])
