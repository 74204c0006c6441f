"""`python -m benchmarks [NAME...]`. Exits with 1 if a target is missed."""

import compileall
import os
import platform
import sys
import tempfile
from pathlib import Path

import gpuferry
from benchmarks import (
    distributed,
    interactive,
    kubernetes,
    launch,
    memory,
    privacy,
    scale,
    searching,
    sharing,
    slurm,
    training,
    transfer,
    views,
    warm,
)
from gpuferry.core.system import files
from tests.bed.lab import Lab

BENCHMARKS = {
    m.__name__.rpartition(".")[2]: m.measure
    for m in (
        *(launch, warm, training, transfer, memory, sharing, searching),
        *(slurm, distributed, privacy, interactive, kubernetes, views, scale),
    )
} | {
    "transfer-tenfold": transfer.measure_tenfold,
    "launch-baseline": launch.measure_against_baseline,
}


def main(names):
    compileall.compile_dir(Path(gpuferry.__file__).parent, quiet=1)  # as an installer does
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}")
    all_met = True
    for name in names or BENCHMARKS:
        lab = Lab(Path(tempfile.mkdtemp(prefix="ferry-bench-")))
        try:
            for figure in BENCHMARKS[name](lab):
                print(figure, flush=True)
                all_met &= figure.is_met
        finally:
            lab.close()
            files.remove(lab.folder)
    return 0 if all_met else 1


sys.exit(main(sys.argv[1:]))
