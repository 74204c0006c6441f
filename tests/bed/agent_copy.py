"""The agent and uv as an earlier contact leaves them on a host, made once and then linked to."""

import compileall
import os
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

from uv import find_uv_bin

from gpuferry.agent.env import tools
from gpuferry.agent.main import boot
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.root import Root
from gpuferry.core.system import files
from gpuferry.link import bundle


def leave_in(root):
    [agent] = Path(_with_agent().name).glob("agents/*")
    (files.private_folder(root / "agents") / agent.name).symlink_to(agent)


def leave_uv_in(root):
    template = Path(_with_uv().name)
    for file in filter(Path.is_file, template.rglob("*")):
        if not (link := root / file.relative_to(template)).exists():
            files.private_folder(link.parent)
            os.link(file, link)


@cache
def _with_agent():
    root = tempfile.TemporaryDirectory(prefix="ferry-agent-")
    with mock.patch.object(bundle, "digest", bundle._digest_of_files):  # which keeps no memo
        folder = f"{root.name}/agents/{bundle.digest()}"
        boot.unpack(bundle.packed(), root.name, folder)
    compileall.compile_dir(folder, quiet=1)
    return root


@cache
def _with_uv():
    folder, uv = tempfile.TemporaryDirectory(prefix="ferry-uv-"), Path(find_uv_bin()).read_bytes()
    root, digest = Root(Path(folder.name)), files.digest_of(uv)
    BlobStore(root).receive(digest, [uv])
    tools.install(root, "uv", digest)
    return folder
