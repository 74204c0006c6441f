"""A simulation of macOS for the client: Linux without /proc and the calls that only Linux has."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.bed import needs
from tests.bed.waiting import eventually

_FERRY = """
import _socket, fcntl, os, select, signal, socket, subprocess, sys, sysconfig, time
sysconfig.get_config_vars()  # their file is named after the platform
sys.platform = "darwin"
for module, names in {
    os: "copy_file_range eventfd fdatasync getxattr listxattr memfd_create O_PATH O_TMPFILE "
    "pidfd_open pipe2 posix_fadvise posix_fallocate sched_getaffinity setxattr splice waitid",
    fcntl: "F_GETPIPE_SZ F_OFD_GETLK F_OFD_SETLK F_OFD_SETLKW F_SETPIPE_SZ",
    select: "epoll",
    signal: "pidfd_send_signal SIGPWR SIGRTMIN sigtimedwait sigwaitinfo",
    socket: "SO_PEERCRED SOCK_CLOEXEC SOCK_NONBLOCK TCP_KEEPIDLE TCP_USER_TIMEOUT",
    _socket: "SO_PEERCRED SOCK_CLOEXEC SOCK_NONBLOCK",
    time: "CLOCK_BOOTTIME",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
def confstr(name): raise ValueError("unrecognized configuration name")
os.confstr = confstr
sys.argv[0] = "ferry"
from gpuferry.cli import main
main()
"""


def run_client_on(lab):
    needs.root()
    without_proc = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc; exec "$@"', "sh"]
    lab.command = [*without_proc, sys.executable, "-Ic", _FERRY]


@contextmanager
def seen_as_on_apfs(folder, place):
    """Show the folder at `place`, where case and the form of accents do not matter."""
    needs.root()
    rclone = Path(sys.prefix, "rclone/bin/rclone")
    if not (rclone.exists() and shutil.which("fusermount3")):
        needs.missing("needs rclone and fuse3: make test-all")
    place.mkdir()
    command = [rclone, "mount", "--config=", "--vfs-case-insensitive", folder, place]
    with subprocess.Popen(command) as server:
        try:
            eventually(place.is_mount)
            yield place
        finally:
            subprocess.run(["umount", "--lazy", place])
            server.kill()
