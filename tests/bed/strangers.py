"""Machines on which jobs run as an ordinary user, and another user who tries their ports."""

import json
import subprocess
import sys
from pathlib import Path

from tests.bed.colleagues import opening
from tests.bed.sshd import proxy_through

OWNER, STRANGER = 65534, 1  # nobody and daemon, whom every Debian has

# Greets each ADDRESS:PORT as a gRPC client would, and prints what came of it. The wait is long
# enough for a connection that is admitted late.
_KNOCK = """
import json, socket, sys
from concurrent.futures import ThreadPoolExecutor

def knock(place):
    host, _, port = place.rpartition(":")
    try:
        peer = socket.create_connection((host, int(port)), float(sys.argv[1]))
    except OSError:
        return "closed"
    try:
        peer.settimeout(2)
        peer.sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n" + bytes([0, 0, 0, 4]) + bytes(5))
        return "grpc" if peer.recv(9)[3:] == bytes([4, 0, 0, 0, 0, 0]) else "open"
    except OSError:
        return "open"

print(json.dumps(list(ThreadPoolExecutor(64).map(knock, sys.argv[2:]))))
"""


def as_user(uid):
    return ["setpriv", "--clear-groups", f"--reuid={uid}", f"--regid={uid}"]


_LOGIN = f'{" ".join(as_user(OWNER))} sh -c "$SSH_ORIGINAL_COMMAND"'


def machines_without_root(lab, *names, **options):
    """Start `lab.machines` on which a login is OWNER's."""
    hosts = lab.machines(*names, isolation=_script_to_open_paths(lab), login=_LOGIN, **options)
    for host in hosts:
        _give_host_to_owner(host)
    return hosts


def cluster_without_root(lab):
    """Start a Slurm cluster, and make a login of OWNER's on its network the default target."""
    lab.sockets.chmod(0o755)  # munge's is there
    cluster = lab.cluster(isolation=_script_to_open_paths(lab))
    network = {"enter": cluster.way_in(), "ssh": proxy_through(cluster.way_in())}
    settings = {"SLURM_CONF": cluster.folder / "slurm.conf"}
    _give_host_to_owner(
        lab.host(
            "front", isolation=_script_to_open_paths(lab), login=_LOGIN, env=settings, **network
        )
    )
    lab.configure('default = "slurm:front"')
    return cluster


def give_to_owner(*folders):
    for folder in folders:
        folder.mkdir(exist_ok=True)
    subprocess.run(["chown", "-hR", f"{OWNER}:{OWNER}", *folders], check=True)


def _give_host_to_owner(host):
    give_to_owner(host.home, host.ledger)


def _script_to_open_paths(lab):
    """Shell text after which ordinary users reach the lab's folder and Python."""
    lab.folder.chmod(0o755)
    return "; ".join(opening([lab.folder, Path(sys.prefix), Path(sys.base_prefix)])) or ":"


def knock(lab, machine, uid, places, patience_s=3.5):
    """Return "closed", "open" or "grpc" for each place, as that user of that machine finds it."""
    return knock_from(lab.switch.enter(machine), uid, places, patience_s)


def knock_from(network, uid, places, patience_s=3.5):
    """`network` is the words that run a command there."""
    command = [*network, *as_user(uid), "/usr/bin/python3", "-c", _KNOCK, str(patience_s), *places]
    return json.loads(subprocess.check_output(command))
