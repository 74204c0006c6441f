"""Attaches to a job that runs on this machine: its keyboard, its ports, its services and shells.

On an unmanaged host the client's agent answers these calls itself. Under Slurm and Kubernetes it
relays them to an agent inside the allocation or the pod. See also `runtime.services`.

These calls cross releases, since a job keeps the agent that started it.
So their names and arguments never change.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Callable

from gpuferry.agent.env import apptainer, environments
from gpuferry.agent.run import launch, streams
from gpuferry.agent.store.attempts import ATTEMPT_MARK, Attempt
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.rpc import relay
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import Process, is_same_user
from gpuferry.core.system.this_agent import PYTHON_FLAGS, RUNTIME_FOLDER

_LIBRARY = Path(RUNTIME_FOLDER, "library")
_LONGEST_POLL_S = 1
_SHELL_START_S = 30


class AttachCalls:
    """The calls that have to run on the same machine as the job's processes."""

    def __init__(self, root: Root) -> None:
        self._root = root

    def on_input(self, channel: Channel, job: str, header: list[Any]) -> bool:
        """Pass the bytes that follow to the job's stdin. Return False if it is not running."""
        task, data = Job.open(self._root, job).task, b"".join(channel.chunks())
        start = task.last_attempt().start()
        return bool(start and streams.deliver(start.socket, streams.Input(*header), data))

    def on_connect(self, channel: Channel, job: str, port: int) -> None:
        Job.open(self._root, job)  # raises if there is no such job
        relay.connect(channel, port)

    def on_dial(self, channel: Channel, job: str, name: str) -> None:
        """Wait for a service to announce itself, send its details, and join the channel to it."""
        found = Job.open(self._root, job)
        record = _record(_worker_of(found), name)
        wait_until(lambda: record.exists() or not found.status().is_active, channel)
        with socket.socket(socket.AF_UNIX) as service:
            try:
                announced = json.loads(record.read_text())
                service.connect(announced["address"])
                if not is_same_user(service):
                    raise ConnectionRefusedError
            except (FileNotFoundError, ConnectionRefusedError):
                raise FerryError(f"job {job} has ended") from None
            channel.send(announced["details"])
            relay.join(channel, service)

    def on_visit(self, channel: Channel, job: str, name: str) -> None:
        """Start a shell's service with the folder and the variables of the job's program."""
        found = Job.open(self._root, job)
        worker = _worker_of(found)
        is_running = found.status().is_active
        service = (_beside_program if is_running else _after_end)(worker, name, channel)
        shell = subprocess.Popen(
            service.command,
            cwd=service.folder,
            env=service.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threads.in_background(shell.wait)
        wait_until(lambda: _record(worker, name).exists() or shell.returncode is not None, channel)
        if shell.returncode is not None:
            raise FerryError(f"could not start a shell in job {job}")


def _beside_program(worker: Job, name: str, channel: Channel) -> launch.Launch:
    """Return the command of a shell's service that has the variables of the running program."""
    deadline = time.monotonic() + _SHELL_START_S
    attempt = worker.task.last_attempt()
    wait_until(lambda: _program(worker, attempt) or time.monotonic() > deadline, channel)
    leader = _program(worker, attempt)
    if not (leader and leader.is_alive):
        raise FerryError(f"job {worker.id} is not running", f"ferry show {worker.id}")
    environ = os.fsdecode(Path(f"/proc/{leader.pid}/environ").read_bytes())
    variables = dict(entry.partition("=")[::2] for entry in environ.split("\0") if "=" in entry)
    # The shell must count as one of the job's processes. The service, which ends the shell, must
    # not, so it starts without the mark and sets it only for its children.
    variables.pop(ATTEMPT_MARK, None)
    return _in_python(worker, _service_arguments(attempt, leader.pid, name), variables)


def _after_end(worker: Job, name: str, _: Channel) -> launch.Launch:
    """Return the command of a shell's service in an ended job's environment, with no GPU."""
    attempt, environment = worker.task.last_attempt(), environments.recorded(worker)
    if not (environment and attempt.start() and worker.task.work.is_dir()):
        raise FerryError(f"job {worker.id} never started, so it has no folder", "ferry shell")
    if not os.path.exists(environment.image or environment.python):
        raise FerryError(
            f"the environment of job {worker.id} is not on this machine any more",
            f"ferry shell --from {worker.id}, which has its outputs and builds one",
        )
    arguments = _service_arguments(attempt, os.getpid(), name)
    command = launch.prepare(worker, attempt, environment, launch.confined_to([]), arguments)
    return launch.contained(worker, environment, command)


def _service_arguments(attempt: Attempt, lasts_as_long_as: int, name: str) -> list[str]:
    code = (
        f"import os, sys; sys.path.append({str(_LIBRARY)!r}); "
        f"os.environ[{ATTEMPT_MARK!r}] = {str(attempt.path)!r}; "
        "from _ferry_services import shell; shell.main(sys.argv[1:])"
    )
    return [*PYTHON_FLAGS, "-c", code, "--beside", str(lasts_as_long_as), name]


def wait_until(is_ready: Callable[[], object], channel: Channel) -> None:
    began = time.monotonic()
    while not is_ready():
        channel.sleep(min(0.005 + (time.monotonic() - began) / 30, _LONGEST_POLL_S))


def _program(worker: Job, attempt: Attempt) -> Process | None:
    """Return the main process of the job's program, once it has the job's variables."""
    if not worker.plan.container or attempt.exit_code() is not None:
        return attempt.leader()
    inside = apptainer.inside(attempt.processes(), attempt.leader())
    started = (process for process in inside if process.has_variable("FERRY_JOB"))
    return min(started, key=lambda process: (process.start, process.pid), default=None)


def _in_python(worker: Job, arguments: list[str], variables: dict[str, str]) -> launch.Launch:
    """Return a command for the agent's Python, or for the image's in a container of its own."""
    folder = worker.task.work / worker.plan.folder
    environment = environments.recorded(worker)
    if not (environment and environment.image):
        return launch.Launch([sys.executable, *arguments], folder, variables)
    if not environment.python:
        raise FerryError(f"a shell needs Python, and {worker.plan.image.name} has none")
    inside = launch.Launch([environment.python, *arguments], folder, variables)
    return launch.contained(worker, environment, inside)


def _record(worker: Job, name: str) -> Path:
    return worker.task.last_attempt().path / f"service-{os.path.basename(name)}.json"


def _worker_of(job: Job) -> Job:
    """Return the job itself, or a distributed job's first worker on the coordinating node."""
    if not job.plan.shape:
        return job
    from gpuferry.agent.distributed.node.tasks import tasks_of
    from gpuferry.core.model.topology import node_id

    tasks = tasks_of(Job.open(job.root, node_id(job.id, 0)))
    return next((task for task in tasks if task.task.role == "worker"), job)
