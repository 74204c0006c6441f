"""Stores the results of `doctor` and `bench` on this machine, and formats those of `bench`."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from html import escape

from gpuferry.core.system import files, records
from gpuferry.core.system.errors import NewerFormat
from gpuferry.core.system.records import Json
from gpuferry.plan import homes

DOCTOR, BENCH = "doctor", "bench"
DISCLAIMER = (
    "These are ferry's own scores. They are not AI Benchmark's, and do not compare with them."
)
HARDWARE = {
    "fp32_tflops": ("FP32 matrix rate", "TFLOP/s"),
    "fp16_tflops": ("FP16 matrix rate", "TFLOP/s"),
    "memory_gb_s": ("memory bandwidth", "GB/s"),
    "copy_gb_s": ("host-to-GPU copy", "GB/s"),
}

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 46rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.05rem; margin: 1.6rem 0 .3rem } table { width: 100%; border-collapse: collapse }
th { text-align: left; font-weight: normal; width: 11rem }
td.figure { text-align: right; width: 8rem }
svg { display: block; width: 100%; height: 14px } rect { fill: #3b82c4 }
line { stroke: currentColor }
.ok { color: #2a8a4a } .fail { color: #d03b3b; font-weight: bold } .skipped, small { color: #888 }
"""


def every(kind: str) -> list[Json]:
    """Return the stored results. A later release's are skipped, so that `bench` does not fail."""
    folder, found = homes.state_folder() / kind, []
    for name in files.names_in(folder):
        with suppress(NewerFormat):
            found.append(records.read(folder / name))
    return list(filter(None, found))


def keep(kind: str, name: str, result: Json) -> None:
    records.write(files.private_folder(homes.state_folder() / kind) / f"{name}.json", result)


def keep_findings(host: str, findings: Sequence[Json]) -> None:
    """Store a host's findings in place of its earlier ones."""
    with suppress(OSError):
        name = files.digest_of(os.fsencode(host))[:16]
        keep(DOCTOR, name, {"host": host, "checked": time.time(), "findings": findings})


def with_spread(figure: Json) -> str:
    median = figure["median"]
    number = f"{median:,.0f}" if median >= 100 else f"{median:.3g}"
    return f"{number} ±{(figure['high'] - figure['low']) / 2 / median:.0%}"


def bench_page(result: Json) -> str:
    """Render a benchmark's result as one HTML file that loads nothing else."""
    title = escape(f"{result['devices'][0]['name']} on {result['host']}")
    about = escape("{framework} {framework_version}, {scale} run, {measured:.10}".format(**result))
    verdicts = "".join(
        f"<tr><th>{escape(v['against'])}<td><span class={v['status']}>{v['status']}</span>: "
        f"{escape(v['detail'])}"
        for v in result["verdicts"]
    )
    charts = [_chart("Scores", list(result["scores"].items()))]
    for kind in ("inference", "training"):
        rows = [(t["name"], t["samples_per_s"]) for t in result["tests"] if t["kind"] == kind]
        charts.append(_chart(f"{kind.capitalize()}, samples per second", rows))
    for key, (label, unit) in HARDWARE.items():
        rows = [(device_label(d), d[key]) for d in result["devices"] if key in d]
        charts.append(_chart(f"{label[0].upper()}{label[1:]}, {unit}", rows))
    return (
        f"<!doctype html><html lang=en><meta charset=utf-8><title>{title}</title>"
        f"<meta name=viewport content='width=device-width'><style>{_STYLE}</style>"
        f"<h1>{title}</h1><p>{about}</p><h2>Verdicts</h2><table>{verdicts}</table>{''.join(charts)}"
        f"<p><small>Bars are medians; lines span the quartiles. {escape(DISCLAIMER)}</small></p>"
    )


def device_label(device: Json) -> str:
    return "CPU" if device["index"] is None else f"GPU {device['index']}"


def _chart(heading: str, rows: Sequence[tuple[str, Json]]) -> str:
    if not rows:
        return ""
    longest = max(figure["high"] for _, figure in rows)
    lines = []
    for name, figure in rows:
        low, median, high = (
            f"{figure[point] / longest:.1%}" for point in ("low", "median", "high")
        )
        bar = f'<rect width="{median}" height="14"/><line x1="{low}" x2="{high}" y1="7" y2="7"/>'
        lines.append(
            f"<tr><th>{escape(name)}<td><svg>{bar}</svg><td class=figure>{with_spread(figure)}"
        )
    return f"<h2>{escape(heading)}</h2><table>{''.join(lines)}</table>"
