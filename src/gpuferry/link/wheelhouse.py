"""Downloads, on this machine, the wheels for a host that cannot reach a package index."""

import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.utils import parse_wheel_filename
from uv import find_uv_bin

from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.plan import Stack
from gpuferry.core.model.uv_query import Query, date_hint
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.plan import downloads, homes, textfiles
from gpuferry.plan.stack.builds import uv_platform
from gpuferry.plan.stack.dates import BUILD_TOOLS

_OLD_MANYLINUX_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
_FIRST_EDITABLE_SETUPTOOLS = "2022-09-01"  # needed to install the project's own package


def fetch(stack: Stack, facts: HostFacts, variables: Mapping[str, str]) -> list[Path]:
    """Return the files of the stack's packages, which stay in a cache for the next host."""
    python = stack.python if stack.python and stack.python[0].isdigit() else facts.python
    glibc = int((facts.glibc or "2.17").split(".")[1])
    platform = uv_platform(facts.processor, f"2.{glibc}")

    def resolve(wanted: Stack) -> list[Json]:
        return _resolve(Query(wanted, python, platform), variables)

    try:
        packages = resolve(stack)
    except FerryError:
        if not stack.looser:
            raise
        day = stack.as_of if stack.is_date_firm else None
        packages = resolve(stack._replace(as_of=day, requirements=stack.looser))
    ranks = {tag: rank for rank, tag in enumerate(_tags(python, facts.processor, glibc))}
    chosen = [_best_file(package, ranks) for package in packages]
    builds_own = any(package.build_key for package in stack.local_packages)
    if builds_own or not all(_name_of(file).endswith(".whl") for file in chosen):
        chosen += [_best_file(p, ranks) for p in resolve(_build_tools(stack, builds_own))]
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(_download, chosen))


def _build_tools(stack: Stack, builds_own: bool) -> Stack:
    """Return the tools that build source packages, as of the `--as-of` day if the user gave one.

    The host takes the newest release in the folder, also where the job itself needs one of them.
    """
    if not (stack.as_of and stack.is_date_firm):
        return Stack(requirements=BUILD_TOOLS)
    days = [stack.as_of, *(stack.later_days.get(name, "") for name in BUILD_TOOLS)]
    day = max(*days, _FIRST_EDITABLE_SETUPTOOLS if builds_own else "")
    return Stack(requirements=BUILD_TOOLS, as_of=day)


def _resolve(query: Query, variables: Mapping[str, str]) -> list[Json]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [find_uv_bin(), *query.write(Path(scratch))]
        Path(scratch, "pins.txt").write_text("\n".join(query.stack.preferred))
        # Resolve twice: only pins.txt takes earlier pins, and only pylock.toml lists the files.
        for arguments in (
            [*query.stack.date_arguments, "-o", "pins.txt"],
            [*query.stack.firm_date_arguments, "-c", "pins.txt", "-o", "pylock.toml"],
        ):
            done = subprocess.run(
                [*command, *arguments], cwd=scratch, env=variables, capture_output=True, text=True
            )
            if done.returncode:
                raise FerryError(
                    f"could not find the packages from here either: {done.stderr.strip()}",
                    date_hint(done.stderr),
                )
        packages: list[Json] = textfiles.read_toml(Path(scratch, "pylock.toml")).get("packages", [])
    return packages


def _tags(python: str, processor: str, glibc: int) -> Iterable[tags.Tag]:
    names = [f"manylinux_2_{minor}" for minor in range(glibc, 4, -1)]
    names += [name for minor, name in _OLD_MANYLINUX_NAMES.items() if minor <= glibc]
    platforms = [f"{name}_{processor}" for name in (*names, "linux")]
    version = (3, int(python.split(".")[1]))
    abi = f"cp3{version[1]}m" if version < (3, 8) else f"cp3{version[1]}"
    yield from tags.cpython_tags(version, [abi], platforms)
    yield from tags.compatible_tags(version, f"cp3{version[1]}", platforms)


def _best_file(package: Json, ranks: dict[tags.Tag, int]) -> Json:
    def rank(wheel: Json) -> int:
        return min(ranks.get(tag, len(ranks)) for tag in parse_wheel_filename(_name_of(wheel))[3])

    fitting = [wheel for wheel in package.get("wheels", ()) if rank(wheel) < len(ranks)]
    best: Json | None = min(fitting, key=rank, default=package.get("sdist"))
    if best is None:
        raise FerryError(
            f"{package['name']} has no file that can be sent to a host without internet",
            "put a wheel of it in the project, and require that by its path",
        )
    return best


def _name_of(file: Json) -> str:
    return Path(unquote(urlsplit(file.get("url") or file["path"]).path)).name


def _download(file: Json) -> Path:
    url, expected = (
        file.get("url") or Path(file["path"]).as_uri(),
        file.get("hashes", {}).get("sha256"),
    )
    key = expected or hashlib.sha256(url.encode()).hexdigest()
    path = files.private_folder(homes.cache_folder() / "wheels" / key[:16]) / _name_of(file)
    if not path.exists():
        try:
            with tempfiles.replacing(path) as temporary:
                with downloads.open_url(url, 120) as source, open(temporary, "wb") as target:
                    shutil.copyfileobj(source, target)
                if expected not in (None, files.hash_of(temporary).hexdigest()):
                    raise OSError("its hash is wrong")
        except OSError as error:
            raise FerryError(f"could not download {path.name}: {error}", "again") from None
    return path
