"""Control groups of our own, inside the ones that the tests run in."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.bed import needs
from tests.bed.waiting import eventually


@contextmanager
def own_group(controller="", purpose="test"):
    """In the controller's own hierarchy where it has one, and otherwise in the unified one."""
    needs.root()
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    ours = dict(line.split(":", 2)[1:] for line in lines)
    if controller and controller in ours:
        parent = f"/sys/fs/cgroup/{controller.removeprefix('name=')}{ours[controller]}"
    else:
        is_hybrid = os.path.isdir("/sys/fs/cgroup/unified")
        parent = f"/sys/fs/cgroup{'/unified' * is_hybrid}{ours.get('', '/none')}"
    group = Path(parent, f"ferry-{purpose}-{os.urandom(4).hex()}")
    try:
        group.mkdir()
    except OSError:
        needs.missing("needs control groups that root may write to")
    try:
        yield group
    finally:
        remove = ["find", group, "-depth", "-type", "d", "-delete"]
        eventually(lambda: subprocess.run(remove, capture_output=True).returncode == 0)


@contextmanager
def in_all():
    """One in every hierarchy."""
    controllers = [line.split(":")[1] for line in Path("/proc/self/cgroup").read_text().split()]
    with ExitStack() as stack:
        groups = [stack.enter_context(own_group(name, "node")) for name in controllers]
        for group in groups:
            for name in ("cpuset.cpus", "cpuset.mems"):  # version 1 starts with none of either
                if (group / "tasks").exists() and (group / name).exists():
                    (group / name).write_text((group.parent / name).read_text())
        yield groups


def as_only_hierarchy(group):
    """Shell text for a mount namespace, after which what runs there takes `group` for the top."""
    if not (group / "memory.limit_in_bytes").exists():
        needs.missing("needs version 1 of the memory controller")
    return (
        f"echo $$ >{group}/tasks; mount --bind {group} /mnt; umount -l /sys/fs/cgroup; "
        "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory; "
        "mount --move /mnt /sys/fs/cgroup/memory; enter='unshare --cgroup'"
    )
