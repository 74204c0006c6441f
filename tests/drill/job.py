"""The program of every job. It tells a witness, on a disk that never fills, what it really did."""

import fcntl
import hashlib
import os
import re
import sys
import time
from importlib.util import find_spec

LINES = 40


def content(name, kind, size):
    return hashlib.shake_128(f"{name} {kind}".encode()).digest(size)


def line(name, attempt, stream, number):
    """Long enough for a log to need new blocks as it grows."""
    return f"{name} {attempt} {stream} {number} {'.' * 300}\n"


def main(witness, name, seconds, size, *statuses):
    attempt = int(os.environ["FERRY_ATTEMPT"])
    if name.endswith("w"):  # a distributed job, in which only the second worker fails
        name += os.environ["FERRY_INDEX"]
        statuses = statuses if name.endswith("1") else [0]
    diary = os.open(f"{witness}/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def testify(*words):
        os.write(diary, f"{attempt} {' '.join(map(str, words))}\n".encode())

    testify("began", os.environ["FERRY_JOB"])
    host = os.environ.get("SLURMD_NODENAME") or os.environ.get("DRILL_HOST", "host")
    seat = f"{host}-{os.environ['CUDA_VISIBLE_DEVICES'] or name}"  # with no GPU, none but itself
    try:
        # Held until the process ends, however it does.
        fcntl.flock(os.open(f"{witness}/{seat}", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        testify("shared", seat)
    with open("input", "rb") as sent:
        if sent.read() != content(re.match(r"job\d+", name)[0], "input", 4096):
            testify("misread", "input")
    if (package := os.environ.get("DRILL_PACKAGE")) and not find_spec(package):
        testify("misread", package)
    for number in range(LINES):
        for stream in ("stdout", "stderr"):
            getattr(sys, stream).write(line(name, attempt, stream, number))
        testify("printed", number + 1)
        time.sleep(float(seconds) / LINES)
    status = int(statuses[min(attempt, len(statuses)) - 1])
    try:
        os.makedirs("results", exist_ok=True)
        for path, length in (("results/metrics", 100), ("model", int(size))):
            with open(path, "wb") as output:
                output.write(content(name, path, length))
        testify("saved", size)
    except OSError:
        testify("saved", "nothing")
        status = 28
    testify("ended", status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
