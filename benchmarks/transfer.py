"""One gigabyte that does not compress, up and down, from start to exit."""

import os
import statistics
import subprocess
import time

from benchmarks import by_hand
from benchmarks.figures import Figure
from benchmarks.memory import PeakMemory
from gpuferry.core.system import files

MEGABYTES = 1000
ROUNDS = 3


def measure(lab):
    with open(lab.write("data/big.bin"), "wb") as big:
        for _ in range(MEGABYTES):
            big.write(os.urandom(10**6))
    lab.write(".ferryignore", "data/\nback/\n")
    for round_trip_ms in (30, 0):
        relay = {"round_trip_s": round_trip_ms / 1000} if round_trip_ms else None
        host = lab.host(f"rtt{round_trip_ms}", relay=relay)
        rounds = [_one_round(lab, host) for _ in range(ROUNDS)]
        for direction in ("up", "down"):
            ours, theirs = (
                MEGABYTES / statistics.median(r[who, direction] for r in rounds)
                for who in ("ferry", "rsync")
            )
            yield Figure(
                f"1 GB {direction}, {round_trip_ms} ms round trip",
                ours / theirs,
                "x",
                f"{ours:.0f} MB/s; rsync {theirs:.0f} MB/s",
                at_least=0.8,
            )
        peak = max(r["memory"] for r in rounds)
        yield Figure("  memory meanwhile", peak, "MB", "client and agent together", at_most=150)


def _one_round(lab, host):
    for path in (host.root, host.home / "big.bin", lab.home / "ferry" / "cache", lab.runs):
        files.remove(path)
    files.remove(lab.project / "back")
    ferry = f"{lab.command[0]} run --on {host.name} --no-pull"
    _timed(lab, f"{ferry} -- true && {by_hand.ssh(lab, host)} {host.name} true")
    result = {}
    result["rsync", "up"] = _timed(lab, by_hand.rsync(lab, host, "data/big.bin", f"{host.name}:"))
    with PeakMemory(lab) as sending:
        result["ferry", "up"] = _timed(lab, f"{ferry} --data data -- test -s data/big.bin")
    _timed(lab, f"{ferry} -- ln {host.home}/big.bin output.bin")
    fetch = by_hand.rsync(lab, host, f"{host.name}:big.bin", "back/")
    result["rsync", "down"] = _timed(lab, fetch)
    with PeakMemory(lab) as fetching:
        result["ferry", "down"] = _timed(lab, f"{lab.command[0]} pull latest")
    assert (lab.runs / "latest" / "output.bin").stat().st_size == MEGABYTES * 10**6
    return {**result, "memory": max(sending.megabytes, fetching.megabytes)}


def _timed(lab, command):
    os.sync()  # so that nobody pays for the writes of the one before
    began = time.perf_counter()
    how = {"cwd": lab.project, "env": lab.env, "stdin": subprocess.DEVNULL}
    done = subprocess.run(command, shell=True, capture_output=True, text=True, **how)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - began
