"""A writable copy of the shared environment, for one attempt of a job that changes its packages.

To tell whether a job will, its files are read and never run. A text counts as a patch if it both
finds where packages are installed and writes files. A false positive costs a copy of the
environment; after a false negative, the job's write meets the read-only seal.
"""

from __future__ import annotations

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterator, Sequence

from gpuferry.agent.env import environments, integrity, local_packages
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.store.jobs import Job
from gpuferry.core.system import files
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.this_agent import host_name

VARIABLE = "FERRY_OWN_ENVIRONMENT"

_LARGE_BYTES = 2**20
_LONGEST_SHEBANG = 127

_MAX_SCANNED_FILES = 40
_MAX_SCANNED_BYTES = 256 * 1024

# Every patch has one of these words, so most jobs never need the patterns below compiled.
_CLUES = (
    *("-packages", "sitepackages", "purelib", "platlib", "VIRTUAL_ENV", "sys.prefix"),
    *(".__file__", ".__path__", "inspect.get", "find_spec", "pip ", "pip'", 'pip"', "--active"),
    *("ensurepip", "CONDA_PREFIX"),
)
_INSTALLS = r"""\buv\W+(pip\W+(install|uninstall|sync)|(sync|add)\b.*--active)|-m\W+ensurepip"""
_LOCATES = (
    r"site-packages|getsitepackages|purelib|platlib|sys\.prefix|pip show"
    r"|VIRTUAL_ENV(?!\W*/bin\b)|CONDA_PREFIX\W*/lib/python|inspect\.get(source)?file"
    r"|find_spec\(.*\)\.(origin|submodule)"
    r"|(?<![\w.])(?P<package>\w*)(\.\w+)*\.__(file|path)__"
)
_WRITES = (
    r"""(^|[\s;&|("'])(cp|mv|rm|ln|tee|touch|chmod|patch|patchelf|rsync|git apply|tar|unzip)\s"""
    r"""|\b(sed|perl)\b.*\s(-\w*i|--in-place)|>\s*["']?\$|>.*site-packages"""
    r"""|\bopen\(.*["']([wax]|r\+|rb\+)[bt+]*["']|\.write_(text|bytes)\("""
    r"|shutil\.(copy|move|rmtree)|os\.(remove|rename|replace|symlink)|\.unlink\(|fileinput\."
)
_SEPARATORS = dict.fromkeys(map(ord, "\"'`()[]{}<>,;:&|=$@#"), " ")
_SCRIPT_SUFFIXES = ("", ".py", ".sh", ".bash", ".sbatch", ".slurm", ".mk")


def if_needed(
    job: Job, shared: Environment, check: Callable[[], None], note: Callable[[str], None]
) -> Environment:
    """Return the environment for the next attempt: a new copy, or the shared one."""
    plan, choice = job.plan, job.plan.variables.get(VARIABLE)
    if not shared.key:
        return shared
    integrity.mark_unaudited(shared.prefix, job.id)
    if choice == "0":
        return shared
    if choice:
        why, may_link = f"{VARIABLE} is set", False
    else:
        folders = [job.task.work / plan.folder, *map(Path, local_packages.import_paths(job))]
        found = find_patch(plan.command, plan.setup, folders, job.task.work)
        if not found:
            return shared
        why = f"{found[0]} seems to change installed packages"
        touches_libraries = re.search(r"chmod|patchelf|\.so\b", found[1])
        may_link = integrity.is_write_protected(shared.prefix) and not touches_libraries
    note(f"copying the environment for this job, since {why}")
    copy = _copy_folder(job, shared)
    files.remove(copy)
    files.private_folder(copy.parent)
    try:
        _copy(str(shared.prefix), str(copy), may_link, check)
        _relocate(copy, shared.prefix)
    except OSError as error:
        files.remove(copy)
        if error.errno not in DISK_FULL:
            raise
        raise FerryError(
            f"a copy of the environment does not fit on {host_name()}: {error.strerror}",
            f"ferry clean; or --env {VARIABLE}=0, if the job changes no installed package",
        ) from None
    moved = {k: v.replace(str(shared.prefix), str(copy)) for k, v in shared.variables.items()}
    return shared._replace(python=str(copy / "bin" / "python"), variables=moved)


def is_in_use(job: Job) -> bool:
    shared = environments.recorded(job)
    return bool(shared and shared.key and _copy_folder(job, shared).exists())


def release(job: Job, note: Callable[[str], None]) -> None:
    """Remove the job's copy, and warn if the shared environment has changed."""
    shared = environments.recorded(job)
    if not (shared and shared.key):
        return
    files.remove(_copy_folder(job, shared))
    if integrity.audit(job.root, shared.prefix, job.id) and job.task.status().started:
        note(
            "warning: the environment that jobs share was changed while this job ran, and later "
            f"jobs get a new one; a job that changes its packages needs --env {VARIABLE}=1"
        )


def _copy_folder(job: Job, shared: Environment) -> Path:
    """Return the copy's folder. PATH cannot hold the colon in a distributed task's id."""
    return shared.prefix / integrity.COPIES / job.id.replace(":", "-")


