"""Plans for the Slurm nodes that a job may land on, and lists probe jobs for the unknown ones."""

from collections.abc import Sequence

from gpuferry.backends.slurm import directives
from gpuferry.backends.slurm.directives import Directives
from gpuferry.backends.slurm.fitting import NodeKind
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import GpuRequest
from gpuferry.core.model.slurm import NO_GPU, Cluster
from gpuferry.core.system.errors import FerryError
from gpuferry.plan.options import Options
from gpuferry.plan.planner import Placement
from gpuferry.plan.spec import Spec
from gpuferry.plan.stack.builds import Machine, numbers

_PROBE_S = 120
_PROBE_MIB = 1024
_FOR_ADMISSION = ("account", "qos", "reservation", "clusters", "wckey", "comment", "uid", "gid")


def placement(
    node_kinds: Sequence[NodeKind],
    asked: Directives,
    spec: Spec,
    cluster: Cluster,
    login: HostFacts,
) -> Placement:
    """Plan for the oldest of these kinds of node. Facts from a job override the configuration."""
    by_key = {
        node_kind.key(asked): node_kind
        for node_kind in sorted(node_kinds, key=lambda node_kind: node_kind.is_up)
    }
    seen = [HostFacts.from_json(cluster.seen[key]) for key in by_key if key in cluster.seen]
    unseen = [node_kind for key, node_kind in by_key.items() if key not in cluster.seen]
    on_gpu = node_kinds[0].gpu_type != NO_GPU
    drivers = [facts.driver for facts in seen]
    capabilities = {gpu.capability for facts in seen for gpu in facts.gpus}
    if unseen and on_gpu:
        drivers.append(spec.target.driver)
        capabilities.add(spec.target.capability)
    oldest = min(seen or [login], key=lambda facts: numbers(facts.glibc or ""))
    facts = oldest._replace(driver=min(filter(None, drivers), key=numbers, default=None))
    partitions = " and ".join(sorted({node_kind.partition for node_kind in node_kinds}))
    machine = Machine(
        name=f"partition {partitions}" if partitions else "the cluster",
        on_gpu=on_gpu,
        driver=facts.driver,
        capabilities=sorted(filter(None, capabilities)),
        glibc=facts.glibc,
        processor=facts.processor,
        python=facts.python,
    )
    is_needed = on_gpu and (spec.options.gpu_memory or not spec.target.driver)
    unknown = [node_kind for node_kind in unseen if node_kind.is_up and is_needed]
    probes = {_label(node_kind): _probe(node_kind, asked, spec.options) for node_kind in unknown}
    return Placement(
        login, facts, machine, GpuRequest(), probes=probes, is_vague=bool(spec.options.gpu_memory)
    )


def type_with_memory(
    least_mib: int, node_kinds: Sequence[NodeKind], asked: Directives, cluster: Cluster
) -> str | None:
    """Return the smallest type of GPU that has enough memory, or None if every type has."""
    sizes = {}
    for node_kind in node_kinds:
        seen = cluster.seen.get(node_kind.key(asked))
        gpus = HostFacts.from_json(seen).gpus if seen else ()
        sizes[node_kind.gpu_type] = min((gpu.nominal_mib for gpu in gpus), default=0)
    enough = sorted((size, kind) for kind, size in sizes.items() if size >= least_mib)
    if not enough:
        listing = ", ".join(
            f"{kind or 'its GPUs'}: {f'{size / 1024:.3g}G' if size else 'not known'}"
            for kind, size in sizes.items()
        )
        raise FerryError(
            f"no GPU that the job could get is known to have {least_mib / 1024:.3g}G ({listing})",
            "another --partition, or --gpus MODEL:N in place of --gpu-memory",
        )
    return None if len(enough) == len(sizes) else enough[0][1]


def is_unlike(node: HostFacts, login: HostFacts) -> bool:
    """Say whether an environment that the login node builds would be useless on the node."""
    return (
        node.processor != login.processor
        or numbers(node.python)[:2] != numbers(login.python)[:2]
        or numbers(node.glibc or "") < numbers(login.glibc or "")
    )


def _label(node_kind: NodeKind) -> str:
    gpus = f"the {node_kind.gpu_type or node_kind.constraint} GPUs".replace("  ", " ")
    return f"{gpus} of partition {node_kind.partition}" if node_kind.partition else gpus


def _probe(node_kind: NodeKind, asked: Directives, options: Options) -> Options:
    admission = {name: asked[name] for name in _FOR_ADMISSION if name in asked}
    return Options(
        name="ferry-probe",
        gpus=(node_kind.gpu_type or node_kind.constraint or None, 1),
        partition=node_kind.partition or None,
        time=_PROBE_S,
        memory=_PROBE_MIB if options.memory or "mem" in asked else None,  # some sites insist
        sbatch=[
            directives.as_line(word).partition(" ")[2] for word in directives.as_words(admission)
        ],
    )
