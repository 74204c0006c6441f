"""The peer: rsync and ssh over a connection that is already open."""

import shlex

from tests.bed import needs


def ssh(lab, host):
    sockets = lab.sockets / "by-hand"
    sockets.mkdir(exist_ok=True)
    sharing = f"-o ControlMaster=auto -o ControlPath={sockets}/{host.name} -o ControlPersist=10m"
    return f"ssh -F {lab.ssh_config} {sharing}"


def rsync(lab, host, source, target):
    return f"{needs.program('rsync')} -a -e {shlex.quote(ssh(lab, host))} {source} {target}"
