"""A job behaves at a terminal, and on a pipe, as it would locally."""

import os
import re
import signal
import socket
import termios
import urllib.request
from itertools import accumulate

import pexpect

from tests.bed import needs
from tests.bed.sshd import free_port


def finish(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


def test_prompts_passwords_and_the_debugger(lab, gpu6):
    lab.write(
        "job.py",
        """
        import getpass, os
        print([os.isatty(n) for n in range(3)], tuple(os.get_terminal_size()))
        name = input("name? ")
        word = getpass.getpass("word? ")
        print(name, len(word), tuple(os.get_terminal_size()))
        breakpoint()
        print("end")
        """,
    )
    terminal = lab.terminal("run", "job.py")
    terminal.expect_exact("[True, True, True] (80, 24)\r\nname? ")
    terminal.setwinsize(30, 100)
    terminal.sendline("adx\x7fa")
    terminal.expect_exact("word? ")
    terminal.sendline("hunter2")
    terminal.expect_exact("ada 7 (100, 30)")
    assert "hunter2" not in terminal.before
    terminal.expect_exact("(Pdb) ")
    terminal.sendline("p 6 * 7")
    terminal.expect_exact("42")
    terminal.sendline("c")
    terminal.expect("succeeded")
    assert termios.tcgetattr(terminal.child_fd)[3] & termios.ECHO
    assert finish(terminal) == 0
    assert "\r" not in lab.ferry("logs", "latest").stdout.partition("name?")[0]


def test_ctrl_c_interrupts_and_is_not_retried(lab, gpu6):
    lab.write(
        "job.py", "import time\ntry: print('up'); time.sleep(300)\nfinally: open('saved', 'w')"
    )
    terminal = lab.terminal("run", "--retries", "2", "job.py")
    terminal.expect("up\r")
    terminal.sendintr()
    terminal.expect("KeyboardInterrupt")
    assert finish(terminal) == 130
    assert (lab.runs / "latest" / "saved").exists()
    job = lab.json("show", "latest")
    assert (job["state"], job["attempt"], gpu6.logins) == ("cancelled", 1, 1)


def test_a_second_ctrl_c_kills(lab, gpu6):
    script = "trap 'echo not yet' INT; trap '' TERM; echo up; while :; do sleep 1; done"
    client = lab.start("run", "--", "sh", "-c", script)
    for expected in (b"up\n", b"not yet\n"):
        assert client.stdout.readline() == expected
        os.killpg(client.pid, signal.SIGINT)
    assert client.wait() == 137


def test_a_ctrl_c_that_the_job_survives_does_not_use_up_the_next(lab):
    job = lab.detach("--", "sh", "-c", "trap 'echo INT' INT; echo up; while :; do sleep .1; done")
    for earlier in (0, 1):
        client = lab.start("attach", job)
        for _ in range(1 + earlier):
            client.stdout.readline()
        client.send_signal(signal.SIGINT)
        assert client.stdout.readline() == b"INT\n"
        client.send_signal(signal.SIGQUIT)
        client.wait()


def test_ctrl_backslash_detaches_and_attach_returns(lab, gpu6):
    gate, wait = lab.gate()
    lab.write("job.py", f"print('up')\n{wait}\nprint('got ' + input('? '))")
    terminal = lab.terminal("run", "job.py")
    terminal.expect("up\r")
    terminal.sendcontrol("\\")
    terminal.expect("ferry attach")
    assert finish(terminal) == 0
    terminal = lab.terminal("attach", "latest")
    terminal.expect("up\r")
    terminal.sendline("back")
    terminal.expect("back")  # echoed, so it has arrived
    gate.touch()
    terminal.expect("got back")
    assert finish(terminal) == 0


def test_a_prompt_that_nobody_sees_reads_end_of_file(lab, gpu6):
    lab.write("job.py", "input('? ')")
    lab.ferry("wait", lab.detach("job.py"), status=1)
    terminal = lab.terminal("run", "job.py")
    terminal.expect_exact("? ")
    terminal.sendcontrol("\\")
    finish(terminal)
    assert "EOFError" in lab.ferry("attach", "latest", status=1).stderr


def test_piped_input_arrives_whole_across_a_cut_link(lab):
    relay = lab.host(relay={}).relay
    source = lab.folder / "input"
    source.write_bytes(os.urandom(2 * 10**6))
    with open(source) as stdin, relay.stalling_after(10**6) as stall:
        client = lab.start("run", "--on", "gpu6", "--", "cmp", "-", source, stdin=stdin)
        stall()
        relay.cut()
    assert client.wait() == 0


def test_ctrl_c_that_also_ends_a_pipe_still_fetches_the_checkpoint(lab):
    script = "trap 'echo saving; sleep .5; touch saved; exit 1' INT; echo up; sleep 300"
    client = lab.start("run", "--", "sh", "-c", script)
    client.stdout.readline()
    client.stdout.close()
    client.send_signal(signal.SIGINT)
    assert client.wait() == 1
    assert (lab.runs / "latest" / "saved").exists()


def test_a_closed_pipe_leaves_the_job_running(lab):
    client = lab.start("run", "--", "sh", "-c", "while :; do echo more; sleep .05; done")
    client.stdout.readline()
    client.stdout.close()
    assert client.wait() == 141
    assert lab.json("show", "latest")["state"] == "running"


def test_a_port_is_forwarded_while_attached(lab, gpu6):
    page = lab.write("page", os.urandom(3 * 10**6))
    server = (
        "import http.server as h; s = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)"
    )
    lab.write("serve.py", f"{server}; print(s.server_port); s.serve_forever()")
    there, here = lab.first_line(job := lab.detach("serve.py")), free_port()
    client = lab.start("attach", "--port", f"{here}:{there}", job)
    assert f"localhost:{here}".encode() in client.stderr.readline()
    assert urllib.request.urlopen(f"http://127.0.0.1:{here}/page").read() == page.read_bytes()
    client.send_signal(signal.SIGQUIT)
    client.wait()
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", here)) != 0


def test_a_forwarded_port_answers_no_other_user(lab, gpu6):
    needs.root()
    server = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1])"
    lab.write("serve.py", f"{server}\nwhile True: s.accept()[0].send(b'hello')")
    there, here = lab.first_line(job := lab.detach("serve.py")), free_port()
    lab.start("attach", "--port", f"{here}:{there}", job).stderr.readline()
    answers = []
    for uid in (60001, os.geteuid()):
        with socket.socket() as client:
            os.fchown(client.fileno(), uid, uid)
            client.connect(("127.0.0.1", here))
            answers.append(client.recv(5))
    assert answers == [b"", b"hello"]


def test_stderr_never_overtakes_what_was_printed_before_it(lab):
    lab.write(
        "job.py",
        """
        import os, time
        for step in range(3000):
            os.write(1, b"{")
            os.write(2, b"}")
            step % 20 or time.sleep(0.001)
        """,
    )
    terminal = lab.terminal("run", "job.py")
    assert finish(terminal) == 0
    marks = re.findall("[{}]", terminal.before)
    leads = list(accumulate(1 if mark == "{" else -1 for mark in marks))
    assert (len(leads), min(leads)) == (6000, 0)
