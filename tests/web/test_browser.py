"""The page in a real browser, against real sshd hosts."""

import re
from datetime import date, timedelta

import pytest
from playwright.sync_api import expect

from tests.bed.browser import chromium, start_ui
from tests.bed.gpus import StandInGpus
from tests.bed.waiting import eventually

pytestmark = pytest.mark.heavy

MARKUP = "<script>document.title='ran'</script><img src=x onerror=alert(1)>"
SVG = "<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9'><script>alert(1)</script></svg>"


@pytest.fixture
def page():
    """It fails a test in which the page raises, alerts, or asks anything of another server."""
    expect.set_options(timeout=60_000)
    troubles = []

    def on_dialog(dialog):
        troubles.extend([dialog.message] * (dialog.type != "confirm"))
        dialog.accept()

    with chromium() as browser:
        page = browser.new_page(timezone_id="Pacific/Kiritimati")  # ahead of any server's
        page.set_default_timeout(60_000)
        page.on("dialog", on_dialog)
        page.on("console", lambda m: "script-src" in m.text and troubles.append(m.text))
        page.on("pageerror", troubles.append)
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or troubles.append(r))
        yield page
    assert not troubles


def test_a_live_job_is_followed_cancelled_and_rerun_and_its_markup_stays_text(lab, page):
    lab.host(gpus=lab.gpus(1))
    lab.configure('default = "gpu6"')
    gate, wait = lab.gate()
    lab.write(
        "job.py",
        f"""
        import time
        print({MARKUP!r})
        open("report.html", "w").write({MARKUP!r})
        open("<b>plot.svg", "w").write({SVG!r})
        open("log.csv", "w").write("epoch,<i>loss,val_<i>loss\\n0,2,3\\n1,1,nan\\n")
        print("\\x1b[32m10%\\x1b[0m of the way there", end="")
        {wait}
        print("\\r\\x1b[K\\x1b[31m90%\\x1b[0m é\\nbelow\\x1b[A\\r99")
        time.sleep(600)
        """,
    )
    job, other = lab.detach("--name", MARKUP, "job.py"), lab.detach("--gpus=0", "--", "true")
    step = lab.detach("--after", job, "--", "true")
    page.goto(link := start_ui(lab)[1])
    expect(page.locator(".gpus .badge")).to_have_text("busy")
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("link", name=other)).to_be_visible()
    expect(page.locator(f"#job-{step}")).to_contain_text(f"after {MARKUP}")
    page.get_by_label("Filter").fill("SCRIPT")
    expect(page.get_by_role("link", name=other)).to_be_hidden()
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    page.get_by_role("link", name=job).press("Enter")

    lines = page.get_by_label("Output", exact=True).locator("div > div")
    expect(lines).to_have_text([MARKUP, "10% of the way there"])
    expect(lines.get_by_text("10%")).to_have_css("color", "rgb(95, 207, 139)")
    gate.touch()
    expect(lines).to_have_text([MARKUP, "99% é", "below"])
    expect(page.get_by_role("figure", name="<i>loss, by epoch").locator(".trace")).to_have_count(2)
    expect(page.get_by_role("figure", name="RAM, GiB").locator(".trace")).to_be_visible()
    expect(page.get_by_alt_text("<b>plot.svg")).to_have_js_property("naturalWidth", 9)
    assert page.title() == f"{MARKUP} · ferry"

    page.locator("#job dd").dblclick(position={"x": 9, "y": 9})
    page.get_by_role("button", name="Cancel").press("Enter")
    expect(page.locator("h1 .badge")).to_have_text("cancelled")
    assert page.evaluate("getSelection().toString()").strip() == job
    assert lab.json("show", job)["exit_code"] == 143
    page.get_by_role("button", name="Rerun").click()
    page.wait_for_url(lambda url: job not in url)
    assert page.url.endswith(lab.json("show", "latest")["id"])
    expect(page.locator("h1 .badge")).to_have_text("running")

    page.goto(f"{link}jobs/{job}/file?path=report.html")
    expect(page.locator("body")).to_have_text(MARKUP)
    page.goto(f"{link}jobs/{job}/file?path=%3Cb%3Eplot.svg")


