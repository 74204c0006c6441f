"""Which files are sent."""

import os
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuferry.core.system.errors import FerryError
from gpuferry.jobs.reporter import ConsoleReporter
from gpuferry.jobs.submit.packing import Packer
from gpuferry.plan import spec
from gpuferry.plan.listing import list_project
from gpuferry.plan.projects import find_project
from tests.bed import needs
from tests.bed.git import commit, git

KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nAAAA\n"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture(params=["alone", "in a repository"])
def anywhere(request, project):
    """The same as `project`, for what holds with and without a repository."""
    if request.param == "in a repository":
        git(project({}), "init")
    return project


def sent(folder):
    return sorted(list_project(folder, (), ()).files)


def packed(**options):
    """What goes and what stays once the files have been read too."""
    packer, wanted = Packer(ConsoleReporter()), spec.without_program({"dry-run": True, **options})
    packer.add_code(wanted)
    for path in wanted.options.data:
        packer.add_data(wanted, path)
    return sorted(packer.project_files), packer.left_out


def test_negation_and_anchoring(anywhere):
    files = ["a.csv", "labels.csv", "data/x", "lib/data/__init__.py", "lib/local.txt", "model.pt"]
    rules = {
        ".gitignore": "\ufeff*.csv\r\n!labels.csv\r\n/data\r\n*.pt",
        ".ferryignore": ".*\n!model.pt",
        "lib/.gitignore": "local.txt",
    }
    folder = anywhere({**dict.fromkeys(files, ""), **rules})
    assert sent(folder) == ["labels.csv", "lib/data/__init__.py", "model.pt"]


def test_in_a_repository_git_decides(project, home):
    folder = project(dict.fromkeys(["tracked.bin", "out/tracked", "vendor/lib.bin"], ""))
    commit(folder / "vendor")
    commit(folder)
    (home / ".config/git").mkdir(parents=True)
    (home / ".config/git/ignore").write_text("*.global")
    hidden = ["other.bin", "out/other", "notes.txt", "a.global", "vendor/own.log", "new/é.bin"]
    rules = {".gitignore": "*.bin\nout/", ".git/info/exclude": "notes.txt"}
    project({**dict.fromkeys([*hidden, "new/code"], ""), **rules})
    project({"vendor/.git/info/exclude": "*.log"})
    assert sent(folder) == [
        ".gitignore",
        "new/code",
        "out/tracked",
        "tracked.bin",
        "vendor/lib.bin",
    ]


def test_a_cache_is_sent_only_if_git_tracks_it(project):
    commit(project({".cache/vocab.json": "", "tables/CACHEDIR.TAG": ""}))
    listing = list_project(project({"lib/.cache/x": "", "built/CACHEDIR.TAG": ""}), (), ())
    assert sorted(listing.files) == [".cache/vocab.json", "tables/CACHEDIR.TAG"]
    assert listing.left_out["lib/.cache/"] == "ignored"


def test_a_repository_that_git_cannot_read_is_an_error(project):
    commit(folder := project({"a": ""}))
    (folder / ".git/index").write_text("damaged")
    with pytest.raises(FerryError, match=r"(?s)git cannot read.*index"):
        sent(folder)


def test_without_git_the_ignore_files_decide_and_that_is_said(project, monkeypatch):
    commit(folder := project({".gitignore": "a", "a": ""}))
    monkeypatch.setenv("PATH", "")
    listing = list_project(folder, (), ())
    assert list(listing.files) == [".gitignore"] and "git is not installed" in listing.warnings[0]


def test_an_ignored_folder_is_sent_empty_but_an_environment_is_not(anywhere, home):
    files = ["checkpoints/old/m.pt", "env/pyvenv.cfg", "a.egg-info/PKG-INFO", "big/x"]
    ignored = {".gitignore": "checkpoints/\nenv\n*.egg-info\nlogs", ".ferryignore": ".*\nbig"}
    folder = anywhere({**dict.fromkeys(files, ""), **ignored})
    (folder / "logs").symlink_to(home)
    entries = list_project(folder, (), ()).entries
    assert {path: entry.kind for path, entry in entries.items()} == dict.fromkeys(
        ["checkpoints", "big", "logs"], "folder"
    )


def test_ferryignore_reaches_into_an_ignored_folder(anywhere):
    files = ["configs/local/default.yaml", "configs/local/other.yaml", "w/a.pt", "w/deep/b.pt"]
    rules = {
        ".gitignore": "local/\nw/\n*.pt",
        ".ferryignore": ".*\n!configs/local/default.yaml\n!w",
    }
    folder = anywhere({**dict.fromkeys(files, ""), **rules})
    assert sent(folder) == ["configs/local/default.yaml", "w/a.pt", "w/deep/b.pt"]


