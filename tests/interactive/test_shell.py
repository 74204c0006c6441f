"""`ferry shell`"""

import pexpect
import pytest


def at_prompt(terminal):
    terminal.expect(r"\([a-z0-9]{8}\) \S+[$#] ")
    return terminal


def ask(terminal, line):
    terminal.sendline(line)
    return at_prompt(terminal).before


def leave(terminal, line="exit"):
    terminal.sendline(line)
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


def test_a_shell_has_a_gpu_and_the_environment_and_outlasts_a_lost_connection(lab):
    host = lab.host(gpus=lab.gpus(1), relay={})
    (host.home / ".bashrc").write_text(
        '[ -z "$PS1" ] || export CUDA_VISIBLE_DEVICES=7 CUDA_DEVICE_ORDER=FASTEST_FIRST '
        "PATH=/usr/bin:/bin MINE=kept"
    )
    lab.index.add("alpha", "1.5")
    lab.write("requirements.txt", "alpha")
    terminal = at_prompt(lab.terminal("shell", "--on=gpu6"))
    said = ask(
        terminal,
        "echo $MINE $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER; "
        "python -c 'import alpha as a; print(a.__version__)'",
    )
    assert "kept 0 PCI_BUS_ID" in said and "1.5" in said
    terminal.sendline("sh -c 'echo $((6 * 7)); exec sleep 300'")
    terminal.expect("42")
    terminal.sendintr()
    at_prompt(terminal)
    # Resize under a command: readline would redraw its prompt, and may write back the old size.
    resized = "until stty size | grep 120; do sleep .05; done"
    terminal.sendline(f"sh -c 'echo $((7 * 7)); {resized}; head -1 >result'")
    terminal.expect("49")
    host.relay.cut()
    terminal.setwinsize(30, 120)
    assert "30 120" in ask(terminal, "done")
    assert leave(terminal, "exit 4") == 4 and (lab.runs / "latest/result").read_text() == "done\n"
    assert lab.json("gpus", "--on=gpu6")[0]["state"] == "free"


def test_an_idle_shell_gives_its_gpu_back_but_not_a_silent_computation(lab, gpu6):
    terminal = at_prompt(lab.terminal("shell", "--idle=2s"))
    terminal.sendline("timeout 4 sh -c 'while :; do :; done'; echo $((6 * 7))")
    terminal.expect("42")
    terminal.expect("nothing has happened")
    terminal.expect(pexpect.EOF)
    terminal.close()


@pytest.mark.parametrize("place", ["gpu6", pytest.param("slurm", marks=pytest.mark.heavy)])
def test_a_shell_in_a_running_job_sees_what_it_sees_and_ends_with_it(lab, place):
    lab.cluster() if place == "slurm" else lab.host(gpus=lab.gpus(1))
    gate, waiting = lab.gate()
    lab.write("train.py", f"open('loss', 'w').write('0.25'); print()\n{waiting}")
    on = ["--on=gpu6"] * (place == "gpu6")
    job = lab.detach(*on, "--setup=export RATE=3", "train.py")
    lab.first_line(job)
    line = b'cat loss; echo " $RATE ${CUDA_VISIBLE_DEVICES:+gpu}"; echo oops >&2; exit 5'
    done = lab.ferry("shell", job, input=line, status=5)
    assert (done.stdout, done.stderr) == ("0.25 3 gpu\n", "oops\n")
    terminal = at_prompt(lab.terminal("shell", job))
    gate.touch()
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert "left behind" not in lab.ferry("wait", job).stderr
    assert lab.ferry("shell", job, input=line, status=5).stdout == "0.25  \n"


def test_a_shell_in_a_distributed_job_is_beside_its_first_worker(lab, gpu6):
    job = lab.detach("--workers-per-node=2", "--", "sh", "-c", "echo; sleep 300")
    lab.first_line(job)
    assert lab.ferry("shell", job, input=b"echo $FERRY_ROLE $FERRY_INDEX").stdout == "worker 0\n"
