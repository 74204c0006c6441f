"""Chooses the topology of a distributed job from its options and from what its script does."""

import re
from typing import NamedTuple

from gpuferry.core.model.ignite import Cache
from gpuferry.core.model.topology import (
    HOROVOD,
    JAX,
    KERAS,
    NO_LAUNCHER,
    TF,
    TF_KERAS,
    TORCHRUN,
    Topology,
)
from gpuferry.core.model.tree import is_under
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.quantities import count_of
from gpuferry.plan.needs import imports
from gpuferry.plan.options import Options
from gpuferry.plan.spec import Spec

# TensorFlow is last, since scripts for other frameworks import it to read data.
_IMPORTS = {
    HOROVOD: {"horovod"},
    TORCHRUN: {"torch", "lightning", "pytorch_lightning", "accelerate", "deepspeed"},
    JAX: {"jax", "flax"},
    TF: {"tensorflow", "tf_keras", "keras"},
}
_STRATEGIES = {
    HOROVOD: r"\bhorovod\b",
    TF: r"MultiWorkerMirroredStrategy|ParameterServerStrategy|ClusterSpec|TF_CONFIG"
    r"|TFConfigClusterResolver|train_and_evaluate|\bdtensor\b",
    TORCHRUN: r"init_process_group|DistributedDataParallel|init_device_mesh|\btorchrun\b"
    r"|\b(Accelerator|Fabric)\(|\bdeepspeed\b"
    r"|\A(?=[\s\S]*\b(\w*lightning|transformers|trl)\b)[\s\S]*Trainer\(",
    JAX: r"distributed\.initialize\b|jax\.distributed import",
}
_STARTERS = {
    TORCHRUN: ("-m", "torch.distributed.run", "--no_python", "--"),
    HOROVOD: ("-m", "_ferry_horovod"),
}
_STRATEGY_NAMES = {
    TF: "tf.distribute.MultiWorkerMirroredStrategy",
    TORCHRUN: "torch.distributed",
    JAX: "jax.distributed.initialize()",
    HOROVOD: "Horovod",
}


class ScriptTraits(NamedTuple):
    """What a script does with its framework, as far as its text and its own modules show."""

    launcher: str | None = None
    strategies: tuple[str, ...] = ()  # the launchers whose distribution APIs the script uses
    mirrors: bool = False
    coordinates: bool = False  # the script has a ParameterServerStrategy
    serves: bool = False  # the script starts its own servers
    evaluates: bool = False
    keras: str | None = None
    fits: bool = False
    calls_torchrun: bool = False
    calls_srun: bool = False
    spawns_ranks: bool = False  # it starts PyTorch's processes itself, and reads no RANK
    own_rendezvous: str | None = None  # an option of torchrun's that would override ferry's


def traits_of(spec: Spec) -> ScriptTraits:
    """Search the job's script, and the project's modules that it imports, for its traits."""
    code, modules = imports.own_code(spec.project, spec.project / spec.folder, spec.program)
    shell = "" if spec.program.in_python else spec.program.text(spec.project)
    text = re.sub(r"(?m)^\s*#.*", "", f"{shell}\n{code}")

    def has(pattern: str, where: str = text) -> bool:
        return bool(re.search(pattern, where))

    strategies = tuple(name for name, pattern in _STRATEGIES.items() if has(pattern))
    imported = [name for name, tops in _IMPORTS.items() if tops & modules]
    likeliest = [*(name for name in strategies if name in imported), *imported, *strategies]
    tf_keras = has(r"\b(tf|tensorflow)\.keras\b|from tensorflow import [\w, ]*\bkeras\b")
    rendezvous = re.search(
        r"--(standalone|(nnodes|node[-_]rank|master[-_]addr|rdzv[-_]endpoint)(?=[= ]+[^$\"= ]))",
        re.sub(r"(?m)^\s*#.*", "", shell),
    )
    return ScriptTraits(
        launcher=next(iter(likeliest), None),
        strategies=strategies,
        mirrors=has("MultiWorkerMirroredStrategy"),
        coordinates=has("ParameterServerStrategy"),
        serves=has(r"\bServer\(|train_and_evaluate"),
        evaluates=has("(?i)evaluator|train_and_evaluate"),
        keras=KERAS if "keras" in modules else TF_KERAS if tf_keras else None,
        fits=has(r"\.fit\("),
        calls_torchrun=has(r"\btorchrun\b|torch\.distributed\.(run|launch)", shell),
        calls_srun=has(r"(?m)^[^#]*\bsrun\b", shell),
        spawns_ranks=has(r"\b(mp|multiprocessing)\.(spawn|start_processes)\(")
        and has(r"MASTER_PORT|init_method")
        and not has(r"""["'](LOCAL_)?RANK["']"""),
        own_rendezvous=rendezvous[0] if rendezvous else None,
    )