def test_what_is_never_sent(project):
    files = ["env/pyvenv.cfg", "c/conda-meta/h", "a/__pycache__/x", ".git/HEAD", "ferry-runs/j/m"]
    folder = project(dict.fromkeys([*files, ".env", "venv/module.py"], ""))
    assert sorted(list_project(folder, (), ()).entries) == ["a", "venv", "venv/module.py"]


def test_credentials_stay_and_are_named(anywhere, capsys):
    named = [".env", ".env.local", "prod.env", ".envrc", ".netrc", "a/kaggle.json", "id_ed25519"]
    keys = {"deploy": KEY, "tls.pem": f"certificate\n{KEY}", "gcp.json": f'{{"private_key": "{KEY}'}
    plain = {".env.example": "", "ca.pem": "certificate", "id_ed25519.pub": "", "test_key.py": KEY}
    anywhere({**dict.fromkeys([*named, ".aws/credentials"], ""), **keys, **plain})
    for _ in ("read", "remembered"):
        files, left_out = packed()
        assert files == sorted(plain)
        assert left_out == dict.fromkeys([*named, *keys, ".aws/"], "credential")
        said = capsys.readouterr().err
        assert all(path in said for path in left_out) and "--env-file .env " in said


def test_a_credential_goes_only_if_ferryignore_asks_for_it_by_name(anywhere):
    files = [".env.test", ".aws/config", ".ssh/config", ".ssh/id_rsa", "kaggle.json"]
    asked = ".ferryignore\n!.env.test\n!.aws/\n!.ssh/config\n!deploy\n!*.json"
    anywhere({**dict.fromkeys(files, ""), "deploy": KEY, ".ferryignore": asked})
    assert packed()[0] == [".aws/config", ".env.test", ".ssh/config", "deploy"]


def test_credentials_inside_data_stay_too(project):
    project({"set/a.csv": "", "set/kaggle.json": "", "set/key": KEY, "token.p12": ""})
    project({"set/.git/config": ""})
    assert set(packed(data=["set", "token.p12"])[1]) == {"set/kaggle.json", "set/key", "set/.git/"}


def test_the_home_folder_is_no_project_by_accident(home):
    for path in ("pyproject.toml", "ferry.toml", "work/train.py", "work/notes", ".gitignore"):
        (home / path).parent.mkdir(exist_ok=True)
        (home / path).write_text("notes")
    commit(home)
    assert find_project(home / "work") == home / "work"
    listing = list_project(home / "work", (), ())
    assert sorted(listing.files) == ["notes", "train.py"] and not listing.repositories
    assert "work/train.py" in sent(home)  # its ferry.toml says that this is meant
    os.unlink(home / "ferry.toml")
    assert sent(home) == sent(home.parent) == []


def test_the_rules_of_an_enclosing_repository_apply(project):
    folder = project({**dict.fromkeys(["a/x.log", "a/x", "b/x"], ""), ".gitignore": "*.log\n/b"})
    commit(folder)
    assert sent(folder / "a") == sent(folder / "b") == ["x"]


def test_a_link_to_what_is_not_sent_is_said(project):
    folder = project({".gitignore": "big", "big/x": ""})
    (folder / "data").symlink_to("big")
    assert "data leads to big, which is not sent" in list_project(folder, (), ()).warnings[0]
    assert list_project(folder, ["big"], ()).warnings == []


FILES = ["a.csv", "b", "d/a.csv", "d/b", "d/e/a.csv", "d/e/d", "e/d/b", "e/a b", "e/#c"]
PARTS = ["*", "**", "*.csv", "a.csv", "b", "d", "e", "?", "[b-d]", "a b", "\\#c", "a*"]
patterns = st.tuples(
    st.sampled_from(["", "!", "/", "!/"]),
    st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "/", " "]),
).map("".join)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=400)
@given(top=st.lists(patterns, max_size=4), nested=st.lists(patterns, max_size=2))
def test_the_answer_is_gits(project, tmp_path, top, nested):
    git = [needs.program("git"), f"--git-dir={tmp_path}/git", "--work-tree=."]
    rules = {".gitignore": "\n".join(top), "d/.gitignore": "\n".join(nested)}
    folder = project({**dict.fromkeys(FILES, ""), **rules})
    if not (tmp_path / "git").exists():
        subprocess.run([*git, "init", "-q"], check=True)
    listed = subprocess.check_output(
        [*git, "ls-files", "-oz", "--exclude-per-directory=.gitignore"]
    )
    assert sent(folder) == sorted(listed.decode().split("\0")[:-1])
