"""Turns a spec into a request to Slurm: the batch script, and the nodes that it may land on."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from itertools import groupby

from gpuferry.backends.slurm import admission, directives, fitting, node_kinds
from gpuferry.backends.slurm.admission import Ask
from gpuferry.backends.slurm.directives import Directives
from gpuferry.backends.slurm.fitting import NodeRequest
from gpuferry.backends.slurm.node_kinds import Destination
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import GpuRequest
from gpuferry.core.model.plan import REQUEUEING_S, Batch, Sweep
from gpuferry.core.model.slurm import ANY_GPU, Cluster, Nodes, seconds_in
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.plan.options import Options
from gpuferry.plan.planner import Placement
from gpuferry.plan.spec import Spec

_Wanted = tuple[str | None, int]  # a model of GPU, and how many each node is to have

_WARNING_S = 120
_LONGEST_WARNING_S = 65535  # sbatch's limit
_LINUX_SIGNALS = {  # this machine may number them differently
    "HUP": 1,
    "INT": 2,
    "QUIT": 3,
    "ABRT": 6,
    "KILL": 9,
    "USR1": 10,
    "USR2": 12,
    "ALRM": 14,
    "TERM": 15,
    "CONT": 18,
    "STOP": 19,
    "TSTP": 20,
    "URG": 23,
    "XCPU": 24,
}
_OF_NO_USE = ("wait", "parsable", "quiet", "verbose", "open-mode")
_NOT_HONOURED = {
    "wrap": "the job is what you gave ferry to run",
    "chdir": "the job starts in its copy of the project",
    "input": "the job reads ferry's input",
}
_ARRAY_TASK = "SLURM_ARRAY_TASK_ID"  # the only parameter of a sweep that is made from --array


def place(spec: Spec, job_id: str, facts: HostFacts, ask: Ask) -> Placement:
    cluster, options = Cluster.from_json(facts.cluster or {}), spec.options
    script = directives.read(spec.program.directives, f"{spec.program.path}: #SBATCH")
    extra = directives.read(map(_with_hyphens, options.sbatch), "--sbatch")
    ours = directives.override(_from_options(options), extra)
    asked = directives.override(script, ours)
    if "test-only" in asked:
        raise UsageError("--test-only would not keep ferry from running the job", "--dry-run")
    among = fitting.named_partitions(cluster, asked)
    notes: list[str] = []
    wanted, has_resource = None, _has_gpu_resource(spec, asked, cluster, among)
    if not directives.asks_for_gpus(extra):
        wanted = _wanted_gpus(spec, among, notes, has_resource=has_resource)
        asked = _with_gpus(asked, wanted, cluster, among, has_resource=has_resource)
    # Where Slurm allocates no GPUs, a job uses its nodes' GPUs unless it asks for none.
    uses_own = not (has_resource or directives.asks_for_gpus(asked) or (wanted and not wanted[1]))
    topology = spec.shape and directives.topology_with_nodes(spec.shape, spec, job_id, asked)
    if topology:
        asked = directives.for_workers(topology, asked)
    elif not asked.keys() & {"nodes", "ntasks"} and not directives.asks_for_gpus(script):
        asked["nodes"] = "1"
    needs = NodeRequest.of(asked)
    nodes, partition = admission.choose_nodes(cluster, needs, among, ask) if among else (None, None)
    if partition:
        asked["partition"] = partition
        notes.append(f"only partition {partition} has room for the job")
    on_gpu = bool(needs.gpus or uses_own)
    destination = Destination.of(needs, nodes or (), cluster, on_gpu=on_gpu)
    gpus = GpuRequest(needs.gpus, needs.gpu_type or (wanted and wanted[0]) or None)
    if uses_own and (own := _gpus_of_whole_nodes(spec, wanted, destination)) is not None:
        gpus, on_gpu = own, own.number > 0
        notes += [] if on_gpu else ["the nodes there have no GPU, so the job runs on the CPU"]
    probes = _probes(spec, destination, asked, wanted) if on_gpu else {}
    is_sized_later = probes or not (options.gpu_memory and gpus.number)
    if not is_sized_later and (smallest := destination.type_with_memory(options.gpu_memory or 0)):
        narrowed = options._replace(gpus=(smallest, gpus.number), gpu_memory=None)
        return place(spec._replace(options=narrowed), job_id, facts, ask)
    known = destination.placement(spec.target, facts, on_gpu=on_gpu)
    sweep = _as_sweep(spec.sweep, asked.get("array"), cluster)
    spec = spec._replace(sweep=sweep, shape=topology)
    batch = _batch(spec, job_id, cluster, asked, script)._replace(
        places=[(kind.key, kind.partition, kind.nodes) for kind in destination.kinds],
        gpu_option=None if directives.asks_for_gpus(extra | script) else cluster.gpu_option,
        builds_on_node=node_kinds.is_unlike(known.facts, facts, has_image=bool(options.image)),
        picks_gpus=uses_own and bool(wanted or topology),
        keeps_all_gpus=uses_own and not (wanted or topology),
    )
    warnings = [
        f"--{name} is passed over: {why}" for name, why in _NOT_HONOURED.items() if name in asked
    ]
    if spec.program.has_late_directives:
        warnings.append("as with sbatch, #SBATCH lines after the first command count for nothing")
    if beaten := {name: value for name, value in script.items() if asked.get(name, "") != value}:
        notes.append(f"your options win over the script's {' '.join(directives.as_words(beaten))}")
    return known._replace(
        gpus=gpus,
        batch=batch,
        sweep=sweep,
        shape=topology,
        probes=probes,
        is_vague=bool(options.gpu_memory),
        notes=notes,
        warnings=warnings,
        time_limit_s=_own_time_limit(options, extra),
    )


def _gpus_of_whole_nodes(
    spec: Spec, wanted: _Wanted | None, destination: Destination
) -> GpuRequest | None:
    """Return the GPUs to plan for where Slurm allocates none, or None until a probe has run."""
    if wanted:
        return GpuRequest(wanted[1], wanted[0])
    if destination.seen:
        return GpuRequest(spec.usual_gpus if any(each.gpus for each in destination.seen) else 0)
    return GpuRequest(spec.usual_gpus) if spec.target.driver else None


def _probes(
    spec: Spec, destination: Destination, asked: Directives, wanted: _Wanted | None
) -> dict[str, Options]:
    """Return the probe jobs for unseen nodes: one, or with --gpu-memory one for each GPU type."""
    if spec.target.driver and not spec.options.gpu_memory:
        return {}
    return {
        each.label: node_kinds.probe(asked, wanted and (each.elsewhere.gpu_type or None, wanted[1]))
        for each in (
            destination.by_gpu_type() if wanted and spec.options.gpu_memory else [destination]
        )
        if each.needs_probe
    }


def _own_time_limit(options: Options, extra: Directives) -> float | None:
    """Return a limit for ferry to enforce, if it is not in whole minutes.

    Otherwise Slurm's clock is better, since it knows of suspensions and extensions.
    """
    return options.time if options.time and options.time % 60 and "time" not in extra else None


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
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    days, hours = divmod(hours, 24)
    return (f"{days}-" if days else "") + f"{hours:02}:{minutes:02}:00"


def _has_gpu_resource(
    spec: Spec, asked: Directives, cluster: Cluster, among: Sequence[Nodes] | None
) -> bool:
    """Say whether this site allocates GPUs as a resource that a job has to request."""
    if spec.target.whole_nodes:
        return False
    if among is None:
        return cluster.has_gpu_resource or asked.get("clusters", cluster.name) != cluster.name
    return any(nodes.gpus for nodes in cluster.nodes)


def _wanted_gpus(
    spec: Spec, among: Sequence[Nodes] | None, notes: list[str], *, has_resource: bool
) -> _Wanted | None:
    """Return the GPUs that ferry should request, or None to leave the directives as they are."""
    options = spec.options
    if not has_resource:
        wanted = options.gpus or ((None, spec.usual_gpus) if options.gpu_memory else None)
        if wanted and wanted[1] and not spec.target.whole_nodes:
            raise FerryError(
                "Slurm hands out no GPUs on this cluster",
                "`whole-nodes = true` for this target in config.toml, if a job there gets whole "
                "nodes with their GPUs; or --gpus 0",
            )
        return wanted
    if options.gpus or spec.program.directives or spec.program.has_late_directives:
        return options.gpus  # a batch script's own directives decide, so add no default
    if among is None or any(nodes.gpus for nodes in among):
        return None, spec.usual_gpus
    notes.append("Slurm has no GPU there, so the job runs on the CPU")
    return None


def _with_gpus(
    asked: Directives,
    wanted: _Wanted | None,
    cluster: Cluster,
    among: Sequence[Nodes] | None,
    *,
    has_resource: bool,
) -> Directives:
    """Add the GPUs to the directives, with a constraint where features name the model."""
    if wanted is None:
        return asked
    model, number = wanted
    asked = directives.without_gpus(asked)
    if not number:
        return asked
    gpus: Directives = {}
    if has_resource:
        gpu_type, feature = (model or ANY_GPU).lower(), ""
        if model and among is not None:
            gpu_type, feature = fitting.spell_model(model, cluster, among)
        count = f"{gpu_type}:{number}".lstrip(":")
        gpus[cluster.gpu_option] = f"gpu:{count}" if cluster.gpu_option == "gres" else count
    else:
        feature = fitting.constraint_for(model, among or ()) if model else ""
        if not asked.keys() & {"exclusive", "oversubscribe"}:
            gpus["exclusive"] = None  # on a shared node, the job could take another job's GPUs
    if terms := list(filter(None, (asked.get("constraint"), feature))):
        enclosed = [f"({term})" if "|" in term and term[0] != "[" else term for term in terms]
        gpus["constraint"] = "&".join(enclosed if terms[1:] else terms)
    return directives.override(asked, gpus)


def _batch(
    spec: Spec, job_id: str, cluster: Cluster, asked: Directives, script: Directives
) -> Batch:
    folder, retries = f"{cluster.root}/jobs/{job_id}/0", spec.options.retries
    may_be_requeued, log = "requeue" in asked, "slurm_%a.log" if spec.sweep else "slurm.log"
    ours: Directives = {
        "job-name": asked.get("job-name") or os.path.basename(spec.program.words[0]),
        "chdir": folder,
        **dict.fromkeys(("output", "error"), f"{folder.replace('%', '%%')}/{log}"),
        # By default, Slurm requeues a job without being asked, and truncates its log.
        "open-mode": "append",
        "requeue" if retries or may_be_requeued else "no-requeue": None,
    }
    if spec.sweep:
        ours["array"] = _array_option(spec.sweep)
    limit_s = seconds_in(asked.get("time") or "") or math.inf
    warning_s = 0 if "signal" in asked else _warning_s(spec.options, limit_s)
    if warning_s:
        ours["signal"] = f"B:URG@{warning_s}"
    script_signal = None
    if asked_for := re.fullmatch(
        r"(R?BR?:)(?:SIG)?(\w+)(@\d+)?", (asked.get("signal") or "").upper()
    ):
        # A requested TERM would look like a cancel. So Slurm sends URG, and the supervisor passes
        # the requested signal to the script.
        script_signal = _signal_number(asked_for[2])
        ours["signal"] = f"{asked_for[1]}URG{asked_for[3] or ''}"
    kept = {k: v for k, v in asked.items() if k not in (*_OF_NO_USE, *_NOT_HONOURED)}
    final = directives.override(kept, ours)
    output, error = asked.get("output"), asked.get("error")
    copies = {"stdout": output, "stderr": error or output}
    lines = [*directives.as_words(final), *directives.for_servers(spec, final)]
    repeated = {name: value for name, value in final.items() if script.get(name, "") != value}
    return Batch(
        script=_script(lines, job_id, cluster),
        annex=directives.for_extra_node(spec, final),
        options=directives.as_words(directives.for_the_command_line(spec, repeated)),
        site=cluster.name,
        cluster=asked.get("clusters"),
        warning_s=warning_s,
        log_copies={stream: path for stream, path in copies.items() if path},
        tasks=_array_tasks(spec.sweep) if spec.sweep else (),
        script_signal=script_signal,
        appends_to_logs=asked.get("open-mode") == "append",
        is_held="hold" in asked,
        may_be_requeued=may_be_requeued,
    )


def _warning_s(options: Options, limit_s: float) -> int:
    """Return how long before its time limit the job gets TERM, so that it has time to save.

    With 0, TERM comes at the limit, and KILL after the site's KillWait.
    """
    for_retry = min(_WARNING_S, limit_s / 4) if options.retries else 0
    for_grace = min(options.grace + REQUEUEING_S, limit_s / 2) if options.grace else 0
    return int(min(max(for_retry, for_grace), _LONGEST_WARNING_S))


def _signal_number(name: str) -> int:
    if number := int(name) if name.isdigit() else _LINUX_SIGNALS.get(name):
        return number
    raise UsageError(f"--signal: {name} is not a signal", ", ".join(_LINUX_SIGNALS))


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


def _as_sweep(sweep: Sweep | None, array: str | None, cluster: Cluster) -> Sweep | None:
    """Return the given sweep, or else a sweep built from the `--array` directive, if any."""
    if array and sweep and list(sweep.names) != [_ARRAY_TASK]:
        raise UsageError("a sweep is a job array already", "leave out --array")
    sweep = sweep or (_from_array(array) if array else None)
    if sweep and (last := max(_array_tasks(sweep))) >= cluster.largest_array:
        raise FerryError(
            f"cluster {cluster.name} numbers the tasks of a job array only up to "
            f"{max(cluster.largest_array - 1, 0)}, and this one would go to {last}",
            "several smaller sweeps",
        )
    return sweep


def _array_tasks(sweep: Sweep) -> list[int]:
    if list(sweep.names) == [_ARRAY_TASK]:
        return [int(task) for [task] in sweep.rows]
    return list(range(1, len(sweep.rows) + 1))


def _array_option(sweep: Sweep) -> str:
    runs = groupby(enumerate(_array_tasks(sweep)), lambda pair: pair[1] - pair[0])
    ranges = ([task for _, task in run] for _, run in runs)
    tasks = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in ranges)
    return tasks + (f"%{sweep.max_parallel}" if sweep.max_parallel else "")


def _from_array(array: str) -> Sweep:
    ranges, _, limit = array.partition("%")
    parts = [
        re.fullmatch(r"(\d{1,7})(?:-(\d{1,7})(?::([1-9]\d*))?)?", p)
        for p in ranges.strip("[]").split(",")
    ]
    tasks = {
        task
        for part in filter(None, parts)
        for task in range(int(part[1]), int(part[2] or part[1]) + 1, int(part[3] or 1))
    }
    if not (all(parts) and tasks and re.fullmatch(r"\d*", limit)):
        raise UsageError(f"--array={array} is not a list of tasks", "0-9, 1,3,5 or 0-15:4%2")
    return Sweep([_ARRAY_TASK], [[str(task)] for task in sorted(tasks)], int(limit or 0) or None)