def topology_of(spec: Spec, traits: ScriptTraits) -> Topology:
    """Return the job's topology, or refuse options with which it could never train as meant."""
    options = spec.options
    has_roles = options.ps or options.evaluator
    launcher = options.launcher or traits.launcher or (TF if has_roles else NO_LAUNCHER)
    nodes, most_nodes = options.nodes or (1, 1)
    _check_options(spec, launcher)
    _check_gpus(options)
    if launcher == TF:
        _check_strategy(options, traits)
    if traits.calls_srun:
        raise UsageError(
            f"{spec.program.words[0]} starts its own tasks with srun, and would on every node",
            f"--sbatch=--nodes={nodes} in place of ferry's options for several nodes",
        )
    is_several = most_nodes * (options.workers_per_node or 1) > 1 or options.shards
    # Under torchrun, the script's own ranks would wait for ever for a store that nobody serves.
    if launcher == TORCHRUN and traits.spawns_ranks and not options.launcher:
        if is_several:
            raise UsageError(
                "the script starts its own processes with spawn, so it cannot be one of several",
                "--gpus N alone, for one node; or --launcher torchrun, if it can run under that",
            )
        launcher = NO_LAUNCHER
    if launcher == TORCHRUN and traits.calls_torchrun and traits.own_rendezvous and is_several:
        raise UsageError(
            f"torchrun's {traits.own_rendezvous} would keep its workers from finding each other",
            f"leave it out of {spec.program.words[0]}; ferry tells torchrun of the cluster",
        )
    has_strategy = launcher == TF and (traits.mirrors or traits.coordinates)
    return Topology(
        launcher=launcher,
        starter=() if traits.calls_torchrun else _STARTERS.get(launcher, ()),
        nodes=nodes,
        most_nodes=most_nodes,
        workers_per_node=options.workers_per_node or 1,
        servers=options.ps,
        server_nodes=options.ps_nodes,
        has_evaluator=options.evaluator,
        shards=options.shards and _on_the_host(options.shards, spec),
        may_profile=options.profile,
        runs_servers=bool(
            launcher == TF and options.ps and traits.coordinates and not traits.serves
        ),
        keras=traits.keras if has_strategy else None,
        keras_fits=traits.fits,
        is_private=not options.trust_network,
    )


def warnings_about(topology: Topology, traits: ScriptTraits, options: Options) -> list[str]:
    open_ports = "with --trust-network, whoever reaches the job's ports can run code as you"
    is_open = options.trust_network and topology.launcher != NO_LAUNCHER
    return [*([open_ports] if is_open else []), *_doubts_about(topology, traits, options)]


def _doubts_about(topology: Topology, traits: ScriptTraits, options: Options) -> list[str]:
    if topology.most_nodes * topology.workers_per_node == 1 or options.launcher == NO_LAUNCHER:
        return []
    if topology.launcher == NO_LAUNCHER:
        return [
            "the script imports no framework and uses no strategy, so each worker runs it alone; "
            "--launcher names one, and --launcher none says that this is meant"
        ]
    if topology.launcher not in traits.strategies:
        return [
            f"the script seems to use no strategy, such as {_STRATEGY_NAMES[topology.launcher]}, "
            "so each worker would train a model of its own"
        ]
    is_collective = topology.launcher != TF or not topology.servers
    if is_collective and 0 < _gpus_per_node(options) < topology.workers_per_node:
        return [
            "workers that share a GPU cannot use NCCL, which refuses two ranks on one device; use "
            f"another backend, such as Gloo, or --gpus {topology.workers_per_node}"
        ]
    return []


