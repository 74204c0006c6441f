"""Which files of a project, or of a `--data` path, are sent. Nothing is read but ignore files."""

import os
import stat
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from gpuferry.agent import tree
from gpuferry.agent.errors import FerryError, UsageError
from gpuferry.agent.quantities import format_size
from gpuferry.agent.tree import Entry, Tree
from gpuferry.plan import homes
from gpuferry.plan.hashes import version_of
from gpuferry.plan.ignores import Ignores
from gpuferry.plan.program import Program

MAX_PROJECT_BYTES = 2 * 10**9
MAX_PROJECT_ENTRIES = 200_000
RUNS_FOLDER = "ferry-runs"

_NEVER_SENT = {
    *(".git", ".gpuferry", ".ferry-partial", RUNS_FOLDER, ".venv", ".DS_Store"),
    *("__pycache__", ".cache", ".ipynb_checkpoints", ".nox", ".tox"),
    *(".hypothesis", ".mypy_cache", ".pytest_cache", ".ruff_cache"),
}
_MARKS_OF_ENVIRONMENTS_AND_CACHES = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}


class Listing(NamedTuple):
    entries: Tree  # with no hashes yet
    sources: dict[str, tuple[str, str]]  # where each file is on this machine, and its version
    warnings: list[str]


def list_project(project: Path, mounts: Collection[str], env_files: Collection[str]) -> Listing:
    listing = Listing({}, {}, [])
    secret_files = {os.path.realpath(path) for path in env_files}
    withheld = {*secret_files, str(homes.state_folder()), str(homes.cache_folder())}
    pending = [(str(project), "", Ignores.above(project))]
    while pending:
        folder, prefix, ignores = pending.pop()
        items = _items_in(folder)
        if prefix and not _MARKS_OF_ENVIRONMENTS_AND_CACHES.isdisjoint(items):
            del listing.entries[prefix[:-1]]
            continue
        ignores = ignores.within(folder, items)
        for name, item in items.items():
            path, is_folder = prefix + name, item.is_dir(follow_symlinks=False)
            if name in _NEVER_SENT or path in mounts or item.path in withheld:
                continue
            if name == ".env" and not is_folder:
                if os.path.realpath(item.path) not in secret_files:
                    listing.warnings.append(f"{path} is not sent; --env-file {path} passes it on")
            elif not ignores.match(item.path, is_folder=is_folder):
                _add(listing, path, item.path, follow=False)
                if is_folder and path in listing.entries:
                    pending.append((item.path, f"{path}/", ignores))
        if len(listing.entries) > MAX_PROJECT_ENTRIES:
            raise _too_large(
                project, listing.entries, f"over {MAX_PROJECT_ENTRIES:,} files", count=True
            )
    if (size := tree.total_size(listing.entries)) > MAX_PROJECT_BYTES:
        excess = f"{format_size(size)}, and the limit is {format_size(MAX_PROJECT_BYTES)}"
        raise _too_large(project, listing.entries, excess, count=False)
    _confine_links(project, listing, mounts)
    return listing


def require_program(listing: Listing, program: Program, mounts: Collection[str]) -> None:
    path = program.path
    if path and path not in listing.entries and not tree.is_under(path, mounts):
        raise UsageError(
            f"{path} would not be sent: it is ignored, or a link that leaves the project",
            f"add the line !{path} to .ferryignore, or --data {path}",
        )


def list_data(source: Path, top: str, env_files: Collection[str]) -> Listing:
    """All of `source`, as the entry `top`. It was asked for by name, so its links are followed."""
    if not source.exists():
        raise UsageError(f"--data: there is no {source}", "--link, if it is only on the host")
    listing = Listing({}, {}, [])
    secret_files = {os.path.realpath(path) for path in env_files}
    pending: list[tuple[str, str, frozenset[str]]] = [(str(source), top, frozenset())]
    while pending:
        local, path, ancestors = pending.pop()
        if secret_files and os.path.realpath(local) in secret_files:
            listing.warnings.append(f"{local} holds secrets, and is not sent as data")
        elif not os.path.exists(local):
            listing.warnings.append(f"the link {local} leads nowhere, and is not sent")
        elif not os.path.isdir(local):
            _add(listing, path, local, follow=True)
        elif (real := os.path.realpath(local)) in ancestors:
            listing.warnings.append(f"the link {local} leads in a circle, and is not sent")
        else:
            listing.entries[path] = Entry(tree.FOLDER)
            inside = ancestors | {real}
            pending += [(i.path, f"{path}/{name}", inside) for name, i in _items_in(local).items()]
    return listing


def _items_in(folder: str) -> dict[str, os.DirEntry[str]]:
    try:
        return {item.name: item for item in os.scandir(folder)}
    except OSError as error:
        raise FerryError(
            f"cannot list {folder}: {error.strerror}", "name it in .ferryignore"
        ) from None


def _add(listing: Listing, path: str, local: str, *, follow: bool) -> None:
    try:
        info = os.stat(local, follow_symlinks=follow)
    except FileNotFoundError:  # an editor's scratch file, already gone
        return
    if entry := Entry.from_stat(info, local):
        listing.entries[path] = entry
        if stat.S_ISREG(info.st_mode):
            listing.sources[path] = (local, version_of(info))


def _confine_links(project: Path, listing: Listing, mounts: Collection[str]) -> None:
    """Keep the links that will work in the job's copy, and say which will not."""
    for path, entry in list(listing.entries.items()):
        if entry.kind != tree.LINK:
            continue
        folder = (project / path).parent
        target = Path(os.path.normpath(folder / entry.content))
        if not target.is_relative_to(project):
            target = Path(os.path.realpath(target))
        inside = target.relative_to(project).as_posix() if target.is_relative_to(project) else None
        way_out = f"--data {path} sends what it leads to, --link {path}=HOSTPATH uses the host's"
        if inside is None:
            del listing.entries[path]
            listing.warnings.append(
                f"the link {path} leaves the project and is not sent; {way_out}"
            )
            continue
        listing.entries[path] = entry._replace(content=os.path.relpath(target, folder))
        real = os.path.relpath(os.path.realpath(target), project)
        if not (tree.is_under(inside, mounts) or real == "." or real in listing.entries):
            listing.warnings.append(
                f"the link {path} leads to {inside}, which is not sent; {way_out}"
            )


def _too_large(project: Path, entries: Tree, excess: str, *, count: bool) -> FerryError:
    weights: Counter[str] = Counter()
    for path, entry in entries.items():
        weights[path.partition("/")[0]] += 1 if count else entry.size
    largest = weights.most_common(5)
    lines = "".join(f"\n    {f'{n:,}' if count else format_size(n):>9}  {p}" for p, n in largest)
    return FerryError(
        f"the project {project} holds {excess}. The largest paths:{lines}",
        f"--data {largest[0][0]} to send it once, or name it in .ferryignore",
    )
