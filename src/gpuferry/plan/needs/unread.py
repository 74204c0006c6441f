"""Finds the files of requirements that were passed over, but may seem to be in force."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuferry.core.system import files
from gpuferry.plan import textfiles

_CONDA_FILE = r"(?i:(?!\.(?!env|conda)).*\.ya?ml|.*(spec|conda|env|package|require).*\.(txt|lock))"
_CONDA_LIST = r"(?m)^@EXPLICIT|^# \$ conda create --name"
_DEPENDENCIES = r"(?m)^dependencies\s*:"
# Other tools' YAML may have `dependencies` too, so a conda file must also match one of these.
_USUAL_CONDA_NAME = r"(?i)env|conda"
_SIGN_OF_CONDA = r"(?m)^channels\s*:|[-\[,] *(python|pip)\b(?!-)"
_FOR_ANOTHER_MACHINE = re.compile(r"(?i)(?<![a-z])(cpu|mac(os)?|osx|m1|win(dows)?|rocm)(?![a-z])")

# A pattern for the name, and one for the content where the name leaves doubt.
_KINDS = (
    (r"(?i:.*requirements.*\.(txt|in))|Pipfile|pdm\.lock|pixi\.(toml|lock)", None),
    (r"setup\.(py|cfg)", "install_requires"),
)


def files_in(project: Path, folders: Sequence[Path], read: Sequence[str]) -> list[str]:
    """Return the requirements files in `folders` that are not in `read`, as project paths."""
    found = (path for folder in folders for path in _candidates(folder))
    return sorted({path.relative_to(project).as_posix() for path in found} - set(read))


def is_for_conda(path: Path) -> bool:
    is_yaml = path.suffix in (".yml", ".yaml")
    return is_yaml or bool(re.search(_CONDA_LIST, textfiles.read_text(path)))


def conda_files(folder: Path) -> list[Path]:
    """Return the conda files. Those named for other machines count only if there is no other."""
    found = sorted(_all_conda_files(folder), key=lambda path: (path.stem != "environment", path))
    return [path for path in found if not _FOR_ANOTHER_MACHINE.search(path.stem)] or found


def _all_conda_files(folder: Path) -> set[Path]:
    return set(filter(_has_conda_content, matching(folder, _CONDA_FILE, None)))


def _has_conda_content(path: Path) -> bool:
    text = textfiles.read_text(path)
    if not re.search(_DEPENDENCIES, text):
        return bool(re.search(_CONDA_LIST, text))
    return bool(re.search(_USUAL_CONDA_NAME, path.name) or re.search(_SIGN_OF_CONDA, text))


def _candidates(folder: Path) -> Iterator[Path]:
    yield from _all_conda_files(folder)
    yield from folder.glob("requirements/*.txt")
    for name in ("env", "envs", "environments", "conda", "devtools"):
        yield from _all_conda_files(folder / name) if (folder / name).is_dir() else ()
    for name, content in _KINDS:
        yield from matching(folder, name, content)


def matching(folder: Path, name: str, content: str | None) -> list[Path]:
    """Return the folder's files whose names match, and in which `content` is found."""
    named = (
        folder / entry for entry in sorted(files.names_in(folder)) if re.fullmatch(name, entry)
    )
    return [
        path
        for path in named
        if path.is_file() and (not content or re.search(content, textfiles.read_text(path)))
    ]
