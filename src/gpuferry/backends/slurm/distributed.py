"""The directives for a distributed job, which asks Slurm for one task of ferry's on each node."""

from gpuferry.backends.slurm import directives
from gpuferry.backends.slurm.directives import Directives
from gpuferry.core.model.slurm import expand_hostlist
from gpuferry.core.model.topology import Topology
from gpuferry.core.system.errors import UsageError
from gpuferry.plan.spec import Spec

_OF_EVERY_PART = (
    *("partition", "account", "qos", "time", "reservation", "requeue", "no-requeue"),
    *("job-name", "chdir", "output", "error", "open-mode", "clusters"),
)
_OF_THE_WHOLE_ONLY = ("signal", "requeue", "error", "hold", "nodelist", "mail-type", "dependency")


def with_nodes(topology: Topology, spec: Spec, job_id: str, asked: Directives) -> Topology:
    """Return the topology with its nodes named. A batch script may give their number."""
    if "array" in asked:
        raise UsageError("a job array cannot be a distributed job")
    if not spec.options.nodes:
        count = asked.get("nodes") or str(len(expand_hostlist(asked.get("nodelist") or "")) or 1)
        if not count.isdigit():
            raise UsageError(f"ferry has to know the number of nodes, not {count}", "--nodes N")
        if topology.shards and not asked.keys() & {"nodes", "nodelist"}:
            raise UsageError(
                "only a job can see what a cluster's nodes hold",
                "--sbatch=--nodelist=NODES for those with the partitions, or --nodes N",
            )
        topology = topology._replace(nodes=int(count), most_nodes=int(count))
    return topology.with_unplaced_nodes(job_id)


def for_workers(topology: Topology, asked: Directives) -> Directives:
    kept = {name: value for name, value in asked.items() if name != "ntasks"}
    if "gpus" in kept:  # which would be for all nodes together
        kept["gpus-per-node"] = kept.pop("gpus")
    return {**kept, "nodes": str(topology.nodes), "ntasks-per-node": "1"}


def for_servers(spec: Spec, final: Directives) -> list[str]:
    """Return a second component, so that servers' nodes come with the workers' and have no GPU."""
    if not (spec.shape and spec.shape.server_nodes):
        return []
    own: Directives = {name: value for name, value in final.items() if name in _OF_EVERY_PART}
    own.update({"nodes": str(spec.shape.server_nodes), "ntasks-per-node": "1"})
    if spec.options.cpus:
        own["cpus-per-task"] = str(spec.options.cpus)
    if memory := spec.options.ps_memory or spec.options.memory:
        own["mem"] = f"{memory}M"
    return ["hetjob", *directives.as_words(own)]


def for_the_command_line(spec: Spec, options: Directives) -> Directives:
    """Keep the options that suit every component, since sbatch applies them to all."""
    if spec.shape and spec.shape.server_nodes:
        return {name: value for name, value in options.items() if name in _OF_EVERY_PART}
    return options


def for_extra_node(spec: Spec, final: Directives) -> list[str]:
    """Return the options for a job that adds one node to an elastic job."""
    if not (spec.shape and spec.shape.is_elastic):
        return []
    own = {name: value for name, value in final.items() if name not in _OF_THE_WHOLE_ONLY}
    log = (final["output"] or "").replace("slurm.log", "annex.log")
    return directives.as_words(
        {**own, "nodes": "1", "chdir": "/", "output": log, "no-requeue": None}
    )
