"""A lab's stored files as one JSON object of texts by path, with nothing of the machine in it."""

import json
import os
import re
from pathlib import Path

from gpuferry.core.system import files
from gpuferry.core.system.processes import this_boot, this_machine

_EARLIER_BOOT = "00000000-0000-0000-0000-000000000000"
_SEALED_S = 1024 * 1_756_200  # a blob with another kind of time counts as written to

# The agent's own code, what is only there to save time on a host, and what lasts as long as a call.
_NOT_KEPT = re.compile(r"/\.gpuferry/(?!jobs/|store/|queues/|slurm/)|/ballast$|\.tmp$")
_VARIABLES_KEPT = ("HOME", "PATH", "FERRY_LEDGER", "FERRY_TEST_LAB", "UV_DEFAULT_INDEX")


def releases(scene):
    return sorted(Path(__file__).parent.glob(f"*/{scene}.json"))


def take(lab):
    patterns = ("*/home/.gpuferry", "*/ledger", "laptop/ferry", "project")
    tops = [top for pattern in patterns for top in lab.folder.glob(pattern)]
    texts = {}
    for path in sorted(path for top in tops for path in top.rglob("*")):
        if path.is_symlink():
            texts[f"{path.relative_to(lab.folder)} ->"] = os.readlink(path)
        elif path.is_file() and not _NOT_KEPT.search(str(path)):
            texts[str(path.relative_to(lab.folder))] = _text_of(path)
    snapshot = json.dumps(texts, indent=1).replace(this_boot(), _EARLIER_BOOT)
    for placeholder, value in _placeholders(lab).items():
        snapshot = snapshot.replace(value, placeholder)
    return snapshot + "\n"


def restore(lab, snapshot):
    """As a host would have it after a restart."""
    text = snapshot.read_text()
    for placeholder, value in _placeholders(lab).items():
        text = text.replace(placeholder, value)
    for name, content in json.loads(text).items():
        path = lab.folder / name.removesuffix(" ->")
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(" ->"):
            path.symlink_to(content)
        else:
            path.write_text(content)
        if "/store/" in name:
            os.utime(path, (_SEALED_S, _SEALED_S))


def _text_of(path):
    if path.name != "variables.json":
        return path.read_text()
    record = json.loads(path.read_text())
    values = {name: record["values"][name] for name in _VARIABLES_KEPT}
    return json.dumps({**record, "values": values})


def _placeholders(lab):
    name, _, machine_id = this_machine().partition("/")
    return {
        "@LAB@": str(lab.folder),
        "@MACHINE_KEY@": files.digest_of(this_machine().encode())[:16],
        "@PROJECT_KEY@": files.digest_of(bytes(lab.project))[:24],
        "@MACHINE@": f"{name}/{machine_id}",
        **({"@MACHINE_ID@": machine_id} if machine_id else {}),
    }
