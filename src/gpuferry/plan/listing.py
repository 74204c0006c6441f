"""Decides which files of a project are sent, and which stay behind."""

import os
import re
from array import array
from collections import Counter
from collections.abc import Collection, Container
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.quantities import format_size
from gpuferry.plan import homes, ignores, projects, repository, spelling, textfiles
from gpuferry.plan.hashes import version_of
from gpuferry.plan.ignores import IgnoreFiles
from gpuferry.plan.program import Program
from gpuferry.plan.repository import Repository

MAX_PROJECT_BYTES = 2 * 10**9
MAX_PROJECT_ENTRIES = 200_000
RUNS_FOLDER = "ferry-runs"

# Why a path stays behind:
IGNORED, CREDENTIAL, ENV_FILE = "ignored", "credential", "passed as variables"
ENVIRONMENT, OUTSIDE = "environment or cache", "outside the project"
LEAVES_PROJECT = "link out of the project"

_NEVER_SENT = {
    *(".git", ".gpuferry", ".ferry-partial", RUNS_FOLDER, ".DS_Store"),
    *("__pycache__", ".ipynb_checkpoints"),
    *(".hypothesis", ".mypy_cache", ".pytest_cache", ".ruff_cache"),
}
_ENVIRONMENTS = {".venv", ".nox", ".tox"}
_MARKS_OF_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


class Listing(NamedTuple):
    """The files to send, and the reason for each that stays behind."""

    entries: Tree  # with no hashes yet
    files: list[str]  # the paths of the regular files in `entries`
    versions: "array[int]"  # the version of each of `files`
    left_out: dict[str, str]  # why each path stays behind; a folder's path ends in a slash
    asked_for: set[str]  # the paths that `.ferryignore` names, sent even if they hold a key
    repositories: list[Repository]  # the project's own repository first, if it has one
    warnings: list[str]

    @classmethod
    def empty(cls) -> "Listing":
        return cls({}, [], array("q"), {}, set(), [], [])


class _Rules(NamedTuple):
    """The ignore rules that apply to the entries of one folder."""

    own: IgnoreFiles
    git: Repository | IgnoreFiles | None  # None in an ignored folder that `own` brings back
    is_ignored: bool = False  # the folder is listed only because `own` asks for something in it
    holds_wanted_credentials: bool = False

    def tracks(self, path: str) -> bool:
        return isinstance(self.git, Repository) and self.git.tracks(path)


def list_project(project: Path, mounts: Collection[str], env_files: Collection[str]) -> Listing:
    listing = Listing.empty()
    if projects.holds_home(project) and not projects.has_marker(project):
        listing.warnings.append(f"{project} is not a project, so the job starts in an empty folder")
        return listing
    _ProjectWalk(project, listing, mounts, env_files).run()
    _confine_links(project, listing, mounts)
    return listing


