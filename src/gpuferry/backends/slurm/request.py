"""A spec as a request to Slurm: the batch script, and the machines that it may land on."""

import math
import os
import shlex
from collections.abc import Sequence

from gpuferry.agent.errors import UsageError
from gpuferry.agent.facts import HostFacts
from gpuferry.agent.gpus.model import GpuRequest
from gpuferry.agent.plan import Batch
from gpuferry.agent.slurm.model import ANY_GPU, Cluster, Nodes, seconds_in
from gpuferry.backends.slurm import directives, fitting, knowledge
from gpuferry.backends.slurm.directives import Directives
from gpuferry.backends.slurm.fitting import Demand
from gpuferry.plan.options import Options
from gpuferry.plan.planner import Placement
from gpuferry.plan.spec import Spec

_WARNING_S = 120
_OF_NO_USE = ("wait", "test-only", "wrap", "parsable", "quiet", "verbose", "open-mode")
_NOT_HONOURED = {
    "chdir": "the job starts in its copy of the project",
    "input": "the job reads ferry's input",
}


def place(spec: Spec, job_id: str, facts: HostFacts) -> Placement:
    assert facts.cluster
    cluster, options = Cluster.from_json(facts.cluster), spec.options
    script = directives.read(spec.program.directives, f"{spec.program.path}: #SBATCH")
    extra = directives.read(map(_with_hyphens, options.sbatch), "--sbatch")
    ours = directives.override(_from_options(options), extra)
    asked = directives.override(script, ours)
    among = fitting.named_partitions(cluster, asked)
    notes: list[str] = []
    feature = ""
    if not directives.asks_for_gpus(extra):
        wish = options.gpus or _default_gpus(spec, among, notes)
        asked, feature = _with_gpus(asked, wish, cluster, among)
    if not asked.keys() & {"nodes", "ntasks"} and not directives.asks_for_gpus(script):
        asked["nodes"] = "1"
    demand = Demand.of(asked)
    nodes = None if among is None else fitting.choose_partition(cluster, demand, among)
    if nodes and "partition" not in asked and not nodes[0].is_default:
        asked["partition"] = nodes[0].partition
        notes.append(f"only partition {nodes[0].partition} has room for the job")
    spots = fitting.spots(demand, nodes, feature)
    known = knowledge.about(spots, asked, spec, cluster, facts)
    batch = _batch(spec, job_id, cluster, asked, script)._replace(
        places=[(spot.key(asked), spot.partition, spot.nodes) for spot in spots],
        gpu_option=None if directives.asks_for_gpus(extra | script) else cluster.gpu_option,
        builds_on_node=knowledge.is_unlike(known.facts, facts),
    )
    warnings = [
        f"--{name} is passed over: {why}" for name, why in _NOT_HONOURED.items() if name in asked
    ]
    notes += [
        f"--{name}={asked[name]} takes the place of the script's {value}"
        for name, value in script.items()
        if value and asked.get(name, value) != value
    ]
    gpus = GpuRequest(demand.gpus, demand.gpu_type or feature or None)
    return known._replace(gpus=gpus, batch=batch, notes=notes, warnings=warnings)


def _with_hyphens(option: str) -> str:
    return option if option.lstrip().startswith("-") else f"--{option.lstrip()}"


def _from_options(options: Options) -> Directives:
    values = {
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
        "cpus-per-task": options.cpus,
        "mem": options.memory and f"{options.memory}M",
        "time": options.time and _as_time_limit(options.time),
        "job-name": options.name,
    }
    return {name: str(value) for name, value in values.items() if value}


def _as_time_limit(seconds: float) -> str:
    """Slurm counts whole minutes. The supervisor keeps to the second."""
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    days, hours = divmod(hours, 24)
    return f"{days}-" * bool(days) + f"{hours:02}:{minutes:02}:00"


def _default_gpus(
    spec: Spec, among: Sequence[Nodes] | None, notes: list[str]
) -> tuple[str | None, int] | None:
    if spec.program.directives:  # a batch script says what it wants
        return None
    if among is None or any(nodes.gpus for nodes in among):
        return None, 1
    notes.append("Slurm has no GPU there, so the job runs on the CPU")
    return None


def _with_gpus(
    asked: Directives,
    wish: Sequence[str | int | None] | None,
    cluster: Cluster,
    among: Sequence[Nodes] | None,
) -> tuple[Directives, str]:
    """Also gives the feature that stands for the model, where the site's GPUs have no types."""
    if wish is None:
        return asked, ""
    model, number = wish
    if not number:
        return directives.without_gpus(asked), ""
    gpu_type, feature = str(model or ANY_GPU).lower(), ""
    if model and among is not None:
        gpu_type, feature = fitting.spell_model(str(model), cluster, among)
    count = f"{gpu_type}:{number}".lstrip(":")
    gpus: Directives = {"gres": f"gpu:{count}"} if cluster.gpu_option == "gres" else {"gpus": count}
    if feature:
        other = asked.get("constraint")
        gpus["constraint"] = f"({other})&{feature}" if other else feature
    return directives.override(asked, gpus), feature


def _batch(
    spec: Spec, job_id: str, cluster: Cluster, asked: Directives, script: Directives
) -> Batch:
    if "array" in asked:
        raise UsageError("ferry cannot run a job array", "one job for each of its tasks")
    folder, retries = f"{cluster.root}/jobs/{job_id}/0", spec.options.retries
    may_be_requeued = "requeue" in asked
    ours: Directives = {
        "job-name": asked.get("job-name") or os.path.basename(spec.program.words[0]),
        "chdir": folder,
        **dict.fromkeys(("output", "error"), f"{folder.replace('%', '%%')}/slurm.log"),
        # By Slurm's defaults a job starts again unasked, and its log with it.
        "open-mode": "append",
        "requeue" if retries or may_be_requeued else "no-requeue": None,
    }
    limit_s = seconds_in(asked.get("time") or "") or math.inf
    warning_s = int(min(_WARNING_S, limit_s / 4)) if retries and "signal" not in asked else 0
    if warning_s:
        ours["signal"] = f"B:URG@{warning_s}"
    kept = {k: v for k, v in asked.items() if k not in (*_OF_NO_USE, *_NOT_HONOURED)}
    final = directives.override(kept, ours)
    output, error = asked.get("output"), asked.get("error")
    copies = {"stdout": output, "stderr": error or output}
    return Batch(
        script=_script(directives.as_words(final), job_id, cluster),
        options=directives.as_words({k: v for k, v in final.items() if script.get(k, "") != v}),
        site=cluster.name,
        cluster=asked.get("clusters"),
        warning_s=warning_s,
        log_copies={stream: path for stream, path in copies.items() if path},
        is_held="hold" in asked,
        may_be_requeued=may_be_requeued,
    )


def _script(options: Sequence[str], job_id: str, cluster: Cluster) -> str:
    python, *agent = cluster.agent
    return "\n".join(
        [
            "#!/bin/sh",
            *map(directives.as_line, options),
            f"python={shlex.quote(python)}",
            '[ -x "$python" ] || python=python3',
            f'exec "$python" {shlex.join([*agent, "allocation", cluster.root, job_id])} "$@"',
            "",
        ]
    )
