"""What `ferry borrow` says before it takes anything, and as it watches the link."""

import sys
from types import SimpleNamespace

import pytest

from gpuferry.borrowing import broker


def test_a_script_without_tensorflow_is_pointed_elsewhere(lab):
    lab.write("train.py", "import torch")
    said = lab.ferry("borrow", "train.py", status=125).stderr
    assert "ferry run" in said and "@gpuferry.remote" in said


@pytest.mark.heavy
def test_a_python_without_tensorflow_is_named(lab):
    lab.plug_in_laptop()
    lab.write("train.py", "import tensorflow")
    done = lab.ferry("borrow", f"--local-python={sys.executable}", "train.py", status=125)
    assert f"{sys.executable} has no TensorFlow" in done.stderr


@pytest.mark.parametrize(("computing_s", "is_advised"), [(0.001, True), (0.2, False)])
def test_run_is_recommended_when_the_link_takes_most_of_the_time(
    monkeypatch, computing_s, is_advised
):
    now, warnings = [1.0], []
    monkeypatch.setattr(broker, "time", SimpleNamespace(monotonic=lambda: now[0]))
    wire = broker.GaugedWire(30, 0.02, SimpleNamespace(warn=warnings.append))
    while now[0] < 30:
        wire.send(b"an op")
        now[0] += 0.02 + computing_s
        wire.receive(0)
        now[0] += 0.0005
    assert len(warnings) == is_advised