class _ProjectWalk:
    """Walks a project to fill a listing. `.ferryignore` overrides what git says."""

    def __init__(
        self, project: Path, listing: Listing, mounts: Container[str], env_files: Collection[str]
    ) -> None:
        self._project = project
        self._listing = listing
        self._mounts = mounts
        self._env_files = {os.path.realpath(path) for path in env_files}
        self._ferrys_folders = {str(homes.state_folder()), str(homes.cache_folder())}
        self._bytes = 0
        self._pending = [(str(project), "", self._rules_from_above())]

    def run(self) -> None:
        while self._pending:
            self._visit(*self._pending.pop())

    def _rules_from_above(self) -> _Rules:
        """Return the rules of the repository around the project, unless it ignores the project."""
        alone = rules = _Rules(IgnoreFiles(".ferryignore"), IgnoreFiles(".gitignore"))
        folder = projects.repository_top(self._project) or self._project
        for name in self._project.relative_to(folder).parts:
            rules = self._rules_in(str(folder), _items_in(str(folder)), rules)
            folder /= name
            deciders = filter(None, (rules.own, rules.git))
            if any(each.ignores(str(folder), is_folder=True) for each in deciders):
                self._listing.repositories.clear()
                return alone
        return rules

    def _rules_in(self, folder: str, names: Container[str], outer: _Rules) -> _Rules:
        git = outer.git
        if ".git" in names and not outer.is_ignored:
            try:
                if found := repository.read(Path(folder)):
                    self._listing.repositories.append(git := found)
            except FileNotFoundError:
                self._listing.warnings.append(
                    "git is not installed here, so only .gitignore files say what is ignored, "
                    "and the job cannot ask for the commit"
                )
        return outer._replace(
            own=outer.own.within(folder, names), git=git and git.within(folder, names)
        )

    def _visit(self, folder: str, prefix: str, outer: _Rules) -> None:
        items = _items_in(folder)
        is_marked = prefix and any(mark in items for mark in _MARKS_OF_ENVIRONMENTS)
        if is_marked and not outer.tracks(folder):
            del self._listing.entries[prefix[:-1]]
            self._listing.left_out[prefix] = ENVIRONMENT
            return
        rules = self._rules_in(folder, items, outer)
        for name, item in items.items():
            path = prefix + name
            if not (
                name in _NEVER_SENT or path in self._mounts or item.path in self._ferrys_folders
            ):
                self._decide(path, item, rules)

    def _decide(self, path: str, item: os.DirEntry[str], rules: _Rules) -> None:
        listing, is_folder = self._listing, item.is_dir(follow_symlinks=False)
        own = rules.own.rule_for(item.path, is_folder=is_folder)
        by_git = rules.git is not None and rules.git.ignores(item.path, is_folder=is_folder)
        by_git = by_git or (item.name == ".cache" and not rules.tracks(item.path))
        is_ignored = own.excludes if own else rules.is_ignored or by_git
        is_asked_for = own.asks_by_name if own else rules.holds_wanted_credentials
        is_credential = ignores.is_named_as_credential(item.path, item.name, is_folder=is_folder)
        shown = f"{path}/" if is_folder else path
        if is_asked_for:
            listing.asked_for.add(path)
        if item.path in self._env_files:
            listing.left_out[shown] = ENV_FILE
        elif item.name in _ENVIRONMENTS and not (is_asked_for or rules.tracks(item.path)):
            listing.left_out[shown] = ENVIRONMENT
        elif is_folder and (is_ignored or is_credential) and rules.own.asks_inside(item.path):
            self._add(path, item.path)
            self._pending.append((item.path, shown, rules._replace(git=None, is_ignored=True)))
        elif is_credential and not is_asked_for:
            listing.left_out[shown] = CREDENTIAL
        elif is_ignored:
            self._leave_ignored(path, item)
        else:
            self._add(path, item.path)
            if is_folder and path in listing.entries:
                is_wanted = is_credential or rules.holds_wanted_credentials
                inner = _Rules(rules.own, None if by_git else rules.git, False, is_wanted)
                self._pending.append((item.path, shown, inner))

    def _add(self, path: str, local: str) -> None:
        try:
            info = os.lstat(local)
        except FileNotFoundError:  # an editor's scratch file, already gone
            return
        if entry := Entry.from_stat(info, local):
            self._listing.entries[path] = entry
            self._bytes += entry.size
            if entry.kind == tree.FILE:
                self._listing.files.append(path)
                self._listing.versions.append(version_of(path, info))
        self._check_limits()

    def _check_limits(self) -> None:
        entries = self._listing.entries
        if len(entries) > MAX_PROJECT_ENTRIES:
            raise _too_large(self._project, entries, f"{MAX_PROJECT_ENTRIES:,} files", count=True)
        if self._bytes > MAX_PROJECT_BYTES:
            raise _too_large(self._project, entries, format_size(MAX_PROJECT_BYTES), count=False)

    def _leave_ignored(self, path: str, item: os.DirEntry[str]) -> None:
        """Leave out an ignored path. A folder is sent empty, since scripts write into it."""
        if not item.is_dir():
            self._listing.left_out[path] = IGNORED
        elif path.endswith(".egg-info") or any(
            os.path.exists(f"{item.path}/{mark}") for mark in _MARKS_OF_ENVIRONMENTS
        ):
            self._listing.left_out[f"{path}/"] = ENVIRONMENT  # sent empty, it would look broken
        else:
            self._listing.entries[path] = Entry(tree.FOLDER)
            self._listing.left_out[f"{path}/"] = IGNORED


def add_named_folders(project: Path, folder: str, program: Program, listing: Listing) -> None:
    """Add an empty folder for each unsent folder that the command or its script names.

    A script that saves to `../runs/m.pt` or to the ignored `out/models/m.pt` counts on that folder.
    Other folders are not made, since an empty `checkpoint-500` would be taken for a checkpoint.
    """
    scripts = [] if program.in_python else program.python_scripts(project, project / folder)
    text = " ".join([program.text(project), *map(textfiles.read_text, scripts)])
    _warn_of_spellings(text, project / folder, listing)
    ignored = [
        path[:-1] for path, why in listing.left_out.items() if why == IGNORED and path[-1] == "/"
    ]
    pending = [path for path in ignored if path.rpartition("/")[2] in text]
    words = set(re.findall(r"[\w.-]+", text)) - {".", ".."} if pending else set()
    for parent in pending:
        # Each word is tried, since an ignored folder may be too large to list.
        for path in (f"{parent}/{word}" for word in words):
            if os.path.isdir(local := f"{project}/{path}") and not os.path.islink(local):
                listing.entries[path] = Entry(tree.FOLDER)
                pending.append(path)
    for mention in set(re.findall(r"(?<![\w./])\.\./[\w./-]*", text)) if "../" in text else ():
        _add_folder_beside(project, Path(os.path.normpath(project / folder / mention)), listing)