def _check_options(spec: Spec, launcher: str) -> None:
    options = spec.options
    nodes, most_nodes = options.nodes or (1, 1)
    if spec.sweep:
        raise UsageError("a sweep's trials cannot be distributed jobs", "ferry run -d for each")
    if (options.ps or options.evaluator) and launcher not in (TF, NO_LAUNCHER):
        raise UsageError(f"--ps and --evaluator are TensorFlow's, and the launcher is {launcher}")
    if most_nodes > nodes and not options.ps:
        raise UsageError(
            "a range of nodes needs a parameter server: mirrored workers cannot be joined later",
            f"--nodes {most_nodes}, or --ps 1",
        )
    if options.ps_nodes > options.ps:
        servers = count_of(options.ps, "parameter server")
        raise UsageError(
            f"--ps-nodes {options.ps_nodes} is more than {servers} can use", "more --ps"
        )
    if options.ps_memory and not options.ps_nodes:
        raise UsageError("--ps-memory is for the servers' own nodes", "--ps-nodes 1")
    if options.shards and ((options.workers_per_node or 1) > 1 or most_nodes > nodes):
        raise UsageError(
            "--shards starts exactly one worker on each node that holds partitions",
            "no --workers-per-node, and no range in --nodes",
        )
    if options.ps and Cache.named_by(options.shards):
        raise UsageError(
            "with --ps a worker restarts alone, and could not follow Ignite's partitions",
            "mirrored workers",
        )
    if options.profile and launcher not in (TF, JAX):
        raise UsageError("--profile is for TensorFlow and JAX", "the framework's own profiler")
    if not re.fullmatch(r"[1-9]\d{0,4}", options.env.get("FERRY_NODE_TIMEOUT", "1")):
        raise UsageError("FERRY_NODE_TIMEOUT must be a number of seconds, such as 30")


def _gpus_per_node(options: Options) -> int:
    """Return the number of GPUs that the options name or imply, and otherwise 0."""
    return options.gpus[1] if options.gpus else len(options.gpu_ids or ()) or int(options.share)


def _check_gpus(options: Options) -> None:
    workers, gpus = options.workers_per_node or 1, _gpus_per_node(options)
    if 0 < gpus < workers and not options.share:
        raise UsageError(
            f"{workers} workers on a node cannot have {count_of(gpus, 'GPU')} to themselves",
            f"--gpus {workers}, or --share with the --gpu-memory that each takes",
        )
    if gpus and max(gpus, workers) % min(gpus, workers):
        raise UsageError(f"{gpus} GPUs cannot be divided evenly among {workers} workers")


def _check_strategy(options: Options, traits: ScriptTraits) -> None:
    if options.ps and traits.mirrors and not traits.coordinates:
        raise FerryError("the script mirrors its variables, and has no use for servers", "no --ps")
    if traits.coordinates and not (traits.mirrors or options.ps):
        raise FerryError("the script's ParameterServerStrategy needs a server", "--ps 1")
    if options.shards and options.ps and traits.coordinates:
        raise FerryError(
            "under ParameterServerStrategy the chief names the files, and cannot give each its own",
            "--shards with mirrored workers, or --ps with data that every node can read",
        )
    if options.evaluator and (traits.mirrors or traits.coordinates) and not traits.evaluates:
        raise FerryError(
            "the script has no part for an evaluator, which would train as well",
            'a branch for the task type "evaluator", or no --evaluator',
        )


def _on_the_host(pattern: str, spec: Spec) -> str:
    """Return the `--shards` pattern with a leading `--link` replaced by its path on the host."""
    if Cache.named_by(pattern):
        return pattern
    inside = re.sub(r"^(\./|/)+", "", f"{spec.folder}/{pattern}")
    for path, host_path in spec.options.link.items():
        if not pattern.startswith(("/", "~")) and is_under(inside, [path]):
            return host_path.rstrip("/") + inside.removeprefix(path)
    return pattern
