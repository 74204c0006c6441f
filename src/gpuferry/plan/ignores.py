"""Git's ignore rules, with or without a repository."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpuferry.plan import textfiles
from gpuferry.plan.memos import remembered

IGNORE_FILES = (".gitignore", ".ferryignore")  # the later one can bring back what git ignores
_NEVER = "(?!)"


class _Rule(NamedTuple):
    literal: str  # in every path that matches, so that most rules are never even compiled
    glob: str
    base: str  # the folder of its file, with a closing slash
    folders_only: bool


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
            if (rule := _parse(line, f"{folder.rstrip('/')}/"))
        ]
        return Ignores((*reversed(rules), *self._rules)) if rules else self

    def match(self, path: str, *, is_folder: bool) -> bool:
        for literal, glob, base, folders_only in self._rules:
            if literal in path and (is_folder or not folders_only):
                subject = path[len(base) :] if "/" in glob else path.rpartition("/")[2]
                if _compile(glob).search(subject):
                    return not glob.startswith("!")
        return False


def _parse(line: str, base: str) -> _Rule | None:
    glob = line if line.endswith("\\ ") else line.rstrip(" ")
    if not glob or glob.startswith("#"):
        return None
    folders_only, glob = glob.endswith("/"), glob.removesuffix("/")
    if glob.endswith("/**"):
        glob += "/*"
    literal = max(re.split(r"^!|\[.*|[*?/\\]", glob), key=len)
    return _Rule(literal, glob, base, folders_only)


@cache
def _compile(glob: str) -> re.Pattern[str]:
    return re.compile(_as_regex(glob), re.DOTALL)


@remembered("pathspec")
def _as_regex(glob: str) -> str:
    from pathspec import GitIgnoreSpec

    try:
        patterns = GitIgnoreSpec.from_lines([glob]).patterns
    except (ValueError, re.error):
        patterns = []  # as in git, a malformed pattern matches nothing
    regex = getattr(patterns[0], "regex", None) if patterns else None
    # pathspec also matches whatever is below a match, which would let `!data` undo `*.csv` there.
    return str(regex.pattern.replace("(?P<ps_d>/)", _NEVER)) if regex else _NEVER
