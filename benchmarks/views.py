"""The first view of `ferry ui` in Chromium, for many jobs and a long log against few and short."""

import json
import os
import statistics
import time

from benchmarks.figures import Figure
from tests.bed.browser import chromium, start_ui

ROUNDS = 7

_PRINTING = r"""
import sys
lines = "".join(f"step {n:4}: loss 0.123456, accuracy 0.98765, 21 ms\n" for n in range(2000))
for _ in range(int(sys.argv[1]) // len(lines)): sys.stdout.write(lines)
print("the last line")
"""


def measure(lab):
    lab.host()
    lab.configure('default = "gpu6"')
    lab.write("job.py", _PRINTING)
    short, long = (lab.detach("job.py", str(size)) for size in (10**6, 10**9))
    lab.ferry("wait", short, long)
    with chromium() as browser:
        logs = [_first_view(lab, browser, f"jobs/{job}", "the last line") for job in (long, short)]
        yield _figure("a 1 GB log, against 1 MB", *logs)
        lists = []
        for count in (50, 5000):
            _fill_index(lab, short, count)
            lists.insert(0, _first_view(lab, browser, "jobs", f"1 to 50 of {count:,}"))
        yield _figure("5,000 jobs, against 50", *lists)


def _figure(what, large_s, small_s):
    detail = f"{large_s * 1000:.0f} and {small_s * 1000:.0f} ms"
    return Figure(f"first view: {what}", large_s / small_s, "x", detail, at_most=2)


def _first_view(lab, browser, path, words):
    """From the printed link of a server that has only just started, until the words are drawn."""
    times = []
    for _ in range(ROUNDS):
        page = browser.new_page()
        client, link = start_ui(lab)
        began = time.perf_counter()
        page.goto(link + path, wait_until="commit")
        page.wait_for_function("words => document.body?.textContent.includes(words)", arg=words)
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        times.append(time.perf_counter() - began)
        page.close()
        client.terminate()
        client.wait()
    return statistics.median(times)


def _fill_index(lab, model, count):
    """With copies of a real job's record."""
    [path] = lab.home.rglob(f"jobs/{model}.json")
    record = json.loads(path.read_text())
    for number in range(len(os.listdir(path.parent)), count):
        name, submitted = f"copy{number:04}", record["submitted"] - number
        report = {**record["report"], "id": name, "submitted": submitted}
        copy = path.with_name(f"{name}.json")
        copy.write_text(
            json.dumps({**record, "id": name, "submitted": submitted, "report": report})
        )
        os.utime(copy, (submitted, submitted))
