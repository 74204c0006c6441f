import os
import signal

import pytest
from hypothesis import settings

from gpuferry.core.system import files
from tests.bed.lab import Lab

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's `&` has them ignored, which every client that a test interrupts would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show what a failed test's jobs wrote to stderr, since their folders are about to go."""
    report = yield
    if report.failed and (lab := getattr(item, "funcargs", {}).get("lab")):
        report.sections += lab.last_errors()
    return report


@pytest.fixture
def lab(request, tmp_path):
    lab = Lab(tmp_path)
    lab.shorten_waits()
    if not request.node.get_closest_marker("first_contact"):
        lab.skip_first_contact()
    yield lab
    lab.close()
    files.remove(tmp_path)  # environments add up, and pytest cannot delete read-only data


@pytest.fixture
def gpu6(lab):
    """A plain host, which is the default target."""
    lab.configure('default = "gpu6"')
    return lab.host("gpu6")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """For tests in this process: an empty project as the current folder, and a way to fill it."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("FERRY_HOME", str(tmp_path / "ferry"))

    def write(contents):
        for path, content in contents.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(os.fsencode(content))
        return folder

    return write


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    """Its tests carry `ON_KUBERNETES`, which keeps them to one process, and so to one cluster."""
    from tests.bed.kubernetes import running

    folder = tmp_path_factory.mktemp("kubernetes")
    with running(folder) as cluster:
        yield cluster
    files.remove(folder)


@pytest.fixture
def k8s(kubernetes, lab):
    with kubernetes.namespace_for(lab) as namespace:
        yield namespace
