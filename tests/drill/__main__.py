"""`make drill`"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.bed import needs
from tests.drill import checks, runner, summary
from tests.drill.ground import Ground

_INSIDE = "FERRY_TEST_DRILL"


def main():
    parser = argparse.ArgumentParser("python -m tests.drill")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=500)
    options = parser.parse_args()
    if _INSIDE not in os.environ:
        _start_again_in_namespaces()
    folder, began = Path(tempfile.mkdtemp(prefix="drill-")), time.monotonic()
    with ExitStack() as stack:
        ground = Ground(folder, stack)
        evidence, faults = runner.drill(ground, options.seed, options.jobs)
        if violations := list(dict.fromkeys(checks.violations(evidence))):
            (folder / "story").write_text(
                "\n".join([*violations, *summary.story(evidence, faults)])
            )
    print(f"seed {options.seed}, {time.monotonic() - began:.0f} s")
    for title, tally in summary.figures(evidence, faults).items():
        parts = ", ".join(f"{count} {name}" for name, count in tally.most_common())
        print(f"{title}: {tally.total()} ({parts})")
    print(*summary.of_suspects(evidence, faults, violations), sep="\n")
    print(*violations, f"violations: {len(violations)}", sep="\n")
    if violations:
        sys.exit(f"what happened is in {folder}/story")
    shutil.rmtree(folder)


def _start_again_in_namespaces():
    """There its kills can reach only its own processes, and no mount or process outlives it."""
    needs.root()
    os.environ[_INSIDE] = "1"
    namespaces = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]
    reaper = ["bash", "-c", 'trap exit INT; "$@" & wait $!', "drill"]
    os.execvp("unshare", [*namespaces, *reaper, sys.executable, "-m", __package__, *sys.argv[1:]])


main()
