"""Real Spark on an edge host that has a network of its own: a driver, and two executors' JVMs."""

from pathlib import Path

from tests.bed import needs

MASTER = "local-cluster[2,1,1024]"

_QUICK_TO_START = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -Xverify:none"


class Spark:
    """It becomes the lab's default target, `spark`."""

    def __init__(self, lab, gpus=0):
        needs.program("java", "default-jdk-headless")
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
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_HOSTNAME": "localhost",
            "PYSPARK_PYTHON": self.python,
            "JAVA_TOOL_OPTIONS": _QUICK_TO_START,
        }
        [self.edge] = lab.machines("edge", gpus=gpus, env=self.env)
        lab.configure(f'default = "spark"\n[targets.spark]\non = "spark:{MASTER}"\nvia = "edge"')
