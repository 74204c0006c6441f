"""Repositories for tests, untouched by the settings of whoever runs them."""

import os
import subprocess

from tests.bed import needs

_SETTINGS = ("user.name=Tester", "user.email=tester@example.org", "protocol.file.allow=always")


def git(folder, *arguments, check=True):
    """Run git there, and return its exit status and output."""
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    done = subprocess.run(
        [needs.program("git"), *settings, "-C", folder, *arguments],
        env={"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"},
        capture_output=True,
        text=True,
    )
    assert not (check and done.returncode), done.stderr
    return done.returncode, done.stdout


def commit(folder, message="A change"):
    """Commit all that is not ignored, in a new repository if there is none. Return the id."""
    if not (folder / ".git").exists():
        git(folder, "init", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", "--message", message)
    return git(folder, "rev-parse", "HEAD")[1].strip()
