"""`ferry doctor`"""

from typing import Any

import click

from gpuferry.checks.doctor import examine
from gpuferry.cli import parameters
from gpuferry.cli.output import print_json, print_table, voice
from gpuferry.plan import spec

_CHECK_WIDTH = 26


@click.command()
@parameters.stack_options
@parameters.json_option
def doctor(as_json: bool, **given: Any) -> int:
    """Check a target's GPU stack. Exits with 1 if a check fails.

    It builds the current project's framework, or else TensorFlow. With --python PATH it checks that
    environment as it is.
    """
    wanted = spec.without_program(parameters.typed(given))
    findings = []
    for finding in examine(wanted, voice):
        findings.append(finding)
        if not as_json:
            rows = [(finding.status.ljust(7), finding.check.ljust(_CHECK_WIDTH), finding.detail)]
            print_table(rows + [("", "", f"try: {finding.fix}")] * bool(finding.fix))
    if as_json:
        print_json([{"host": wanted.target.address, **finding._asdict()} for finding in findings])
    return int(any(finding.status == "fail" for finding in findings))
