"""Prints what `--dry-run` shows."""

import json
import shlex
from collections.abc import Sequence

from gpuferry.cli.output import print_json, print_table, reporter
from gpuferry.core.model.gpu import GpuRequest
from gpuferry.core.model.topology import Topology
from gpuferry.core.system.quantities import count_of, format_duration, format_size
from gpuferry.jobs.submit.submission import Preview

_MOST_LISTED = 60


def show_preview(preview: Preview, *, as_json: bool) -> None:
    spec, needs = preview.job_request.spec, preview.job_request.needs
    options, planned = spec.options, preview.planned
    if planned:
        sweep, topology, stack = planned.plan.sweep, planned.plan.shape, planned.plan.stack
        for warning in planned.warnings:
            reporter.warn(warning)
        for note in planned.notes:
            reporter.say(note)
    else:
        sweep, topology, stack = spec.sweep, spec.shape, None
    if stack:
        python, packages = stack.interpreter or stack.python, list(stack.requirements)
    else:
        python, packages = options.python or needs.python, [*needs.requirements, *options.with_]
    image = planned.plan.container if planned else None
    source = "--with" if image else needs.source
    packages += image.packages if image else ()
    packages += needs.conda_packages.packages if needs.conda_packages else ()
    is_resumed = planned and planned.plan.is_resumed
    command = [*spec.program.as_typed, *(options.resume_arg if is_resumed else ())]
    if as_json:
        print_json(
            {
                "target": spec.target.name,
                "command": command,
                "project": str(spec.project),
                "gpus": planned.plan.gpus.number if planned else None,
                "launcher": topology and topology.launcher,
                "image": image.name if image else options.image,
                "python": python,
                "packages": packages,
                "trials": sweep and [dict(zip(sweep.names, r, strict=True)) for r in sweep.rows],
                "batch_script": planned and planned.plan.batch and planned.plan.batch.script,
                "files": sorted(preview.files),
                "left_out": dict(sorted(preview.left_out.items())),
                "request": preview.request,
            }
        )
        return
    sent = [
        f"{label}: {count_of(n, 'file')}, {format_size(size)}"
        for label, (n, size) in preview.sizes.items()
    ]
    rows = {
        "target": spec.target.name,
        "command": shlex.join(command),
        "project": f"{spec.project}" + (f", starting in {spec.folder}" if spec.folder else ""),
        "files": "; ".join(sent),
        "gpus": _gpus(planned.plan.gpus) if planned else "not known without the host",
        "tasks": _tasks(topology) if topology else "",
        "image": image.name if image else options.image,
        "python": python or "the host's",
        "packages": f"{' '.join(packages)} (from {source})" if packages else "none",
        "secrets": " ".join([*options.secret, *options.env_file]),
        "time": format_duration(options.time) if options.time else "",
    }
    print_table([(name, text) for name, text in rows.items() if text])
    _print_paths("sent", _summarised(preview.files))
    _print_paths("not sent", sorted(preview.left_out.items()))
    if sweep:
        print(f"\n{count_of(len(sweep.rows), 'trial')}:")
        print_table([sweep.names, *sweep.rows])
    if preview.shown:
        print(f"\n{preview.shown}", end="")
    if options.verbose and preview.request:
        print(f"\nrequest: {json.dumps(preview.request)}")


def _summarised(sizes: dict[str, int]) -> list[tuple[str, str]]:
    """Return a row for each file. Without -v, a large project gets one for each top folder."""
    is_large = len(sizes) > _MOST_LISTED and not reporter.verbose
    groups: dict[str, list[int]] = {}
    for path, size in sorted(sizes.items()):
        groups.setdefault("".join(path.partition("/")[:2]) if is_large else path, []).append(size)
    return [
        (
            f"{name} ({count_of(len(group), 'file')})" if name[-1] == "/" else name,
            format_size(sum(group)),
        )
        for name, group in groups.items()
    ]


def _print_paths(title: str, rows: Sequence[tuple[str, str]]) -> None:
    if not rows:
        return
    listed = rows if reporter.verbose else rows[:_MOST_LISTED]
    print(f"{title}:")
    print_table([(f"  {path}", remark) for path, remark in listed])
    if rest := len(rows) - len(listed):
        print(f"  and {rest:,} more; -v lists all")


def _tasks(topology: Topology) -> str:
    most = f" to {topology.most_nodes}" if topology.is_elastic else ""
    nodes = count_of(topology.nodes, "node") + most
    parts = [f"{count_of(topology.workers_per_node, 'worker')} on each of {nodes}"]
    if topology.servers:
        parts.append(f"a chief and {count_of(topology.servers, 'server')}")
    if topology.has_evaluator:
        parts.append("an evaluator")
    return f"{', '.join(parts)}; launcher {topology.launcher}"


def _gpus(request: GpuRequest) -> str:
    if not request.number:
        return "none: the CPU"
    model = f" {request.model}" if request.model else ""
    if request.memory_mib:
        how = "sharing" if request.shares else "of at least"
        model += f", {how} {request.memory_mib / 1024:.3g}G"
    return f"{request.number}{model}" + (f" among {list(request.ids)}" if request.ids else "")
