"""Makes the TensorBoard that `ferry tensorboard` starts answer only its own user."""

import socketserver
import sys
from importlib import import_module


def answer_only_this_user() -> None:
    """Patch TensorBoard's server, and remove the flag that makes an unpatched one exit."""
    is_from_this_user = import_module("_ferry_services.tcp_table").is_from_this_user
    socketserver.BaseServer.verify_request = lambda _, peer, __: is_from_this_user(peer)  # type: ignore
    sys.argv.remove("--only-this-user")