def _copy(source: str, target: str, may_link: bool, check: Callable[[], None]) -> None:
    check()
    os.mkdir(target, 0o700)
    is_top = os.path.basename(os.path.dirname(target)) == integrity.COPIES
    for entry in os.scandir(source):
        path = f"{target}/{entry.name}"
        if is_top and entry.name in integrity.BOOKKEEPING:
            continue
        if entry.is_symlink():
            os.symlink(os.readlink(entry), path)
        elif entry.is_dir():
            _copy(entry.path, path, may_link, check)
        else:
            _copy_file(entry, path, may_link)


def _copy_file(entry: os.DirEntry[str], target: str, may_link: bool) -> None:
    """Copy a file. Bytecode and large libraries become read-only hard links, to save room."""
    info = entry.stat()
    is_library = ".so." in entry.name or entry.name.endswith((".so", ".a"))
    is_bytecode = entry.name.endswith(".pyc")  # Python replaces it, and never writes in it
    if is_bytecode or (may_link and is_library and info.st_size >= _LARGE_BYTES):
        with suppress(OSError):  # some filesystems have no hard links, or none between folders
            os.link(entry, target)
            return
    mode = info.st_mode & 0o777 | 0o200
    files.copy_file(entry.path, target, info.st_size, mode, info.st_mtime_ns)


def _relocate(copy: Path, origin: Path) -> None:
    """Point the console scripts and `activate` at the copy."""
    old, new = os.fsencode(origin), os.fsencode(copy)
    for script in (copy / "bin").iterdir():
        if script.is_symlink() or not script.is_file() or script.stat().st_size > _LARGE_BYTES:
            continue
        content = script.read_bytes()
        if old not in content or b"\0" in content:
            continue
        first, _, rest = content.replace(old, new).partition(b"\n")
        if first.startswith(b"#!" + new) and len(first) > _LONGEST_SHEBANG:
            python = shlex.quote(os.fsdecode(first[2:]))
            first = os.fsencode(f"#!/bin/sh\n'''exec' {python} \"$0\" \"$@\"\n' '''")
        script.write_bytes(first + b"\n" + rest)


def find_patch(
    command: Sequence[str], setup: Sequence[str], folders: Sequence[Path], top: Path
) -> tuple[str, str] | None:
    """Return the name and text of the first patch among these lines and the files they lead to.

    Scripts and modules are looked for in `folders`, and only below `top`.
    """
    lines = "\n".join([*setup, " ".join(command)])
    pending = [("the command or --setup", lines, folders[0])]
    seen: set[Path] = set()
    for name, text, beside in pending:
        near = list(dict.fromkeys([beside, *folders]))
        if _is_patch(text, near):
            return name, text
        for file in _files_named(text, near, is_python=name.endswith(".py")):
            if file not in seen and len(seen) < _MAX_SCANNED_FILES and top in file.parents:
                seen.add(file)
                pending.append((str(file.relative_to(top)), _read(file), file.parent))
    return None


def _is_patch(text: str, folders: Sequence[Path]) -> bool:
    if not any(clue in text for clue in _CLUES):
        return False
    lines = (line.strip() for line in text.splitlines())
    code = "\n".join(line for line in lines if not line.startswith(("#", "print(")))
    locates = any(
        not (match["package"] and any(_module_files(match["package"], folders)))
        for line in code.splitlines()
        if any(clue in line for clue in _CLUES)
        for match in re.finditer(_LOCATES, line)
    )
    return bool(re.search(_INSTALLS, code) or (locates and re.search(_WRITES, code, re.M)))


def _files_named(text: str, folders: Sequence[Path], *, is_python: bool) -> Iterator[Path]:
    """Yield the scripts that a text may start, and the modules that it imports."""
    modules: list[str] = []
    scripts: list[str] = []
    for line in text.splitlines():
        if is_python and not any(mark in line for mark in ("import ", ".sh", ".py")):
            continue
        words = line.translate(_SEPARATORS).split()
        if not words or line.lstrip().startswith("#"):
            continue
        if not is_python:
            modules += (name for flag, name in zip(words, words[1:]) if flag == "-m")
            scripts += ["Makefile", *words] if "make" in words else words
        elif words[0] == "import":
            modules += words[1:]
        elif words[0] == "from" and len(words) > 3:
            modules += [words[1], *(f"{words[1]}.{name}" for name in words[3:])]
        else:
            scripts += (word for word in words if word.endswith((".sh", ".py")))
    for module in dict.fromkeys(modules):
        yield from _module_files(module, folders)
    for script in dict.fromkeys(scripts):
        if os.path.splitext(script)[1] in _SCRIPT_SUFFIXES:
            # Splitting `$(dirname $0)/fix.sh` into words leaves a leading slash.
            yield from _existing([script.lstrip("/")], folders)


def _module_files(module: str, folders: Sequence[Path]) -> Iterator[Path]:
    stem = module.strip(".").replace(".", "/") or "."
    return _existing([f"{stem}.py", f"{stem}/__init__.py", f"{stem}/__main__.py"], folders)


def _existing(names: Sequence[str], folders: Sequence[Path]) -> Iterator[Path]:
    paths = (os.path.normpath(f"{folder}/{name}") for folder in folders for name in names)
    return map(Path, filter(os.path.isfile, paths))


def _read(file: Path) -> str:
    try:
        with open(file, "rb") as stream:
            content = stream.read(_MAX_SCANNED_BYTES)
    except OSError:
        return ""
    return "" if b"\0" in content else content.decode(errors="replace")
