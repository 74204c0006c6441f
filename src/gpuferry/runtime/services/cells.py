"""Runs a notebook's cells in order, for `ferry run`, and saves it in place as they finish.

Usage: NOTEBOOK [ARG...]
"""

from __future__ import annotations

import os
import re
import sys
import time
from importlib.util import find_spec
from typing import Any

from . import listening
from .notebook import require

_SAVING_PAUSE_S = 2
_INSTALL = re.compile(r"(?m)^[%!] *(\S+ +-m +)?(uv +)?pip3? +install (\\\n|[^&|\n])*$")


def main(arguments: list[str], folder: str) -> int:
    nbclient, nbformat, _ = (
        require(name, "nbclient and ipykernel") for name in ("nbclient", "nbformat", "ipykernel")
    )
    path, saved_at = os.path.abspath(arguments[0]), [0.0]
    with open(path, "rb") as file:
        notebook = nbformat.reads(file.read(), as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # or cells after a failure would keep an earlier run's outputs
            cell.update(outputs=[], execution_count=None)

    def save() -> None:
        nbformat.write(notebook, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)
        saved_at[0] = time.monotonic()

    def save_now_and_then(**_: object) -> None:
        if time.monotonic() - saved_at[0] > _SAVING_PAUSE_S:
            save()

    client = nbclient.NotebookClient(
        notebook,
        km=_kernel_manager(folder),
        resources={"metadata": {"path": os.path.dirname(path)}},
        extra_arguments=[f"--IPKernelApp.code_to_run=__import__('sys').argv = {arguments!r}"],
        on_cell_executed=save_now_and_then,
        coalesce_streams=True,
        startup_timeout=600,
    )
    if not find_spec("pip"):
        _pass_over_installs(client)
    keep_output = client.output

    def keep_and_show(outputs: Any, message: Any, *rest: Any) -> Any:
        _show(message["msg_type"], message["content"])
        return keep_output(outputs, message, *rest)

    client.output = keep_and_show
    try:
        client.execute(cleanup_kc=True)
    except nbclient.exceptions.CellExecutionError:
        return 1
    except nbclient.exceptions.DeadKernelError:
        print(f"the kernel died in code cell {client.code_cells_executed}", file=sys.stderr)
        return 1
    finally:
        save()
    return 0


def _pass_over_installs(client: Any) -> None:
    """Hide `pip install` lines from the kernel, since ferry has installed their packages."""
    sources = []

    def remove(cell: Any, **_: object) -> None:
        sources.append(cell.source)
        cell.source = _INSTALL.sub("", cell.source)

    def restore(cell: Any, **_: object) -> None:
        cell.source = sources.pop()

    client.on_cell_execute, client.on_cell_complete = remove, restore


def _kernel_manager(folder: str) -> Any:
    """Manage a kernel in the job's Python, whichever the notebook names, on private sockets."""
    jupyter = require("jupyter_client", "nbclient")
    return jupyter.AsyncKernelManager(
        kernel_spec_manager=jupyter.kernelspec.KernelSpecManager(kernel_dirs=[]),
        transport="ipc",
        ip=os.path.join(folder, "kernel"),
        connection_file=os.path.join(folder, "kernel.json"),
    )


def _show(kind: str, content: Any) -> None:
    if kind == "stream":
        print(content["text"], end="", file=getattr(sys, content["name"]), flush=True)
    elif kind == "execute_result":
        print(content["data"].get("text/plain", ""), flush=True)
    elif kind == "error":
        print(re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"])), file=sys.stderr)


if __name__ == "__main__":
    with listening.socket_folder() as private:
        sys.exit(main(sys.argv[1:], private))
