"""Formats jobs and GPUs for the commands, their `--json`, and the web page."""

import shlex
import time
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from gpuferry.core.model.report import JobReport, TaskReport, TrialReport
from gpuferry.core.model.state import State, label_of
from gpuferry.core.system.quantities import format_duration
from gpuferry.core.system.records import Json
from gpuferry.jobs.index import KnownJob, whole_id

# The keys of `--json`. Users' scripts depend on them: add, but never rename or remove.
_KEYS = (
    *("id", "name", "state", "exit_code", "target", "hosts", "gpus", "command"),
    *("submitted", "started", "ended", "attempt", "reason", "stale", "folder"),
    *("python", "packages", "conda_packages", "modules", "slurm_job", "expected_start"),
    *("interpreter", "project", "notification"),
    *("place", "trials", "parameters", "usage", "commit", "dirty", "stalled_since", "stalled_task"),
)
_LISTS = ("cut_short", "wrote_elsewhere", "after", "kept_attempts")
_TRIAL_KEYS = ("id", "state", "exit_code", "reason", "parameters", "metrics")
_TASK_KEYS = ("role", "index", "host", "state", "exit_code", "gpus")
_TIMES = ("submitted", "started", "ended", "expected_start", "stalled_since")
_BLOCKS = "▁▂▃▄▅▆▇█"
_LONG_ENOUGH_S = 60  # a job that has run for less may still be starting up
_LOW_LOAD_PERCENT = 40
_SMALL_SHARE = 0.25


def as_json(job: KnownJob) -> Json:
    report = job.report._asdict() if job.report else {}
    view = {key: report.get(key) for key in _KEYS}
    tasks = report.get("tasks")
    view["tasks"] = tasks and [{key: getattr(task, key) for key in _TASK_KEYS} for task in tasks]
    view["log_gap"] = report.get("log_gap", False)
    view.update({key: report.get(key, []) for key in _LISTS})
    view["cleaned"] = job.is_cleaned
    view["waste"] = waste(job.report) if job.report else []
    return {**view, **{key: iso_time(view[key]) for key in _TIMES}}


def trial_as_json(trial: TrialReport) -> Json:
    view = {key: getattr(trial, key) for key in _TRIAL_KEYS}
    view.update(id=whole_id(trial.id), stopped_early=trial.label == "stopped")
    return {**view, "started": iso_time(trial.started), "ended": iso_time(trial.ended)}


def task_row(task: TaskReport) -> list[str]:
    gpus = ",".join(map(gpu, task.gpus)) or "-"
    return [f"{task.role}:{task.index}", task.host, state(task), gpus]


def gpu(taken: Json) -> str:
    return f"{taken['host']}:{taken['index']}" if "host" in taken else str(taken["index"])


def gpu_memory(gpu: Json) -> str:
    used, total = (
        "?" if gpu[key] is None else f"{gpu[key] / 1024:.1f}"
        for key in ("memory_used_mib", "memory_total_mib")
    )
    return f"{used}/{total} GiB"


def occupants(gpu: Json) -> str:
    holder = [f"reserved by {gpu['reserved_by']}"] if gpu["reserved_by"] else []
    return str(gpu["fault"] or ", ".join([*gpu["users"], *holder]))


def by_model(gpus: Sequence[Json]) -> list[Json]:
    """Count a cluster's GPUs, which are too many to list, by partition, model and state."""
    groups: dict[tuple[str, str], list[str]] = {}
    for gpu in gpus:
        for partition in gpu.get("partitions") or [""]:
            groups.setdefault((partition, gpu["name"]), []).append(gpu["state"])
    return [
        {"partition": partition, "name": name, "total": len(states)}
        | {state: states.count(state) for state in ("free", "broken")}
        for (partition, name), states in sorted(groups.items())
    ]


def wanted(waiting: Json) -> str:
    """Format the GPUs that an entry in a host's queue asks for."""
    return str(waiting["gpus"]) + (f" x {waiting['trials']}" if waiting["trials"] > 1 else "")


def iso_time(moment: float | None) -> str | None:
    if not moment:
        return None
    return datetime.fromtimestamp(moment, timezone.utc).isoformat(timespec="milliseconds")


def tally(report: JobReport) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in (report.trials or {}).items())


def state(report: JobReport | TrialReport | TaskReport) -> str:
    text = label_of(report.state, None if isinstance(report, TaskReport) else report.reason)
    if report.state == State.FAILED and report.exit_code:
        text += f" ({report.exit_code})"
    if isinstance(report, JobReport):
        if report.state == State.QUEUED and report.place:
            text += f" (#{report.place})"
        if report.stall:
            text = "stalled"
        if report.stale:
            text += " (stale)"
    return text


def stall(report: JobReport) -> str | None:
    return report.stall.describe(time.time()) if report.stall else None


def tone(report: JobReport) -> str:
    """Return the word by which a job's state is coloured."""
    return "stalled" if report.stall else report.state


def local_time(moment: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) if moment else "-"


def parameters(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def command(report: JobReport) -> str:
    return shlex.join(report.command).replace("\n", "\\n")


class Figure(NamedTuple):
    """One kind of resource sample, and how it is shown."""

    key: str
    title: str
    unit: str
    scale: float = 1  # from what is stored to that unit
    least_top: float = 0  # the chart's axis reaches at least this value

    def text(self, value: float) -> str:
        return f"{value:.0f}%" if self.unit == "%" else f"{value * self.scale:.2f} {self.unit}"


FIGURES = (
    Figure("gpu_percent", "GPU load", "%", least_top=100),
    Figure("gpu_memory_mib", "GPU memory", "GiB", 1 / 1024),
    Figure("cpu_percent", "CPU", "%", least_top=100),
    Figure("ram_mib", "RAM", "GiB", 1 / 1024),
)


def sparkline(course: Sequence[float | None], top: float) -> str:
    return "".join(
        " " if value is None else _BLOCKS[min(int(value / (top or 1) * 8), 7)] for value in course
    )


def waste(report: JobReport) -> list[str]:
    """Return remarks on how the job has underused its GPUs."""
    used, gpus = report.usage, report.gpus
    if not used or used["seconds"] < _LONG_ENOUGH_S or not used["gpu_percent"]:
        return []
    load, memory, busy = used["gpu_percent"], used["gpu_memory_mib"], used["busy_gpus"]["peak"]
    if not load["peak"]:
        return ["GPU 0% busy: if the job needs none, --gpus 0 frees it"]
    remarks = []
    if busy < len(gpus):
        remarks.append(f"at most {busy:.0f} of its {len(gpus)} GPUs worked at once: ask for fewer")
    elif load["mean"] < _LOW_LOAD_PERCENT:
        remarks.append(f"GPU {load['mean']:.0f}% busy: the input pipeline may be the limit")
    size_mib = min((gpu.get("memory_mib") or 0 for gpu in gpus), default=0)
    if memory and memory["peak"] < _SMALL_SHARE * size_mib and not report.shares:
        remarks.append(
            f"GPU memory peaked at {memory['peak'] / 1024:.1f} of {size_mib / 1024:.0f} GiB: "
            "a larger batch would fit, or a smaller GPU would do"
        )
    return remarks


def run_time(report: JobReport | TrialReport) -> str:
    if not report.started:
        return "-"
    return format_duration((report.ended or time.time()) - report.started)
