"""The shim: the parent process of an attempt, which does as little as it can so as never to fail.

It owns the streams, adopts orphans, records the exit status, and lives until the job's last process
has ended. Forked from the supervisor, it shares that process's lock on the GPU lease.
"""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import subprocess
import termios
import time
from contextlib import suppress
from typing import Callable

from gpuferry.agent.run.launch import Launch
from gpuferry.agent.run.streams import Keyboard, Streams
from gpuferry.agent.store import error_log
from gpuferry.agent.store.attempts import Attempt, Start
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import processes
from gpuferry.core.system.processes import Process
from gpuferry.core.system.waiting import Wakeup

_TICK_S = 0.5


def start(job: Job, attempt: Attempt, launch: Launch, streams: Streams) -> None:
    """Fork the shim, and return once it has started the job or found it started.

    A shim that cannot record the start, as on a full disk, passes its error on to this process.
    """
    started, announce = os.pipe()
    if os.fork() == 0:
        try:
            Shim(job, attempt, streams).keep(lambda: _spawn(launch, streams), announce)
        except Exception:
            error_log.record(job.root, f"the shim of job {job.id}")
        finally:
            os._exit(0)
    os.close(announce)
    error_number = os.read(started, 1)
    os.close(started)
    if error_number:
        raise OSError(ord(error_number), os.strerror(ord(error_number)))
    streams.close_piped_input()


def _spawn(launch: Launch, streams: Streams) -> int:
    def take_terminal() -> None:
        assert streams.terminal is not None
        fcntl.ioctl(streams.terminal, termios.TIOCSCTTY, 0)

    leader = subprocess.Popen(
        launch.command,
        cwd=launch.folder,
        env=launch.variables,
        stdin=streams.stdin,
        stdout=streams.stdout,
        stderr=streams.stderr,
        pass_fds=launch.inherited,
        start_new_session=True,
        preexec_fn=None if streams.terminal is None else take_terminal,
    )
    # Without this, `Popen.__del__` could reap a quick job, whose exit status the shim needs.
    leader.returncode = 0
    return leader.pid


class Shim:
    def __init__(self, job: Job, attempt: Attempt, streams: Streams) -> None:
        os.setsid()
        processes.set_name("ferry-keeper")
        processes.adopt_orphans()
        self._job = job
        self._attempt = attempt
        self._streams = streams
        self._wakeup = Wakeup(signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
        self._keyboard = Keyboard(streams)

    def keep(self, spawn: Callable[[], int], announce: int) -> None:
        """Run the attempt to its end. `spawn` starts the job as a child, and returns its id."""
        # The machine's count is the last resort, since other users' processes raise it too.
        counter = processes.cgroup_oom_counter() or processes.MACHINE_OOM_COUNTER
        kills = processes.oom_kills(counter)
        start = Start(Process.current(), self._keyboard.address, time.monotonic(), kills, counter)
        try:
            if not self._attempt.begin(start):
                return
        except OSError as error:
            os.write(announce, bytes([error.errno or errno.EIO]))
            return
        try:
            leader = spawn()
        except OSError as error:
            os.write(self._streams.stderr, f"{error.filename}: {error.strerror}\n".encode())
            self._streams.copy_to_logs()
            self._record_exit(127 if isinstance(error, FileNotFoundError) else 126)
            return
        with suppress(OSError):
            if process := Process.find(leader):
                self._job.task.write_using_ballast(
                    self._attempt.leader_record, {"process": process}
                )
        os.close(announce)
        self._serve(leader)

    def _serve(self, leader: int) -> None:
        listener = self._keyboard.listener.fileno()
        while True:
            ended, any_left = processes.reap_children()
            self._streams.copy_to_logs()
            if leader in ended:
                self._record_exit(ended[leader])
            if not any_left:
                return
            self._keyboard.feed()
            readable = [listener, *self._streams.sources]
            if listener in self._wakeup.sleep(_TICK_S, readable, self._keyboard.blocked_on):
                self._keyboard.accept()

    def _record_exit(self, exit_code: int) -> None:
        with suppress(OSError):
            self._attempt.record_exit(exit_code)
