"""Whether a job looks set to change its installed packages. Its files are read, and never run.

A text is a patch if it both finds where packages are installed and writes files. A wrong yes costs
a copy of the environment. After a wrong no, the job's write meets the seal.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterator, Sequence

_MOST_FILES = 40
_MOST_BYTES = 256 * 1024

# Every patch has one of these words, and most jobs are spared the compiling of the patterns.
_CLUES = (
    *("-packages", "sitepackages", "purelib", "platlib", "VIRTUAL_ENV", "sys.prefix"),
    *(".__file__", ".__path__", "inspect.get", "find_spec", "pip ", "pip'", 'pip"', "--active"),
    "ensurepip",
)
_INSTALLS = r"""\buv\W+(pip\W+(install|uninstall|sync)|(sync|add)\b.*--active)|-m\W+ensurepip"""
_LOCATES = (
    r"site-packages|getsitepackages|purelib|platlib|VIRTUAL_ENV(?!\W*/bin\b)|sys\.prefix|pip show"
    r"|inspect\.get(source)?file|find_spec\(.*\)\.(origin|submodule)"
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


def find(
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
            if file not in seen and len(seen) < _MOST_FILES and top in file.parents:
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
            # The slash is that of `$(dirname $0)/fix.sh`.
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
            content = stream.read(_MOST_BYTES)
    except OSError:
        return ""
    return "" if b"\0" in content else content.decode(errors="replace")
