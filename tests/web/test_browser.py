"""The page in a real browser, against real sshd hosts."""

import pytest
from playwright.sync_api import expect

from tests.bed.browser import chromium, start_ui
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
        page = browser.new_page()
        page.set_default_timeout(60_000)
        page.on("dialog", on_dialog)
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
    page.goto(link := start_ui(lab)[1])
    expect(page.locator(".gpus .badge")).to_have_text("busy")
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("link", name=other)).to_be_visible()
    page.get_by_label("Filter").fill("SCRIPT")
    expect(page.get_by_role("link", name=other)).to_be_hidden()
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    page.get_by_role("link", name=job).press("Enter")

    lines = page.get_by_label("Output", exact=True).locator("div > div")
    expect(lines).to_have_text([MARKUP, "10% of the way there"])
    expect(lines.get_by_text("10%")).to_have_css("color", "rgb(95, 207, 139)")
    gate.touch()
    expect(lines).to_have_text([MARKUP, "99% é", "below"])
    expect(page.get_by_role("img", name="<i>loss, by epoch").locator("path")).to_have_count(2)
    expect(page.get_by_role("img", name="RAM, GiB")).to_be_visible()
    expect(page.get_by_alt_text("<b>plot.svg")).to_have_js_property("naturalWidth", 9)
    assert page.title() == f"{MARKUP} · ferry"

    page.get_by_role("button", name="Cancel").press("Enter")
    expect(page.locator("h1 .badge")).to_have_text("cancelled")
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
    page.locator(".lane").nth(1).click()  # in the middle, which is noon in three days
    page.get_by_label("Note").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Booked GPU 1 on gpu6")
    expect(page.locator(".lane .mine")).to_have_count(1)
    [booked] = lab.json("reservations", "--on=gpu6")
    assert (booked["note"], booked["active"], booked["gpus"][0]["index"]) == (MARKUP, False, 1)
    page.get_by_role("button", name="Book").click()
    expect(page.get_by_role("status")).to_contain_text("that time is taken")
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
