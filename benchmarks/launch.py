"""From Enter to the script's first line, after editing one file in a repository of 1,000."""

import itertools
import os
import random
import statistics
import subprocess
import time
from contextlib import closing

from benchmarks import by_hand
from benchmarks.figures import Figure
from gpuferry.core.system import files
from tests.bed.git import commit
from tests.bed.lab import Lab

ROUNDS = 21
_EDIT_TIMES = itertools.count(1_700_000_000)


def write_project(lab):
    words = random.Random(0)
    for number in range(998):
        lines = (f"value_{words.getrandbits(64):x} = {words.random()}\n" for _ in range(115))
        lab.write(f"package{number // 50}/module{number}.py", "".join(lines))
    lab.write(".gitignore", "__pycache__/\n*.py[cod]\n/data\n*.ckpt\n")
    lab.write("train.py", "print('first line')")
    time.sleep(2)  # ferry does not trust a hash of a file younger than this


def measure(lab):
    for round_trip_ms, host in _prepare(lab).items():
        ours, theirs = (seconds * 1000 for seconds in _compare(lab, host))
        yield Figure(
            f"first line, {round_trip_ms} ms round trip",
            ours / theirs,
            "x",
            f"{ours:.0f} ms; rsync && ssh {theirs:.0f} ms",
            at_most=0.5 if round_trip_ms == 30 else None,
        )


def measure_against_baseline(lab):
    """Compare with the `ferry` of another commit, whose path is in BASELINE_FERRY."""
    if not (baseline := os.environ.get("BASELINE_FERRY")):
        return
    with closing(Lab(files.private_folder(lab.folder / "baseline"))) as other:
        other.command = [baseline]
        labs, chance = [lab, other], random.Random(0)
        hosts, _ = map(_prepare, labs)
        for round_trip_ms, host in hosts.items():
            times = {each: [] for each in labs}
            for number in range(2 * ROUNDS + 2):
                for each in chance.sample(labs, 2):
                    command = f"{each.command[0]} run --on {host.name} train.py"
                    times[each].append(1000 * _time_to_first_line(each, command, str(number)))
            ours, theirs = (statistics.median(times[each][3:]) for each in labs)
            what = f"first line against the baseline, {round_trip_ms} ms"
            yield Figure(what, ours / theirs, "x", f"{ours:.0f} ms; baseline {theirs:.0f} ms")


def _prepare(lab):
    """Write the project, and return a host for each round trip."""
    write_project(lab)
    del lab.env["FERRY_HOME"]  # which few users set, and which saves an import
    lab.index.add("labkit", "1.0")
    lab.write("requirements.txt", "labkit==1.0\n")
    commit(lab.project)
    gpus = lab.gpus(4, readers=("nvml",))
    return {
        ms: lab.host(f"rtt{ms}", relay={"round_trip_s": ms / 1000} if ms else None, gpus=gpus)
        for ms in (30, 0, 100)
    }


def _compare(lab, host):
    ferry = f"{lab.command[0]} run --on {host.name}"
    # By hand, the very environment that ferry has built, and a GPU that nobody is asked about.
    lab.write("train.py", "import sys; print(sys.executable)")
    python = lab.ferry("run", "--on", host.name, "train.py").stdout.strip()
    copy = by_hand.rsync(
        lab, host, "--exclude ferry-runs --exclude .git ./", f"{host.name}:project/"
    )
    there = f"cd project && CUDA_VISIBLE_DEVICES=0 {python} train.py"
    commands = [f"{ferry} train.py", f"{copy} && {by_hand.ssh(lab, host)} {host.name} '{there}'"]
    rounds = [
        [_time_to_first_line(lab, command, f"{number} {command[:9]}") for command in commands]
        for number in range(ROUNDS + 2)
    ]
    return map(statistics.median, zip(*rounds[2:], strict=True))  # after logging in and sending all


def _time_to_first_line(lab, command, line):
    script = lab.write("train.py", f"import labkit\nprint({line!r})")
    os.utime(script, (next(_EDIT_TIMES),) * 2)  # rsync compares whole seconds
    time.sleep(0.5)  # for the last run's processes to end
    seconds, first = first_line(lab, command)
    assert first == line
    return seconds


def first_line(lab, command):
    """Of a shell command's output, and the time that it took."""
    began = time.perf_counter()
    with subprocess.Popen(
        ["sh", "-c", command],
        cwd=lab.project,
        env=lab.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        first = process.stdout.readline()
        seconds = time.perf_counter() - began
        complaints = process.communicate()[1]
    assert process.returncode == 0, complaints
    return seconds, first.rstrip("\n")
