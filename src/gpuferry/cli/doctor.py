"""`ferry doctor`"""

from typing import Any

import click

from gpuferry.checks import history
from gpuferry.checks.doctor import examine
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, voice
from gpuferry.core.model.facts import Finding
from gpuferry.plan import spec
from gpuferry.plan.options import Commands

_CHECK_WIDTH = 26


@click.command(cls=parameters.GroupedCommand)
@parameters.options_of(Commands.CHECK)
@parameters.json_option
def doctor(as_json: bool, **given: Any) -> int:
    """Check a target's GPU stack. Exits with 1 if a check fails.

    It builds the current project's framework, or else TensorFlow. With --python PATH it checks that
    environment as it is.
    """
    wanted = spec.without_program(parameters.typed(given))
    findings = []
    for host, own in spec.for_members(wanted).items():
        if wanted.target.is_pool and not as_json:
            print(f"{host}:")
        for finding in examine(own, voice):
            findings.append({"host": host, **finding._asdict()})
            if not as_json:
                _print(finding)
        history.keep_findings(host, [each for each in findings if each["host"] == host])
    if as_json:
        print_json(findings)
    return int(any(finding["status"] == "fail" for finding in findings))


def _print(finding: Finding) -> None:
    rows = [(finding.status.ljust(7), finding.check.ljust(_CHECK_WIDTH), finding.detail)]
    print_table(rows + [("", "", f"try: {finding.fix}")] * bool(finding.fix))
