"""The drill, for about a minute."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.bed import needs


@pytest.mark.heavy
def test_forty_jobs_under_random_faults():
    needs.root()
    for program in ("sshd", "slurmctld"):
        needs.program(program)
    command = [sys.executable, "-m", "tests.drill", "--jobs", "40"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "succeeded" in done.stdout and "kill" in done.stdout
