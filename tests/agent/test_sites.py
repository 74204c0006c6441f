"""Sites whose Python, packages or mirror are not where a workstation has them."""

import hashlib
import io
import json
import os
import shutil
import tarfile

import pytest

from tests.bed import needs
from tests.bed.index import Index
from tests.bed.sshd import free_port

pytestmark = pytest.mark.heavy

LMOD = "/usr/share/lmod/lmod/init/bash"
VERSION = "import tiny; print(tiny.__version__)"


def no_internet():
    return dict.fromkeys(["HTTPS_PROXY", "https_proxy"], f"http://127.0.0.1:{free_port()}")


def with_only_python_3_6(lab, profile="", **options):
    """Start a host whose Pythons are hidden behind 3.6, with this file in /etc/profile.d."""
    (lab.folder / "site.sh").write_text(profile)
    steps = [
        f"mount -t tmpfs none /etc/profile.d; cp {lab.folder}/site.sh /etc/profile.d",
        "for p in /usr/bin/python3.* /usr/local/bin/python*; do "
        f"[ ! -e $p ] || mount --bind {needs.framework('python36')} $p; done",
    ]
    host = lab.host(isolation="; ".join(steps), env=no_internet(), **options)
    (host.bin / "python3").unlink()
    (host.folder / "pyvenv.cfg").unlink()
    (host.bin / "python3").symlink_to(needs.framework("python36"))
    lab.configure('default = "gpu6"')
    return host


@pytest.mark.parametrize("shell", ["bash", "tcsh"])
def test_a_login_node_with_python_3_6_and_newer_ones_as_modules(lab, shell):
    if not os.path.exists(LMOD):
        needs.missing("needs Lmod: apt-get install lmod, or make test-all")
    modules = lab.folder / "modules"
    (modules / "python").mkdir(parents=True)
    for version, python in {
        "3.6.15": needs.framework("python36"),
        "3.8.20": os.path.realpath(needs.oldest_python()),
    }.items():
        path = f'prepend_path("PATH", "{os.path.dirname(python)}")'
        (modules / f"python/{version}.lua").write_text(path)
    (modules / "python/3.99.lua").write_text('prereq("gcc")')
    host = with_only_python_3_6(
        lab,
        f"read answer; echo Welcome; . {LMOD}; module use {modules}",
        login=f'exec {needs.program(shell)} -c "$SSH_ORIGINAL_COMMAND"',
    )
    lab.write("go.py", "import sys; print(sys.version[:3])")
    assert lab.ferry("run", "go.py").stdout == "3.8\n"
    assert not (host.root / "python").exists()


def test_a_python_is_installed_from_the_sites_mirror_of_conda_forge(lab):
    channel = lab.folder / "mirror/conda-forge"
    subdir = "linux-64" if os.uname().machine == "x86_64" else f"linux-{os.uname().machine}"
    with open(needs.program("micromamba"), "rb") as micromamba:
        programs = {
            ("micromamba", "2.9", "micromamba"): micromamba.read(),
            ("pip", "25.0", "pip"): b"",
            (
                "python",
                "3.12.0",
                "python3",
            ): f'#!/bin/sh\nexec {needs.oldest_python()} "$@"'.encode(),
        }
    for folder, content in ((subdir, programs), ("noarch", {})):
        write_channel(channel / folder, content)
    host = with_only_python_3_6(lab)
    for home in (host.home, lab.home):
        (home / ".condarc").write_text(f"channel_alias: {channel.parent.as_uri()}")
    done = lab.ferry("run", "--", "echo", "hi", env={**lab.online, "PATH": "/usr/bin:/bin"})
    assert done.stdout == "hi\n"
    [fetched] = (lab.home / "ferry/cache/micromamba").iterdir()
    assert fetched.read_bytes() == programs["micromamba", "2.9", "micromamba"]


def write_channel(folder, programs):
    folder.mkdir(parents=True)
    packages = {}
    for (name, version, program), content in programs.items():
        record = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": []}
        members = {
            "info/index.json": json.dumps(record).encode(),
            "info/files": f"bin/{program}".encode(),
            f"bin/{program}": content,
        }
        with tarfile.open(
            path := folder / f"{name}-{version}-0.tar.bz2", "w:bz2", compresslevel=1
        ) as archive:
            for member, data in members.items():
                info = tarfile.TarInfo(member)
                info.size, info.mode = len(data), 0o755
                archive.addfile(info, io.BytesIO(data))
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        packages[path.name] = {**record, "sha256": digest, "size": path.stat().st_size}
    repodata = {"info": {"subdir": folder.name}, "packages": packages}
    (folder / "repodata.json").write_text(json.dumps(repodata))


@pytest.fixture
def cut_off(lab):
    """A host with no way to PyPI. The laptop's index has `tiny` 9.0, which is not the site's."""
    lab.index.add("tiny", "9.0")
    lab.write("go.py", VERSION)
    lab.configure('default = "gpu6"')
    return lab.host(env={"UV_DEFAULT_INDEX": "", **no_internet()})


@pytest.mark.parametrize("has_index", [False, True])
def test_a_wheelhouse_that_the_sites_profile_names(lab, cut_off, has_index):
    built, wheelhouse = Index(lab.folder / "built"), lab.folder / "wheelhouse"
    wheelhouse.mkdir()
    shutil.copy(built.add("tiny", "1.0+site", requires=["other"]), wheelhouse)
    (mirror := Index(lab.folder / "mirror")).add("tiny", "1.0", requires=["other"])
    other = mirror.add("other", "1.0")
    if not has_index:
        shutil.copy(other, wheelhouse)
    (lab.folder / "pip-avx2.conf").write_text(
        f"[install]\nfind-links = {lab.folder}/absent {wheelhouse}\n"
        + (f"index-url = {mirror.url}" if has_index else "no-index = true")
    )
    (cut_off.home / ".profile").write_text(f"export PIP_CONFIG_FILE={lab.folder}/pip-avx2.conf")
    assert lab.ferry("run", "--with", "tiny", "go.py").stdout == "1.0+site\n"


@pytest.mark.parametrize("where", ["profile", "pip.conf", "uv.toml"])
def test_only_the_sites_mirror_is_reachable(lab, cut_off, where):
    (mirror := Index(lab.folder / "mirror")).add("tiny", "1.0")
    with mirror.served() as address:
        settings = {
            "profile": {".profile": f"export PIP_INDEX_URL=http://{address}"},
            "pip.conf": {
                ".config/pip/pip.conf": f"[install]\nindex_url = http://{address}",
                ".config/uv/uv.toml": "concurrent-downloads = 2",
            },
            "uv.toml": {
                ".config/pip/pip.conf": f"[global]\nindex-url = {lab.index.url}",
                ".config/uv/uv.toml": f'[[index]]\nurl = "http://{address}"\ndefault = true',
            },
        }
        for name, text in settings[where].items():
            (cut_off.home / name).parent.mkdir(parents=True, exist_ok=True)
            (cut_off.home / name).write_text(text)
        assert lab.ferry("run", "--with", "tiny", "go.py").stdout == "1.0\n"
