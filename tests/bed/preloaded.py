"""Runs `ferry` in a fork of a process that has imported it, which saves most of a command's time.

Commands that a test waits for come this way. Those that it signals, or gives a terminal or
variables of their own, start a new interpreter as a user's do.
"""

import atexit
import gc
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from importlib import import_module

_PACKAGES = ("cli", "jobs", "plan", "link", "backends")
_LIBRARIES = ("rich.console", "rich.table", "rich.progress", "pathspec", "yaml")


def run(command, cwd, env):
    """Return the exit status, stdout and stderr of the command, whose stdin is empty."""
    with ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        streams = [stack.enter_context(tempfile.TemporaryFile("a+b")) for _ in range(2)]
        request = json.dumps([list(map(os.fsdecode, command)), str(cwd), env]).encode()
        socket.send_fds(_server(), [request], [each.fileno() for each in (theirs, *streams)])
        theirs.close()
        answers = stack.enter_context(ours.makefile())
        pid = int(answers.readline())
        try:
            status = int(answers.readline())
        except BaseException:  # the test has run out of time
            os.kill(pid, signal.SIGKILL)
            raise
        for stream in streams:
            stream.seek(0)
        return status, *(stream.read() for stream in streams)


@cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-I", __file__],
            env={"LANG": "C.UTF-8"},
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    atexit.register(lambda: (ours.close(), server.wait()))
    return ours


def _serve():
    for name in _PACKAGES:
        package = import_module(f"gpuferry.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    for name in _LIBRARIES:
        import_module(name)
    gc.freeze()
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (received := socket.recv_fds(requests, 2**17, 3))[0]:
        if os.fork() == 0:
            requests.close()
            _be_ferry(*json.loads(received[0]), *received[1])
        for descriptor in received[1]:
            os.close(descriptor)


def _be_ferry(command, cwd, env, answers, stdout, stderr):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.set_inheritable(answers, False)
    os.write(answers, b"%d\n" % os.getpid())
    for standard, received in enumerate((stdout, stderr), 1):
        os.dup2(received, standard)
        os.close(received)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, really_exit = command, os._exit

    def report_and_exit(status):
        os.write(answers, b"%d\n" % status)
        really_exit(status)

    os._exit = report_and_exit
    sys.modules["gpuferry.cli"].main()


if __name__ == "__main__":
    _serve()
