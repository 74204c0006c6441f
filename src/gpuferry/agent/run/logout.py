"""Keeps jobs alive on hosts whose logind kills a user's processes at logout."""

from __future__ import annotations

import os
import pwd
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from gpuferry.core.system.files import names_in
from gpuferry.core.system.this_agent import host_name

_FOLDERS = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")
_SCOPE = ("systemd-run", "--user", "--scope", "--quiet", "--collect")


def warning() -> str | None:
    if not _kills_at_logout() or surviving_scope():
        return None
    return (
        f"{host_name()} kills your processes at logout, so the job will end when your last "
        "connection does; ask an administrator for `loginctl enable-linger` for your account"
    )


@lru_cache(maxsize=None)
def surviving_scope() -> tuple[str, ...]:
    """Return the prefix that runs a command outside the login, if that is needed and possible."""
    if not _kills_at_logout():
        return ()
    lingers = os.path.exists(f"/var/lib/systemd/linger/{_user()}") or _succeeds(
        "loginctl", "--no-ask-password", "enable-linger"
    )
    return _SCOPE if lingers and _succeeds(*_SCOPE, "true") else ()


def get_ready() -> None:
    """Read logind's settings now, so that later forks need not."""
    with suppress(OSError):
        _kills_at_logout()


@lru_cache(maxsize=None)
def _kills_at_logout() -> bool:
    settings = _settings()
    if not settings:
        return False
    only = settings.get("KillOnlyUsers", "").split()
    if _user() in (settings.get("KillExcludeUsers") or "root").split():
        return False
    if only:
        return _user() in only
    return settings.get("KillUserProcesses", "no").lower() in ("yes", "true", "on", "1")


def _settings() -> dict[str, str]:
    mains = [path for path in (f"{f}/logind.conf" for f in _FOLDERS) if os.path.exists(path)]
    drop_ins = {
        name: f"{folder}/logind.conf.d/{name}"
        for folder in _FOLDERS
        for name in names_in(Path(folder, "logind.conf.d"))
        if name.endswith(".conf")
    }
    paths = [*mains[-1:], *(drop_ins[name] for name in sorted(drop_ins))]
    text = "\n".join(Path(p).read_text(errors="replace") for p in paths if os.access(p, os.R_OK))
    # The stock file shows, commented out, the default that this build was compiled with.
    compiled = re.findall(r"^#(KillUserProcesses)=(\S+)", text, re.MULTILINE)
    return dict(
        compiled + re.findall(r"^[ \t]*(Kill\w+)[ \t]*=[ \t]*(.*?)\s*?$", text, re.MULTILINE)
    )


def _user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def _succeeds(*command: str) -> bool:
    import subprocess

    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0
