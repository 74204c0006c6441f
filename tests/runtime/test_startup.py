"""The hooks in a job's own Python."""

import subprocess
import sys
from pathlib import Path

import pytest

from gpuferry.runtime.startup import _ferry_job

LEASE = ["GPU-aa", "MIG-bb"]


@pytest.mark.parametrize(
    ("wanted", "result"),
    [
        ("0", "GPU-aa"),
        ("1, 0", "MIG-bb,GPU-aa"),
        ("4", "GPU-aa"),
        ("5", "MIG-bb"),
        ("0,1,2,3", "GPU-aa,MIG-bb"),
        ("MIG-bb", "MIG-bb"),
        ("GPU-someone-elses", "GPU-aa"),
        ("", ""),
        ("-1", "-1"),
    ],
)
def test_translation(wanted, result):
    assert _ferry_job.translate(wanted, LEASE) == result
    assert _ferry_job.translate(wanted, []) in ("", "-1")


@pytest.mark.parametrize(
    ("statement", "seen"),
    [
        ("os.environ[NAME] = '1'", "MIG-bb"),
        ("os.environ.update({NAME: '1'})", "MIG-bb"),
        ("os.environb[NAME.encode()] = b'1'", "MIG-bb"),
        ("os.putenv(NAME, '1')", "MIG-bb"),
        ("os.environ.pop(NAME)", "GPU-aa,MIG-bb"),
    ],
)
def test_what_the_c_library_sees(tmp_path, statement, seen):
    (tmp_path / "sitecustomize.py").write_text("print('the site has its own')")
    hooks = Path(_ferry_job.__file__).parent
    env = {"FERRY_LEASE": ",".join(LEASE), "PYTHONPATH": f"{hooks}:{tmp_path}"}
    code = f"import os; NAME = 'CUDA_VISIBLE_DEVICES'; {statement}; os.system('echo $' + NAME)"
    out = subprocess.check_output([sys.executable, "-uBc", code], env=env, text=True)
    assert out == f"the site has its own\n{seen}\n"
