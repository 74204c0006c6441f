"""Plans for the Slurm nodes that a job may land on, and lists probe jobs for the unknown ones."""

from collections.abc import Sequence

from gpuferry.backends.slurm import directives
from gpuferry.backends.slurm.directives import Directives
from gpuferry.backends.slurm.fitting import Spot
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


def about(
    spots: Sequence[Spot], asked: Directives, spec: Spec, cluster: Cluster, login: HostFacts
) -> Placement:
    """Plan for the oldest of these kinds of node. Facts from a job override the configuration."""
    by_key = {spot.key(asked): spot for spot in sorted(spots, key=lambda spot: spot.is_up)}
    seen = [HostFacts.from_json(cluster.seen[key]) for key in by_key if key in cluster.seen]
    unseen = [spot for key, spot in by_key.items() if key not in cluster.seen]
    on_gpu = spots[0].gpu_type != NO_GPU
    drivers = [facts.driver for facts in seen]
    capabilities = {gpu.capability for facts in seen for gpu in facts.gpus}
    if unseen and on_gpu:
        drivers.append(spec.target.driver)
        capabilities.add(spec.target.capability)
    oldest = min(seen or [login], key=lambda facts: numbers(facts.glibc or ""))
    facts = oldest._replace(driver=min(filter(None, drivers), key=numbers, default=None))
    partitions = " and ".join(sorted({spot.partition for spot in spots}))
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
    unknown = [spot for spot in unseen if spot.is_up and is_needed]
    probes = {_label(spot): _probe(spot, asked, spec.options) for spot in unknown}
    return Placement(
        login, facts, machine, GpuRequest(), probes=probes, is_vague=bool(spec.options.gpu_memory)
    )


def type_with_memory(
    least_mib: int, spots: Sequence[Spot], asked: Directives, cluster: Cluster
) -> str | None:
    """Return the smallest type of GPU that has enough memory, or None if every type has."""
    sizes = {}
    for spot in spots:
        seen = cluster.seen.get(spot.key(asked))
        gpus = HostFacts.from_json(seen).gpus if seen else ()
        sizes[spot.gpu_type] = min((gpu.nominal_mib for gpu in gpus), default=0)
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


def _label(spot: Spot) -> str:
    gpus = f"the {spot.gpu_type or spot.constraint} GPUs".replace("  ", " ")
    return f"{gpus} of partition {spot.partition}" if spot.partition else gpus


def _probe(spot: Spot, asked: Directives, options: Options) -> Options:
    admission = {name: asked[name] for name in _FOR_ADMISSION if name in asked}
    return Options(
        name="ferry-probe",
        gpus=(spot.gpu_type or spot.constraint or None, 1),
        partition=spot.partition or None,
        time=_PROBE_S,
        memory=_PROBE_MIB if options.memory or "mem" in asked else None,  # some sites insist
        sbatch=[
            directives.as_line(word).partition(" ")[2] for word in directives.as_words(admission)
        ],
    )
