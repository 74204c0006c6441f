"""The backend for Spark, where every job's nodes are the tasks of one barrier stage."""

import json
import os
import re
import shlex
from collections.abc import Mapping

from gpuferry.backends import engines
from gpuferry.backends.base import Receipt, Upload
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import GpuRequest
from gpuferry.core.model.plan import SPARK, Engine
from gpuferry.core.model.topology import SECRET, Topology
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.records import Json
from gpuferry.link.link import Link
from gpuferry.plan.options import Options
from gpuferry.plan.planner import Placement
from gpuferry.plan.program import SERVICE
from gpuferry.plan.spec import Spec

DYNAMIC, GPUS = "spark.dynamicAllocation.enabled", "spark.executor.resource.gpu.amount"

_DISCOVERY = ("spark.executor.resource.gpu.discoveryScript", "spark.resources.discoveryPlugin")
_ALIKE = "all executors of an application are alike"
_UNSUPPORTED = {
    "gpu-ids": ("Spark chooses the GPUs", "--gpus N"),
    "gpu-memory": ("Spark knows nothing of a GPU but its number", "leave it out"),
    "share": ("Spark gives a task whole GPUs", "leave it out"),
    "port": ("nothing leads into an executor", "ferry tensorboard JOB, for TensorBoard"),
    "warm": ("no process outlasts an executor", "leave it out"),
    "image": ("Spark starts the executors", "leave it out"),
    "ps-nodes": (_ALIKE, "--ps alone, which puts the servers beside the workers"),
}


class SparkBackend(engines.EngineBackend):
    scheduler = SPARK
    has_console = False
    unsupported = _UNSUPPORTED

    def __init__(self, link: Link, master: str) -> None:
        super().__init__(link)
        self.is_in_session = False  # the caller's own Spark session will run the stage
        self._master = master

    def place(self, spec: Spec, job_id: str, facts: HostFacts) -> Placement:
        options, edge = spec.options, facts.cluster or {}
        topology = engines.fixed_topology(self._shape_of(spec), job_id, SPARK)
        # The coordinator is on the edge host, so even a single node must accept remote connections.
        topology = topology._replace(is_on_one_network=self._master.startswith("local"))
        settings = {**edge["defaults"], **options.spark_conf}
        has_gpus = any(".resource.gpu." in name for name in settings)
        usual = spec.usual_gpus if has_gpus else 0
        model, number = options.gpus or (None, _count(settings, GPUS) or usual)
        if model:
            raise FerryError("Spark cannot choose a model of GPU", f"--gpus {number}")
        engine = Engine(SPARK, json.dumps([self._master, number > 0]), (), self.is_in_session)
        if not self.is_in_session:
            self._check(edge["program"], settings, topology, spec)
            engine = engine._replace(arguments=self._arguments(spec, topology, number, settings))
            has_discovery = any(name in settings for name in _DISCOVERY)
            engine = engine._replace(lacks_gpu_discovery=number > 0 and not has_discovery)
        placed = engines.placement(spec, facts, engine, GpuRequest(number))
        if self.is_in_session:  # the session holds every executor, so a probe could not run
            placed = placed._replace(probes={})
        notes = list(placed.notes)
        if not (number or options.gpus):
            notes.append("Spark is set up for no GPU, so the job runs on the CPU")
        return placed._replace(shape=topology, notes=notes)

    def shown(self, request: Json) -> str:
        return f"spark-submit {shlex.join(request['plan']['engine']['arguments'])}\n"

    def submit(self, request: Json, secrets: dict[str, str], upload: Upload) -> Receipt:
        return super().submit(request, {SECRET: os.urandom(32).hex(), **secrets}, upload)

    def gpus(self) -> list[Json]:
        raise FerryError("Spark does not list its GPUs", "ferry gpus --on HOST,HOST, by ssh")

    def _shape_of(self, spec: Spec) -> Topology:
        if spec.sweep:
            raise FerryError("a sweep cannot run on Spark", "ferry run -d for each trial")
        if spec.program.kind == SERVICE:
            raise FerryError("interactive jobs cannot run on Spark", "--on with another target")
        topology = spec.shape or Topology()
        if topology.server_nodes:
            self.refuse_unsupported(["ps-nodes"])
        if topology.shards and not self.is_in_session:
            raise FerryError(
                "--shards cannot be honoured: Spark chooses the hosts",
                "gpuferry.spark.run(dataframe, ...)",
            )
        return topology

    def _check(
        self, program: str | None, settings: Mapping[str, str], topology: Topology, spec: Spec
    ) -> None:
        if not program:
            raise FerryError(
                f"{self.link.name} has no spark-submit on its PATH, nor SPARK_HOME",
                "--via with an edge host that has, or pip install '.[spark]' in a clone of ferry",
            )
        refuse_dynamic_allocation(settings.get(DYNAMIC), f"--spark-conf {DYNAMIC}=false")
        if (most := most_executors(self._master, _cpus(spec.options, settings))) is not None:
            refuse_too_few(most, topology.nodes, self._master)

    def _arguments(
        self, spec: Spec, topology: Topology, gpus: int, settings: Mapping[str, str]
    ) -> list[str]:
        """Return the arguments for spark-submit, which ask for executors of one slot each."""
        options = spec.options
        cpus = _cpus(options, settings)
        ours: dict[str, object] = {
            "spark.executor.instances": topology.nodes,
            "spark.cores.max": topology.nodes * cpus,
            "spark.executor.cores": cpus,
            "spark.task.cpus": cpus,
        }
        if gpus or GPUS in settings:
            ours.update({GPUS: gpus, "spark.task.resource.gpu.amount": gpus})
        if options.memory:  # the job uses memory outside the JVM's heap
            ours["spark.executor.memoryOverhead"] = f"{options.memory}m"
        for name in ours.keys() & options.spark_conf.keys():
            if options.spark_conf[name] != str(ours[name]):
                raise FerryError(
                    f"--spark-conf: this job needs {name}={ours[name]}",
                    "--nodes, --cpus, --gpus or --memory in its place",
                )
        words = ["--master", self._master, "--deploy-mode", "client"]
        words += ["--name", options.name or os.path.basename(spec.program.words[0])]
        for name, value in {**options.spark_conf, **ours}.items():
            words += ["--conf", f"{name}={value}"]
        return words


def _cpus(options: Options, settings: Mapping[str, str]) -> int:
    """Return the number of cores of each executor."""
    return options.cpus or _count(settings, "spark.executor.cores") or 1


def _count(settings: Mapping[str, str], name: str) -> int:
    return int(settings[name]) if settings.get(name, "").isdigit() else 0


def most_executors(master: str, cpus: int) -> int | None:
    """Return how many executors the master can have, if its name tells."""
    if sizes := re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)\s*,.*", master):
        return int(sizes[1]) * (int(sizes[2]) // cpus)
    return 1 if re.fullmatch(r"local(\[.*\])?", master) else None


def refuse_too_few(executors: int, needed: int, master: str) -> None:
    if executors < needed:
        raise FerryError(
            f"too few slots: the job needs {count_of(needed, 'executor')} at once, "
            f"and {master} has {executors}",
            "fewer nodes or CPUs for each, or more executors",
        )


def refuse_dynamic_allocation(setting: str | None, way_out: str) -> None:
    if (setting or "").strip().lower() == "true":
        raise FerryError("Spark runs no barrier stage under dynamic allocation", way_out)
