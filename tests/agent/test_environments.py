"""Environments, built by a real uv from an index in a folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from gpuferry.core.model.facts import HostFacts
from gpuferry.link import tools
from tests.bed import needs
from tests.bed.git import commit, git
from tests.bed.sshd import free_port

VERSION = "import tiny; print(tiny.__version__)"


def test_a_job_that_needs_no_packages_builds_nothing(lab, gpu6):
    lab.write("pyproject.toml", '[project]\nname = "my-pkg"\nversion = "3.1"\ndependencies = []')
    lab.write("src/my_pkg/__init__.py")
    lab.write(
        "scripts/go.py",
        "import importlib.metadata as m, os, my_pkg\n"
        "print(m.version('my-pkg'), os.path.relpath(my_pkg.__file__))",
    )
    assert lab.ferry("run", "scripts/go.py").stdout == "3.1 src/my_pkg/__init__.py\n"
    assert not {"environments", "tools", "uv-cache"} & set(os.listdir(gpu6.root))


def test_ten_jobs_at_once_build_one_environment(lab, gpu6):
    lab.index.add("scikit-learn", "1.5", module="sklearn")
    lab.write("go.py", "import os, sklearn; print(os.path.exists(sklearn.__cached__))")
    clients = [lab.start("run", "--env", "PYTHONDONTWRITEBYTECODE=1", "go.py") for _ in range(10)]
    streams = [client.communicate() for client in clients]
    assert [out for out, _ in streams] == [b"True\n"] * 10
    assert sum(b"building an environment" in said for _, said in streams) == 1
    assert lab.json("show", "latest")["packages"] == ["scikit-learn==1.5"]


def test_an_unknown_import_is_reported_and_never_installed(lab):
    lab.index.add("tiny", "1.0")
    lab.write("go.py", VERSION)
    said = lab.ferry("run", "go.py", status=1).stderr
    assert said.index("not installing tiny") < said.index("Traceback") < said.index("try: --with")
    assert lab.ferry("run", "--with", "tiny", "go.py").stdout == "1.0\n"


def test_rerun_keeps_versions_even_when_the_environment_is_gone(lab, gpu6):
    lab.index.add("tiny", "1.0")
    lab.index.add("other", "1.0")
    lab.write("requirements.txt", "tiny")
    lab.write("go.py", f"{VERSION}; open('unfetched', 'w')")
    lab.ferry("run", "--no-pull", "go.py")
    first = lab.json("show", "latest")["id"]
    lab.index.add("tiny", "2.0")
    lab.ferry("clean")
    assert os.listdir(gpu6.root / "environments") == []
    assert lab.ferry("run", "go.py").stdout == "2.0\n"
    assert lab.ferry("rerun", first).stdout == "1.0\n"
    assert lab.ferry("rerun", first, "--with", "other").stdout == "1.0\n"
    assert lab.ferry("rerun", first, "--with", "tiny==2.0").stdout == "2.0\n"


def test_a_lock_file_is_followed(lab):
    lab.index.add("tiny", "1.0")
    lab.write("pyproject.toml", '[project]\nname = "p"\nversion = "1"\ndependencies = ["tiny"]')
    subprocess.run([find_uv_bin(), "lock", "-q"], cwd=lab.project, env=lab.env, check=True)
    lab.index.add("tiny", "2.0")
    lab.write("go.py", VERSION)
    assert lab.ferry("run", "go.py").stdout == "1.0\n"
    lab.write("pyproject.toml", '[project]\nname = "p"\nversion = "1"\ndependencies = ["tiny>1"]')
    assert "try: uv lock" in lab.ferry("run", "go.py", status=2).stderr


@pytest.mark.parametrize("spelling", [".[train]", "My_Pkg[train]"])
def test_with_can_name_an_extra_of_the_project(lab, spelling):
    lab.index.add("tiny", "1.0")
    lab.index.add("my-pkg", "9.0", extras=["train"])  # a stranger's
    lab.write(
        "pyproject.toml", '[project]\nname = "my-pkg"\noptional-dependencies.train = ["tiny"]'
    )
    lab.ferry("run", "--with", spelling, "--", "python", "-c", VERSION)
    assert lab.json("show", "latest")["packages"] == ["tiny==1.0"]


def test_a_wheel_in_the_project_is_installed_with_what_it_needs(lab):
    lab.index.add("base", "1.0")
    wheel = lab.index.add("tiny", "7.0", requires=["base"])
    lab.write(f"wheels/{wheel.name}", wheel.read_bytes())
    wheel.unlink()
    lab.write("requirements.txt", f"./wheels/{wheel.name}")
    assert lab.ferry("run", "--", "python", "-c", f"import base; {VERSION}").stdout == "7.0\n"


def test_hashes_are_enforced(lab):
    lab.index.add("tiny", "1.0")
    lab.write("requirements.txt", f"tiny==1.0 \\\n  --hash=sha256:{'0' * 64}\n")
    assert "Hash mismatch" in lab.ferry("run", "--", "true", status=125).stderr


def test_a_failed_build_explains_itself_and_leaves_nothing(lab, gpu6):
    said = lab.ferry("run", "--with", "absent==1", "--", "true", status=125).stderr
    assert "could not build the environment" in said and "absent" in said
    assert not list(gpu6.root.glob("environments/*"))


def test_an_interpreter_given_by_path_is_used_as_it_is(lab, gpu6):
    lab.write("requirements.txt", "not even a requirement")
    for what in (["-m", "pytest"], ["--", "python", "-m", "pytest"]):
        assert "pytest" in lab.ferry("run", "--python", sys.executable, *what, "--version").stdout
    assert not (gpu6.root / "environments").exists()


def test_tensorflow_gets_its_cuda_wheels_only_for_a_gpu(lab):
    lab.host(gpus=lab.gpus(1), env={"LD_LIBRARY_PATH": "/site/cuda"})
    lab.index.add("nvidia-cudnn-cu12", "9.3", files={"nvidia/cudnn/lib/libcudnn.so.9": ""})
    cudnn = "nvidia-cudnn-cu12; extra == 'and-cuda'"
    lab.index.add("tensorflow", "2.19.1", extras=["and-cuda"], requires=[cudnn])
    lab.write("go.py", "import os, tensorflow; print(os.environ['LD_LIBRARY_PATH'])")
    assert lab.ferry("run", "--on", "gpu6", "go.py").stdout.endswith("cudnn/lib:/site/cuda\n")
    assert lab.ferry("run", "--on", "gpu6", "--gpus", "0", "go.py").stdout == "/site/cuda\n"


def test_the_proof_never_runs_the_users_setup(lab):
    lab.host(gpus=lab.gpus(1))
    lab.index.add("tensorflow", "2.19.1")
    lab.write("go.py", "import tensorflow")
    done = lab.ferry("run", "--on", "gpu6", "--setup", "mkdir once", "go.py")
    assert "could not show that tensorflow uses the GPU" in done.stderr


def test_a_long_secret_in_the_proofs_error_is_hidden(lab):
    lab.host(gpus=lab.gpus(1))
    failing = "import os; raise OSError('cannot reach ' + os.environ['ADDRESS'])"
    lab.index.add("tensorflow", "2.19.1", files={"tensorflow/__init__.py": failing})
    lab.write("go.py", "import contextlib\nwith contextlib.suppress(OSError): import tensorflow")
    lab.write("requirements.txt", "tensorflow")
    words = ("--on=gpu6", "--setup=true", "--secret=ADDRESS", "go.py")
    done = lab.ferry("run", *words, env={"ADDRESS": "hidden" * 100})
    assert "cannot reach ***" in done.stderr and "hidden" not in done.stderr


def test_a_framework_that_a_package_brings_suits_the_driver_and_is_proved(lab):
    lab.host(gpus=lab.gpus(1))  # with driver 550
    lab.index.add("numpy", "2.0")
    lab.index.add("trainer", "1.0", requires=["torch"])
    for version in ("2.10.0", "2.16.0"):
        lab.index.add("torch", version)
    lab.write("requirements.txt", "trainer")
    lab.write("go.py", "import torch; print(torch.__version__)")
    assert (
        "torch 2.10.0 with CUDA 12.8"
        in lab.ferry("run", "--dry-run", "--on", "gpu6", "go.py").stderr
    )
    done = lab.ferry("run", "--on", "gpu6", "go.py")
    assert done.stdout == "2.10.0\n" and "that torch computes on this GPU" in done.stderr

    shutil.rmtree(lab.index.folder)  # from here on, nothing may need it
    assert lab.ferry("run", "--on", "gpu6", "go.py").stdout == "2.10.0\n"
    shown = lab.json("env", "--on", "gpu6", "go.py")
    assert (shown["framework"], shown["version"], shown["cuda"]) == ("torch", "2.10.0", "12.8")
    assert "cannot tell" not in str(shown["reasons"])
    lab.ferry("clean", "--on", "gpu6")
    assert "cannot tell whether" in lab.ferry("env", "--on", "gpu6", "go.py").stderr


def test_a_framework_that_shows_only_in_the_build_is_proved_all_the_same(lab):
    lab.host(gpus=lab.gpus(1))
    lab.index.add(
        "jax", "0.9.0", files={"jax/__init__.py": "def devices(_): raise OSError('none')"}
    )
    wheel = lab.index.add("tiny", "7.0", requires=["jax"])
    lab.write("requirements.txt", f"./{lab.write(wheel.name, wheel.read_bytes()).name}")
    said = lab.ferry("run", "--on", "gpu6", "--", "true", status=125).stderr
    assert "jax cannot compute on the GPU" in said and "try: --with jax" in said


def test_a_package_that_links_another_cuda_is_named_at_every_run(lab):
    compile_ = [needs.program("cc", "gcc"), "-shared", "-xc", "/dev/null", "-Wl,--no-as-needed"]

    def binary(name, *links):
        command = [*compile_, f"-Wl,-soname,{name}", "-o", name, "-L.", *(f"-l:{n}" for n in links)]
        subprocess.run(command, cwd=lab.folder, check=True)
        return (lab.folder / name).read_bytes()

    old, new = "libcudart.so.98", "libcudart.so.99"  # which no machine has
    lab.index.add("cuda", "98", files={"cuda/libcudart-0a1b.so.98": binary(old)})
    binary(new)
    for_old, for_new = binary("old.so", old), binary("new.so", new)
    lab.index.add("audio", "2.0", files={"audio/new.so": for_new, "audio/text.so": "INPUT(-lc)"})
    lab.index.add("either", "1.0", files={"either/old.so": for_old, "either/new.so": for_new})
    lab.write("requirements.txt", "cuda\naudio\neither")
    for _ in range(2):
        said = lab.ferry("run", "--", "true").stderr
        assert f"audio 2.0 links {new}" in said and "either 1.0" not in said
    on_host = ("--env", f"LD_LIBRARY_PATH={lab.folder}")
    assert "links" not in lab.ferry("run", *on_host, "--", "true").stderr


def test_a_host_cut_off_from_the_index_gets_its_wheels_from_here(lab):
    lab.host(gpus=lab.gpus(1), env={"UV_DEFAULT_INDEX": f"http://127.0.0.1:{free_port()}/simple"})
    lab.index.add("jax", "0.9.0", extras=["cuda12"])
    lab.index.add("tiny", "1.0", requires=["jax"])
    command = ("run", "--on", "gpu6", "--with", "tiny", "--", "python", "-c", VERSION)
    first, second = lab.ferry(*command), lab.ferry(*command)
    assert (first.stdout, second.stdout) == ("1.0\n", "1.0\n")
    assert ["from here" in done.stderr for done in (first, second)] == [True, False]
    assert lab.json("show", "latest")["packages"] == ["jax==0.9.0", "tiny==1.0"]
    assert "jax 0.9.0 with CUDA 12" in second.stderr


@pytest.mark.heavy
def test_real_jax_that_finds_no_gpu_never_gets_to_train_on_the_cpu(lab):
    lab.host(gpus=lab.gpus(1), env={"UV_DEFAULT_INDEX": f"http://127.0.0.1:{free_port()}/simple"})
    (lab.folder / "gpu6" / "home" / ".profile").write_text("module() { :; }")
    lab.write("train.py", "import jax; print('trained', jax.numpy.ones(3).sum())")
    on_gpu6 = ("run", "--on", "gpu6", "--module", "cuda")  # which saves gigabytes of wheels
    done = lab.ferry(*on_gpu6, "train.py", env=lab.online, status=125)
    assert "jax cannot compute on the GPU of gpu6" in done.stderr and not done.stdout
    assert lab.ferry(*on_gpu6, "--gpus", "0", "train.py", env=lab.online).stdout == "trained 3.0\n"


def test_a_home_without_file_locks(lab):
    shim, source = lab.folder / "no_locks.so", Path(__file__).parents[1] / "bed" / "no_locks.c"
    subprocess.run([needs.program("cc", "gcc"), "-shared", "-fPIC", "-o", shim, source], check=True)
    env = {"LD_PRELOAD": shim, "NO_LOCKS_UNDER": lab.folder / "gpu6" / "home"}
    lab.host(gpus=lab.gpus(2), env=env)
    lab.index.add("tiny", "1.0")
    lab.write(
        "go.py",
        """
        import fcntl, tiny
        for lock in (fcntl.flock, fcntl.lockf):
            try: lock(open("probe", "w"), fcntl.LOCK_EX)
            except OSError: print("no locks")
        """,
    )
    clients = [lab.start("run", "--on", "gpu6", "--with", "tiny", "go.py") for _ in range(3)]
    assert [client.communicate()[0] for client in clients] == [b"no locks\n" * 2] * 3


@pytest.mark.heavy
def test_a_package_with_a_build_backend_is_installed_from_the_jobs_copy(lab):
    lab.host(env=lab.online)
    lab.write(
        "setup.py",
        """
        from setuptools import setup
        setup(name="odd", version="1", packages=["odd"], package_dir={"": "code"},
              install_requires=["six"], entry_points={"console_scripts": ["train=odd:main"]})
        """,
    )
    lab.write("requirements.txt", "-e .")
    for edition in ("first", "second"):
        lab.write("code/odd/__init__.py", f"import six\ndef main(): print({edition!r})")
        assert lab.ferry("run", "--on", "gpu6", "--", "train").stdout == f"{edition}\n"
        assert lab.outputs() == []


@pytest.mark.heavy
def test_a_build_tool_gets_the_version_from_git(lab):
    lab.host(env=lab.online)
    lab.write(
        "pyproject.toml",
        """
        build-system.requires = ["setuptools", "setuptools-scm"]
        build-system.build-backend = "setuptools.build_meta"
        project = { name = "odd", dynamic = ["version"] }
        tool = { setuptools = { py-modules = [] }, setuptools_scm = {} }
        """,
    )
    lab.write("show.py", "from importlib.metadata import version; print(version('odd'))")
    commit(lab.project)
    git(lab.project, "tag", "v1.2.0")
    head = [commit(lab.project) for _ in range(3)][-1]
    assert "--with odd builds it" in lab.ferry("run", "--on", "gpu6", "show.py").stderr
    version = lab.ferry("run", "--on", "gpu6", "--with", "odd", "show.py").stdout
    assert version.startswith(f"1.2.1.dev3+g{head[:7]}") and ".d20" not in version


@pytest.mark.heavy
def test_a_python_that_the_host_lacks_comes_from_conda_forge(lab, gpu6):
    lab.index.add("tiny", "1.0")
    lab.write("go.py", "import sys, tiny; print(sys.version[:3])")
    no_micromamba = {**lab.online, "PATH": "/usr/bin:/bin"}
    done = lab.ferry("run", "--python", "3.7", "--with", "tiny", "go.py", env=no_micromamba)
    assert (done.stdout, "from conda-forge" in done.stderr) == ("3.7\n", True)
    assert not (gpu6.home / ".conda").exists()


@pytest.mark.heavy
def test_a_host_of_another_kind_gets_a_uv_of_its_kind(project):
    other, machine_code = ("x86_64", 62) if os.uname().machine == "aarch64" else ("aarch64", 183)
    header = tools.uv_for(HostFacts(other, "2.17", "3.8.0")).read_bytes()[:20]
    assert (header[:4], header[18]) == (b"\x7fELF", machine_code)


@pytest.mark.stacks
def test_a_pandas_whose_metadata_uv_cannot_read_is_installed(lab):
    lab.host(env=lab.online)
    lab.write("go.py", "import pandas; print(pandas.__version__)")
    done = lab.ferry("run", "--on", "gpu6", "--as-of", "2019-06-01", "go.py", env=lab.online)
    assert done.stdout == "0.24.2\n"
