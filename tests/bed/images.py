"""Container images made of this machine's files, since the tests reach no registry."""

import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
from pathlib import Path

from tests.bed import needs


def shell(path, tag, *command):
    _save(path, tag, _busybox, command)


def python(path, tag):
    """Debian's Python and busybox."""

    def fill(layer):
        _busybox(layer)
        interpreter = os.path.realpath(needs.program("/usr/bin/python3", "python3"))
        library = Path("/usr/lib", os.path.basename(interpreter))
        _add(layer, "usr/bin/python3", type=tarfile.SYMTYPE, linkname=interpreter)
        programs = [interpreter, *map(str, library.glob("lib-dynload/*.so"))]
        listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
        companions = Path("/usr/lib").glob("*-linux-gnu/lib*.so.[0-9]")
        for_uv = [str(p) for p in companions if re.match(r"lib(pthread|dl|rt|gcc_s)\.", p.name)]
        for file in {interpreter, *for_uv, *re.findall(r"(/\S+) \(0x", listing)}:
            layer.add(os.path.realpath(file), re.sub(r"^/(usr/)?", "usr/", file))
        unused = re.compile(r"/(config-|test/|ensurepip|lib2to3|pydoc_data|sitecustomize)")
        layer.add(library, filter=lambda info: None if unused.search(info.name) else info)

    _save(path, tag, fill, ["python3"])


def _busybox(layer):
    busybox = needs.program("busybox", "busybox-static")
    for folder in ("bin", "usr", "usr/bin", "usr/lib", "usr/lib64", "root", "tmp"):
        _add(layer, folder, type=tarfile.DIRTYPE, mode=0o1777 if folder == "tmp" else 0o755)
    for link in ("lib", "lib64"):
        _add(layer, link, type=tarfile.SYMTYPE, linkname=f"usr/{link}")
    _add(layer, "bin/busybox", Path(busybox).read_bytes())
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        _add(layer, f"bin/{name}", type=tarfile.SYMTYPE, linkname="busybox")


def _save(path, tag, fill, command):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as layer:
        fill(layer)
    digest = hashlib.sha256(content.getvalue()).hexdigest()
    settings = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "os": "linux",
        "config": {"Cmd": command, "Env": ["PATH=/usr/local/bin:/bin:/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "settings.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]
    with tarfile.open(path, "w") as archive:
        _add(archive, "layer.tar", content.getvalue())
        _add(archive, "settings.json", json.dumps(settings).encode())
        _add(archive, "manifest.json", json.dumps(manifest).encode())


def _add(archive, name, content=b"", mode=0o755, **fields):
    info = tarfile.TarInfo(name)
    info.size, info.mode = len(content), mode
    for field, value in fields.items():
        setattr(info, field, value)
    archive.addfile(info, io.BytesIO(content))
