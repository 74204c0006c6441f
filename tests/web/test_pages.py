"""The server behind the page, without a browser."""

import html
import http.client
import json
import re
import signal
from urllib.parse import urlsplit

from gpuferry.checks import bench
from tests.bed.browser import start_ui
from tests.checks.test_bench import result


def ask(link, path="", method="GET", body=None, **headers):
    address = urlsplit(link)
    connection = http.client.HTTPConnection(address.netloc)
    connection.request(method, address.path + path, body and json.dumps(body), headers)
    with connection.getresponse() as answer:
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
        ask(link, rerun, "POST", {"a": 1}),
        ask(link, rerun, "POST", {"a": 1}, Origin="null"),
    ):
        assert refused[0] == 403 and link.split("/")[3] not in refused[1]
    assert len(lab.json("ls")) == 1
    assert ask(link, rerun, "POST", {"a": 1}, Origin=origin)[0] == 200 and len(lab.json("ls")) == 2
    headers = ask(link, f"jobs/{job}/file?path=a.bin")[2]
    assert "attachment" in headers["Content-Disposition"]
    assert headers["Content-Security-Policy"].startswith("sandbox;")
    for path in ("out.txt", "../job.json", "/etc/passwd"):
        status, content, _ = ask(link, f"jobs/{job}/file?path={path}")
        assert status >= 400 and "root:" not in content
    assert "there is no job absent" in ask(link, "jobs/absent")[1]
    client.send_signal(signal.SIGINT)
    assert client.wait() == 0


def test_a_sweep_is_ranked_and_its_curves_overlaid(lab):
    lab.write(
        "job.py", "import sys; open('log.csv', 'w').write(f'epoch,loss\\n0,9\\n1,{sys.argv[1]}')"
    )
    lab.ferry("sweep", "--grid=n=3,1,2", "--metric=loss", "job.py", "{n}")
    sweep, (_, link) = lab.json("show", "latest")["id"], start_ui(lab)
    for query, order in (("", "231"), ("?metric=loss:max", "132")):
        assert (
            "".join(re.findall(rf"{sweep}\.(\d)", text_of(link, f"jobs/{sweep}/ranking{query}")))
            == order
        )
    assert ask(link, f"jobs/{sweep}/ranking")[1].count("<path") == 3
    assert "job.py 1" in text_of(link, f"jobs/{sweep}.2")


def test_of_a_long_log_only_the_end_is_sent_and_then_only_what_is_new(lab):
    lab.write("job.py", "for n in range(200_000): print('line', n)")
    lab.ferry("wait", job := lab.detach("job.py"))
    _, link = start_ui(lab)
    first = json.loads(ask(link, f"jobs/{job}/log")[1])["pieces"]["stdout"]
    assert 0 < first["end"] - first["start"] < 100_000 and first["base64"].startswith("bGluZSAx")
    later = json.loads(ask(link, f"jobs/{job}/log?attempt=1&stdout={first['end'] - 3}")[1])
    assert later["pieces"]["stdout"]["base64"] == "OTkK"


def test_empty_views_say_what_to_do_and_checks_appear(lab):
    _, link = start_ui(lab)
    assert "ferry run train.py" in text_of(link, "jobs")
    assert "ferry doctor --on HOST" in text_of(link, "checks")
    lab.ferry("doctor", "--python=python3", status=1)
    measured = {"version": 1, **result(4), "verdicts": bench.judge(result(4), [], None)}
    [state] = lab.home.rglob("doctor")
    (state.parent / "bench").mkdir()
    (state.parent / "bench/a.json").write_text(json.dumps(measured))
    shown = text_of(link, "checks")
    assert "fail driver no NVIDIA GPU" in shown and "fail against spec sheet" in shown
