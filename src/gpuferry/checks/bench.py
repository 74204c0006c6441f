"""Benchmarks a target. A result is JSON from the start, since users keep it as a baseline."""

import statistics
from collections.abc import Sequence
from datetime import datetime, timezone

from gpuferry import backends
from gpuferry.checks import history, scripts, verdicts
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.jobs.reporter import Reporter
from gpuferry.plan.spec import Spec

_POINTS = ("low", "median", "high")  # the quartiles


def measure(spec: Spec, reporter: Reporter, *, quick: bool, baseline: Json | None) -> Json:
    scale = "quick" if quick else "full"
    with backends.connect(spec.target) as backend:
        backend.link.on_trouble = reporter.say
        backend.refuse_unsupported(spec.typed)
        backend.expect_job(spec.options)
        reporter.say(
            "measuring takes " + ("under a minute" if quick else "about 3 minutes on a GPU")
        )
        answer = scripts.run(
            backend, spec, ["benchmark.py", scale], "MEASUREMENT", reporter, with_keras=True
        )
    if answer.failure:
        hint = answer.report.hint or "ferry doctor; on a GPU with under 8 GB, --quick"
        raise FerryError(f"the benchmark failed: {answer.failure}", hint)
    result = _summarise(answer.items, answer.report.gpus)
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    result = {"host": spec.target.address, "measured": now, "scale": scale, **result}
    ours = [run for run in history.every(history.BENCH) if run["host"] == result["host"]]
    result["verdicts"] = verdicts.judge(result, ours, baseline)
    history.keep(history.BENCH, answer.report.id, result)
    return result


def _summarise(measurements: Sequence[Json], gpus: Sequence[Json]) -> Json:
    about, *rest = measurements
    tests = [
        {"name": item["name"], "kind": item["kind"], "samples_per_s": _quartiles(item["rates"])}
        for item in rest
        if item["kind"] != "hardware"
    ]
    devices = [dict(gpu) for gpu in gpus] or [{"index": None, "uuid": None, "name": "CPU"}]
    for item in rest:
        if item["kind"] == "hardware":
            devices[item["gpu"] or 0][item["name"]] = _quartiles(item["rates"])
    identity = {"suite": about["suite"], "framework": about["framework"]}
    return {
        **identity,
        "framework_version": about["version"],
        "scores": scores(tests),
        "tests": tests,
        "devices": devices,
    }


def scores(tests: Sequence[Json]) -> Json:
    """Return each kind's geometric mean of samples per second, and their sum as the total."""
    if not tests:
        return {}
    found = {
        kind: {
            point: statistics.geometric_mean(
                t["samples_per_s"][point] for t in tests if t["kind"] == kind
            )
            for point in _POINTS
        }
        for kind in ("inference", "training")
    }
    return {**found, "total": {point: sum(s[point] for s in found.values()) for point in _POINTS}}


def _quartiles(rates: Sequence[float]) -> Json:
    return dict(zip(_POINTS, statistics.quantiles(rates, n=4, method="inclusive"), strict=True))
