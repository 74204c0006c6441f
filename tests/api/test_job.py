"""`gpuferry.run` and `Job`."""

import subprocess
import sys

import pytest

import gpuferry
from gpuferry.api import keywords
from gpuferry.plan.options import Commands, taken_by


def test_a_job_is_run_followed_and_fetched(lab, gpu6):
    gate, waiting = lab.gate()
    lab.write("train.py", f"import os, sys\nprint(sys.argv[1:], os.environ['A'])\n{waiting}\n"
              "open('model', 'w').write('w'); sys.exit(3)")  # fmt: skip
    lab.write(
        "main.py",
        f"""
        import datetime, pathlib, gpuferry
        job = gpuferry.run([pathlib.Path("train.py"), "--epochs", 5], on="gpu6", env={{"A": 1}},
                           time=datetime.timedelta(hours=1), name="first")
        try:
            job.wait(0.3)
        except TimeoutError:
            pathlib.Path("{gate}").touch()
        followed = job.logs(follow=True)
        print(job.wait(), job.state, followed == job.logs(), gpuferry.Job("first").id == job.id)
        print((job.pull(to="copy") / "model").read_text())
        """,
    )
    assert lab.python("main.py").stdout == "['--epochs', '5'] 1\n3 failed True True\nw\n"
    assert (lab.runs / "latest/model").exists() and lab.json("show", "first")["exit_code"] == 3


def test_a_job_outlives_the_program_and_can_be_cancelled_by_another(lab, gpu6):
    job = lab.python("-c", "import gpuferry; print(gpuferry.run('-- sleep 300').id)").stdout.strip()
    lab.until(job, "running")
    code = f"import gpuferry; job = gpuferry.Job('{job}'); job.cancel(); print(job.state)"
    assert lab.python("-c", code).stdout == "cancelled\n"


def test_mistakes_are_named(project):
    project({"train.py": ""})
    with pytest.raises(TypeError, match="did you mean gpus"):
        gpuferry.run("train.py", gpu=1)
    with pytest.raises(gpuferry.FerryError, match=r"(?s)no file trian\.py.*try: train\.py"):
        gpuferry.run("trian.py")
    with pytest.raises(gpuferry.FerryError, match="30"):
        gpuferry.run("train.py", time=30)


@pytest.mark.parametrize(
    ("function", "hinted"),
    [
        (Commands.API_RUN, keywords.ForRun.__optional_keys__),
        (Commands.SESSION, keywords.ForFunctions.__optional_keys__),
        (Commands.DATAFRAME, keywords.ForDataFrames.__optional_keys__),
        (Commands.BORROW, keywords.Resources.__optional_keys__ | {"on"}),
    ],
)
def test_every_keyword_has_a_type_hint(function, hinted):
    assert {option.field for option in taken_by(function).values()} == hinted


def test_a_type_checker_sees_through_remote(tmp_path):
    (tmp_path / "use.py").write_text(
        "import gpuferry\n"
        "@gpuferry.remote(on='lab')\n"
        "def score(rate: float) -> float: return rate\n"
        "reveal_type(score.submit(0.1).result())\n"
        "score('x')\n"
        "gpuferry.run('a.py', gpu=1)\n"
    )
    command = [sys.executable, "-m", "mypy", "--cache-dir=/dev/null", "use.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert (
        'float"' in said.splitlines()[0] and "use.py:5: error" in said and "use.py:6: error" in said
    )
