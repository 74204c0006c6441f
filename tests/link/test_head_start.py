"""From the third `ferry run` on, ssh is started before the configuration has been read."""

import socket
from pathlib import Path

import pytest

from tests.bed.waiting import eventually


@pytest.fixture
def ssh_calls(lab):
    """The host of each ssh that was started."""
    log, wrapper = lab.folder / "ssh-calls", lab.folder / "ssh"
    wrapper.write_text(
        f'#!/bin/bash\n[[ " $* " = *" -G "* ]] || echo "${{@: -2:1}}" >> {log}\n'
        f'exec {lab.env["FERRY_SSH"]} "$@"\n'
    )
    wrapper.chmod(0o755)
    lab.env["FERRY_SSH"] = str(wrapper)
    lab.write("train.py", "import os; print(os.environ['HOME'])")

    def since_last_asked():
        hosts = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return hosts

    return since_last_asked


def test_a_right_guess_is_used_and_a_wrong_one_is_dropped(lab, gpu6, ssh_calls):
    gpu4 = lab.host("gpu4")
    for _ in range(3):
        lab.ferry("run", "train.py")
    assert ssh_calls() == ["gpu6"] * 3

    lab.configure('default = "gpu4"')

    assert lab.ferry("run", "train.py").stdout.strip() == str(gpu4.home)
    assert ssh_calls() == ["gpu6", "gpu4"]
    assert len(lab.json("ls", "--on=gpu6")) == 3


def test_no_guess_is_made_that_would_log_in(lab, gpu6, ssh_calls):
    for _ in range(3):
        lab.ferry("run", "train.py")
    [address] = filter(Path.is_socket, lab.sockets.glob("*/*"))
    lab.hang_up()
    eventually(lambda: not address.exists())
    with socket.socket(socket.AF_UNIX) as dead:  # as an ssh that was killed leaves it
        dead.bind(str(address))
    ssh_calls()

    lab.ferry("run", "missing.py", status=2)

    assert ssh_calls() == []


def test_an_attached_run_spends_no_round_trip_on_asking_for_its_logs(lab, gpu6):
    naming_calls = """if True:
        from gpuferry.cli import main
        from gpuferry.link.link import Link
        real = Link.open
        Link.open = lambda link, name, **given: print(name) or real(link, name, **given)
        main()
    """
    said = lab.python("-c", naming_calls, "run", "--", "echo", "output").stdout.split()
    assert said[said.index("output") - 1] == "open_submit"
