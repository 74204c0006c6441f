"""Which files are sent."""

import subprocess

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuferry.plan.listing import list_project
from tests.bed import needs


def sent(folder):
    return sorted(list_project(folder, (), ()).sources)


def test_negation_and_anchoring(project):
    files = ["a.csv", "labels.csv", "data/x", "lib/data/__init__.py", "lib/local.txt", "model.pt"]
    rules = {
        ".gitignore": "\ufeff*.csv\r\n!labels.csv\r\n/data\r\n*.pt",
        ".ferryignore": ".*\n!model.pt",
        "lib/.gitignore": "local.txt",
    }
    folder = project({**dict.fromkeys(files, ""), **rules})
    assert sent(folder) == ["labels.csv", "lib/data/__init__.py", "model.pt"]


def test_what_is_never_sent(project):
    files = ["env/pyvenv.cfg", "c/conda-meta/h", "a/__pycache__/x", ".git/HEAD", "ferry-runs/j/m"]
    folder = project(dict.fromkeys([*files, ".env", "venv/module.py"], ""))
    listing = list_project(folder, (), ())
    assert sorted(listing.entries) == ["a", "venv", "venv/module.py"]
    assert listing.warnings == [".env is not sent; --env-file .env passes it on"]


def test_the_rules_of_an_enclosing_repository_apply(project):
    files = dict.fromkeys([".git/HEAD", "a/x.log", "a/x", "b/x"], "")
    folder = project({**files, ".gitignore": "*.log\n/b"})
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
