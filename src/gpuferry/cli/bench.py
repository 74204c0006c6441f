"""`ferry bench`"""

import os
import re
from pathlib import Path
from typing import Any

import click

from gpuferry.checks import page, verdicts
from gpuferry.checks.bench import measure
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, voice
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import spec
from gpuferry.plan.options import Commands

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(cls=parameters.GroupedCommand)
@click.option("--quick", is_flag=True, help="Small networks, for under a minute even on a CPU.")
@click.option("--baseline", type=_FILE, help="Another machine's --json, to compare with.")
@click.option("--report", type=_FILE, help="The HTML report. [default: bench-HOST.html]")
@parameters.options_of(Commands.CHECK)
@parameters.json_option
def bench(
    quick: bool, baseline: Path | None, report: Path | None, as_json: bool, **given: Any
) -> int:
    """Score a target's GPU. Exits with 1 if a verdict fails."""
    wanted = spec.without_program(parameters.typed(given))
    report = report or Path(re.sub(r"[^\w.-]", "-", f"bench-{wanted.target.address}.html"))
    if not os.access(report if report.exists() else report.parent, os.W_OK):
        raise UsageError(f"--report: cannot write {report}")
    other = verdicts.read_baseline(baseline, "quick" if quick else "full") if baseline else None
    result = measure(wanted, voice, quick=quick, baseline=other)
    if as_json:
        print_json(result)
    else:
        _show(result)
    report.write_text(page.render(result), encoding="utf-8")
    if not result["scores"]:
        voice.warn("that environment has no Keras, so only the hardware was measured")
    voice.say(f"the report is {report}")
    return int(any(verdict["status"] == "fail" for verdict in result["verdicts"]))


def _show(result: Json) -> None:
    rows = [
        (f"{test['name']} {test['kind']}", f"{page.with_spread(test['samples_per_s'])} samples/s")
        for test in result["tests"]
    ]
    rows += [
        (f"{page.device_label(device)} {label}", f"{page.with_spread(device[key])} {unit}")
        for device in result["devices"]
        for key, (label, unit) in page.HARDWARE.items()
        if key in device
    ]
    rows += [
        ("", ""),
        *((f"{k} score", page.with_spread(s)) for k, s in result["scores"].items()),
        ("", ""),
    ]
    rows += [
        (f"against {v['against']}", f"{v['status']}: {v['detail']}") for v in result["verdicts"]
    ]
    print_table(rows)
    print(f"\n{page.DISCLAIMER}")
