"""`ferry bench`"""

import json
import subprocess

import pytest

from gpuferry.checks import bench, results
from gpuferry.core.system.errors import UsageError
from gpuferry.runtime import devices
from tests.test_example import uv_cache


def figure(median, spread=0.0):
    return {"low": median * (1 - spread), "median": median, "high": median * (1 + spread)}


def result(*gpus, score=100, spread=0.0, name="NVIDIA A100-PCIE-40GB"):
    kinds = ("inference", "training")
    tests = [
        {"name": "net", "kind": kind, "samples_per_s": figure(score, spread)} for kind in kinds
    ]
    return {
        "host": "<gpu6>",
        "measured": "2026-01-01T00:00:00",
        "scale": "full",
        "suite": 1,
        "framework": "jax",
        "framework_version": "1",
        "tests": tests,
        "scores": bench.scores(tests),
        "devices": [
            {
                "index": i,
                "uuid": f"GPU-{i}",
                "name": name,
                "fp32_tflops": figure(t),
                "memory_gb_s": figure(1300),
            }
            for i, t in enumerate(gpus)
        ],
    }


def failures(measured, earlier=(), baseline=None):
    return [v["against"] for v in bench.judge(measured, earlier, baseline) if v["status"] == "fail"]


def test_the_formula():
    rates = {"inference": (10, 1000), "training": (2, 8)}
    tests = [{"kind": kind, "samples_per_s": figure(r)} for kind in rates for r in rates[kind]]
    medians = {kind: score["median"] for kind, score in bench.scores(tests).items()}
    assert medians == pytest.approx({"inference": 100, "training": 4, "total": 104})


def test_each_verdict_can_pass_and_fail():
    assert failures(result(18, 18), [result(18)], result(18)) == []
    assert failures(result(4)) == ["spec sheet"]
    assert failures(result(5, name="Unheard-of 9000")) == []
    assert failures(result(18, 12, 18)) == ["sibling GPUs"]
    assert failures(result(18, score=70), [result(18)]) == ["earlier runs"]
    assert failures(result(18, score=70, spread=0.2), [result(18)]) == []
    assert failures(result(18), baseline=result(18, score=200)) == ["baseline"] * 2


def test_the_report_is_one_file_in_which_names_stay_text():
    measured = result(18, 17)
    html = results.bench_page({**measured, "verdicts": bench.judge(measured, [], None)})
    assert html.count("<svg>") == 9
    assert "<gpu6>" not in html and "http" not in html


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"scale": "full"}',
        json.dumps({**result(1), "scale": "quick"}),
        json.dumps({**result(1), "devices": [{}]}),
        json.dumps({**result(1), "scores": {"total": figure(1)}}),
    ],
)
def test_a_baseline_that_cannot_serve_is_refused(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(UsageError, match=r"other\.json"):
        bench.read_baseline(tmp_path / "other.json", "full")


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_the_suite_runs_on_a_real_framework(lab, framework):
    lab.host(env={**lab.online, "UV_CACHE_DIR": uv_cache()})
    measured = lab.json("bench", "--on", "gpu6", "--quick", "--with", framework)
    assert (measured["framework"], len(measured["tests"])) == (framework, 10)
    assert 0 < measured["scores"]["training"]["median"] < measured["scores"]["total"]["median"]
    assert "AI Benchmark" in (lab.project / "bench-gpu6.html").read_text()

    # The arithmetic that doctor and the first-run proof would do on a GPU.
    [python] = lab.folder.glob("gpu6/home/.gpuferry/environments/*/bin/python")
    for operation in ("multiply", "convolve"):
        on_cpu = f"device({framework!r}, None)"
        code = f"from devices import *; print(relative_error({on_cpu}, {operation!r}))"
        out = subprocess.check_output(
            [python, "-Bc", code], cwd=devices.__file__.rpartition("/")[0]
        )
        assert 0 < float(out) < 1e-5
