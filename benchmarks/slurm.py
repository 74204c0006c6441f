"""From Enter to a job's first line on an idle cluster: ferry, a bare sbatch, and submitit."""

import os
import random
import statistics
import subprocess
import sys
import time

from benchmarks import by_hand
from benchmarks.figures import Figure

ROUNDS = 21

_WITH_SUBMITIT = """
import submitit
executor = submitit.SlurmExecutor("{logs}")
executor.update_parameters(partition="gpu", gres="gpu:1", time=5)
executor.submit(print, "first line", flush=True)
"""


def measure(lab):
    cluster = lab.cluster(host={"relay": {"round_trip_s": 0.03}})
    logs, script = lab.folder / "logs", lab.write("train.py", "print('first line')")
    logs.mkdir()
    (lab.folder / "with_submitit.py").write_text(_WITH_SUBMITIT.format(logs=logs))
    python = os.path.realpath(sys.executable)
    sbatch = f"sbatch --gres=gpu:1 -t5 -o {logs}/%j.out --wrap '{python} -u {script}'"
    commands = {
        "sbatch": sbatch,
        "ferry": f"{lab.command[0]} run --on slurm:local --time 5m train.py",
        "submitit": f"{sys.executable} {lab.folder}/with_submitit.py",
        "ssh sbatch": f'{by_hand.ssh(lab, cluster.login)} login "{sbatch}"',
        "ferry by ssh": f"{lab.command[0]} run --on slurm:login --time 5m train.py",
    }
    env = {**lab.env, "PATH": f"{cluster.bin}:{lab.env['PATH']}"}
    times, chance = {name: [] for name in commands}, random.Random(0)
    for number in range(-1, ROUNDS):
        # Slurm schedules once a second, so each command meets the same spread of phases.
        phase_s = (number + chance.random()) / ROUNDS
        for name, command in commands.items():
            _await_tick(cluster, phase_s % 1)
            times[name] += [_time_to_first_line(lab, command, env, logs)] * (number >= 0)
    mean = {name: statistics.mean(seconds) for name, seconds in times.items()}
    for what, name, peer, target in (
        ("ferry, on the login node", "ferry", "sbatch", 0.5),
        ("submitit, on the login node", "submitit", "sbatch", None),
        ("ferry, 30 ms away", "ferry by ssh", "ssh sbatch", 0.5),
    ):
        detail = f"{mean[name]:.2f} s; {peer} {mean[peer]:.2f} s ({mean[name] / mean[peer]:.2f}x)"
        yield Figure(f"after sbatch: {what}", mean[name] - mean[peer], "s", detail, at_most=target)


def _await_tick(cluster, phase_s):
    """A batch job starts on the scheduler's tick, and so shows when that is."""
    mark = cluster.folder / "tick"
    mark.unlink(missing_ok=True)
    cluster.run("sbatch", "-o", mark, "--wrap=true", check=True)
    while not mark.exists():
        time.sleep(0.002)
    time.sleep(1 + phase_s)


def _time_to_first_line(lab, command, env, logs):
    """Ferry's line is read from its output, and the others' from the log that Slurm writes."""
    for log in logs.iterdir():
        log.unlink()
    began = time.perf_counter()
    with (
        open(logs / "command.out", "w") as output,
        subprocess.Popen(
            command,
            shell=True,
            cwd=lab.project,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
        ),
    ):
        while not any("first line" in log.read_text() for log in logs.glob("*.out")):
            assert time.perf_counter() - began < 60, command
            time.sleep(0.005)
        return time.perf_counter() - began
