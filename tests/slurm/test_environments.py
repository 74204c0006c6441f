"""Environments are built on the login node, for nodes that it knows nothing about."""

import os
import re
import shutil

import pytest

from tests.bed import needs
from tests.bed.waiting import eventually
from tests.test_example import CHECKOUT, uv_cache

pytestmark = pytest.mark.heavy


def planned(lab, *options):
    return lab.json("env", *options, "train.py")


def test_nodes_are_learned_once_and_the_record_is_corrected(lab, slurm):
    lab.write("train.py", "import tensorflow")
    assert "would first learn" in lab.ferry("run", "--dry-run", "train.py").stderr
    assert planned(lab)["cuda"].startswith("12")
    assert planned(lab, "--gpus", "V100:1")["cuda"].startswith("11")
    assert planned(lab, "--gpus", "A100:2") == planned(lab)
    assert slurm.jobs("%j %P") == ["ferry-probe gpu", "ferry-probe old"]
    assert lab.json("ls", "--on", "slurm:login") == []

    for node in ("n1", "n2"):
        slurm.gpus[node].driver = "470.82.01"
        slurm.gpus[node].publish()
    lab.ferry("run", "--", "true")
    assert planned(lab)["cuda"].startswith("11") and len(slurm.jobs()) == 3


def test_the_configuration_stands_in_until_a_job_has_looked(lab, slurm):
    lab.configure(
        """
        default = "cluster"
        [targets.cluster]
        on = "slurm:login"
        driver = 470.82
        capability = 8.0
        """
    )
    lab.write("train.py", "import tensorflow")
    assert planned(lab)["cuda"].startswith("11") and not slurm.jobs()
    lab.ferry("run", "--", "true")
    assert planned(lab)["cuda"].startswith("12")


def test_no_allocation_waits_for_a_build_and_the_nodes_need_no_index(lab):
    lab.index.add("tiny", "1.0")
    slurm = lab.cluster(isolation=f"mount -t tmpfs none {lab.folder}/index")
    built = f"ls {slurm.login.root}/environments/*/ready.json >{lab.folder}/built-by-then"
    slurm.wrap("scontrol", f'[ "$1" = release ] && {built}; exec $real "$@"')
    lab.write("train.py", "import tiny; print('imported')")
    for _ in range(2):
        assert lab.ferry("run", "--with", "tiny", "train.py").stdout == "imported\n"
    assert "ready.json" in (lab.folder / "built-by-then").read_text()
    assert ["--hold" in call for call in slurm.calls("sbatch")] == [True, False]


def test_the_hold_during_a_build_is_never_reported_as_the_users(lab, slurm):
    lab.index.add("tiny", "1.0")
    seen = f"until grep -rqs JobHeldUser {slurm.login.root}/slurm; do sleep .1; done"
    slurm.wrap("scontrol", f'if [ "$1" = release ]; then {seen}; fi; exec $real "$@"')
    assert "held" not in lab.ferry("run", "--with", "tiny", "--", "true").stderr


def test_a_failed_build_leaves_nothing_in_the_queue(lab, slurm):
    lab.index.add("tiny", "1.0")
    said = lab.ferry("run", "--with", "tiny>2", "--", "true", status=125).stderr
    assert "could not build the environment on login" in said
    assert slurm.jobs() == ["CANCELLED"]


def test_nodes_with_another_python_build_from_wheels_that_came_first(lab):
    lab.index.add("tiny", "1.0")
    old = os.path.realpath(needs.oldest_python())
    bin = lab.folder / "login" / "bin"
    bin.mkdir(parents=True)
    hide = f"mount -t tmpfs none {lab.folder}/index; mount -t tmpfs none {bin}"
    lab.cluster(isolation=f"{hide}; ln -s {old} {bin}/python3")
    lab.write("train.py", "import sys, tiny; print(sys.version_info[1])")
    lab.ferry("run", "--", "true")
    done = lab.ferry("run", "--with", "tiny", "train.py")
    assert done.stdout == "8\n" and "unlike the login node" in done.stderr


