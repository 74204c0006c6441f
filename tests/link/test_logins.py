"""Logins that wait for a person, and links that die without a word."""

import socket
import subprocess
import time

import pytest

from tests.bed.browser import start_ui
from tests.bed.sshd import Phone, free_port
from tests.bed.waiting import eventually
from tests.web.test_pages import text_of

TRUE = ("run", "--on", "gpu6", "--", "true")


@pytest.mark.heavy
def test_a_second_factor_may_take_its_time_on_the_host_or_on_a_jump_host(lab):
    phones = [Phone(lab.folder / f"phone-{number}") for number in range(2)]
    lab.host("direct", **phones[0].guarding)
    lab.host("bastion", **phones[1].guarding)
    lab.host("inner", ssh="ProxyJump bastion")
    clients = [lab.start("run", "--on", host, "--", "echo", "in") for host in ("direct", "inner")]
    eventually(lambda: all(phone.prompts for phone in phones))
    time.sleep(17)  # longer than ferry waits for a host that says nothing
    for phone in phones:
        phone.approve()
    assert [client.communicate()[0] for client in clients] == [b"in\n"] * 2
    assert [phone.prompts for phone in phones] == [1, 1]


@pytest.mark.heavy
@pytest.mark.parametrize("guarded", ["gpu6", "bastion"])
def test_a_reconnect_that_nobody_approves_stops_asking(lab, guarded):
    lab.env["FERRY_TEST_WAITS"] += ",human-login=1"
    phone = Phone(lab.folder / "phone")
    lab.host(guarded, settings="LoginGraceTime 3\n" + phone.settings, isolation=phone.isolation)
    if guarded == "bastion":
        lab.host("gpu6", ssh="ProxyJump bastion")
    client = lab.start("run", "--on", "gpu6", "--", "sh", "-c", "echo up; sleep 300")
    eventually(lambda: phone.prompts)
    time.sleep(1)
    phone.approve()
    assert client.stdout.readline() == b"up\n", client.communicate()
    lab.hang_up()
    said = client.communicate(timeout=20)[1].decode()
    assert "nobody completed the login to gpu6" in said and phone.prompts == 3


@pytest.mark.heavy
def test_a_dead_link_is_noticed_while_in_use_and_when_it_is_next_used(lab):
    lab.env["FERRY_TEST_WAITS"] += ",link-silence=2"
    busy, idle = lab.host("busy", relay={}), lab.host("idle", relay={})
    lab.ferry("ls", "--on", "idle")
    client = lab.start("run", "--on", "busy", "--", "sh", "-c", "echo up; sleep 300")
    assert client.stdout.readline() == b"up\n"
    busy.relay.freeze(), idle.relay.freeze()
    began, later = time.monotonic(), lab.start("run", "--on", "idle", "--", "true")
    next(line for line in client.stderr if b"lost the connection" in line)
    assert b"stopped answering" in later.communicate()[1]
    assert time.monotonic() - began < 30  # ssh itself waits for minutes


@pytest.mark.heavy
def test_a_host_that_hangs_after_the_login_is_given_up(lab):
    lab.env["FERRY_TEST_WAITS"] += ",link-silence=1"
    phone = Phone(lab.folder / "phone")  # which here holds up the session, after the login
    (lab.folder / "phone/pam.d/sshd").write_text(
        f"account required pam_permit.so\nauth required pam_permit.so\n"
        f"session required pam_exec.so quiet /bin/sh {lab.folder}/phone/push\n"
    )
    (lab.sockets / "own").mkdir()
    sharing = f"ControlMaster auto\nControlPath {lab.sockets}/own/%n"
    lab.host(ssh=sharing, settings="UsePAM yes", isolation=phone.isolation)
    assert b"stopped answering" in lab.start(*TRUE).communicate(timeout=20)[1]


