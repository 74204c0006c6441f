"""First contact with clusters that have the rules of real centres."""

import json
import sys

import pytest

from tests.bed.sites import DELLA, NERSC, Site

pytestmark = pytest.mark.heavy

WHERE = ("--", "printenv", "SLURM_JOB_PARTITION", "CUDA_VISIBLE_DEVICES")
COUNT_GPUS = "import os; print(os.environ.get('CUDA_VISIBLE_DEVICES', 'all'))"


@pytest.fixture
def framework(lab):
    """A project whose JAX is only planned for CUDA if it has the extra."""
    lab.index.add("jax", "0.9.0", extras=["cuda12"])
    lab.write("requirements.txt", "jax")
    lab.write("ferry.toml", f"env.FERRY_PROVE_GPU = 0\npython = '3.{sys.version_info[1]}'")
    lab.write("train.py", f"import jax; {COUNT_GPUS}")


def test_the_one_probe_keeps_the_constraint_and_the_cpus_that_a_site_requires(lab, framework):
    features = dict.fromkeys(("n1", "n2", "n3"), "gpu")
    site = Site(lab, job_submit=NERSC, features=features)
    directives = "#SBATCH -C gpu -q shared -t 30\n#SBATCH -n 1 -c 4 --gpus-per-node=1"
    lab.write("job.sh", f"#!/bin/bash\n{directives}\npython train.py\n")
    for _ in range(2):
        done = site.ferry("run", "job.sh")
        assert done.stdout == "0\n" and "with CUDA 12" in done.stderr
    assert site.slurm.jobs("%j %f %c") == ["ferry-probe gpu 4", *["job.sh gpu 4"] * 2]
    said = site.ferry("run", "--cpus", "2", "job.sh", status=125).stderr
    assert "requires 4 cores per GPU" in said


def test_a_site_that_routes_jobs_is_not_given_a_partition(lab):
    site = Site(lab, cpu_by_default=True, job_submit=DELLA)
    assert site.ferry("run", "--time", "2h", *WHERE).stdout.split() == ["gpu", "0"]
    assert site.ferry("run", "--time", "1h", *WHERE).stdout.split() == ["gputest", "0"]
    assert "must give a time limit" in site.ferry("run", *WHERE, status=125).stderr

    # The probe goes where the job goes, which at this site depends on the time limit.
    lab.write("train.py", "import tensorflow")
    (site.home / ".gpuferry" / "slurm" / "clusters").rename(site.home / "forgotten")
    assert site.json("env", "--time", "2h", "train.py")["cuda"].startswith("12")
    assert site.slurm.jobs("%j %P")[2:] == ["ferry-probe gpu"]

    # `sbatch --test-only` refuses a job whose nodes are all drained, though sbatch takes it.
    site.slurm.run("scontrol", "update", "node=n3", "state=drain", "reason=fan", check=True)
    site.detach("--time", "1h", *WHERE)
    assert site.slurm.jobs("%P %T")[-1] == "gputest PENDING"


def test_a_job_that_the_site_routes_past_the_default_partition_is_probed_once(lab):
    site = Site(lab, job_submit='job.partition = "old"')
    lab.write("train.py", "import tensorflow")
    for _ in range(2):
        assert site.json("env", "train.py")["cuda"].startswith("11")
    assert site.slurm.jobs("%j %P") == ["ferry-probe old"]


@pytest.mark.parametrize(
    ("rule", "nodes"), [("", "1"), ('if job.min_nodes < 2 then return refuse("Too few.") end', "2")]
)
def test_the_probe_of_a_large_job_takes_one_node_if_the_site_allows(lab, rule, nodes):
    site = Site(lab, job_submit=rule)
    lab.write("train.py", "import tensorflow")
    assert site.json("env", "--sbatch=-N2", "train.py")["cuda"].startswith("12")
    assert site.slurm.jobs("%j %D") == [f"ferry-probe {nodes}"]


def test_only_the_partitions_that_admit_the_user_are_offered(lab):
    site = Site(lab, cpu_by_default=True)
    assert "--partition gpu or --partition gputest" in site.ferry("run", *WHERE, status=125).stderr
    site.slurm.run("scontrol", "update", "partition=gpu", "RootOnly=YES", check=True)
    assert site.ferry("run", *WHERE).stdout.split() == ["gputest", "0"]


def test_a_site_that_routes_jobs_and_takes_gpus_in_one_spelling(lab):
    rule = 'if job.tres_per_node then return refuse("Ask for GPUs with --gpus.") end'
    site = Site(lab, cpu_by_default=True, job_submit=rule + DELLA)
    assert "#SBATCH --gpus=1\n" in site.ferry("run", "--dry-run", "--time=2h", *WHERE).stdout


def test_a_site_that_hides_its_nodes(lab, framework):
    site = Site(lab, settings="PrivateData=nodes,jobs,usage,users")
    done = site.ferry("run", "--gpus", "A100:2", "train.py")
    assert done.stdout == "0,1\n" and "with CUDA 12" in done.stderr
    assert site.ferry("run", "--partition", "old", "--python=python3", *WHERE).stdout == "old\n0\n"
    assert site.slurm.jobs("%j") == ["ferry-probe", "train.py", "printenv"]
    assert "hides its nodes" in site.ferry("gpus", status=125).stderr


