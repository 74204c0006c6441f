"""A disk of a few megabytes, which can be filled."""

import errno
import subprocess
from contextlib import contextmanager

from tests.bed import needs


class SmallDisk:
    def __init__(self, path, megabytes):
        needs.root()
        self.path = path
        self._filler = path / "filler"
        path.mkdir(parents=True, exist_ok=True)
        options = f"size={megabytes}m,mode=755"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", path], check=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def fill(self):
        """Again, to take what has been freed since."""
        with open(self._filler, "ab", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    @contextmanager
    def full(self):
        self.fill()
        try:
            yield
        finally:
            self._filler.unlink()
