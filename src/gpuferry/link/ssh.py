"""The transport over the user's own `ssh`, which shares one login among many commands."""

import fcntl
import itertools
import os
import re
import shlex
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError, LinkCut, LinkLost, UsageError
from gpuferry.core.system.waiting import duration_s
from gpuferry.link import bundle
from gpuferry.link.head_start import head_start
from gpuferry.link.socket_files import answers, live_socket, open_lock, private_folder
from gpuferry.link.transport import USE_ANOTHER_ROOT, Unprepared, last_line

# sshd allows ten sessions on a connection, and a session that has just ended may still count.
_SESSIONS_PER_LOGIN = 8
_SLOTS_FOR_LANES = 5  # the rest are kept for other commands, which would otherwise log in again
_BEFORE_LOGIN = re.compile(
    r"connect to host|resolve hostname|kex_exchange|banner exchange|(closed|reset) by \S+ port"
    r"|Unable to negotiate|[Bb]ad (configuration|owner)"
)

_NO_WAY_THERE = re.compile(r"connect to host|resolve hostname|kex_exchange|banner exchange")
_CONNECTING_S = 15
_LOGGING_IN_S = 180  # for a person to approve a second factor
_MOST_UNANSWERED_LOGINS = 2

# Logins in a row that waited and then failed, by host. Each may have sent a prompt to a phone.
_unanswered: Counter[str] = Counter()


