"""An idle agent with its imports done, which forks to serve the same login's next command."""

from __future__ import annotations

import gc
import os
import socket
from pathlib import Path
from typing import NoReturn

from gpuferry.agent.gpus import reading
from gpuferry.agent.main import roles
from gpuferry.agent.main.handed_streams import receive_streams
from gpuferry.agent.main.server import serve
from gpuferry.agent.run import logout, spawning
from gpuferry.agent.store.root import Root
from gpuferry.core.system import processes

IDLE_S = 180


def start_serving(root: str, address: str | None) -> NoReturn:
    """Serve this connection, and with an `address`, leave a standby there for later ones."""
    gc.freeze()  # otherwise garbage collection would copy the pages that forks can share
    if address and os.fork() == 0:
        try:
            _stand_by(root, address)
        finally:
            os._exit(0)
    serve(root)


def _stand_by(root: str, address: str) -> None:
    spawning.leave_login()
    processes.set_name("ferry-standby")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)  # fails, and so ends this process, if another standby was quicker
    listener.listen()
    listener.settimeout(IDLE_S)
    roles.preload()
    for module in ("controller", "node.runner"):
        __import__(f"gpuferry.agent.distributed.{module}")
    reading.preload()
    logout.get_ready()
    gc.freeze()
    shared = roles.fork_server(Root(Path(root)), to_close=[listener.fileno()])
    while True:
        with listener.accept()[0] as boot:
            processes.reap_children()
            if processes.is_same_user(boot) and os.fork() == 0:
                listener.close()
                _take_over(boot)
                serve(root, shared)


def _take_over(boot: socket.socket) -> None:
    """Adopt the standard streams that `boot.hand_over` sends."""
    processes.set_name("ferry-agent")
    for standard, received in enumerate(receive_streams(boot)):
        os.dup2(received, standard)
        os.close(received)
