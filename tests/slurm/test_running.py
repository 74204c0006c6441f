"""What works on an ssh host works on a cluster."""

import json
import re
import socket
import sys
import urllib.request

import pytest

from tests.bed import needs
from tests.bed.sshd import free_port
from tests.bed.waiting import eventually

pytestmark = pytest.mark.heavy

SHOW_VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"


def test_a_job_runs_on_a_node_and_its_outputs_come_back(lab, slurm):
    lab.write(
        "train.py",
        f"""
        {SHOW_VARIABLES}
        import sys
        open("model", "w").write(os.uname().nodename + str(sys.argv[1:]))
        sys.exit(3)
        """,
    )
    resources = ("--cpus", "2", "--memory", "1.5G", "--time", "90s", "--gpus", "V100:2")
    done = lab.ferry("run", *resources, "train.py", "{'depth': 3}", status=3)

    seen = json.loads(done.stdout)
    assert (seen["SLURM_CPUS_PER_TASK"], seen["SLURM_MEM_PER_NODE"]) == ("2", "1536")
    assert seen["CUDA_VISIBLE_DEVICES"] == seen["SLURM_JOB_GPUS"] == "0,1"
    assert seen["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert (lab.runs / "latest" / "model").read_text() == """n3["{'depth': 3}"]"""
    assert "only partition old" in done.stderr and "sacct" not in done.stderr
    shown, [number] = lab.json("show", "latest"), slurm.jobs("%i")
    assert (shown["state"], shown["hosts"], shown["slurm_job"]) == ("failed", ["n3"], number)
    assert [gpu["name"] for gpu in shown["gpus"]] == ["Tesla V100-PCIE-32GB"] * 2
    eventually(lambda: slurm.jobs("%T %l %P") == ["FAILED 2:00 old"])
    assert not slurm.login.ledger.exists()


def test_a_script_that_names_gpu_0_stays_on_slurms_choice(lab, slurm):
    gate, wait = lab.gate()
    lab.write("first.py", wait)
    lab.write(
        "second.py",
        """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        os.system("printenv CUDA_VISIBLE_DEVICES")
        """,
    )
    lab.until(lab.detach("--partition", "old", "first.py"), "running")
    assert lab.ferry("run", "--partition", "old", "second.py").stdout == "1\n"
    gate.touch()


def test_a_job_reads_nvmls_numbers_however_the_site_names_its_gpus(lab, slurm):
    show = ("run", "--partition=old", "--", "printenv", "CUDA_VISIBLE_DEVICES", "FERRY_LEASE")
    gpus = slurm.gpus["n3"]
    second = gpus[1].uuid
    with open(slurm.folder / "prolog", "a") as prolog:
        prolog.write(f"echo export CUDA_VISIBLE_DEVICES={second}\n")
    assert lab.ferry(*show).stdout.split() == ["1", second]
    del gpus.gpus[0]  # as a device cgroup hides it
    gpus.publish()
    assert lab.ferry(*show).stdout.split() == ["0", second]


def test_a_folder_with_a_space_and_a_percent_sign(lab, slurm):
    lab.configure(
        f"""
        default = "cluster"
        [targets.cluster]
        on = "slurm:login"
        root = "{lab.folder}/my 100%j files #1"
        """
    )
    lab.write("my runs/it's.py", "import os; print(os.getcwd())")
    done = lab.ferry("run", "--name", "a name", "it's.py", cwd=lab.project / "my runs")
    assert re.fullmatch(r".*/my 100%j files #1/jobs/.*/work/.*/project/my runs\n", done.stdout)
    assert slurm.jobs("%j") == ["a name"]


def test_on_the_login_node_and_from_inside_another_job(lab, slurm):
    outer = {"SLURM_JOB_ID": "99", "SLURM_MEM_PER_NODE": "7777", "SLURM_NTASKS": "5"}
    outer |= {"CUDA_VISIBLE_DEVICES": "7", "SLURM_CPU_BIND": "mask_cpu:0xF0", "SQUEUE_STATES": "S"}
    env = {**outer, "PATH": f"{slurm.bin}:{lab.env['PATH']}", "TOKEN": "hunter2hunter2"}
    slurm.wrap("sbatch", f'env >{lab.folder}/sent; exec $real "$@"')
    lab.write("train.py", SHOW_VARIABLES)

    done = lab.ferry(
        "run", "--on", "slurm:local", "--gpus=0", "--secret=TOKEN", "train.py", env=env
    )

    seen = json.loads(done.stdout)
    assert not [
        name for name in outer if name.startswith("SLURM") and seen.get(name) == outer[name]
    ]
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["TOKEN"]) == ("", "hunter2hunter2")
    assert "hunter2" not in (lab.folder / "sent").read_text()
    assert not list(lab.home.glob(".gpuferry/jobs/*/0/secrets.json"))


def test_slurm_is_found_where_only_a_profile_names_it(lab, slurm):
    for program in slurm.bin.iterdir():
        (slurm.login.bin / program.name).unlink()
    hidden = {"PATH": f"{slurm.login.bin}"}
    for name in ("sh", "bash", "env", "nsenter"):
        (slurm.login.bin / name).symlink_to(f"/usr/bin/{name}")
    (slurm.login.home / ".profile").write_text(f"echo Welcome; PATH={slurm.bin}:$PATH")
    lab.host("bare", home=slurm.login.home, env=hidden)
    assert lab.ferry("run", "--on", "slurm:bare", "--", "echo", "hi").stdout == "hi\n"


def test_keys_and_piped_input_reach_the_node(lab, slurm):
    lab.write("ask.py", "print('hello', input('name? '))")
    assert lab.ferry("run", "ask.py", input=b"pipe\n").stdout == "name? hello pipe\n"
    lab.write("ask.py", "import time; print('hello', input('name? ')); time.sleep(99)")
    terminal = lab.terminal("run", "ask.py")
    terminal.expect("name\\? ")
    terminal.sendline("keys")
    terminal.expect("hello keys")
    terminal.sendintr()
    terminal.expect("KeyboardInterrupt")
    terminal.read()
    assert terminal.wait() == 130


def test_a_port_on_the_nodes_loopback_is_forwarded(lab, slurm):
    port = free_port()
    lab.write("page", "from the node")
    serve = ("-m", "http.server", "--bind", "127.0.0.1", "8123")
    client = lab.start("run", "--port", f"{port}:8123", *serve)
    assert b"Serving" in client.stdout.readline()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/page", timeout=30) as answer:
        assert answer.read() == b"from the node"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", 8123))


def test_resume_rerun_from_and_clean(lab, slurm):
    lab.write("data/x", "x")
    lab.write(
        "train.py", "open('count', 'a').write(open('data/x').read()); print(open('count').read())"
    )
    lab.ferry("run", "--data", "data", "--partition", "old", "train.py")
    assert lab.ferry("resume", "latest").stdout == "xx\n"
    assert lab.ferry("run", "--from", "latest", "train.py").stdout == "xxx\n"
    assert lab.ferry("rerun", "latest", "--partition", "old").stdout == "xxx\n"
    assert slurm.jobs("%P") == ["old", "old", "gpu", "old"]
    assert len(lab.json("ls", "--on", "slurm:login")) == len(lab.json("clean")["removed"]) == 4


def test_an_existing_batch_script_runs_as_it_is(lab, slurm):
    modules = slurm.login.home / "modules"
    modules.mkdir()
    (modules / "tool.lua").write_text('setenv("TOOL", "loaded")')
    (slurm.login.home / ".profile").write_text(f"module use {modules}")
    script = """\
        #!/bin/bash
        #SBATCH --job-name="my job"   # don't change
        #SBATCH -p gpu -t 5
        #SBATCH --gres=gpu:a100:1
        #SBATCH --nodes 2
        #SBATCH --mem-per-cpu=100
        #SBATCH --output=logs/%x-%3j.out
        ##SBATCH --partition=old
        module load tool
        cd "$SLURM_SUBMIT_DIR"
        echo $TOOL $(cat beside) $SLURM_MEM_PER_NODE $1
        srun hostname | sort
        #SBATCH --partition=old
        """
    lab.write("job", script.replace("\n        ", "\r\n").lstrip().encode())
    lab.write("beside", "here")

    done = lab.ferry("run", "--memory", "1G", "--time", "7m", "job", "one")

    assert done.stdout == "loaded here 1024 one\nn1\nn2\n", done.stderr
    assert (lab.runs / "latest" / "logs" / "my job-001.out").read_text() == done.stdout
    assert slurm.jobs("%j|%P|%l") == ["my job|gpu|7:00"]
    assert "win over the script's --time=5 --mem-per-cpu=100" in done.stderr
    assert lab.json("show", "latest")["hosts"] == ["n1", "n2"]


@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_a_batch_script_gets_the_signal_that_it_asks_for_and_can_requeue_itself(lab, slurm, name):
    lab.write(
        "job.sbatch",
        f"""\
        #!/bin/bash
        #SBATCH --requeue --signal=B:{name}@120 --time=30
        [ -e saved ] && echo resumed && exit
        trap 'touch saved; scontrol requeue $SLURM_JOB_ID; exit 1' {name}
        echo ready; while :; do sleep 0.1; done
        """,
    )
    job = lab.detach("job.sbatch")
    lab.first_line(job)
    slurm.run("scontrol", "update", "job=1", "EndTime=now+115", check=True)
    eventually(lambda: lab.json("show", job)["state"] == "succeeded", 90)
    assert lab.ferry("logs", job).stdout == "ready\nresumed\n"


def test_the_dry_run_prints_the_script_that_is_then_submitted(lab, slurm):
    words = ("--gpus", "a100:2", "--time", "1h", "--retries", "1", "--sbatch", "--comment 'a b'")
    out = lab.ferry("run", "--dry-run", *words, "--", "true").stdout
    assert not slurm.jobs() and not (slurm.login.root / "jobs").exists()
    script = out[out.index("#!/bin/sh") :]
    assert {"#SBATCH --gres=gpu:a100:2", "#SBATCH --requeue"} < set(script.splitlines())

    slurm.occupy()
    job = lab.detach(*words, "--", "true")

    planned_id = re.search(r"/jobs/(\w+)/0", script)[1]
    submitted = slurm.run("scontrol", "write", "batch_script", 2, "-")
    assert submitted.strip() == script.replace(planned_id, job).strip()
    assert slurm.jobs("%k")[1] == "a b"


def test_gpus_by_partition_and_model(lab, slurm):
    slurm.run("sbatch", "-o/dev/null", "--gres=gpu:1", "-wn1", "--wrap=sleep 99", check=True)
    slurm.run("scontrol", "update", "node=n3", "state=drain", "reason=fan", check=True)
    eventually(lambda: slurm.jobs() == ["RUNNING"])
    assert [line.split() for line in lab.ferry("gpus").stdout.splitlines()] == [
        ["PARTITION", "MODEL", "FREE", "TOTAL", "DOWN"],
        ["gpu", "a100", "3", "4", "0"],
        ["old", "v100", "0", "2", "2"],
        ["urgent", "a100", "3", "4", "0"],
    ]
    states = [(gpu["host"], gpu["index"], gpu["state"]) for gpu in lab.json("gpus")]
    assert states[:2] == [("n1", 0, "busy"), ("n1", 1, "free")] and len(states) == 6


def test_doctor_examines_a_node(lab, slurm):
    findings = lab.json("doctor", "--partition", "old", "--python", sys.executable, status=1)
    details = {finding["check"]: finding["detail"] for finding in findings}
    assert details["node"].startswith("n3: ") and details["driver"] == "470.82.01, with 1 GPU"
    assert "framework" in details and len(slurm.jobs()) == 2
    assert lab.json("ls", "--on", "slurm:login") == []


def test_clean_spares_the_folder_of_a_job_that_has_submitted_another(lab, slurm):
    lab.write("chain.sh", "sbatch -o /dev/null --wrap 'sleep 99'")
    lab.ferry("run", "chain.sh")
    assert "that it submitted" in lab.json("clean", "--force")["kept"][0]["reason"]


def test_a_host_with_slurms_programs_but_no_cluster_is_refused_at_once(lab):
    needs.program("sinfo", "slurm-client")
    lab.machines("gpu6")
    said = lab.ferry("run", "--on", "slurm:gpu6", "--", "true", status=125).stderr
    assert "gpu6 has no Slurm configuration" in said
