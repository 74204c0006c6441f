"""In a job's copy, git gives the answers that it gives in the project."""

import os

import pytest

from gpuferry.agent.store import working_copy
from gpuferry.core.system import files
from gpuferry.jobs.reporter import ConsoleReporter
from gpuferry.jobs.submit.packing import Packer
from gpuferry.plan import spec
from tests.bed.git import commit, git

QUESTIONS = [
    # First, since `status` would refresh the index for it.
    "diff-index --quiet HEAD",
    "rev-parse HEAD",
    "rev-parse --short HEAD",
    "rev-parse --abbrev-ref HEAD",
    "describe",
    "describe --always --dirty",
    "describe --tags --long --dirty --match *[0-9]*",
    "tag --points-at HEAD",
    "log -1 --format=%H%an%ad%s",
    "diff --quiet",
    "diff --cached --quiet",
    "diff --name-only HEAD",
    "status --porcelain",
    "ls-files",
]


def copy_of_project(target, **options):
    packer = Packer(ConsoleReporter())
    content = packer.read_tree(packer.add_code(spec.without_program(options)))

    def write(entry, path):
        with open(path, "wb") as file:
            file.writelines(packer.source(entry.content)(0))
        os.chmod(path, entry.mode)
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))

    files.remove(target)
    working_copy.check_out(sorted(content.items()), target, write)
    return target


def answers(folder):
    return {question: git(folder, *question.split(), check=False) for question in QUESTIONS}


def assert_same_answers(folder):
    copy = copy_of_project(folder.with_name("copy"))
    git(folder, "status")
    assert answers(copy) == answers(folder)


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
def test_through_the_life_of_a_repository(project, hashes):
    folder = project({"a.py": "1", "lib/b é.py": "2", ".gitignore": "out/", "out/x": ""})
    (folder / "link").symlink_to("a.py")
    git(folder, "init", f"--object-format={hashes}", "--initial-branch=work/trial")
    steps = [
        lambda: None,
        lambda: commit(folder),
        lambda: git(folder, "tag", "--annotate", "--message=First", "v1.0"),
        lambda: project({"a.py": "edited"}),
        lambda: git(folder, "add", "a.py"),
        lambda: (commit(folder), git(folder, "tag", "nightly"), commit(folder), commit(folder)),
        lambda: os.utime(folder / "a.py", (1e9, 1e9)),
        lambda: project({"new.py": ""}),
        lambda: (folder / "a.py").chmod(0o755),
        lambda: (commit(folder), (folder / "lib/b é.py").unlink()),
        lambda: git(folder, "checkout", "--force", "--detach", "v1.0"),
    ]
    for step in steps:
        step()
        assert_same_answers(folder)


def test_after_a_merge_and_in_a_conflict(project):
    commit(folder := project({"a": "1"}))
    git(folder, "tag", "v0.1")
    for branch, text in (("one", {"b": ""}), ("two", {"a": "2"})):
        git(folder, "checkout", "-b", branch, "main")
        commit(project(text))
    git(folder, "checkout", "main")
    commit(project({"a": "3"}))
    git(folder, "merge", "one")
    assert_same_answers(folder)
    git(folder, "merge", "two", check=False)
    assert_same_answers(folder)


def test_with_a_submodule_and_in_a_linked_worktree(project, tmp_path, monkeypatch):
    (library := tmp_path / "library").mkdir()
    (library / "code").write_text("1")
    commit(library)
    commit(folder := project({"a": ""}))
    git(folder, "submodule", "add", library, "vendor")
    commit(folder)
    assert_same_answers(folder)
    project({"vendor/code": "edited"})
    assert_same_answers(folder)
    assert answers(tmp_path / "copy/vendor") == answers(folder / "vendor")
    git(folder, "worktree", "add", tmp_path / "linked")
    monkeypatch.chdir(tmp_path / "linked")
    assert_same_answers(tmp_path / "linked")


def test_tracked_files_that_stay_behind_leave_the_tree_as_clean_or_dirty_as_it_is(project):
    commit(folder := project({".env": "A=1", "big": "", ".ferryignore": "big"}))
    assert_same_answers(folder)
    project({".env": "A=2"})
    copy = copy_of_project(folder.with_name("copy"))
    assert git(copy, "describe", "--always", "--dirty")[1].endswith("-dirty\n")


def test_no_history_remote_or_setting_travels(project):
    commit(folder := project({"old": "SECRET 1", "edited": "SECRET 2"}), "SECRET 3")
    git(folder, "tag", "--annotate", "--message=SECRET 4", "v1")
    git(folder, "branch", "SECRET-5")
    git(folder, "remote", "add", "origin", "https://me:SECRET-6@example.org/x")
    (folder / "old").unlink()
    commit(folder)
    project({"edited": "public"})
    copy = copy_of_project(folder.with_name("copy"))
    assert git(copy, "describe")[1].startswith("v1-1-g")
    assert "public" in git(copy, "diff")[1]
    objects = git(copy, "cat-file", "--batch-all-objects", "--batch-check")
    readable = [line.split()[0] for line in objects[1].splitlines() if " tree " not in line]
    assert readable and "SECRET" not in "".join(
        git(copy, "cat-file", "-p", name)[1] for name in readable
    )
    assert not [
        p
        for p in copy.rglob("*")
        if "SECRET" in p.name or (p.is_file() and b"SECRET" in p.read_bytes())
    ]
