"""Runs JupyterLab for `ferry notebook`, with it and its kernels on private unix sockets.

Usage: IDLE_S
"""

from __future__ import annotations

import os
import secrets
import sys
from importlib import import_module
from typing import Any

from . import listening
from .idleness import Idleness


def require(module: str, packages: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        sys.exit(f"error: {sys.executable} lacks {error.name}\n  try: install {packages} in it")


def main(idle_s: float, folder: str) -> None:
    # Keep only the user's settings and workspaces: their configuration may set a port or password.
    for name, place in (("SETTINGS", "user-settings"), ("WORKSPACES", "workspaces")):
        os.environ.setdefault(
            f"JUPYTERLAB_{name}_DIR", os.path.expanduser(f"~/.jupyter/lab/{place}")
        )
    os.environ.update(JUPYTER_CONFIG_DIR=folder, JUPYTER_RUNTIME_DIR=folder)
    os.environ.update(JUPYTER_PREFER_ENV_PATH="1", JUPYTER_TOKEN=secrets.token_hex(24))
    lab = require("jupyterlab.labapp", "jupyterlab").LabApp
    address = os.path.join(folder, "lab")
    server = lab.initialize_server(
        [
            *(f"--ServerApp.sock={address}", "--ServerApp.allow_root=True", "--no-browser"),
            *("--KernelManager.transport=ipc", "--ServerApp.log_level=WARN"),
            f"--FileCheckpoints.checkpoint_dir={listening.attempt_path('checkpoints')}",
            "--NotebookNotary.db_file=:memory:",  # the home may be on NFS
            *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]
    )
    details = {"token": os.environ.pop("JUPYTER_TOKEN")}
    loop = import_module("tornado.ioloop").IOLoop.current()
    loop.add_callback(listening.announce, address, details)
    _end_when_idle(server, Idleness(idle_s))
    server.start()


def _end_when_idle(server: Any, idleness: Idleness) -> None:
    """Stop when kernels, terminals and saves are idle. Requests do not count, since pages poll."""
    latest: list[object] = [None]
    server.contents_manager.register_post_save_hook(lambda **_: idleness.touch())

    def check() -> None:
        manager, settings = server.kernel_manager, server.web_app.settings
        kernels = [manager.get_kernel(kernel) for kernel in manager.list_kernel_ids()]
        now = [settings.get("terminal_last_activity"), *(k.last_activity for k in kernels)]
        if now != latest or any(kernel.execution_state == "busy" for kernel in kernels):
            idleness.touch()
        latest[:] = now
        if idleness.has_lasted():
            timer.stop()
            server.stop()

    timer = import_module("tornado.ioloop").PeriodicCallback(check, 1000)
    timer.start()


if __name__ == "__main__":
    with listening.socket_folder() as private:
        main(float(sys.argv[1]), private)
