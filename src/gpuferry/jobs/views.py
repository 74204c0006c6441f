"""A job as the commands show it."""

import shlex
import time
from datetime import datetime, timezone

from gpuferry.agent.records import Json
from gpuferry.jobs import usage
from gpuferry.jobs.index import KnownJob

# The keys of `--json`. Users' scripts depend on them: add, but never rename or remove.
_KEYS = (
    *("id", "name", "state", "exit_code", "target", "hosts", "gpus", "command"),
    *("submitted", "started", "ended", "attempt", "reason", "stale", "folder"),
    *("python", "packages", "conda_packages", "modules", "slurm_job", "expected_start"),
    *("place", "trials", "parameters", "usage", "commit", "dirty"),
)
_TRIAL_KEYS = ("id", "state", "exit_code", "reason", "parameters", "metrics")
_TASK_KEYS = ("role", "index", "host", "state", "exit_code", "gpus")
_TIMES = ("submitted", "started", "ended", "expected_start")


def as_json(job: KnownJob) -> Json:
    report = job.report or {}
    view = {key: report.get(key) for key in _KEYS}
    view["tasks"] = report.get("tasks") and [{k: t[k] for k in _TASK_KEYS} for t in report["tasks"]]
    view["log_gap"] = bool(report.get("log_gap"))
    view.update({key: report.get(key, []) for key in ("cut_short", "wrote_elsewhere")})
    view["cleaned"] = job.is_cleaned
    view["waste"] = usage.waste(report) if report else []
    return {**view, **{key: iso_time(view[key]) for key in _TIMES}}


def trial_as_json(trial: Json) -> Json:
    view = {key: trial[key] for key in _TRIAL_KEYS}
    return {**view, **{key: iso_time(trial[key]) for key in ("started", "ended")}}


def task_row(task: Json) -> list[str]:
    gpus = ",".join(map(gpu, task["gpus"])) or "-"
    return [f"{task['role']}:{task['index']}", task["host"], state({**task, "stale": False}), gpus]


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


def wanted(waiting: Json) -> str:
    """Of a row of a host's queue."""
    return str(waiting["gpus"]) + (f" x {waiting['trials']}" if waiting["trials"] > 1 else "")


def iso_time(moment: float | None) -> str | None:
    if not moment:
        return None
    return datetime.fromtimestamp(moment, timezone.utc).isoformat(timespec="milliseconds")


def tally(report: Json) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in (report.get("trials") or {}).items())


def state(report: Json) -> str:
    code = (
        f" ({report['exit_code']})" if report["state"] == "failed" and report["exit_code"] else ""
    )
    if report["state"] == "queued" and report.get("place"):
        code = f" (#{report['place']})"
    return f"{report['state']}{code}{' (stale)' if report['stale'] else ''}"


def host_of_folder(report: Json) -> str:
    return str(report.get("login") or report["hosts"][0])


def local_time(moment: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) if moment else "-"


def command(report: Json) -> str:
    return shlex.join(report["command"]).replace("\n", "\\n")
