"""`ferry doctor` on a cluster that nobody has configured. Each entry is pasted, and then used."""

import os
import re
import subprocess
import sys

import pytest
import tomli

from tests.bed.sites import DELLA, NAME, NERSC, UID, Site

pytestmark = pytest.mark.heavy

DOCTOR = ("doctor", "--python", sys.executable)  # whose lack of a framework is the one failure
WHERE = ("--", "printenv", "SLURM_JOB_PARTITION", "CUDA_VISIBLE_DEVICES")


def paste(site):
    """Returns the rows above the entry, and the entry's settings."""
    site.config.write_text("")
    out = site.ferry(*DOCTOR, "--on", "slurm:local", status=1).stdout
    rows, _, entry = out.partition("\n\n")
    site.config.write_text(f'default = "north"\n{entry}')
    return rows, tomli.loads(entry)["targets"]["north"]


def folders(lab, **variables):
    """Makes folders of the user's, and returns shell text by which a profile names them."""
    (lab.folder / "profile.d").mkdir()
    with open(lab.folder / "profile.d" / "site.sh", "w") as profile:
        for variable, name in variables.items():
            (lab.folder / name).mkdir()
            os.chown(lab.folder / name, UID, UID)
            profile.write(f"export {variable}={lab.folder / name}\n")
    return f"mount --bind {lab.folder}/profile.d /etc/profile.d"


def test_an_account_a_partition_and_a_folder_that_the_nodes_share(lab):
    profile = folders(lab, WORK="work", SCRATCH="scratch")
    hide = "; ".join(f"mount -t tmpfs none {lab.folder}/{name}" for name in ("user", "work"))
    site = Site(
        lab,
        cpu_by_default=True,
        accounting=True,
        settings="AccountingStorageEnforce=associations\nPrivateData=jobs,usage,users\n",
        on_login=profile,
        on_nodes=hide,
    )
    for account in ("course", "lab"):  # the first is the default, and may not use the GPUs
        site.slurm.run("sacctmgr", "-i", "add", "account", account, check=True)
        site.slurm.run("sacctmgr", "-i", "add", "user", NAME, f"account={account}", check=True)
    for partition in ("gpu", "gputest"):
        site.slurm.run("scontrol", "update", f"partition={partition}", "AllowAccounts=lab")
    site.ferry("run", *WHERE, status=125)

    rows, entry = paste(site)

    root = f"{lab.folder}/scratch/gpuferry"
    assert entry == {"on": "slurm:local", "root": root, "account": "lab", "partition": "gpu"}
    assert "yours are course, lab" in rows and re.search(r"quota .* files free", rows)
    assert site.ferry("run", *WHERE).stdout == "gpu\n0\n"
    again = {each["check"]: each["status"] for each in site.json(*DOCTOR, status=1)}
    assert [again.get(check) for check in ("account", "partition", "root", "entry")] == [
        *["ok"] * 3,
        None,
    ]


def test_a_home_that_allows_few_files_and_a_site_that_requires_a_constraint(lab):
    profile = folders(lab, SCRATCH="scratch")
    (home := lab.folder / "user").mkdir()
    # This is how the quota of a fileset or a project shows.
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=50g,nr_inodes=9000", "home", home], check=True
    )
    try:
        features = {"n1": "gpu,ib", "n2": "gpu,ib"}
        site = Site(lab, job_submit=NERSC, features=features, on_login=profile)
        rows, entry = paste(site)
        assert re.search(r"root .* and [\d,]{5} files are free in .*/user/", rows)
        assert (entry["root"], entry["sbatch"]) == (
            f"{lab.folder}/scratch/gpuferry",
            ["--constraint=gpu"],
        )
        assert site.ferry("run", *WHERE).stdout == "gpu\n0\n"
    finally:
        subprocess.run(["umount", "--lazy", home], check=True)


def test_a_site_that_routes_jobs_by_their_time_limit(lab):
    site = Site(lab, cpu_by_default=True, job_submit=DELLA)
    assert paste(site)[1] == {"on": "slurm:local", "time": "30m"}
    assert site.ferry("run", *WHERE).stdout == "gputest\n0\n"

    site.configure("")
    done = site.ferry(*DOCTOR, status=1).stdout
    assert re.search("^fail +partition", done, re.MULTILINE)
    site.configure(done.partition("\n\n")[2])
    site.ferry("run", *WHERE)
    site.configure('partition = "gpu"')  # what the user has set is never replaced
    assert "This is not allowed" in site.ferry(*DOCTOR, status=1).stdout


def test_a_site_that_gives_out_whole_nodes(lab):
    site = Site(lab, cpu_by_default=True, gres="")
    assert paste(site)[1] == {"on": "slurm:local", "partition": "gpu", "whole-nodes": True}
    assert site.ferry("run", "--gpus", "2", *WHERE).stdout == "gpu\n0,1\n"


def test_a_site_that_hides_its_nodes(lab):
    site = Site(lab, cpu_by_default=True, settings="PrivateData=nodes\n")
    assert paste(site)[1] == {"on": "slurm:local", "partition": "gpu"}
    assert site.ferry("run", *WHERE).stdout == "gpu\n0\n"
