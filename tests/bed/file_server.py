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

    def as_home(self, *options):
        """Return the settings of a host that mounts the export, with these options of sshfs."""
        home = self._lab.folder / "mounted-home"
        options = ",".join([*self._options, *options])
        mount = f"{self._sshfs} -F {self._lab.ssh_config} -o {options} filer:{self.export} {home}"
        return {"home": home, "isolation": mount}
