"""Errors in ferry's own processes on a host."""

from gpuferry.agent.store import error_log
from gpuferry.agent.store.root import Root
from tests.bed.waiting import eventually


def test_the_log_is_bounded_and_private_and_keeps_the_latest(tmp_path):
    root = Root(tmp_path)
    for number in range(500):
        try:
            raise ValueError(f"{'x' * 1000} number {number}")
        except ValueError:
            error_log.record(root, "a test")
    assert sum(log.stat().st_size for log in tmp_path.iterdir()) < 80_000
    assert {log.stat().st_mode & 0o777 for log in tmp_path.iterdir()} == {0o600}
    assert error_log.recent(root, 60)[-1].endswith("number 499")
    assert error_log.recent(root, -60) == []


def test_a_supervisors_crash_is_shown_by_verbose_and_by_doctor(lab, gpu6):
    # The supervisor cannot list the attempts while a stray file is among them.
    lab.write(
        "job.py",
        f"""
        import os, pathlib, signal, time
        stray = pathlib.Path(os.environ["FERRY_ATTEMPT_FOLDER"]).with_name("stray")
        stray.touch()
        supervisor = pathlib.Path(f"/proc/{{os.getppid()}}/stat").read_text().split()[3]
        os.kill(int(supervisor), signal.SIGKILL)
        log = pathlib.Path("{gpu6.root}/errors.log")
        while not (log.exists() and log.read_text()):
            time.sleep(0.02)
        stray.unlink()
        pathlib.Path("{lab.folder}/mended").touch()
        """,
    )
    job = lab.detach("job.py")
    eventually((lab.folder / "mended").exists)
    said = lab.ferry("attach", "-v", job).stderr
    assert "an error in a supervisor on" in said and "ValueError" in said
    findings = {finding["check"]: finding for finding in lab.json("doctor", status=None)}
    assert findings["ferry's errors"]["status"] == "warn"
    assert "'stray'" in findings["ferry's errors"]["detail"]
