"""The client on other systems than Linux, as far as Linux can simulate them."""

import ssl
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.bed import macos, needs
from tests.bed.sshd import free_port

_AS_WINDOWS = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; "


def test_windows_is_pointed_to_wsl():
    def said(code):
        done = subprocess.run([sys.executable, "-c", _AS_WINDOWS + code], capture_output=True)
        return done.returncode, done.stderr.decode().splitlines()

    status, [line] = said("from gpuferry.cli import main; main()")
    assert status == 125 and "inside WSL" in line
    assert "inside WSL" in said("from gpuferry import run")[1][-1]


@pytest.mark.heavy
def test_the_commands_on_macos_in_a_project_with_settings_for_uv(lab, gpu6):
    macos.run_client_on(lab)
    lab.index.add("tiny", "1.0")
    lab.write(
        "pyproject.toml",
        f"""
        project = {{ name = "mine", version = "1", dependencies = ["tiny"] }}
        [tool.uv]
        index = [{{ url = "{lab.index.url}" }}]
        constraint-dependencies = ["uv<0.2"]
        """,
    )
    lab.write("go.py", "import tiny; open('out', 'w')")
    lab.env.update(lab.online)
    lab.ferry("run", "go.py")
    assert (lab.runs / "latest/out").exists()
    for command in ("show", "logs", "rerun", "pull"):
        lab.ferry(command, "latest")
    for command in ("ls", "gpus", "clean"):
        lab.ferry(command)


@pytest.mark.heavy
def test_names_that_only_macos_takes_for_the_same(lab, gpu6):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    lab.write(f"src/{decomposed}.py", "import sys; print(open(sys.argv[1]).read(), sys.argv[2])")
    lab.write(f"data/{decomposed}.txt", "read")
    lab.write("reads.py", "open('Data/caf\u00e9.txt')")
    with macos.seen_as_on_apfs(lab.project, lab.folder / "apfs") as here:
        run = ("run", "--to", str(lab.folder / "out"))
        done = lab.ferry(*run, f"Src/{composed}.py", f"DATA/{composed}.txt", "Data", cwd=here)
        assert done.stdout == "read Data\n"
        said = lab.ferry(*run, "Reads.py", cwd=here, status=1).stderr
        assert "the host has only 'data/cafe\\u0301.txt'" in said


@pytest.mark.heavy
def test_a_python_without_certificates_uses_the_systems(lab):
    needs.root()
    key, certificate = lab.folder / "key.pem", lab.folder / "certificate.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=lab -addext subjectAltName=IP:127.0.0.1"
    command = [needs.program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    wheel = lab.index.add("tiny", "1.0")
    (lab.index.folder / "base.txt").write_text("tiny")
    handler = partial(SimpleHTTPRequestHandler, directory=lab.index.folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        site = f"https://127.0.0.1:{server.server_port}"
        (wheel.parent / "index.html").write_text(f'<a href="{site}/tiny/{wheel.name}">tiny</a>')
        lab.host(env={"UV_DEFAULT_INDEX": f"http://127.0.0.1:{free_port()}"})
        lab.write("requirements.txt", f"-r {site}/base.txt")
        lab.write("go.py", "import tiny")
        # The system trusts the server, and the folder in which OpenSSL looks is empty.
        of_openssl = Path(ssl.get_default_verify_paths().openssl_capath).parent
        mounts = (
            f"mount --bind {certificate} /etc/ssl/certs/ca-certificates.crt; "
            f'mount -t tmpfs none {of_openssl}; exec "$@"'
        )
        prefix = ["unshare", "--mount", "sh", "-ec", mounts, "sh"]
        env = {"UV_INSECURE_HOST": "127.0.0.1"}  # uv has certificates of its own
        lab.ferry("run", "--on", "gpu6", "go.py", prefix=prefix, env=env)
        server.shutdown()
