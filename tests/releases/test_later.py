"""Beside a later release: its leases are honoured, and what it stored is refused and left alone."""

import json
import shutil
from pathlib import Path

import pytest

import gpuferry
from gpuferry.checks import results
from tests.bed.waiting import eventually
from tests.releases import snapshots

# Changes to the code that make it a later release, whose agent has another hash.
ADDS_A_FIELD = ("agent/queue/ledger.py", '{"gpus": [], ', '{"gpus": [], "priority": 1, ')
HAS_A_NEW_FORMAT = ("core/system/records.py", "VERSION = 1", "VERSION = 2")


def install(lab, file, old, new):
    """Returns the folder to import it from."""
    package = lab.folder / "later" / "gpuferry"
    shutil.copytree(Path(gpuferry.__file__).parent, package)
    text = (package / file).read_text()
    assert text.count(old) == 1
    (package / file).write_text(text.replace(old, new))
    return package.parent


class Release:
    """A client with a laptop of its own, and on the host, a root folder of its own or not."""

    def __init__(self, lab, name, root, code=None):
        self._lab = lab
        home = lab.folder / f"laptop-{name}"
        home.mkdir()
        (home / "config.toml").write_text(f'default = "gpu6"\n[targets.gpu6]\nroot = "{root}"')
        self._env = {"FERRY_HOME": str(home), **({"PYTHONPATH": str(code)} if code else {})}

    def __call__(self, *arguments):
        return self._lab.python("-m", "gpuferry", *arguments, env=self._env).stdout

    def until(self, job, state):
        eventually(lambda: json.loads(self("show", "--json", job))["state"] == state)


@pytest.mark.parametrize(
    ("change", "root"),
    [(ADDS_A_FIELD, "~/.gpuferry"), (ADDS_A_FIELD, "~/later"), (HAS_A_NEW_FORMAT, "~/later")],
    ids=["one root folder", "two root folders", "two formats"],
)
def test_two_releases_take_turns_on_one_gpu(lab, change, root):
    host = lab.host(gpus=lab.gpus(1))
    today = Release(lab, "today", "~/.gpuferry")
    later = Release(lab, "later", root, install(lab, *change))
    take_turns(lab, today, later)
    assert len({path.name for path in host.home.glob("*/agents/*")}) == 2


def take_turns(lab, one, other):
    """Each waits once for the other's lease. A job fails if another is on the GPU."""
    lab.write(
        "job.py",
        f"""
        import os, sys, time
        os.mkdir("{lab.folder}/on-the-gpu")
        while not os.path.exists(sys.argv[1]): time.sleep(0.02)
        os.rmdir("{lab.folder}/on-the-gpu")
        """,
    )
    turns = [(release, lab.folder / f"gate{n}") for n, release in enumerate((one, other, one))]
    for number, (release, gate) in enumerate(turns):
        release("run", "-d", "--name", gate.name, "job.py", str(gate))
        if number:
            holder, its_gate = turns[number - 1]
            release.until(gate.name, "queued")
            assert json.loads(release("gpus", "--json"))[0]["state"] == "busy"
            its_gate.touch()
            holder("wait", its_gate.name)
        release.until(gate.name, "running")
    gate.touch()
    release("wait", gate.name)


def make_newer(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 2}))


@pytest.fixture
def stored(lab):
    """The id of a finished job, on a host and in the index."""
    lab.host(gpus=lab.gpus(2))
    snapshots.restore(lab, snapshots.releases("laptop")[-1])
    return lab.json("ls", "--on", "big")[0]["id"]


def assert_refused(lab, *arguments):
    words = lab.ferry(*arguments, status=125).stderr
    assert "written by a newer ferry" in words and "upgrade gpuferry" in words


def test_a_newer_job_is_refused_and_never_cleaned(lab, stored):
    make_newer(record := lab.folder / f"gpu6/home/.gpuferry/jobs/{stored}/0/job.json")
    for command in ("logs", "pull", "resume"):
        assert_refused(lab, command, stored)
    assert lab.json("ls", "--on", "gpu6") == []
    assert lab.json("clean", "--force")["kept"] == [
        {"id": stored, "reason": "a newer ferry made it"}
    ]
    assert record.exists() and list(lab.folder.glob("gpu6/home/.gpuferry/store/*/*"))


def test_a_newer_record_in_the_index_hides_no_other_job(lab, stored):
    other = lab.detach("--gpus", "0", "--", "true")
    make_newer(lab.home / f"ferry/state/jobs/{stored}.json")
    assert_refused(lab, "show", stored)
    assert_refused(lab, "cancel", "latest")  # which could be that one
    listed = lab.ferry("ls")
    assert other in listed.stdout and "a newer ferry recorded 1 more job" in listed.stderr


def test_a_newer_record_of_what_was_pulled_is_refused(lab, stored):
    make_newer(lab.home / f"ferry/state/pulled/{stored}.json")
    assert_refused(lab, "pull", stored)


def test_a_newer_checkup_is_passed_over(lab, stored, monkeypatch):
    monkeypatch.setenv("FERRY_HOME", lab.env["FERRY_HOME"])
    make_newer(*lab.home.glob("ferry/state/doctor/*"))
    results.keep_findings("gpu4", [])
    assert [checkup["host"] for checkup in results.every(results.DOCTOR)] == ["gpu4"]
