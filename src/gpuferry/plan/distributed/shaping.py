"""Options + usage -> shape, refusing what could never train as the user means it to. Pure."""

import re

from gpuferry.core.model.ignite import Cache
from gpuferry.core.model.topology import HOROVOD, JAX, NO_LAUNCHER, TF, TORCHRUN, Topology
from gpuferry.core.model.tree import is_under
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.quantities import count_of
from gpuferry.plan.distributed.usage import Usage
from gpuferry.plan.options import Options
from gpuferry.plan.spec import Spec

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


def shape_of(spec: Spec, usage: Usage) -> Topology:
    options = spec.options
    has_roles = options.ps or options.evaluator
    launcher = options.launcher or usage.launcher or (TF if has_roles else NO_LAUNCHER)
    nodes, most_nodes = options.nodes or (1, 1)
    _check_options(spec, launcher)
    _check_gpus(options)
    if launcher == TF:
        _check_strategy(options, usage)
    if usage.calls_srun:
        raise UsageError(
            f"{spec.program.words[0]} starts its own tasks with srun, and would on every node",
            f"--sbatch=--nodes={nodes} in place of ferry's options for several nodes",
        )
    is_several = most_nodes * (options.workers_per_node or 1) > 1 or options.shards
    if launcher == TORCHRUN and usage.calls_torchrun and usage.own_rendezvous and is_several:
        raise UsageError(
            f"torchrun's {usage.own_rendezvous} would keep its workers from finding each other",
            f"leave it out of {spec.program.words[0]}; ferry tells torchrun of the cluster",
        )
    has_strategy = launcher == TF and (usage.mirrors or usage.coordinates)
    return Topology(
        launcher=launcher,
        starter=() if usage.calls_torchrun else _STARTERS.get(launcher, ()),
        nodes=nodes,
        most_nodes=most_nodes,
        workers_per_node=options.workers_per_node or 1,
        servers=options.ps,
        server_nodes=options.ps_nodes,
        has_evaluator=options.evaluator,
        shards=options.shards and _on_the_host(options.shards, spec),
        may_profile=options.profile,
        runs_servers=bool(launcher == TF and options.ps and usage.coordinates and not usage.serves),
        keras=usage.keras if has_strategy else None,
        keras_fits=usage.fits,
    )


def warnings_about(shape: Topology, usage: Usage, options: Options) -> list[str]:
    if shape.most_nodes * shape.workers_per_node == 1 or options.launcher == NO_LAUNCHER:
        return []
    if shape.launcher == NO_LAUNCHER:
        return [
            "the script imports no framework and uses no strategy, so each worker runs it alone; "
            "--launcher names one, and --launcher none says that this is meant"
        ]
    if shape.launcher not in usage.strategies:
        return [
            f"the script seems to use no strategy, such as {_STRATEGY_NAMES[shape.launcher]}, "
            "so each worker would train a model of its own"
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


def _check_gpus(options: Options) -> None:
    workers = options.workers_per_node or 1
    gpus = options.gpus[1] if options.gpus else len(options.gpu_ids or ())
    if 0 < gpus < workers and not options.share:
        raise UsageError(
            f"{workers} workers on a node cannot have {count_of(gpus, 'GPU')} to themselves",
            f"--gpus {workers}, or --share with the --gpu-memory that each takes",
        )
    if gpus and max(gpus, workers) % min(gpus, workers):
        raise UsageError(f"{gpus} GPUs cannot be dealt evenly to {workers} workers")


def _check_strategy(options: Options, usage: Usage) -> None:
    if options.ps and usage.mirrors and not usage.coordinates:
        raise FerryError("the script mirrors its variables, and has no use for servers", "no --ps")
    if usage.coordinates and not (usage.mirrors or options.ps):
        raise FerryError("the script's ParameterServerStrategy needs a server", "--ps 1")
    if options.shards and options.ps and usage.coordinates:
        raise FerryError(
            "under ParameterServerStrategy the chief names the files, and cannot give each its own",
            "--shards with mirrored workers, or --ps with data that every node can read",
        )
    if options.evaluator and (usage.mirrors or usage.coordinates) and not usage.evaluates:
        raise FerryError(
            "the script has no part for an evaluator, which would train as well",
            'a branch for the task type "evaluator", or no --evaluator',
        )


def _on_the_host(pattern: str, spec: Spec) -> str:
    """One that begins in a `--link` is looked for where that leads."""
    if Cache.named_by(pattern):
        return pattern
    inside = re.sub(r"^(\./|/)+", "", f"{spec.folder}/{pattern}")
    for path, host_path in spec.options.link.items():
        if not pattern.startswith(("/", "~")) and is_under(inside, [path]):
            return host_path.rstrip("/") + inside.removeprefix(path)
    return pattern
