"""Runs TensorBoard on this machine: the user's own, or one that uv fetches."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.this_agent import RUNTIME_FOLDER
from gpuferry.core.system.threads import in_background
from gpuferry.jobs.reporter import Reporter


@contextmanager
def serving(
    folders: Mapping[str, Path], port: int | None, reporter: Reporter
) -> Iterator[tuple["subprocess.Popen[str]", str]]:
    """Run TensorBoard on loopback during the block, and yield its process and its link."""
    named = ",".join(f"{re.sub('[,:/]', '_', name)}:{folder}" for name, folder in folders.items())
    first, *others = folders.values()
    # The fast loader would keep reading a file that a newer copy has replaced.
    options = [
        f"--logdir_spec={named}" if others else f"--logdir={first}",
        "--host=127.0.0.1",
        "--load_fast=false",
        "--detect_file_replacement=true",
    ]
    command = [*_program(first, reporter), *options, *([f"--port={port}"] if port else [])]
    variables = dict(os.environ)
    if sys.platform == "linux":  # only Linux lists the owners of sockets
        command.append("--only-this-user")
        paths = filter(None, [f"{RUNTIME_FOLDER}/startup", variables.get("PYTHONPATH")])
        variables.update(PYTHONPATH=os.pathsep.join(paths), FERRY_TENSORBOARD="1")
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=variables,
    ) as server:
        assert server.stderr
        try:
            said = []
            for line in server.stderr:
                if link := re.search(r"TensorBoard \S+ at (http\S+)", line):
                    in_background(server.stderr.read)
                    yield server, link[1]
                    return
                said.append(line.strip())
            raise FerryError(f"TensorBoard did not start: {' '.join(said[-3:])}", "another --port")
        finally:
            server.terminate()


def _program(folder: Path, reporter: Reporter) -> list[str]:
    beside = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
    if own := shutil.which("tensorboard", path=beside):
        with open(own, "rb") as script:
            # pipx starts Python with -E, which would ignore the hook on PYTHONPATH.
            ignoring = re.match(rb"#!(\S+) -\w*[EI]", script.readline())
        return [os.fsdecode(ignoring[1]), own] if ignoring else [own]
    from uv import find_uv_bin

    reporter.say("there is no tensorboard here, so uv provides one")
    viewer = ["--with=xprof"] if any(folder.glob("profile/plugins/profile/*")) else []
    return [find_uv_bin(), "tool", "run", "--quiet", *viewer, "tensorboard"]