class SshTransport:
    agent_may_linger = True
    unwritable_root_hint = USE_ANOTHER_ROOT
    is_unattended = False  # True in `top` and `ui`, which keep reconnecting by themselves
    may_prompt = True  # False if the program needs the terminal for something else

    def __init__(self, destination: str) -> None:
        if not re.fullmatch(r"[^\s-]\S*", destination):
            raise UsageError(f"{destination!r} is not an ssh destination", "--on HOST or USER@HOST")
        self.name = destination
        try:
            words = shlex.split(os.environ.get("FERRY_SSH", "")) or ["ssh"]
        except ValueError as error:
            raise UsageError(f"cannot split FERRY_SSH into words: {error}") from None
        self._ssh = [os.path.expanduser(word) for word in words]
        identity = repr((self._ssh, destination, os.environ.get("FERRY_HOME")))
        self._stem = files.digest_of(os.fsencode(identity))[:8]
        self._slot: tuple[int, int] | None = None  # the session slot's number, and its lock
        self._login_lock: int | None = None
        self._folder = self._users_path = ""
        self._login_began: float | None = None  # None if the last command needed no login
        self._is_proxied = self._was_unanswered = False

    def command(self) -> list[str]:
        command = self._running(bundle.shell_line())
        if self._slot and self._slot[0] == 0 and self._login_lock is None:
            head_start.note(self._slot_name(0), self._login_name(0), command)
        return command

    def lane_command(self, held: ExitStack) -> list[str] | None:
        if not (self._slot and (path := self._open_socket())):
            return None
        first = self._slot[0] // _SESSIONS_PER_LOGIN * _SESSIONS_PER_LOGIN
        if not (slot := self._take_slot(self._folder, range(first, first + _SLOTS_FOR_LANES))):
            return None
        held.callback(os.close, slot[1])
        return [*self._without_login(path), "-T", "--", self.name, bundle.shell_line()]

    def _without_login(self, socket_path: str) -> list[str]:
        """Return the start of a command that uses this shared connection, or else fails."""
        settings = ("ProxyCommand=false", "ClearAllForwardings=yes", "RemoteCommand=none")
        return [*self._ssh, "-S", socket_path, *(f"-o{setting}" for setting in settings)]

    def prepare(self, say: Callable[[str], None], *, for_job: bool) -> bool:
        if not for_job:
            return False
        from gpuferry.link import tools

        def run(script: str, stdin: bytes) -> "subprocess.CompletedProcess[bytes]":
            try:
                return subprocess.run(
                    self._running(f"sh -c '{script}'"), input=stdin, capture_output=True
                )
            finally:
                self.settled()

        say(f"{self.name} has no Python 3.8 or newer; installing one there")
        tools.install_python(self.name, run)
        return True

    def _running(self, line: str) -> list[str]:
        settings = ["RemoteCommand=none", "ClearAllForwardings=yes", *self._sharing()]
        settings += [] if self.may_prompt else ["BatchMode=yes"]
        options = [word for setting in settings for word in ("-o", setting)]
        return [*self._ssh, "-T", *options, "--", self.name, line]

    def settled(self) -> None:
        began, self._login_began, self._was_unanswered = self._login_began, None, False
        if began is not None:
            was_slow = time.monotonic() - began > duration_s("human-login", 3)
            # This file exists if the last login was too quick to have needed a person.
            quick = Path(self._folder, f"{self._stem}.quick")
            if self._open_socket():
                del _unanswered[self._stem]
                files.remove(quick)
                if not was_slow:
                    with suppress(OSError):
                        quick.touch()
            # ssh drops a jump host's messages, so one that is down looks like one that waits.
            elif not (self._is_proxied and quick.exists()):
                self._was_unanswered = was_slow
        self._end_login()

    def _open_socket(self) -> str | None:
        """Return the socket of the connection that this link shares, once it has logged in."""
        own = self._slot and live_socket(self._folder, self._login_name(self._slot[0]))
        return own or (self._users_path if answers(self._users_path) else None)

    def _end_login(self) -> None:
        if self._login_lock is not None:
            os.close(self._login_lock)
            self._login_lock = None

    def drop_if_dead(self, patience_s: float) -> bool:
        """Probe sshd, and if it does not answer, let no further command use the connection.

        ssh's keep-alives cannot do this quickly, since their limit is also that of the login.
        """
        path = self._open_socket()
        if not path or self._users_settings().get("serveraliveinterval") != "0":
            return False
        # sshd refuses a subsystem without starting a shell, which may be what is slow.
        shared = self._without_login(path)
        try:
            _run_unheard([*shared, "-Ts", "--", self.name, "ferry-keepalive"], patience_s)
        except subprocess.TimeoutExpired:
            # `exit` would end the user's own sessions, which may outlast the outage.
            ending = "stop" if path == self._users_path else "exit"
            with suppress(subprocess.TimeoutExpired):
                _run_unheard([*shared, "-O", ending, "--", self.name], patience_s)
            return True
        return False

    def close(self) -> None:
        if self._slot:
            os.close(self._slot[1])
            self._slot = None

    def explain(self, exit_status: int, stderr: str) -> FerryError:
        host, said = self.name, last_line(stderr)
        if "IDENTIFICATION HAS CHANGED" in stderr or "Host key for" in stderr:
            removal = re.search(r"ssh-keygen -f .*", stderr)
            return FerryError(
                f"the host key of {host} has changed, so ssh refuses to log in",
                "ask its administrator whether it was reinstalled, and only then run "
                + (removal[0].strip() if removal else "ssh-keygen -R HOST"),
            )
        if "Host key verification failed" in stderr:
            return FerryError(
                f"ssh does not know the host key of {host}", f"ssh {host}, to check it"
            )
        if refusal := re.search(r".*(Permission denied \(|authentication failures).*", stderr):
            return FerryError(
                f"login to {host} was refused: {refusal[0].strip()}",
                f"check the user name and key with `ssh {host}`; ssh-copy-id installs a key",
            )
        if exit_status == bundle.NO_PYTHON:
            return Unprepared(
                f"{host} has no Python 3.8 or newer on its PATH",
                "ferry run or ferry doctor, which install one",
            )
        if self._was_unanswered and (self._is_proxied or not _NO_WAY_THERE.search(stderr)):
            _unanswered[self._stem] += 1
            if _unanswered[self._stem] >= _MOST_UNANSWERED_LOGINS:
                return FerryError(
                    f"nobody completed the login to {host}, so ferry has stopped trying: {said}",
                    f"check that `ssh {host}` works; jobs go on, and ferry logs -f follows one",
                )
        is_cut = exit_status not in range(255) and not _BEFORE_LOGIN.search(stderr)
        kind = LinkCut if is_cut else LinkLost
        return kind(f"cannot reach {host}: {said}", f"check that `ssh {host}` works")

    def _sharing(self) -> list[str]:
        if not (folder := private_folder()):
            hint = "set XDG_RUNTIME_DIR to a short one"
            raise FerryError("found no private folder for ssh's sockets", hint)
        self._slot = self._slot or self._take_slot(folder, itertools.count())
        assert self._slot
        self._folder, login = folder, self._login_name(self._slot[0])
        own = ["ControlMaster=auto", f"ControlPath={folder}/{login}-%C", "ControlPersist=10m"]
        if live_socket(folder, login):
            return [*own, *_time_limits({})]
        # One process logs in and the others wait for it, or each would prompt.
        self._login_lock = open_lock(f"{folder}/{self._stem}.login")
        fcntl.flock(self._login_lock, fcntl.LOCK_EX)
        settings = self._users_settings()
        is_first = self._slot[0] < _SESSIONS_PER_LOGIN
        users_path = self._users_path = settings.get("controlpath", "") if is_first else ""
        if live_socket(folder, login):
            self._end_login()
            sharing = own
        elif answers(users_path):
            self._end_login()
            sharing = ["ControlMaster=no"]
        elif self.is_unattended and _unanswered[self._stem] >= _MOST_UNANSWERED_LOGINS:
            self._end_login()
            self.close()
            raise FerryError(
                f"nobody completed the login to {self.name}, so ferry has stopped trying",
                f"ferry ls --on {self.name}, whose login is then shared",
            )
        else:
            self._login_began, self._is_proxied = time.monotonic(), _is_proxied(settings)
            sharing = own
            # Use the user's own socket, so that their ssh commands share this login too.
            if users_path and settings.get("controlmaster") == "auto":
                sharing = ["ControlPersist=10m"] if settings.get("controlpersist") == "no" else []
        return [*sharing, *_time_limits(settings)]

    def _slot_name(self, slot: int) -> str:
        return f"{self._stem}.seat{slot}"

    def _login_name(self, slot: int) -> str:
        return f"{self._stem}-{slot // _SESSIONS_PER_LOGIN}"

    def _users_settings(self) -> dict[str, str]:
        try:
            done = subprocess.run(
                [*self._ssh, "-G", "--", self.name], stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError:
            return {}  # starting the connection will say why
        return dict(line.partition(" ")[::2] for line in os.fsdecode(done.stdout).splitlines())

    def _take_slot(self, folder: str, numbers: Iterable[int]) -> tuple[int, int] | None:
        """Take a free session slot of a shared connection. It is held until its lock is closed."""
        for number in numbers:
            lock = open_lock(f"{folder}/{self._slot_name(number)}")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
            else:
                return number, lock
        return None


def _is_proxied(settings: dict[str, str]) -> bool:
    return "proxyjump" in settings or "proxycommand" in settings


def _time_limits(settings: dict[str, str]) -> list[str]:
    """Return ferry's limits, for those that the user's configuration leaves unset."""
    limits = []
    if settings.get("connecttimeout", "none") == "none":
        # The login to a jump host counts as connecting.
        limits += [f"ConnectTimeout={_LOGGING_IN_S if _is_proxied(settings) else _CONNECTING_S}"]
    if settings.get("serveraliveinterval", "0") == "0":
        limits += ["ServerAliveInterval=5", f"ServerAliveCountMax={_LOGGING_IN_S // 5}"]
    return limits


def _run_unheard(command: list[str], limit_s: float) -> None:
    nothing = subprocess.DEVNULL
    subprocess.run(command, stdin=nothing, stdout=nothing, stderr=nothing, timeout=limit_s)