def test_a_gpu_is_booked_and_released_while_another_host_hangs(lab, page):
    lab.host(gpus=lab.gpus(2))
    lab.host("gpu4", relay={}).relay.freeze()
    client, link = start_ui(lab, "--on=gpu4,gpu6")
    page.goto(f"{link}calendar")
    lane = page.locator(".lane").nth(1)
    lane.click(position={"x": lane.bounding_box()["width"] * 24.5 / 168, "y": 9})
    expect(page.get_by_label("Start")).to_have_value(f"{date.today() + timedelta(1)} 00:00")
    lane.click(position={"x": lane.bounding_box()["width"] * 84.5 / 168, "y": 9})
    page.get_by_label("Note").fill(note := f"--for {MARKUP}")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Booked GPU 1 on gpu6")
    expect(page.locator(".lane .mine")).to_have_count(1)
    [booked] = lab.json("reservations", "--on=gpu6")
    assert (booked["note"], booked["active"], booked["gpus"][0]["index"]) == (note, False, 1)
    page.get_by_label("Note").fill("again")
    page.get_by_role("button", name="Book").click()
    expect(page.get_by_role("status")).to_contain_text(note)
    page.get_by_role("status").locator(".problem").get_by_label("Close").click()
    expect(page.get_by_text("that time is taken")).to_be_hidden()
    expect(page.locator("[data-confirm]")).to_have_attribute("data-confirm", re.compile("12:00"))
    page.get_by_role("button", name="Release").press("Enter")
    expect(page.get_by_text("Nothing is booked")).to_be_visible()
    assert lab.json("reservations", "--on=gpu6") == []
    expect(page.locator("main .problem")).to_contain_text("gpu4")
    client.terminate()
    eventually(lambda: client.poll() is not None)
    expect(page.get_by_role("alert")).to_contain_text("This page has lost ferry")


def test_a_filter_typed_before_the_script_has_loaded_counts(lab, page):
    job, held = lab.detach("--", "true"), []
    page.route("**/page.js", lambda route: held.append(route))
    page.goto(f"{start_ui(lab)[1]}jobs", wait_until="commit")
    expect(page.get_by_role("link", name=job)).to_be_visible()
    page.get_by_label("Filter").fill("no such job")
    held[0].continue_()
    expect(page.get_by_role("link", name=job)).to_be_hidden()


def test_a_host_that_hangs_or_loses_its_driver_keeps_its_calendar_and_blocks_nobody(lab, page):
    lab.shorten_waits("form-limit=3")
    lab.host(gpus=(gpus := lab.gpus(2)))
    relay = lab.host("gpu4", relay={}, gpus=StandInGpus(lab.folder / "other", 1)).relay
    lab.configure('default = "big"\n[targets.big]\non = "gpu6"\n[targets.small]\non = "gpu4"')
    page.goto(f"{start_ui(lab)[1]}calendar")
    expect(page.locator(".lane")).to_have_count(3)
    relay.freeze()
    for name in ("small", "big"):
        page.get_by_label("Host").select_option(label=name)
        page.get_by_role("button", name="Book").dblclick()
    messages = page.get_by_role("status").locator("p")
    expect(messages).to_contain_text(["has not answered in 3 s", "Booked GPU 0 on big"])
    assert len(lab.json("reservations", "--on=gpu6")) == 1

    gpus.mismatch = True
    gpus.publish()
    expect(page.locator("#host-gpu6 .problem")).to_contain_text("cannot be read")
    expect(page.locator("#host-gpu6 .lane .mine")).to_have_count(1)
    expect(page.locator("#host-gpu4.stale .problem")).to_have_count(1)
    expect(page.locator(".lane")).to_have_count(3)
    relay.thaw()
    expect(page.locator(".stale")).to_have_count(0)
    assert lab.json("reservations", "--on=gpu4") == []


