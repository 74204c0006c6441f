"""Real Ignite nodes, each in the network namespace of one of the lab's `machines`."""

import json
import subprocess
import sys
from pathlib import Path

from tests.bed import needs

_OPENED = "nio util lang lang.invoke io time util.concurrent util.concurrent.locks math net"
_JAVA_OPTIONS = [
    *(f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in _OPENED.split()),
    "--add-opens=java.base/jdk.internal.access=ALL-UNNAMED",
    "--add-opens=java.base/jdk.internal.misc=ALL-UNNAMED",
    "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
    "--add-opens=java.management/com.sun.jmx.mbeanserver=ALL-UNNAMED",
    "--add-opens=jdk.management/com.sun.management.internal=ALL-UNNAMED",
    *("-Xmx300m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"),
    *("-DIGNITE_UPDATE_NOTIFIER=false", "-Djava.net.preferIPv4Stack=true"),
]


class Node:
    """The first of the lab's machines must have one. With `identity`, it wants TLS and a login."""

    def __init__(self, lab, host, identity=None):
        jars = Path(sys.prefix, "ignite")
        if not (jars / "ready").exists():
            needs.missing("needs Ignite: make test-all")
        addresses, self._log = lab.switch.addresses, lab.folder / f"ignite-{host}.log"
        with open(self._log, "a") as log:
            self._process = lab.adopt(
                subprocess.Popen(
                    [
                        *(*lab.switch.enter(host), needs.program("java", "default-jdk-headless")),
                        *(
                            *_JAVA_OPTIONS,
                            "-cp",
                            f"{jars}/*",
                            Path(__file__).with_name("Node.java"),
                        ),
                        *(lab.folder / f"ignite-{host}", addresses[host], min(addresses.values())),
                        *([identity.with_suffix(".p12")] if identity else []),
                    ],
                    env=lab.env,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    encoding="utf-8",
                )
            )
        self._answer()

    def fill(self, cache, rows, backups=0):
        """A cache of 64 partitions. With backups "all" it is replicated."""
        self._ask(f"fill {cache} {rows} {backups}")

    def primaries(self, cache):
        return sorted(self._ask(f"primaries {cache}"))

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _ask(self, order):
        print(order, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        for line in self._process.stdout:
            if line.startswith("answer: "):
                return json.loads(line.removeprefix("answer: "))
        raise RuntimeError(f"Ignite has ended: {self._log.read_text()[-3000:]}")


def make_identity(path):
    """A PEM file with a key and its self-signed certificate, and a Java key store beside it."""
    openssl = needs.program("openssl")
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=bed"
    pem = subprocess.run([openssl, *new.split(), "-keyout", "-"], capture_output=True, check=True)
    path.write_bytes(pem.stdout)
    export = ["pkcs12", "-export", "-passout", "pass:secret", "-out", path.with_suffix(".p12")]
    subprocess.run([openssl, *export, "-in", path], check=True)
    return path