def _warn_of_spellings(text: str, here: Path, listing: Listing) -> None:
    """Warn of paths whose case or accents match a file only on this machine.

    Sending the file under both spellings would make it show twice in its folder's listing.
    """
    if spelling.ignores_case(here) or not text.isascii():
        for written, stored in spelling.misspelt_in(text, here):
            listing.warnings.append(
                f"the script names {written!a}, but the host has only {stored!a}, since Linux "
                "tells such names apart; change the script or rename the file"
            )


def _add_folder_beside(project: Path, named: Path, listing: Listing) -> None:
    there = next(each for each in (named, *named.parents) if os.path.isdir(each))
    tree_name = tree_path(named, project)
    if tree_name.startswith(tree.PARENT) and tree_name in listing.files:
        if named.exists():
            shown = os.path.relpath(named, project)
            listing.warnings.append(f"as {shown} the job gets the project's {tree_name}, not yours")
    elif not (there.is_relative_to(project) or project.is_relative_to(there)):
        path = tree_path(there, project)
        listing.entries.update(dict.fromkeys([path, *tree.parents(path)], Entry(tree.FOLDER)))
        listing.left_out[f"{os.path.relpath(there, project)}/"] = OUTSIDE
    elif os.path.isfile(named) and not named.is_relative_to(project):
        listing.left_out[os.path.relpath(named, project)] = OUTSIDE


def tree_path(local: Path, project: Path) -> str:
    """Return the name that a path inside or outside the project has in a tree."""
    way = os.path.relpath(local, project).split("/")
    return "/".join(tree.PARENT if name == ".." else name for name in way)


def require_program(
    project: Path, listing: Listing, program: Program, mounts: Collection[str]
) -> None:
    path = program.path
    if not path or path in listing.entries or tree.is_under(path, mounts):
        return
    if projects.holds_home(project) and not projects.has_marker(project):
        raise UsageError(
            f"{project} is not a project, and ferry does not send your home folder",
            f"move {path} and the files that it needs to a folder of their own, and run it there",
        )
    raise UsageError(
        f"{path} would not be sent: it is ignored, or a link that leaves the project",
        f"add the line !{path} to .ferryignore, or --data {path}",
    )


def _items_in(folder: str) -> dict[str, os.DirEntry[str]]:
    try:
        return {item.name: item for item in os.scandir(folder)}
    except OSError as error:
        raise FerryError(
            f"cannot list {folder}: {error.strerror}", "name it in .ferryignore"
        ) from None


def _confine_links(project: Path, listing: Listing, mounts: Collection[str]) -> None:
    """Keep the links that will work in the job's copy, and say which will not."""
    for path, entry in [row for row in listing.entries.items() if row[1].kind == tree.LINK]:
        folder = (project / path).parent
        target = Path(os.path.normpath(folder / entry.content))
        if not target.is_relative_to(project):
            target = Path(os.path.realpath(target))
        inside = target.relative_to(project).as_posix() if target.is_relative_to(project) else None
        way_out = f"--data {path} sends what it leads to, --link {path}=HOSTPATH uses the host's"
        if inside is None:
            del listing.entries[path]
            listing.left_out[path] = LEAVES_PROJECT
            listing.warnings.append(
                f"the link {path} leaves the project and is not sent; {way_out}"
            )
            continue
        listing.entries[path] = entry._replace(content=os.path.relpath(target, folder))
        real = os.path.relpath(os.path.realpath(target), project)
        is_sent = real in listing.entries and f"{real}/" not in listing.left_out
        if not (tree.is_under(inside, mounts) or real == "." or is_sent):
            listing.warnings.append(
                f"the link {path} leads to {inside}, which is not sent; {way_out}"
            )


def _too_large(project: Path, entries: Tree, limit: str, *, count: bool) -> FerryError:
    weights: Counter[str] = Counter()
    for path, entry in entries.items():
        weights[path.partition("/")[0]] += 1 if count else entry.size
    largest = weights.most_common(5)
    lines = "".join(f"\n    {f'{n:,}' if count else format_size(n):>9}  {p}" for p, n in largest)
    return FerryError(
        f"the project {project} holds over {limit}. The largest paths so far:{lines}",
        f"--data {largest[0][0]} to send it once, or name it in .ferryignore",
    )
