"""A shared home on a real network filesystem, of which each host has a mount and a cache."""

import subprocess

from tests.bed import needs


class FileServer:
    def __init__(self, lab):
        needs.root()
        self._sshfs = needs.program("sshfs")
        self._lab = lab
        self._options = ["sftp_server=/usr/lib/openssh/sftp-server"]
        if "no_contain_symlinks" in subprocess.getoutput(f"{self._sshfs} --help"):
            self._options.append("no_contain_symlinks")  # or it reads no absolute link
        self.export = lab.host("filer").home / "export"
        self.export.mkdir()

    def as_home(self):
        """Return the settings of a host that mounts the export as its home."""
        home = self._lab.folder / "mounted-home"
        return {"home": home, "isolation": self.mount_command(home)}

    def mount_command(self, place, *options):
        options = ",".join([*self._options, *options])
        return f"{self._sshfs} -F {self._lab.ssh_config} -o {options} filer:{self.export} {place}"
