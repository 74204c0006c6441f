"""Git's ignore rules, with or without a repository."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gpuferry.plan import textfiles

IGNORE_FILES = (".gitignore", ".ferryignore")  # the later one can bring back what git ignores


class _Rule(NamedTuple):
    base: str  # the folder of its file, with a closing slash
    pattern: re.Pattern[str]
    ignores: bool
    folders_only: bool
    by_name: bool


class Ignores:
    """The rules in force in one folder. Ask only about entries of a folder that is not ignored."""

    def __init__(self, rules: tuple[_Rule, ...] = ()) -> None:
        self._rules = rules

    @classmethod
    def above(cls, project: Path) -> "Ignores":
        """The rules of the repository that the project is a part of, unless they ignore it all."""
        top = next((p for p in (project, *project.parents) if (p / ".git").exists()), project)
        ignores, folder = cls(), top
        for name in project.relative_to(top).parts:
            present = [file for file in IGNORE_FILES if (folder / file).is_file()]
            ignores, folder = ignores.within(str(folder), present), folder / name
            if ignores.match(str(folder), is_folder=True):
                return cls()
        return ignores

    def within(self, folder: str, names: Iterable[str]) -> "Ignores":
        """Add the ignore files among the `names` in `folder`."""
        present = set(names)
        rules = [
            rule
            for name in IGNORE_FILES
            if name in present
            for line in textfiles.read_text(Path(folder, name)).split("\n")
            if (rule := _compile(line, f"{folder.rstrip('/')}/"))
        ]
        return Ignores((*reversed(rules), *self._rules)) if rules else self

    def match(self, path: str, *, is_folder: bool) -> bool:
        name = path.rpartition("/")[2]
        for base, pattern, ignores, folders_only, by_name in self._rules:
            if (is_folder or not folders_only) and pattern.search(
                name if by_name else path[len(base) :]
            ):
                return ignores
        return False


def _compile(line: str, base: str) -> _Rule | None:
    from pathspec import GitIgnoreSpec

    glob = line if line.endswith("\\ ") else line.rstrip(" ")
    folders_only = glob.endswith("/")
    glob = glob.removesuffix("/")
    if glob.endswith("/**"):
        glob += "/*"
    try:
        compiled = GitIgnoreSpec.from_lines([glob]).patterns
    except (ValueError, re.error):
        return None  # as git does with a malformed pattern
    regex = getattr(compiled[0], "regex", None) if compiled else None
    if regex is None:
        return None
    # pathspec also matches whatever is below a match, which would let `!data` undo `*.csv` there.
    exact = re.compile(regex.pattern.replace("(?P<ps_d>/)", "(?!)"), re.DOTALL)
    return _Rule(base, exact, bool(compiled[0].include), folders_only, by_name="/" not in glob)
