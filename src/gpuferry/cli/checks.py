"""`ferry doctor` and `bench`, which check and score a target."""

import os
import re
from pathlib import Path
from typing import Any

import click

from gpuferry.checks import results
from gpuferry.checks.bench import measure, read_baseline
from gpuferry.checks.cluster import ENTRY
from gpuferry.checks.doctor import examine
from gpuferry.checks.results import with_spread
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, reporter
from gpuferry.core.model.facts import Finding
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.jobs.reporter import printable
from gpuferry.plan import homes, spec
from gpuferry.plan.options import Commands

_CHECK_WIDTH = 26
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(cls=parameters.GroupedCommand)
@parameters.options_of(Commands.CHECK)
@parameters.json_option
def doctor(as_json: bool, **given: Any) -> int:
    """Check a target's GPU stack. Exits with 1 if a check fails.

    It builds the current project's framework, or else TensorFlow. With --python PATH it checks that
    environment as it is. On a Slurm cluster it also finds an account, a partition and a shared
    folder, and prints them as an entry for config.toml.
    """
    wanted = spec.without_program(parameters.typed(given))
    findings = []
    for host, own in spec.for_members(wanted).items():
        if wanted.target.is_pool and not as_json:
            print(f"{host}:")
        for finding in examine(own, reporter):
            findings.append({"host": host, **finding._asdict()})
            if not as_json:
                _print_finding(finding)
        results.keep_findings(host, [each for each in findings if each["host"] == host])
    if as_json:
        print_json(findings)
    return int(any(finding["status"] == "fail" for finding in findings))


def _print_finding(finding: Finding) -> None:
    if finding.check == ENTRY:  # unindented, so that it can be pasted
        print(
            f"\n# For {homes.config_file()}:", *map(printable, finding.detail.split("\n")), sep="\n"
        )
        return
    rows = [(finding.status.ljust(7), finding.check.ljust(_CHECK_WIDTH), finding.detail)]
    if finding.fix:
        rows.append(("", "", f"try: {finding.fix}"))
    print_table(rows)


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
    other = read_baseline(baseline, "quick" if quick else "full") if baseline else None
    result = measure(wanted, reporter, quick=quick, baseline=other)
    if as_json:
        print_json(result)
    else:
        _print_result(result)
    report.write_text(results.bench_page(result), encoding="utf-8")
    if not result["scores"]:
        reporter.warn("that environment has no Keras, so only the hardware was measured")
    reporter.say(f"the report is {report}")
    return int(any(verdict["status"] == "fail" for verdict in result["verdicts"]))


def _print_result(result: Json) -> None:
    rows = [
        (f"{test['name']} {test['kind']}", f"{with_spread(test['samples_per_s'])} samples/s")
        for test in result["tests"]
    ]
    rows += [
        (f"{results.device_label(device)} {label}", f"{with_spread(device[key])} {unit}")
        for device in result["devices"]
        for key, (label, unit) in results.HARDWARE.items()
        if key in device
    ]
    scores = [(f"{kind} score", with_spread(score)) for kind, score in result["scores"].items()]
    rows += [("", ""), *scores, ("", "")]
    rows += [
        (f"against {v['against']}", f"{v['status']}: {v['detail']}") for v in result["verdicts"]
    ]
    print_table(rows)
    print(f"\n{results.DISCLAIMER}")
