"""Real Spark on an edge host that has a network of its own: a driver, and two executors' JVMs."""

import subprocess
from pathlib import Path

from tests.bed import needs
from tests.bed.gpus import StandInGpus
from tests.bed.strangers import give_to_owner, machines_without_root

MASTER = "local-cluster[2,1,1024]"

_QUICK_TO_START = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -Xverify:none"


def _known_as(address):
    return {"SPARK_LOCAL_IP": address, "SPARK_LOCAL_HOSTNAME": address}


class Spark:
    """It becomes the lab's default target, `spark`. With `without_root`, it runs as OWNER."""

    def __init__(self, lab, *, without_root=False):
        needs.program("java", "default-jdk-headless")
        self._lab = lab
        self.python = needs.framework("spark")
        [package] = Path(self.python).parents[1].glob("lib/*/site-packages/pyspark")
        self.home = lab.folder / "spark"  # since Spark writes there
        (self.home / "conf").mkdir(parents=True)
        for part in ("bin", "jars", "python"):
            (self.home / part).symlink_to(package / part)
        self.defaults = self.home / "conf" / "spark-defaults.conf"
        self.defaults.write_text(
            "spark.ui.enabled false\n"
            "spark.ui.showConsoleProgress false\n"
            f"spark.local.dir {lab.folder}/scratch\n"
            "spark.scheduler.maxRegisteredResourcesWaitingTime 180s\n"
        )
        self.env = {
            "SPARK_HOME": str(self.home),
            "SPARK_SCALA_VERSION": "2.13",
            **_known_as("10.78.0.1"),
            "PYSPARK_PYTHON": self.python,
            "JAVA_TOOL_OPTIONS": _QUICK_TO_START,
        }
        if without_root:
            give_to_owner(self.home, lab.folder / "scratch")
            [self.edge] = machines_without_root(lab, "edge", env=self.env)
        else:
            [self.edge] = lab.machines("edge", env=self.env)
        lab.configure(f'default = "spark"\n[targets.spark]\non = "spark:{MASTER}"\nvia = "edge"')

    def env_on(self, machine):
        return {**self.env, **_known_as(self._lab.switch.addresses[machine])}

    def start_standalone(self):
        """A master on the edge host, and two workers on hosts of their own, with two GPUs each."""
        lab, master = self._lab, "spark://10.78.0.1:7077"
        finder = lab.folder / "find-gpus"
        finder.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["3", "1"]}'\n""")
        finder.chmod(0o755)
        with open(self.defaults, "a") as defaults:
            defaults.write(f"spark.worker.resource.gpu.discoveryScript {finder}\n")
            defaults.write("spark.worker.resource.gpu.amount 2\nspark.master.rest.enabled false\n")
        self._start("edge", "master.Master", "--host", "10.78.0.1")
        for name in ("w1", "w2"):
            lab.switch.plug_in(name)
            gpus = StandInGpus(lab.folder / f"gpus-{name}", 4)
            own = ("--cores", "1", "--memory", "1g", "--work-dir", gpus.folder / "work", master)
            self._start(name, "worker.Worker", *own, PATH=f"{gpus.folder}:{lab.env['PATH']}")
        lab.configure(f'default = "spark"\n[targets.spark]\non = "spark:{master}"\nvia = "edge"')

    def _start(self, machine, role, *arguments, **env):
        lab, program = self._lab, [self.home / "bin/spark-class", f"org.apache.spark.deploy.{role}"]
        named = ["unshare", "--uts", "sh", "-c", 'hostname $0; exec "$@"', machine]
        with open(lab.folder / f"{machine}.log", "w") as log:
            command = [*lab.switch.enter(machine), *named, *program, *arguments]
            env = {**lab.env, **self.env_on(machine), **env}
            lab.adopt(subprocess.Popen(command, env=env, stdout=log, stderr=log))
