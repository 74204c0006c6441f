"""Data up and outputs down, from start to exit, beside the quicker of rsync and tar."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from benchmarks import by_hand
from benchmarks.figures import Figure
from benchmarks.memory import PeakMemory
from gpuferry.core.system import files
from tests.bed.lab import Lab

ROUND_TRIPS_MS = (30, 0, 100)
TARGETS_AT_MS = 30
_SETTLING_S = 2  # ferry does not trust a hash of a file younger than this


def measure(lab: Lab) -> Iterator[Figure]:
    yield from _measure(lab, ROUND_TRIPS_MS, scale=1, rounds=3)


def measure_tenfold(lab: Lab) -> Iterator[Figure]:
    yield from _measure(lab, [TARGETS_AT_MS], scale=10, rounds=1)


def _measure(lab: Lab, round_trips_ms, scale: int, rounds: int) -> Iterator[Figure]:
    lab.write(".ferryignore", "data/\nback/\n")
    routes = [Route(lab, round_trip_ms, rounds) for round_trip_ms in round_trips_ms]
    data = lab.project / "data"
    write_files(data, 10_000 * scale, 8000)
    for route in routes:
        yield from route.small_files(f"{10_000 * scale:,} files of 8 kB")
    files.remove(data)
    for route in routes:
        yield from route.large_file(300 * scale)
    files.remove(data)
    write_files(data, 100_000 * scale, 100)
    for route in routes:
        yield from route.unchanged(f"{100_000 * scale:,} files")


def write_files(folder: Path, count: int, size: int) -> None:
    """Write files that do not compress, a thousand to a folder."""
    for number in range(count):
        if number % 1000 == 0:
            (folder / f"class{number // 1000}").mkdir(parents=True)
        (folder / f"class{number // 1000}/sample{number}.jpg").write_bytes(os.urandom(size))
    time.sleep(_SETTLING_S)


class Route:
    """One host at some distance, which ferry, rsync and tar all reach over open connections."""

    def __init__(self, lab: Lab, round_trip_ms: int, rounds: int) -> None:
        relay = {"round_trip_s": round_trip_ms / 1000} if round_trip_ms else None
        self._lab, self._round_trip_ms, self._rounds = lab, round_trip_ms, rounds
        self._host = host = lab.host(f"rtt{round_trip_ms}", relay=relay)
        self._ssh = f"{by_hand.ssh(lab, host)} {host.name}"
        self._run = f"{lab.command[0]} run --on {host.name} --no-pull"
        self._up = {
            "rsync": by_hand.rsync(lab, host, "data", f"{host.name}:"),
            "tar": f"tar -c data | {self._ssh} tar -x",
            "ferry": f"{self._run} --data data -- test -d data",
        }
        self._down = {
            "rsync": by_hand.rsync(lab, host, f"{host.name}:data", "back/"),
            "tar": f"mkdir back && {self._ssh} tar -c data | tar -x -C back",
            "ferry": f"{lab.command[0]} pull latest",
        }

    def small_files(self, what: str) -> Iterator[Figure]:
        yield self._compare(f"{what} up", self._up, self._forget_uploads, 1.0)
        yield self._compare(f"{what} down", self._down, self._make_outputs, 1.0)
        self._remove_all()

    def large_file(self, megabytes: int) -> Iterator[Figure]:
        big, what = self._lab.write("data/big.bin"), f"{megabytes:,} MB"
        one_percent = megabytes * 10**4
        _write_noise(big, 0, megabytes * 10**6)
        time.sleep(_SETTLING_S)
        yield self._compare(f"{what} up", self._up, self._forget_uploads, 0.6)
        yield self._compare(f"{what} down", self._down, self._make_outputs, 0.6)

        def append(path: Path) -> None:
            _write_noise(path, path.stat().st_size, one_percent)

        def grow_output(who: str) -> None:
            if who == "rsync":  # which goes first. The job's file is a hard link to this one.
                append(self._host.home / "data" / "big.bin")

        def edit_data(edit: Callable[[], None]) -> Callable[[str], None]:
            return lambda who: edit() if who == "rsync" else None

        down, up = ({who: way[who] for who in ("rsync", "ferry")} for way in (self._down, self._up))
        self._make_outputs("rsync")
        self._time(down["rsync"])
        yield self._compare(f"{what} down, grown by 1%", down, grow_output, 1.0)
        self._forget_uploads("rsync")
        self._time(up["rsync"])
        yield self._compare(f"{what} up, grown by 1%", up, edit_data(lambda: append(big)), 1.0)
        middle = edit_data(lambda: _write_noise(big, 50 * one_percent, one_percent))
        yield self._compare(f"{what} up, 1% changed", up, middle, 1.0)
        self._remove_all()

    def unchanged(self, what: str) -> Iterator[Figure]:
        self._forget_uploads("ferry")
        with PeakMemory(self._lab, interval_s=0.1) as peaks:
            self._time(self._up["ferry"])
        self._time(self._up["tar"])
        self._time(self._up["rsync"])
        # To the job's first line, since a job that root runs has its data checked again at its end.
        starting = f"{self._run} --data data -- echo started"
        commands = {"rsync": self._up["rsync"], "ferry": starting}
        yield self._compare(f"{what}, unchanged", commands, lambda _: None, 1.0, to_first_line=True)
        if self._round_trip_ms == TARGETS_AT_MS:
            for side, peak in (("client", peaks.client_megabytes), ("host", peaks.host_megabytes)):
                yield Figure(f"  memory of the {side}, sending them", peak, "MB", at_most=80)
        self._remove_all()

    def _compare(
        self,
        what: str,
        commands: Mapping[str, str],
        prepare: Callable[[str], None],
        target: float,
        *,
        to_first_line: bool = False,
    ) -> Figure:
        times: dict[str, list[float]] = {who: [] for who in commands}
        for _ in range(self._rounds):
            for who, command in commands.items():
                prepare(who)
                times[who].append(self._time(command, to_first_line=to_first_line))
        medians = {who: statistics.median(seconds) for who, seconds in times.items()}
        detail = ", ".join(f"{who} {seconds:.2f} s" for who, seconds in medians.items())
        return Figure(
            f"{what}, {self._round_trip_ms} ms",
            medians.pop("ferry") / min(medians.values()),
            "x",
            detail,
            at_most=target if self._round_trip_ms == TARGETS_AT_MS else None,
        )

    def _forget_uploads(self, who: str) -> None:
        if who == "ferry":
            self._discard(self._host.root / "data", self._host.root / "store")
            self._discard(self._lab.home / "ferry" / "cache" / "data")
            self._time(f"{self._run} -- true")
        else:
            self._discard(self._host.home / "data")
            self._time(f"{self._ssh} true")

    def _make_outputs(self, who: str) -> None:
        if who == "ferry":
            self._time(f"{self._run} -- cp -al {self._host.home}/data data")
        else:
            self._discard(self._lab.project / "back")

    def _discard(self, *paths: Path) -> None:
        """Move paths out of the way. After many deletions, ext4 is slow to make new files."""
        trash = files.private_folder(self._lab.folder / "trash")
        for path in filter(Path.exists, paths):
            path.rename(trash / os.urandom(8).hex())

    def _remove_all(self) -> None:
        self._discard(self._host.home / "data", self._lab.project / "back", self._lab.runs)
        self._lab.ferry("clean", "--force", "--on", self._host.name)
        subprocess.run(["rm", "-rf", self._lab.folder / "trash"], check=True)

    def _time(self, command: str, *, to_first_line: bool = False) -> float:
        os.sync()  # so that nobody pays for the writes of the one before
        began, pipe = time.perf_counter(), subprocess.PIPE
        how = {"cwd": self._lab.project, "env": self._lab.env, "stdin": subprocess.DEVNULL}
        with subprocess.Popen(command, shell=True, stdout=pipe, stderr=pipe, **how) as process:
            if to_first_line and process.stdout.readline():
                seconds = time.perf_counter() - began
                complaints = process.communicate()[1]
            else:
                complaints = process.communicate()[1]
                seconds = time.perf_counter() - began
        assert process.returncode == 0, complaints.decode()
        return seconds


def _write_noise(path: Path, start: int, size: int) -> None:
    with open(path, "r+b") as file:
        file.seek(start)
        for _ in range(size // 10**6):
            file.write(os.urandom(10**6))
    time.sleep(1)  # rsync compares whole seconds
