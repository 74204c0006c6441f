"""`ferry top`, and the figures of `ferry show`"""

import re
import time

import pexpect
import pyte

from gpuferry.cli import top
from gpuferry.core.system import files
from gpuferry.jobs.monitor import Host
from gpuferry.plan.config import Target
from tests.bed.waiting import eventually


def test_top_is_live_fits_80_columns_and_is_not_held_up_by_a_dead_host(lab):
    gpus = lab.gpus(1)
    gpu6 = lab.host(gpus=gpus)
    lab.host("gpu4", relay={}).relay.freeze()
    lab.configure('default = "gpu6"\n[targets.gpu4]')
    running = lab.detach("--name", "漢字" * 30, "--", "sleep", "600")
    waiting = lab.detach("--", "true")
    lab.hang_up()
    logins, lab.env["NO_COLOR"] = gpu6.logins, "1"
    top, screen, written = lab.terminal("top"), pyte.Screen(80, 24), []

    def shows(pattern):
        while top.expect([r"(?s).+", pexpect.TIMEOUT], timeout=0.1) == 0:
            written.append(top.after)
            pyte.Stream(screen).feed(top.after)
        return re.search(pattern, "\n".join(screen.display))

    eventually(lambda: shows(rf"(?s)A100.*busy.*gpu4.*QUEUE.*{waiting}.*{running} 漢.*running"))
    gpus[0].load_percent = 73
    gpus.publish()
    eventually(lambda: shows("73%"))
    assert shows(rf"{waiting} .*GPU 0 is held.*…\n{running} ")  # cut, not wrapped
    eventually(lambda: shows("gpu4 .*(does not answer|cannot reach)"))
    top.send("q")
    top.expect(pexpect.EOF)
    top.close()
    assert top.exitstatus == 0 and gpu6.logins == logins + 1
    assert not re.search(r"\x1b\[(\d+;)*[349]\d(;\d+)*m", "".join(written))
    once = lab.json("top", "--on=gpu6")
    assert [row["job"] for row in once["queue"]] == [waiting] and len(once["jobs"]) == 2
    files.remove(gpu6.root / "jobs" / waiting)
    assert [job["id"] for job in lab.json("top", "--on=gpu6")["jobs"]] == [running]


def test_more_gpus_than_lines_become_a_line_for_each_host():
    gpu = dict.fromkeys(("load_percent", "memory_used_mib", "memory_total_mib", "reserved_by"))
    gpu.update(index=0, name="A100", state="busy", users=["\x1b[2Jada"], fault=None)
    hosts = [Host(Target(f"gpu{n}", ""), [gpu] * 8, heard=time.time()) for n in range(30)]
    lines = [line.plain for line in top.screen_lines(hosts, [], 80, 24)]
    assert len(lines) == 24 and lines[-1] == "and 8 more"
    assert lines[1].split() == ["gpu0", "0/8", "free", "████████", "?[2Jada"]


def test_show_has_what_a_job_and_all_its_workers_have_used(lab):
    gpus = lab.gpus(2)
    for gpu in gpus.gpus:
        gpu.load_percent = 12
    gpus.publish()
    lab.host(gpus=gpus)
    _, wait = lab.gate()
    lab.write("job.py", f"held = bytearray(b'x') * 2**27\n{wait}")
    for workers in (1, 2):
        shape = ["--workers-per-node=2", "--launcher=none"] * (workers > 1)
        job = lab.detach("--on=gpu6", *shape, "job.py")

        def peak(figure, job=job):
            return ((lab.json("show", job)["usage"] or {}).get(figure) or {}).get("peak") or 0

        eventually(lambda n=workers: peak("busy_gpus") == n and peak("ram_mib") > 128 * n)
        assert peak("ram_mib") < 200 * workers
        assert re.search(r"GPU load +12% +12% +▁", lab.ferry("show", job).stdout)
        assert "12%" in lab.ferry("show", job, env={"PYTHONIOENCODING": "ascii"}).stdout
        lab.ferry("cancel", job)
