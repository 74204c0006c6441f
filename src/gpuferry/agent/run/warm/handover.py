"""Turns a fork of a warmer into a job's attempt.

The fork forks the job, which waits at a gate, and then replaces itself with the usual shim. So a
warm job has the same parent as any other, and runs only once the shim has claimed the attempt.
"""

from __future__ import annotations

import array
import json
import os
import pickle
import socket
from contextlib import suppress
from pathlib import Path

from gpuferry.agent.run import shim
from gpuferry.agent.run.launch import Launch
from gpuferry.agent.run.streams import Streams
from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.system.this_agent import agent_command


def start(
    connection: socket.socket, job: Job, attempt: Attempt, launch: Launch, streams: Streams
) -> None:
    """Start an attempt as `shim.start` does, but in the fork at the other end of `connection`."""
    started, announce = os.pipe()
    gate, opener = os.pipe()
    pickled = pickle.dumps((str(job.root.path), job.id, attempt.number, streams, announce, opener))
    descriptors = [*streams.descriptors, *launch.inherited, announce, gate, opener]
    request = {
        "descriptors": descriptors,
        "shim": agent_command("keep-warm", pickled.hex()),
        "shim_variables": dict(os.environ),
        "command": launch.command,
        "folder": str(launch.folder),
        "variables": launch.variables,
        "standard": [streams.stdin, streams.stdout, streams.stderr],
        "terminal": streams.terminal,
        "inherited": launch.inherited,
        "gate": gate,
    }
    with connection, suppress(OSError):
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
        connection.sendmsg([b" "], [rights])
        connection.sendall(json.dumps(request).encode() + b"\n")
    for descriptor in (announce, gate, opener):
        os.close(descriptor)
    os.read(started, 1)
    os.close(started)
    if attempt.start():
        streams.close_piped_input()
    else:
        attempt.note("starting cold: the warm process has gone")
        shim.start(job, attempt, launch, streams)


def keep(pickled: str, leader: str) -> None:
    """Become the shim, in the process whose child `leader` waits at the gate."""
    root, job_id, number, streams, announce, opener = pickle.loads(bytes.fromhex(pickled))
    job = Job.open(Root(Path(root)), job_id)

    def open_gate() -> int:
        os.write(opener, b".")
        return int(leader)

    shim.Shim(job, job.task.attempt(number), streams).keep(open_gate, announce)
