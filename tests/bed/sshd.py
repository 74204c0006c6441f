"""A real sshd with a home of its own."""

import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.bed import needs

PASSED_ON = ("SSL_CERT_FILE", "SSL_CERT_DIR", "HTTPS_PROXY", "https_proxy")


def make_key(path, passphrase=""):
    needs.program("ssh-keygen", "openssh-client")
    path.unlink(missing_ok=True)
    command = ["ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", passphrase, "-f", path]
    subprocess.run(command, check=True)
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def proxy_through(enter):
    """The ssh setting that leads to a host which listens on the loopback of another network."""
    relay = "bash -c 'exec 3<>/dev/tcp/127.0.0.1/%p; cat <&3 & exec cat >&3'"
    return f"ProxyCommand {' '.join(enter)} {relay}"


class Host:
    """`login` is shell text that runs the client's command; `isolation`, text that runs as root in
    new mount, host-name and process namespaces before sshd starts; `init`, a command that
    then becomes process 1 and is given sshd's as its arguments; `enter`, words to go first."""

    def __init__(
        self,
        folder,
        key,
        *,
        home=None,
        env=(),
        login=None,
        isolation=None,
        init=None,
        settings="",
        enter=(),
    ):
        self.folder = folder
        self.name = folder.name
        self.home = home or folder / "home"
        self.bin = folder / "bin"
        self.ledger = folder / "ledger"
        self.root = self.home / ".gpuferry"
        self.log = folder / "sshd.log"
        self.isolation = isolation
        self.init = init
        self.enter = enter
        self.port = None
        self.process = None
        for path in (self.home, self.bin):
            path.mkdir(parents=True, exist_ok=True)
        (self.bin / "python3").symlink_to(os.path.realpath(sys.executable))
        # As a virtual environment, it sees none of the packages of the Python that runs the tests.
        (folder / "pyvenv.cfg").write_text(
            f"home = {os.path.dirname(os.path.realpath(sys.executable))}\n"
            "include-system-site-packages = false\n"
        )
        self.key = make_key(folder / "host_key")
        self.authorized_keys = folder / "authorized_keys"
        self.authorized_keys.write_text(Path(f"{key}.pub").read_text())
        variables = {
            **{name: os.environ[name] for name in PASSED_ON if name in os.environ},
            "HOME": self.home,
            "PATH": f"{self.bin}:/usr/bin:/bin",
            "FERRY_LEDGER": self.ledger,
            **dict(env),
        }
        (folder / "sshd_config").write_text(
            f"""{settings}
            ListenAddress 127.0.0.1
            HostKey {self.key}
            AuthorizedKeysFile {self.authorized_keys}
            PidFile none
            StrictModes no
            UsePAM no
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            SetEnv {" ".join(f'"{name}={value}"' for name, value in variables.items())}
            ForceCommand cd "$HOME" && {login or 'eval "$SSH_ORIGINAL_COMMAND"'}
            """
        )

    @property
    def logins(self):
        return self.log.read_text().count("Accepted ")

    def start(self):
        sshd = needs.program("sshd", "openssh-server")
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        keeps_port = self.port is not None
        for _ in range(5):  # another test may take a port between our finding and binding it
            self.port = self.port if keeps_port else free_port()
            if self._listen(sshd):
                return self
        raise RuntimeError(f"sshd did not start: {self.log.read_text()}")

    def stop(self):
        """In namespaces, this ends every process of the host, as a power cut would."""
        self.process.kill()
        self.process.wait()

    def _listen(self, sshd):
        config = str(self.folder / "sshd_config")
        command = [sshd, "-D", "-f", config, "-p", str(self.port), "-E", str(self.log)]
        if self.isolation:
            needs.root()
            run = shlex.join(command)
            run = f"exec {self.init} {run}" if self.init else f"{run} & wait"
            script = f"set -e; hostname {self.name}; {self.isolation}; {run}"
            command = ["unshare", "-mup", "--kill-child", "--mount-proc", "bash", "-c", script]
        self.log.write_text("")
        self.process = subprocess.Popen([*self.enter, *command], stdin=subprocess.DEVNULL)
        while self.process.poll() is None:
            if "Server listening" in self.log.read_text():
                return True
            time.sleep(0.005)
        return False


class Phone:
    """A second factor in PAM that sends a prompt and is silent until it is approved, as Duo's."""

    settings = (
        "UsePAM yes\nPermitRootLogin yes\nKbdInteractiveAuthentication yes\n"
        "AuthenticationMethods publickey,keyboard-interactive"
    )

    def __init__(self, folder):
        self._folder = folder
        (folder / "pam.d").mkdir(parents=True)
        (folder / "prompts").touch()
        (folder / "push").write_text(
            f"cd {folder}; echo >>prompts; own=$(/usr/bin/wc -l <prompts)\n"
            "until [ -e approved-$own ]; do /bin/sleep 0.1; done"
        )
        (folder / "pam.d/sshd").write_text(
            f"auth requisite pam_exec.so quiet /bin/sh {folder}/push\n"
            + "".join(f"{step} required pam_permit.so\n" for step in ("auth", "account", "session"))
        )
        self.isolation = f"mount --bind {folder}/pam.d /etc/pam.d"
        self.guarding = {"settings": self.settings, "isolation": self.isolation}

    @property
    def prompts(self):
        return (self._folder / "prompts").read_text().count("\n")

    def approve(self):
        """The latest prompt. One that has timed out is still waiting, and must not take it."""
        (self._folder / f"approved-{self.prompts}").touch()
