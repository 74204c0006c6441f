"""The quick reading of a `run` line must be click's."""

from unittest import mock

from hypothesis import example, given
from hypothesis import strategies as st

from gpuferry.cli import app, run, shortcut

WORDS = [
    "--on",
    "--on=a",
    "--on=",
    "--with",
    "--with=b=c",
    "-d",
    "-q",
    "-dq",
    "--no-pull=1",
    "-m",
    "--",
]
WORDS += ["--env", "--json", "--nonsense", "-", "train.py", "x"]


@given(st.lists(st.sampled_from(WORDS), max_size=7))
@example(["--with", "x", "--with=b=c", "-d", "-m", "x", "--on", "x"])
@example(["--on", "--", "train.py"])
def test_it_agrees_with_click_wherever_it_answers(words):
    if quick := shortcut.read(["run", *words]):
        with mock.patch.object(run, "start_new", return_value=0) as start:
            assert app.run_command(["run", *words]) == 0
        start.assert_called_once_with(quick, as_json=False)


def test_it_answers_the_usual_line():
    line = shortcut.read(["run", "--on", "gpu6", "-d", "train.py", "--epochs", "5"])
    assert line == (("train.py", "--epochs", "5"), None, {"on": "gpu6", "detach": True})
