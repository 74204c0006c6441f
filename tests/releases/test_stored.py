"""What earlier releases stored still opens. Each JSON file is a finished job of one."""

import json
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem
)
def test_a_job_is_listed_read_pulled_resumed_and_cleaned(lab, release):
    lab.host(gpus=lab.gpus(1))
    for name, text in json.loads(release.read_text()).items():
        lab.write(f"../{name}", text.replace("LAB", str(lab.folder)).encode())

    [job] = lab.json("ls")
    assert (job["name"], job["state"], job["hosts"]) == ("baseline", "succeeded", ["gpu6"])
    assert "gpu6:" in lab.ferry("show", "baseline").stdout
    assert lab.json("ls", "--on", "gpu6") == [job]
    assert lab.ferry("logs", "baseline").stdout == "x --lr 1\n"
    assert "count" in lab.json("pull", "baseline")["files"]
    assert lab.ferry("resume", "baseline").stdout == "xx --lr 1\n"
    lab.ferry("pull", "latest")
    assert len(lab.json("clean", "--on", "gpu6")["removed"]) == 2