def test_a_root_that_the_nodes_do_not_share(lab):
    (lab.folder / "login" / "home").mkdir(parents=True)
    lab.cluster(isolation=f"mount -t tmpfs none {lab.folder}/login/home")
    said = lab.ferry("run", "--", "true", status=125).stderr
    assert "compute nodes cannot use" in said and "set `root`" in said


def test_a_broken_gpu_never_turns_into_a_cpu_run(lab, slurm):
    slurm.gpus["n3"].mismatch = True
    slurm.gpus["n3"].publish()
    done = lab.ferry("run", "--partition", "old", "--", "echo", "ran", status=125)
    assert done.stdout == "" and "--sbatch=--exclude=n3" in done.stderr
    eventually(lambda: slurm.jobs() == ["FAILED"])


@pytest.mark.timeout(900)
def test_the_example_trains_and_bench_runs_on_nodes_without_internet(lab):
    slurm = lab.cluster(host={"env": {**lab.online, "UV_CACHE_DIR": uv_cache()}})
    for name in ("train.py", "pyproject.toml"):
        shutil.copy(CHECKOUT / "examples" / "mnist" / name, lab.project)
    out = lab.ferry("run", "--gpus", "0", "--cpus", "2", "train.py").stdout
    assert float(re.search(r"test accuracy: (\S+)", out)[1]) >= 0.9
    assert (lab.runs / "latest" / "model.keras").exists()

    assert lab.json("bench", "--quick", "--gpus", "0", "--partition", "old")["scores"]
    assert slurm.jobs("%N")[-1] == "n3"


def test_one_probe_serves_a_job_that_may_go_to_several_partitions(lab, slurm):
    lab.write("train.py", "import tensorflow")
    for _ in range(2):
        assert planned(lab, "--partition", "gpu,old")["cuda"].startswith("12")
    assert slurm.jobs("%j") == ["ferry-probe"]
    other = slurm.occupy()
    lab.ferry("run", "--partition", "gpu,old", "--", "true")
    slurm.run("scancel", other)
    assert planned(lab, "--partition", "gpu,old")["cuda"].startswith("11")


def test_gpu_memory_is_judged_by_what_jobs_have_seen(lab, slurm):
    lab.ferry("run", "--gpu-memory", "40G", "--", "true")
    assert "a100: 40G" in lab.ferry("run", "--gpu-memory=48G", "--", "true", status=125).stderr


def test_a_batch_script_may_activate_an_environment_that_is_not_there(lab, slurm):
    lab.index.add("tiny", "1.0")
    lab.write("requirements.txt", "tiny")
    script = """\
        #!/bin/bash
        #SBATCH --gres=gpu:1
        set -e
        source .venv/bin/activate
        conda activate absent
        type -t module
        srun python -c 'import tiny; print(tiny.__version__)'
    """
    lab.write("job.slurm", script)
    assert lab.ferry("run", "job.slurm").stdout == "function\n1.0\n"


def test_the_nodes_are_learned_before_cuda_code_is_compiled_for_them(lab, slurm):
    lab.write("kernel.cu")
    assert "would first learn" in lab.ferry("run", "--dry-run", "kernel.cu").stderr


def test_a_failed_build_stays_the_reason_if_its_stager_dies_as_it_cancels(lab, slurm):
    lab.index.add("tiny", "1.0")
    once = f"mkdir {lab.folder}/killed && kill -9 $PPID"
    slurm.wrap("scancel", f'$real "$@"; {once}; true')
    job = lab.detach("--gpus=0", "--with=tiny==2.0", "--", "true")
    lab.ferry("wait", job, status=125)
    shown = lab.json("show", job)
    assert shown["state"] == "failed" and "tiny" in shown["reason"]
    assert (lab.folder / "killed").exists()