def test_a_diverged_trial_leaves_the_others_readable(lab, page):
    lab.write(
        "job.py",
        """
        import sys
        lr = float(sys.argv[1])
        rows = (f"{n},{10.0 ** (4 * n) if lr > 2 else 2 / (1 + n * lr)}" for n in range(10))
        open("log.csv", "w").write("\\n".join(["epoch,loss", *rows]))
        """,
    )
    lab.ferry("sweep", "--grid=lr=0.01,0.1,1,3", "--metric=loss", "job.py", "{lr}")
    page.goto(f"{start_ui(lab)[1]}jobs/{lab.json('show', 'latest')['id']}")
    plot = page.locator(".plot")

    def axis():
        return plot.evaluate("plot => plot.layout.yaxis")

    expect(plot.locator(".trace")).to_have_count(4)
    assert axis()["type"] == "linear" and 2 < axis()["range"][1] < 3
    point = plot.locator(".trace").nth(2).locator(".point").nth(1)
    point.hover(force=True)
    expect(plot.locator(".hoverlayer")).to_contain_text("1 lr=1")
    page.get_by_role("button", name="1 diverged").click()
    eventually(lambda: axis()["type"] == "log" and axis()["range"][1] > 36)
    page.get_by_role("button", name="lr=3").click()
    expect(plot.locator(".trace")).to_have_count(3)
    box = plot.bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 250, box["y"] + 140, steps=4)
    page.mouse.up()
    eventually(lambda: axis()["range"][1] < 2)
    zoom = plot.evaluate("plot => plot.layout.xaxis.range")
    page.get_by_role("button", name="Log scale").click()
    eventually(lambda: axis()["type"] == "log")
    assert plot.evaluate("plot => plot.layout.xaxis.range") == zoom and zoom[1] < 8
    page.mouse.dblclick(box["x"] + 100, box["y"] + 40)
    eventually(lambda: plot.evaluate("plot => plot.layout.xaxis.range[1]") >= 9)
    assert 10 ** axis()["range"][0] < 0.2 and 2 < 10 ** axis()["range"][1] < 3


def test_jobs_are_ticked_and_compared_and_a_cleaned_one_keeps_its_record(lab, page):
    script = "print('trained')\nopen('log.csv', 'w').write('epoch,loss\\n0,2\\n1,{}')\n"
    lab.write("job.py", script.format(1))
    lab.ferry("run", "--name=base", "job.py", "--lr=1")
    lab.write("job.py", script.format(0.5) + "1 / 0\n")
    lab.ferry("wait", lab.detach("--name=wide", "job.py", "--lr=2"), status=1)
    base, wide = (lab.json("show", name)["id"] for name in ("base", "wide"))
    page.goto(f"{(link := start_ui(lab)[1])}jobs")
    page.get_by_label("Project").select_option(label=lab.project.name)
    page.get_by_label(f"Compare {base}").check()
    page.get_by_label("Filter").fill("wide")
    page.get_by_label(f"Compare {wide}").check()
    page.get_by_role("button", name="Compare 2").click()
    expect(page.get_by_role("row", name="--lr").get_by_role("cell")).to_have_text(["1", "2"])
    expect(page.get_by_role("figure", name="loss").locator(".trace")).to_have_count(2)
    expect(page.locator(".added").last).to_have_text("+1 / 0")
    page.get_by_role("link", name=wide).click()
    lab.ferry("clean", base, wide)
    expect(page.get_by_text("This is its record")).to_be_visible()
    page.goto(f"{link}jobs?state=cleaned")
    page.get_by_role("link", name=base).click()
    expect(page.get_by_label("Output", exact=True)).to_have_text("trained")


def test_every_output_and_earlier_lines_are_in_reach_also_after_the_host_was_away(lab, page):
    lab.shorten_waits("silent-host=2")
    relay = lab.host(relay={}).relay
    script = """mkdir many; (cd many; seq -f %03g 250 | xargs touch); echo 'a: 1' > run.yml
        ln -s run.yml best; seq 30000; kill -SEGV $$"""
    job = lab.detach("--on=gpu6", "--", "sh", "-c", script)
    lab.until(job, "failed")
    page.goto(f"{start_ui(lab)[1]}jobs/{job}")
    expect(page.locator("#reason")).to_contain_text("SIGSEGV")
    lines = page.get_by_label("Output", exact=True).locator("div > div")
    expect(lines).to_have_count(2000)
    page.get_by_role("button", name="Earlier lines").click()
    expect(lines).to_have_count(8000)
    with page.expect_popup() as opened:
        page.get_by_role("link", name="best").click()
    expect(opened.value.locator("body")).to_have_text("a: 1")
    opened.value.close()
    page.get_by_role("link", name="many/").click()
    expect(page.get_by_role("link", name="200")).to_be_visible()
    relay.freeze()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#away")).to_contain_text("gpu6")
    expect(page.locator("main .problem:visible")).to_have_count(2)  # that, and the job's failure
    expect(page.get_by_role("link", name="200")).to_be_visible()
    relay.thaw()
    expect(page.get_by_role("link", name="250")).to_be_visible()
    expect(page.locator("#away")).to_be_hidden()
