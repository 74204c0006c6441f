"""Exclusion without file locks."""

import os
import subprocess
import sys
import time

from gpuferry.core.system import records
from gpuferry.core.system.locks import SILENCE_S, FileLock
from gpuferry.core.system.processes import Process

COUNT = """
import pathlib, sys, time
from gpuferry.core.system.locks import FileLock
folder = pathlib.Path(sys.argv[1])
for _ in range(25):
    with FileLock(folder / "claim").holding(lambda: time.sleep(0.001)):
        (folder / "count").write_text(str(int((folder / "count").read_text()) + 1))
FileLock(folder / "left").take()
"""


def test_one_holder_at_a_time_and_none_after_death(tmp_path):
    (tmp_path / "count").write_text("0")
    rivals = [subprocess.Popen([sys.executable, "-c", COUNT, tmp_path]) for _ in range(4)]
    assert [rival.wait() for rival in rivals] == [0] * 4
    assert (tmp_path / "count").read_text() == "100"
    assert FileLock(tmp_path / "left").take()
    assert not FileLock(tmp_path / "left").take()


def test_another_hosts_claim_lasts_while_it_beats(tmp_path):
    records.create(tmp_path / "1", {"holder": Process("elsewhere", "boot", 4_000_000, 1)})
    assert not FileLock(tmp_path).take()
    os.utime(tmp_path / "1", (time.time() - SILENCE_S - 1,) * 2)
    assert FileLock(tmp_path).take()