def test_where_gpus_are_no_resource_a_batch_script_keeps_them(lab, framework):
    site = Site(lab, gres="", settings="SelectType=select/linear\nSelectTypeParameters=CR_Memory")
    lab.write("job.sh", "#!/bin/bash\n#SBATCH -p gpu -N 1 -n 1 -t 10\npython train.py\n")
    done = site.ferry("run", "job.sh")
    assert done.stdout == "all\n" and "with CUDA 12" in done.stderr
    assert len(site.json("show", "latest")["gpus"]) == 2
    assert site.ferry("run", "--gpus", "0", "job.sh").stdout == "\n"
    assert "whole-nodes = true" in site.ferry("run", "--gpus=1", "job.sh", status=125).stderr

    site.configure("whole-nodes = true")
    done = site.ferry("run", "--gpus", "A100:1", "train.py")
    assert done.stdout == "0\n" and "with CUDA 12" in done.stderr
    for gpus, has in (("3", "has 2"), ("H100:1", "has 0")):
        done = site.ferry("run", "--gpus", gpus, "train.py", status=125)
        assert done.stdout == "" and has in done.stderr


def test_a_distributed_job_on_whole_nodes(lab):
    site = Site(lab, gres="")
    site.configure("whole-nodes = true")
    lab.write("train.py", COUNT_GPUS)
    out = site.ferry("run", "--nodes", "2", "--gpus", "1", "train.py").stdout
    assert [line.split()[-1] for line in out.splitlines()] == ["0", "0"]


def test_where_the_nodes_turn_out_to_have_no_gpu_the_job_is_planned_for_the_cpu(lab, framework):
    site = Site(lab, gres="")
    (site.slurm.folder / "prolog").write_text("#!/bin/sh\n")
    done = site.ferry("run", "train.py")
    assert "runs on the CPU" in done.stderr and "with CUDA" not in done.stderr


def test_a_share_of_a_gpu_is_a_gpu(lab, framework):
    site = Site(lab, gres="gpu:{model}:2,shard:8")
    done = site.ferry("run", "--sbatch=--gres=shard:1", "train.py")
    assert done.stdout == "0\n" and "with CUDA 12" in done.stderr
    lab.write("job.sh", "#!/bin/bash\n#SBATCH --gres=shard:2\npython train.py\n")
    assert "with CUDA 12" in site.ferry("run", "job.sh").stderr
    assert [gres.partition("shard")[2][1:] for gres in site.slurm.jobs("%b")] == ["1", "1", "2"]
    assert "gpu" not in "".join(site.slurm.jobs("%b"))


def test_a_model_that_two_features_name_may_be_either(lab):
    features = {"n1": "a100-40g,ib", "n2": "a100-80g,ib", "n3": "v100,ib"}
    site = Site(
        lab, gres="gpu:2", features=features, settings="PartitionName=all Nodes=ALL Default=YES"
    )
    run = ("run", "--gpus", "A100:1", "--sbatch=-C ib")
    assert site.ferry(*run, "--sbatch=-x n1", "--", "hostname").stdout == "n2\n"
    assert site.ferry(*run, "--sbatch=-x n2", "--", "hostname").stdout == "n1\n"
    site.ferry(*run, "--sbatch=-x n[1-2]", "--", "hostname", status=125)


def test_a_python_job_has_what_the_sites_profiles_set(lab):
    profiles = {"login": "SCRATCH=/scratch/me", "nodes": "https_proxy=http://localhost:3128"}
    for name, setting in profiles.items():
        (lab.folder / f"{name}.d").mkdir()
        text = f"echo Welcome; export {setting} TAKEN={name}; sleep 600 &\n"
        (lab.folder / f"{name}.d" / "site.sh").write_text(text)
    mount = f"mount --bind {lab.folder}/{{}}.d /etc/profile.d".format
    site = Site(lab, on_login=mount("login"), on_nodes=mount("nodes"))
    lab.write("train.py", "import json, os; print(json.dumps(dict(os.environ)))")
    seen = json.loads(site.ferry("run", "train.py").stdout)
    assert (seen["SCRATCH"], seen["https_proxy"]) == ("/scratch/me", "http://localhost:3128")
    assert seen["TAKEN"] == "login"  # as with sbatch


def test_the_build_has_the_profiles_way_to_the_packages(lab):
    lab.index.add("six", "1.0")
    (lab.folder / "profile.d").mkdir()
    (lab.folder / "profile.d" / "site.sh").write_text(f"export UV_DEFAULT_INDEX={lab.index.url}")
    mount = f"mount --bind {lab.folder}/profile.d /etc/profile.d"
    site = Site(lab, on_login=f"{mount}; unset UV_DEFAULT_INDEX")  # which has no way out
    lab.write("train.py", "import six")
    assert "from here" not in site.ferry("run", "--gpus=0", "--with=six", "train.py").stderr
