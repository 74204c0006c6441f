"""The server behind the page, without a browser."""

import base64
import html
import http.client
import json
import re
import signal
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest

from gpuferry.checks import bench
from gpuferry.core.system import log_tails
from tests.bed.browser import start_ui
from tests.checks.test_bench import result


def ask(link, path="", method="GET", body=None, **headers):
    address = urlsplit(link)
    while True:
        connection = http.client.HTTPConnection(address.netloc)
        connection.request(method, address.path + path, body and json.dumps(body), headers)
        with connection.getresponse() as answer:
            if answer.status != 204:
                return answer.status, answer.read().decode(), answer.headers


def text_of(link, path):
    status, content, _ = ask(link, path)
    assert status == 200, content
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", content)).split())


def test_only_its_own_page_with_the_token_gets_an_answer(lab):
    lab.write("job.py", "import os; os.symlink('/etc/passwd', 'out.txt'); open('a.bin', 'w')")
    job = lab.detach("job.py")
    lab.ferry("wait", job)
    client, link = start_ui(lab)
    origin, rerun = f"http://{urlsplit(link).netloc}", f"jobs/{job}/rerun"
    assert "default-src 'none'" in ask(link)[2]["Content-Security-Policy"]
    for refused in (
        ask(f"{origin}/"),
        ask(f"{origin}/{'x' * 32}/static/style.css"),
        ask(link, Host="ferry.example.org"),
        ask(link, Origin="http://127.0.0.1:1"),
        ask(link, rerun, "POST", {"request_id": 1}),
        ask(link, rerun, "POST", {"request_id": 1}, Origin="null"),
    ):
        assert refused[0] == 403 and link.split("/")[3] not in refused[1]
    assert len(lab.json("ls")) == 1
    first, again = (
        ask(link, rerun, "POST", {"request_id": 1}, Origin=origin)[:2] for _ in range(2)
    )
    assert first == again and first[0] == 200 and len(lab.json("ls")) == 2
    headers = ask(link, f"jobs/{job}/file?path=a.bin")[2]
    assert "attachment" in headers["Content-Disposition"]
    assert headers["Content-Security-Policy"].startswith("sandbox;")
    for path in ("out.txt", "../job.json", "/etc/passwd"):
        status, content, _ = ask(link, f"jobs/{job}/file?path={path}")
        assert status >= 400 and "root:" not in content
    assert "there is no job absent" in ask(link, "jobs/absent")[1]
    client.send_signal(signal.SIGINT)
    assert client.wait() == 0


def charts_in(link, path):
    found = re.findall(r"aria-label=\"([^\"]*)\" data-chart='([^']*)'", ask(link, path)[1])
    return {title: json.loads(spec) for title, spec in found}


def test_a_sweep_is_ranked_and_its_curves_overlaid_whatever_their_files_are_named(lab):
    lab.write(
        "job.py",
        """
        import sys
        names = ",".join(f"loss{n}" for n in range(13))
        rows = f"epoch,{names},score\\n0,{'1,' * 13}9\\n1,{'1,' * 13}{sys.argv[1]}"
        open(f"log-{sys.argv[1]}.csv", "w").write(rows)
        """,
    )
    lab.ferry("sweep", "--name=s", "--grid=n=3,1,2", "--metric=score:min", "job.py", "{n}")
    sweep, (_, link) = lab.json("show", "latest")["id"], start_ui(lab)
    ranking = f"jobs/{sweep}/ranking"
    for query, order in (("", "231"), ("?metric=score:max", "132")):
        assert "".join(re.findall(rf"{sweep}\.(\d)", text_of(link, ranking + query))) == order
    title, chart = next(iter(charts_in(link, ranking).items()))
    assert title == "score, by epoch"
    assert [line["label"] for line in chart["lines"]] == ["n=3", "n=1", "n=2"]
    assert "No trial has written f1" in text_of(link, f"{ranking}?metric=f1")
    assert "job.py 1" in text_of(link, f"jobs/{sweep}.2?fragment")
    origin = f"http://{urlsplit(link).netloc}"
    assert ask(link, f"jobs/{sweep}.2/rerun", "POST", {"request_id": 1}, Origin=origin)[0] == 200
    assert lab.json("show", "s")["id"] == sweep and lab.json("show", "latest")["name"] == "s-2"


def test_a_logs_end_is_read_without_its_progress_bars_and_then_only_what_is_new(tmp_path):
    def piece(offset=0, reach=1):
        found = log_tails.read({"out": log}, {"out": offset}, reach)["out"]
        return base64.b64decode(found["base64"]), found["continues"], found["is_cut"]

    bar = b"".join(b"\r%d/9000 [====] loss 0.5" % step for step in range(9001))
    (log := tmp_path / "log").write_bytes(b"".join(b"Epoch %d%s\n" % (n, bar) for n in range(5)))
    text, _, is_cut = piece()
    assert text.count(b"Epoch") == text.count(b"9000/9000") == 5 and len(text) < 500 and not is_cut
    log.write_bytes(b"".join(b"line %d\n" % n for n in range(200_000)))
    short, long = piece(), piece(reach=4)
    assert short[0].startswith(b"line ") and short[1:] == (False, True)
    assert 3 * len(short[0]) < len(long[0]) < 300_000 and long[0].endswith(short[0])
    assert piece(log.stat().st_size - 3) == (b"99\n", True, False)


@pytest.mark.heavy
def test_a_download_that_either_end_cuts_prints_no_traceback(lab):
    host = lab.host(relay={})
    lab.ferry("run", "--on=gpu6", "--no-pull", "--", "truncate", "--size=500M", "big")
    job, (client, link) = lab.json("show", "latest")["id"], start_ui(lab)
    address = f"{link}jobs/{job}/file?path=big"
    with urlopen(address) as download:
        download.read(10**6)
    with urlopen(address) as download, pytest.raises(http.client.IncompleteRead):
        download.read(10**6)
        host.relay.cut()
        download.read()
    client.send_signal(signal.SIGINT)
    said = client.communicate()[1].decode()
    assert "a download broke off" in said and "Traceback" not in said and "ERROR" not in said


def test_empty_views_say_what_to_do_and_checks_appear(lab):
    _, link = start_ui(lab)
    assert "To see your servers" in text_of(link, "")
    assert "ferry run train.py" in text_of(link, "jobs")
    assert "ferry doctor --on HOST" in text_of(link, "checks")
    lab.ferry("doctor", "--python=python3", status=1)
    measured = {"version": 1, **result(4), "verdicts": bench.judge(result(4), [], None)}
    [state] = lab.home.rglob("doctor")
    (state.parent / "bench").mkdir()
    (state.parent / "bench/a.json").write_text(json.dumps(measured))
    shown = text_of(link, "checks")
    assert "fail driver no NVIDIA GPU" in shown and "fail against spec sheet" in shown
