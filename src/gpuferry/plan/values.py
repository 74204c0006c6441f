"""The parsers that check and convert the value of each option in `options.py`."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from gpuferry.core.model.topology import LAUNCHERS
from gpuferry.core.system.errors import UsageError
from gpuferry.plan import textfiles
from gpuferry.plan.units import parse_duration, parse_size

OWN_FILE = "file:"  # before the path of an image that is on the user's machine
IMAGE_FILE = re.compile(r"^[/.~]|\.(sif|simg|sqsh|tar)$")


class Origin(NamedTuple):
    """Where a value was written, which decides what a path in it means."""

    project: Path
    base: Path
    confined: bool = False  # a project's own files may name nothing outside it


def gpu_ids(text: str, _: Origin) -> list[int]:
    ids: list[int] = []
    for part in re.split(r"[,\s]+", text.strip(", ")):
        match = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UsageError(f"{text!r} is not a list of GPU numbers", "4,5 as nvidia-smi counts")
        ids += range(int(match[1]), int(match[2] or match[1]) + 1)
    return sorted(set(ids))


def variable_name(name: str, _: Origin | None = None) -> str:
    if "=" in name:  # the rest is likely a secret's value, so it is not repeated
        name = name.partition("=")[0]
        raise UsageError("it takes only a name", f"export {name}=..., and then --secret {name}")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise UsageError(f"{name!r} is not a variable's name")
    return name


def as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise UsageError(f"{value!r} is not a plain value")
    textfiles.require_decoded(str(value), "the value")
    return str(value).lower() if isinstance(value, bool) else str(value)


def gpus(text: str, _: Origin) -> tuple[str | None, int]:
    match = re.fullmatch(r"(?:(.+):)?\s*([0-9]+)", text.strip())
    if not match:
        example = f"{text}:1" if re.fullmatch(r"\w*[A-Za-z]\w*\d\w*", text) else "A100:2"
        raise UsageError(f"{text!r} is neither N nor MODEL:N", f"--gpus 1, or --gpus {example}")
    return match[1], int(match[2])


def duration(text: str, _: Origin) -> float:
    return parse_duration(text)


def time_limit(text: str, _: Origin) -> float:
    if not (seconds := parse_duration(text)):
        raise UsageError("a time limit must be more than zero")
    return seconds


def job_name(text: str, _: Origin) -> str:
    if text == "latest" or not text.strip() or not text.isprintable():
        raise UsageError(f"{text!r} cannot be a job's name")
    return text


def variable(text: str, _: Origin) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"{name} has no value", f"{name}=VALUE, or --secret {name} to pass yours")
    if name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        raise UsageError(f"ferry sets {name} itself", "--gpu-ids to choose, --gpus 0 for the CPU")
    return variable_name(name), value


def setting(text: str, _: Origin) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and re.fullmatch(r"spark\.\S+", name)):
        raise UsageError(f"{name!r} is not spark.NAME=VALUE", "spark.executor.memory=4g")
    return name, value


def local_path(text: str, origin: Origin) -> str:
    path = Path(os.path.abspath(origin.base / os.path.expanduser(text)))
    if origin.confined and not path.resolve().is_relative_to(origin.project):
        raise UsageError(f"{text} is outside the project", "give it on the command line")
    return str(path)


def project_path(text: str, origin: Origin) -> str:
    path = Path(os.path.abspath(origin.base / os.path.expanduser(text)))
    if not path.is_relative_to(origin.project):
        path = path.parent.resolve() / path.name  # a link may lead into the project
    if path == origin.project:
        raise UsageError(f"{text} is the whole project", "a file or folder inside it")
    if not path.is_relative_to(origin.project):
        raise UsageError(
            f"{text} is not a path inside the project {origin.project}",
            f"link it in (ln -s {text} data) and give the link's name",
        )
    return path.relative_to(origin.project).as_posix()


def data(text: str, origin: Origin) -> str:
    local_path(text, origin)
    return project_path(text, origin)


def link(text: str, origin: Origin) -> tuple[str, str]:
    path, _, host_path = text.partition("=")
    if not path or not host_path:
        raise UsageError(f"{text!r} is not PATH=HOSTPATH", "--link data=/datasets/imagenet")
    return project_path(path, origin), host_path


def python(text: str, _: Origin) -> str:
    if "/" not in text and not re.fullmatch(r"[23](\.[0-9]+){0,2}|python[0-9.]*", text):
        raise UsageError(
            f"{text!r} is neither a version nor a path", "3.11, or /opt/env/bin/python"
        )
    if text.startswith("2"):
        raise UsageError("ferry builds only with Python 3", "the path of a Python 2 on the host")
    return text


def image(text: str, origin: Origin) -> str:
    """Return a registry name or a host path unchanged, and prefix a local file with `file:`."""
    if text.startswith(OWN_FILE):
        text = "/" + text.removeprefix(OWN_FILE).lstrip("/")
    if "://" in text or not IMAGE_FILE.search(text):
        return word(text, origin)
    path = Path(os.path.abspath(origin.base / os.path.expanduser(text)))
    # A project's config may name any host path, but must not upload a file outside the project.
    may_be_sent = not origin.confined or path.resolve().is_relative_to(origin.project)
    return f"{OWN_FILE}{path}" if may_be_sent and path.is_file() else text


def count(text: str, _: Origin) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise UsageError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str, origin: Origin) -> int:
    if not (number := count(text, origin)):
        raise UsageError("it must be more than zero")
    return number


def nodes(text: str, _: Origin) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5})(?:\s*(?:\.\.|-|:)\s*([0-9]{1,5}))?", text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise UsageError(f"{text!r} is neither a number of nodes nor a rising range", "4, or 2..4")
    return int(match[1]), int(match[2] or match[1])


def launcher(text: str, _: Origin) -> str:
    if text.lower() not in LAUNCHERS:
        raise UsageError(f"there is no launcher {text}", f"one of {', '.join(LAUNCHERS)}")
    return text.lower()


def shards(text: str, _: Origin) -> str:
    if text.startswith("ignite:"):
        from gpuferry.core.model.ignite import Cache

        Cache.named_by(text)
    elif not re.search(r"[*?[]", text):
        hint = "quotes around it, as in '/data/part-*'; or ignite:CACHE"
        raise UsageError(f"{text!r} is not a pattern", hint)
    return text


def mebibytes(text: str, _: Origin) -> int:
    return parse_size(text)


def word(text: str, _: Origin) -> str:
    if not re.fullmatch(r"\S+", text := re.sub(r"\s*,\s*", ",", text.strip())):
        raise UsageError(f"{text!r} is not a name")
    return text


def port(text: str, _: Origin) -> tuple[int, int]:
    match = re.fullmatch(r"(?:([0-9]+):)?([0-9]+)", text)
    if not match or not all(0 < int(port) < 65536 for port in match.groups() if port):
        raise UsageError(f"{text!r} is not a port", "--port 6006, or --port 16006:6006")
    return int(match[1] or match[2]), int(match[2])


def url(text: str, _: Origin) -> str:
    """Check an address. It is a secret, so no message repeats it."""
    if not re.fullmatch(r"https?://[^\s/?#]+[!-~]*", text := text.strip()):
        raise UsageError("it is not a web address", "one that begins with https://")
    return text
