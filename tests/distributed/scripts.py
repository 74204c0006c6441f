"""Pieces of jobs that need no framework, and ways to look at what they did."""

import json
import re
import time

from tests.bed.waiting import eventually

PRELUDE = """
import json, os, pathlib, sys, time
env = os.environ
role, index, attempt = env["FERRY_ROLE"], int(env["FERRY_INDEX"]), int(env["FERRY_ATTEMPT"])
me, config = f"{role}:{index}", json.loads(env.get("TF_CONFIG", "null"))
def until(path):
    while not os.path.exists(path): time.sleep(.02)
def say(*values): print(json.dumps(values))
"""


def write_job(lab, body):
    path = lab.write("job.py", body)
    path.write_text(PRELUDE + path.read_text())


def said(text):
    """By task, what it has passed to `say`."""
    found = {}
    for task, values in re.findall(r"^\[([a-z0-9 ]+)\] (\[.*\])$", text, re.MULTILINE):
        found.setdefault(task, []).append(json.loads(values))
    return found


def heard(lab, job, task, times=1):
    """What a task has said, once it has spoken so often."""
    began = time.monotonic()
    has_ended = False
    while len(words := said((logs := lab.ferry("logs", job)).stdout).get(task, ())) < times:
        waited_s = time.monotonic() - began  # TensorFlow can take over a minute on busy cores
        assert waited_s < 300 and not has_ended, f"{logs.stderr}\n{lab.ferry('show', job).stdout}"
        has_ended = waited_s > 5 and lab.json("show", job)["ended"]  # a quick job is not asked
        time.sleep(min(0.2 + waited_s / 5, 2))
    return words


def notes(lab, job):
    """What ferry has said of it, once it has ended."""
    return lab.ferry("logs", "-f", job).stderr


def nothing_is_left(lab, within_s=15):
    def left():
        found = lab.processes()
        ferrys = [name for name in found.values() if name.startswith("ferry-")]
        return set(ferrys) - {"ferry-standby", "ferry-agent"} or lab.task_processes()

    eventually(lambda: not left(), within_s)
    return not list(lab.folder.glob("*/ledger/*/*.json"))
