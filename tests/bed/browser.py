"""`ferry ui`, and a real Chromium on it."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.bed import needs


def start_ui(lab, *words):
    client = lab.start("ui", "--no-browser", *words)
    link = client.stdout.readline().decode().strip()
    assert link.startswith("http://127.0.0.1:"), client.communicate()
    return client, link


@contextmanager
def chromium():
    program = needs.program("chromium")
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=program))
        browser.close()
