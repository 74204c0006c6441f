"""A disk of a few megabytes, which can be filled, and if it is ext4, also stalled.

As exFAT, it stands for an external drive: it ignores case, and has no links and coarse times.
"""

import errno
import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.bed import needs


class SmallDisk:
    def __init__(self, path, megabytes, kind="tmpfs"):
        needs.root()
        self.path = path
        self._filler = path / "filler"
        path.mkdir(parents=True, exist_ok=True)
        self.can_stall = kind == "ext4"
        source = ["-o", f"size={megabytes}m,mode=755", "small"]
        image = path.with_suffix(".image")
        if self.can_stall:
            make = [needs.program("mkfs.ext4", "e2fsprogs"), "-qm0", "-b4096", "-i8192", image]
            subprocess.run([*make, f"{megabytes}M"], check=True, capture_output=True)
            source = ["-o", "loop,nobarrier", image]
        elif kind == "exfat-fuse":
            image.write_bytes(bytes(megabytes * 2**20))
            make = [needs.program("mkfs.exfat", "exfatprogs"), image]
            subprocess.run(make, check=True, capture_output=True)
            source = ["-o", "loop", image]
        subprocess.run(["mount", "-t", kind, *source, path], check=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def fill(self):
        """Again, to take what has been freed since."""
        with open(self._filler, "ab", buffering=0) as filler:
            try:
                if (free := shutil.disk_usage(self.path).free) > 2**24:  # the quick way, for most
                    os.posix_fallocate(filler.fileno(), filler.tell(), free - 2**23)
                while True:
                    filler.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    @contextmanager
    def stalled(self):
        """Every write waits for the block's end, as when a file server is overloaded."""
        subprocess.run(["fsfreeze", "--freeze", self.path], check=True)
        try:
            yield
        finally:
            subprocess.run(["fsfreeze", "--unfreeze", self.path], check=True)

    @contextmanager
    def full(self):
        self.fill()
        try:
            yield
        finally:
            self._filler.unlink()
