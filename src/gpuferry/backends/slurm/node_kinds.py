"""Plans for the kinds of node on which a job may land, from what earlier jobs saw there."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuferry.backends.base import least_machine
from gpuferry.backends.slurm import directives
from gpuferry.backends.slurm.directives import Directives
from gpuferry.backends.slurm.fitting import NodeRequest
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import GpuRequest
from gpuferry.core.model.slurm import ANY_GPU, NO_GPU, Cluster, Nodes, node_facts_key, seconds_in
from gpuferry.core.system.errors import FerryError
from gpuferry.plan.config import Target
from gpuferry.plan.options import Options
from gpuferry.plan.planner import Placement
from gpuferry.plan.stack.builds import numbers

_PROBE_MINUTES = 2


class NodeKind(NamedTuple):
    """A kind of node and GPU. Node facts are kept for each kind."""

    cluster: str | None  # set only if the job names a cluster
    partition: str
    gpu_type: str
    constraint: str = ""  # for sites that tell GPU models apart by a node feature
    nodes: str = ""  # if empty, this kind means any other node that the site routes the job to
    is_up: bool = True

    @property
    def key(self) -> str:
        partition = ":".join(filter(None, (self.cluster, self.partition)))
        return node_facts_key(partition, self.gpu_type or self.constraint)


class Destination(NamedTuple):
    """Where a job may land: the kinds that `sinfo` suggests, and wherever else it is routed."""

    expected: Sequence[NodeKind]
    elsewhere: NodeKind
    cluster: Cluster

    @classmethod
    def of(
        cls, needs: NodeRequest, fitting: Sequence[Nodes], cluster: Cluster, *, on_gpu: bool
    ) -> "Destination":
        asked = needs.directives
        named, constraint = asked.get("clusters"), asked.get("constraint") or ""
        expected = [
            NodeKind(named, nodes.partition, kind, constraint, nodes.names, nodes.is_up)
            for nodes in fitting
            for kind in ((needs.gpu_types_in(nodes) or [ANY_GPU]) if on_gpu else [NO_GPU])
        ]
        gpu_type = needs.gpu_type if on_gpu else NO_GPU
        elsewhere = NodeKind(named, asked.get("partition") or "", gpu_type, constraint)
        return cls(expected, elsewhere, cluster)

    @property
    def kinds(self) -> list[NodeKind]:
        return [*self.expected, self.elsewhere]

    @property
    def seen(self) -> list[HostFacts]:
        keys, records = dict.fromkeys(kind.key for kind in self.kinds), self.cluster.seen
        return [HostFacts.from_json(records[key]) for key in keys if key in records]

    @property
    def needs_probe(self) -> bool:
        """Whether no facts about these nodes are known, and some are up to run a probe."""
        return not self.seen and any(kind.is_up for kind in self.expected or self.kinds)

    @property
    def name(self) -> str:
        partitions = sorted({kind.partition for kind in self.expected or self.kinds})
        return f"partition {' and '.join(partitions)}" if any(partitions) else "the cluster"

    @property
    def label(self) -> str:
        return f"the {self.elsewhere.gpu_type} GPUs of {self.name}".replace("  ", " ")

    def by_gpu_type(self) -> list["Destination"]:
        """Return the destinations of the same request with each type of GPU named."""
        return [
            self._replace(
                expected=[kind for kind in self.expected if kind.gpu_type == gpu_type],
                elsewhere=self.elsewhere._replace(gpu_type=gpu_type),
            )
            for gpu_type in dict.fromkeys(kind.gpu_type for kind in self.expected or self.kinds)
        ]

    def placement(self, target: Target, login: HostFacts, *, on_gpu: bool) -> Placement:
        """Plan for the oldest node seen. The configuration stands in for those not yet seen."""
        seen, known = self.seen, self.cluster.seen
        drivers = [facts.driver for facts in seen]
        capabilities = {gpu.capability for facts in seen for gpu in facts.gpus}
        is_complete = self.elsewhere.key in known or all(k.key in known for k in self.expected)
        if on_gpu and not (seen and is_complete):
            drivers.append(target.driver)
            capabilities.add(target.capability)
        oldest = min(seen or [login], key=lambda facts: numbers(facts.glibc or ""))
        machine = least_machine(self.name, oldest, drivers, capabilities, on_gpu=on_gpu)
        return Placement(login, oldest._replace(driver=machine.driver), machine, GpuRequest())

    def type_with_memory(self, least_mib: int) -> str | None:
        """Return the smallest type of GPU that has enough memory, or None if every type has."""
        sizes = {
            each.elsewhere.gpu_type: min(
                (gpu.nominal_mib for facts in each.seen for gpu in facts.gpus), default=0
            )
            for each in self.by_gpu_type()
        }
        enough = sorted((size, kind) for kind, size in sizes.items() if size >= least_mib)
        if not enough:
            listing = ", ".join(
                f"{kind or 'its GPUs'}: {f'{size / 1024:.3g}G' if size else 'not known'}"
                for kind, size in sizes.items()
            )
            wanted = f"{least_mib / 1024:.3g}G"
            raise FerryError(
                f"no GPU that the job could get is known to have {wanted} ({listing})",
                "another --partition, or --gpus MODEL:N in place of --gpu-memory",
            )
        return None if len(enough) == len(sizes) else enough[0][1]


def probe(asked: Directives, gpus: tuple[str | None, int] | None) -> Options:
    """Return the options of a job that reads the nodes' facts. `gpus` is ferry's GPU request.

    The probe repeats the real job's request, because sites admit and route jobs by any part of it.
    """
    request = directives.for_resources(asked)
    limit_s = seconds_in(request.get("time") or "") or _PROBE_MINUTES * 60
    # With --time-min, Slurm can backfill the probe into a short gap, whatever its time limit.
    request["time-min"] = str(max(min(_PROBE_MINUTES, limit_s // 60), 1))
    if gpus and "gpus-per-node" not in request:
        request = directives.without_gpus(request)
    lines = [directives.as_line(word).partition(" ")[2] for word in directives.as_words(request)]
    return Options(name="ferry-probe", gpus=gpus, sbatch=lines)


def on_one_node(probe: Options) -> Options | None:
    """Return the probe reduced to one node, or None if it has one or other options need more."""
    asked = directives.read(probe.sbatch, "--sbatch")
    if asked.get("nodes", "1") == "1" or asked.keys() & {"ntasks", "gpus", "nodelist", "nodefile"}:
        return None
    return probe._replace(sbatch=[*probe.sbatch, "--nodes=1"])


def is_unlike(node: HostFacts, login: HostFacts, *, has_image: bool = False) -> bool:
    """Say whether an environment that the login node builds would be useless on the node."""
    if has_image:  # an image has its own Python and glibc
        return node.processor != login.processor
    return (
        node.processor != login.processor
        or numbers(node.python)[:2] != numbers(login.python)[:2]
        or numbers(node.glibc or "") < numbers(login.glibc or "")
    )
