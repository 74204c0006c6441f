"""Installs the programs that the client sent, such as uv, and runs programs for a job."""

from __future__ import annotations

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Callable, Mapping, Sequence

from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.root import Root
from gpuferry.core.system import files, processes, tempfiles


class ToolFailed(Exception):
    """A program exited with an error. The message is what it wrote to stderr."""

    def __init__(self, errors: str, output: str) -> None:
        super().__init__(errors)
        self.output = output

    @property
    def tail(self) -> str:
        """The last lines of the message, each indented on a line of its own."""
        lines = [x for x in str(self).splitlines() if x.strip() and not x.startswith("Using ")]
        return "".join(f"\n    {line}" for line in lines[-25:])


def install(root: Root, name: str, digest: str) -> Path:
    program = root.tool(name, digest)
    files.private_folder(program.parent)
    if not program.exists():
        info = os.stat(blob := BlobStore(root).path(digest))
        with tempfiles.replacing(program) as temporary:
            files.copy_file(blob, temporary, info.st_size, 0o700, info.st_mtime_ns)
            files.sync(temporary)
    return program


def run(
    command: Sequence[str | Path],
    variables: Mapping[str, str],
    cwd: Path,
    check: Callable[[], None],
) -> str:
    """Run a program and return its output. It is killed if `check`, called meanwhile, raises."""
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        # An orphaned tool would keep writing where the next supervisor builds.
        preexec_fn=processes.die_with_parent,
    ) as process:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output, errors = process.communicate(timeout=0.2)
                    break
                check()
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    stdout, stderr = (text.decode(errors="replace").strip() for text in (output, errors))
    if process.returncode:
        raise ToolFailed(stderr, stdout)
    return stdout