@pytest.mark.heavy
def test_a_slow_shell_is_not_taken_for_a_dead_link(lab):
    lab.env["FERRY_TEST_WAITS"] += ",link-silence=1"
    host = lab.host(login='sleep 4; eval "$SSH_ORIGINAL_COMMAND"')
    lab.ferry(*TRUE)
    assert host.logins == 1 and "subsystem not found" in host.log.read_text()


@pytest.mark.heavy
def test_a_quiet_job_leaves_nothing_in_the_hosts_log(lab):
    waits = {"FERRY_TEST_WAITS": "link-silence=2,link-heartbeat=0.2"}
    host = lab.host(env=waits)
    lab.ferry("run", "--on", "gpu6", "--", "sleep", "4", env=waits)
    assert "subsystem" not in host.log.read_text()


@pytest.mark.parametrize("master", ["auto", "no"])
def test_a_control_path_that_does_not_persist_costs_one_login(lab, master):
    (lab.sockets / "own").mkdir()
    host = lab.host(ssh=f"ControlMaster {master}\nControlPath {lab.sockets}/own/%n")
    for _ in range(2):
        lab.ferry("ls", "--on", "gpu6")
        time.sleep(0.1)  # in which a master that does not persist ends
    assert host.logins == 1


def test_a_master_that_the_user_started_by_hand_is_used(lab):
    (lab.sockets / "own").mkdir()
    host = lab.host(ssh=f"ControlPath {lab.sockets}/own/%n")
    subprocess.run(["ssh", "-F", lab.ssh_config, "-MNf", "gpu6"], check=True, env=lab.env)
    lab.ferry("ls", "--on", "gpu6")
    assert host.logins == 1


@pytest.mark.parametrize("shares", [False, True])
def test_a_forwarded_port_is_left_for_the_users_own_ssh(lab, shares):
    (lab.sockets / "own").mkdir()
    sharing = f"ControlMaster auto\nControlPath {lab.sockets}/own/%n" if shares else ""
    port = free_port()
    with socket.create_server(("127.0.0.1", 0)) as service:
        forward = f"LocalForward 127.0.0.1:{port} 127.0.0.1:{service.getsockname()[1]}"
        lab.host(ssh=f"{forward}\nExitOnForwardFailure yes\n{sharing}")
        lab.ferry("ls", "--on", "gpu6")
        knock = f"bash -c 'echo hello >/dev/tcp/127.0.0.1/{port}'"
        own = subprocess.Popen(["ssh", "-nF", lab.ssh_config, "gpu6", knock], env=lab.env)
        service.settimeout(20)
        lab.adopt(own)
        with service.accept()[0] as caller:
            assert caller.recv(9) == b"hello\n"


@pytest.mark.heavy
def test_the_page_stops_asking_too_until_another_command_has_logged_in(lab):
    lab.env["FERRY_TEST_WAITS"] += ",human-login=0.5,refusal-pause=0.1"
    phone = Phone(lab.folder / "phone")
    lab.host(settings="LoginGraceTime 3\n" + phone.settings, isolation=phone.isolation)
    lab.configure('default = "gpu6"')
    _, link = start_ui(lab)
    eventually(lambda: "ferry ls --on gpu6" in text_of(link, ""))
    assert phone.prompts == 2
    client = lab.start("ls", "--on", "gpu6")
    eventually(lambda: phone.prompts == 3)
    phone.approve()
    assert client.wait() == 0
    eventually(lambda: "nobody completed" not in text_of(link, ""))
    assert phone.prompts == 3


@pytest.mark.parametrize(("cuts", "status"), [(2, 0), (3, 125)])
def test_a_first_contact_that_is_cut_is_made_again_but_not_for_ever(lab, cuts, status):
    count = lab.folder / "count"
    cut = f"echo >> {count}; [ $(wc -l < {count}) -gt {cuts} ] || kill -KILL $$"
    lab.host(login=f'{cut}; eval "$SSH_ORIGINAL_COMMAND"')
    lab.ferry(*TRUE, status=status)
    assert count.read_text() == "\n" * 3
