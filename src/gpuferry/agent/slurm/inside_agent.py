"""An agent inside a running allocation, for what files cannot carry: keys, and connections."""

from __future__ import annotations

import os
import signal
import threading
from contextlib import suppress
from typing import Any, NoReturn

from gpuferry.agent.commands import agent_command
from gpuferry.agent.errors import FerryError, LinkLost
from gpuferry.agent.protocol import Channel, Connection
from gpuferry.agent.root import Root
from gpuferry.agent.slurm import commands
from gpuferry.agent.slurm.booking import Booked

_MARKER = b"gpuferry-inside\n"  # parts what a site's prologue prints from the frames
# A step that takes nothing from the job's own, and whose streams pass unchanged.
_STEP = (
    *("--overlap", "--nodes=1", "--ntasks=1", "--mem=0", "--job-name=ferry"),
    *("--mpi=none", "--cpu-bind=none", "--unbuffered", "--quiet"),
)


class InsideAgent:
    def __init__(self, root: Root, booked: Booked, node: str, *, sees_gpus: bool) -> None:
        step = [f"--jobid={booked.id}", f"--nodelist={node}", "--chdir=/", *_STEP]
        step += [] if sees_gpus else ["--gres=none"]
        agent = agent_command("inside", str(root.path))
        self._srun = commands.start_step([*step, *agent], booked.cluster)
        assert self._srun.stdin
        self._connection = Connection(self._srun.stdin.fileno())
        threading.Thread(target=self._read, args=[node], daemon=True).start()

    @property
    def is_open(self) -> bool:
        return self._connection.failure is None

    def relay(self, channel: Channel, operation: str, **arguments: Any) -> Any:
        """Make the same call there, and pass along what either end sends."""
        with self._connection.open(operation, **arguments) as inner:

            def pass_in() -> None:
                try:
                    _copy(channel, inner)
                    inner.end()
                except FerryError as error:
                    inner.abort(error)

            threading.Thread(target=pass_in, daemon=True).start()
            _copy(inner, channel)
            return inner.result()

    def _read(self, node: str) -> None:
        assert self._srun.stdin and self._srun.stdout
        with self._srun.stdout as output, suppress(ValueError, KeyError):
            if any(line.endswith(_MARKER) for line in output):
                self._connection.read_until_closed(output)
        self._connection.fail(LinkLost(f"could not enter the job on {node} with srun"))
        self._connection.close_output(self._srun.stdin.close)
        self._srun.wait()


def answer(root: str) -> NoReturn:
    from gpuferry.agent.server import serve

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # which is meant for the job's own steps
    os.write(1, _MARKER)
    serve(root, is_beside_job=True)


def _copy(source: Channel, sink: Channel) -> None:
    for item in source:
        if isinstance(item, bytes):
            sink.send_bytes(item)
        else:
            sink.send(item)
