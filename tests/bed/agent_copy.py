"""The agent as an earlier contact leaves it, which saves a third of a short test."""

import compileall
import subprocess
import tempfile
from functools import cache
from unittest import mock

from gpuferry.agent.main import boot
from gpuferry.link import bundle


def leave_in(root):
    subprocess.run(["cp", "-a", _compiled_root().name, root], check=True)


@cache
def _compiled_root():
    root = tempfile.TemporaryDirectory(prefix="ferry-agent-")
    with mock.patch.object(bundle, "digest", bundle._digest_of_files):  # which keeps no memo
        folder = f"{root.name}/agents/{bundle.digest()}"
        boot.unpack(bundle.packed(), root.name, folder)
    compileall.compile_dir(folder, quiet=1)
    return root
