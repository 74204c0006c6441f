"""Benchmarks a target, and judges its figures against spec sheets and other runs.

Results are plain JSON throughout, since users save them as baselines.
"""

import json
import re
import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path

from gpuferry.checks import results, scripts
from gpuferry.core.model.gpu import is_model
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs import connections
from gpuferry.jobs.reporter import Reporter
from gpuferry.plan import textfiles
from gpuferry.plan.spec import Spec

_POINTS = ("low", "median", "high")  # the quartiles
_LEAST_OF_SPEC = 0.3  # no library reaches the spec sheet's peak; power-capped cards get under half
_LEAST_OF_PEER = 0.8
_PART_OF_A_CARD = re.compile(r"MIG|GRID|Laptop|-\d+[ABCQ]$")
_KINDS = ("inference", "training")
_RATES = {"fp32_tflops": "FP32 rate", "memory_gb_s": "memory bandwidth"}


def measure(spec: Spec, reporter: Reporter, *, quick: bool, baseline: Json | None) -> Json:
    scale = "quick" if quick else "full"
    with connections.connect(spec.target, reporter) as backend:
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
    ours = [run for run in results.every(results.BENCH) if run["host"] == result["host"]]
    result["verdicts"] = judge(result, ours, baseline)
    results.keep(results.BENCH, answer.report.id, result)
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
    return {
        "suite": about["suite"],
        "framework": about["framework"],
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


def judge(result: Json, earlier: Sequence[Json], baseline: Json | None) -> list[Json]:
    alike = [run for run in earlier if _is_comparable(result, run)]
    groups = {
        "spec sheet": (_against_spec(result), "it takes a full run on a GPU that ferry knows"),
        "sibling GPUs": (_against_siblings(result, alike), "none of its model has been measured"),
        "earlier runs": (_against_earlier(result, alike), "there is none like this one"),
    }
    if baseline:
        groups["baseline"] = (_against_baseline(result, baseline), "it has another scale or suite")
    verdicts = []
    for against, (found, why_not) in groups.items():
        outcomes = list(found) or [{"status": "skipped", "detail": why_not}]
        verdicts += [{"against": against, **outcome} for outcome in outcomes]
    return verdicts


def read_baseline(path: Path, scale: str) -> Json:
    try:
        baseline: Json = json.loads(textfiles.read_text(path))
        has_scale = baseline["scale"]
        # Read all that the comparison will, so that it cannot fail after the benchmark has run.
        _ = baseline["framework"], baseline["suite"]
        figures = [baseline["devices"][0][key] for key in _RATES]
        figures += [baseline["scores"][kind] for kind in _KINDS if baseline["scores"]]
        if not all(figure["median"] > 0 for figure in figures):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError):
        hint = "ferry bench --json > FILE, on the other machine"
        raise UsageError(f"{textfiles.shown(path)} is not a result of ferry bench", hint) from None
    if has_scale != scale:
        hint = "--quick" if has_scale == "quick" else "no --quick"
        raise UsageError(f"{textfiles.shown(path)} is from a {has_scale} run", hint)
    return baseline


def _is_comparable(result: Json, other: Json) -> bool:
    return all(result[key] == other[key] for key in ("suite", "scale", "framework"))


def _against_spec(result: Json) -> Iterator[Json]:
    sheets = textfiles.read_toml(Path(__file__).with_name("spec_sheets.toml"))
    for device in result["devices"] if result["scale"] == "full" else ():
        models = [model for model in sheets if is_model(device["name"], model)]
        if models and not _PART_OF_A_CARD.search(device["name"]):
            for key, label in _RATES.items():
                peak = sheets[max(models, key=len)][key]
                yield _compare(
                    f"GPU {device['index']}'s {label}", device[key], peak, _LEAST_OF_SPEC
                )


def _against_siblings(result: Json, earlier: Sequence[Json]) -> Iterator[Json]:
    everyone = [device for run in (result, *earlier) for device in run["devices"]]
    for device in result["devices"]:
        siblings = [
            d for d in everyone if d["name"] == device["name"] and d["uuid"] != device["uuid"]
        ]
        for key, label in _RATES.items() if siblings else ():
            usual = statistics.median(sibling[key]["median"] for sibling in siblings)
            yield _compare(f"GPU {device['index']}'s {label}", device[key], usual, _LEAST_OF_PEER)


def _against_earlier(result: Json, earlier: Sequence[Json]) -> Iterator[Json]:
    name = result["devices"][0]["name"]
    totals = [
        r["scores"]["total"] for r in earlier if r["scores"] and r["devices"][0]["name"] == name
    ]
    if totals and result["scores"]:
        usual = statistics.median(total["median"] for total in totals)
        yield _compare("the total score", result["scores"]["total"], usual, _LEAST_OF_PEER)


def _against_baseline(result: Json, baseline: Json) -> Iterator[Json]:
    if (result["suite"], result["scale"]) != (baseline["suite"], baseline["scale"]):
        return
    has_like_scores = _is_comparable(result, baseline) and result["scores"] and baseline["scores"]
    if not has_like_scores:
        yield {"status": "skipped", "detail": "the scores, since the frameworks differ"}
    for kind in _KINDS if has_like_scores else ():
        theirs = baseline["scores"][kind]["median"]
        yield _compare(f"the {kind} score", result["scores"][kind], theirs, _LEAST_OF_PEER)
    for key, label in _RATES.items():
        theirs = baseline["devices"][0][key]["median"]
        yield _compare(f"the {label}", result["devices"][0][key], theirs, _LEAST_OF_PEER)


def _compare(what: str, figure: Json, reference: float, least_share: float) -> Json:
    """Fail a figure only if even its upper quartile falls short, so that noise fails none."""
    is_enough = figure["high"] >= least_share * reference
    detail = f"{what} is {figure['median'] / reference:.0%} of it"
    return {"status": "ok" if is_enough else "fail", "detail": detail}
