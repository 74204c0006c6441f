"""Caches the files of a job's `.git` on disk, so that a launch makes only those that changed."""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.system import files, records, tempfiles
from gpuferry.plan import homes, listing
from gpuferry.plan.repository import Repository
from gpuferry.version import __version__

_KEPT_S = 24 * 3600  # a launch that is still under way may need the files of an earlier state


class GitCache:
    """The cached `.git` files of one repository, for one project."""

    def __init__(self, project: Path, repository: Repository) -> None:
        key = files.digest_of(os.fsencode(f"{project}\0{repository.top}"))[:24]
        self.folder = homes.cache_folder() / "git" / key  # files are named by their hashes
        self.new: set[str] = set()  # the hashes of the files that were made just now
        self._project = project
        self._repository = repository

    def entries(self, code: Tree, mounts: Collection[str]) -> Tree:
        """Return the entries that add the repository's `.git` to the project's `code`."""
        repository = self._repository
        sent = self._from_repository_top(code)
        excluded = self._excluded(sent, mounts)
        edited = {p for p, change in repository.changes.items() if not change.is_staged_only}
        unedited = sorted(sent.keys() - edited - repository.untracked)
        versions = [sent[path][1:4] for path in unedited]

        def commit_files() -> dict[str, bytes]:
            from gpuferry.plan import git_stub

            return git_stub.commit_files(repository)

        def index_files() -> dict[str, bytes]:
            from gpuferry.plan import git_stub

            return git_stub.index_files(repository, sent, excluded)

        commit_key = (repository.commit, repository.branch, repository.tags)
        index_key = (repository.commit, repository.changes, unedited, versions, excluded)
        content = {
            **self._remembered("commit", commit_key, commit_files),
            **self._remembered("index", index_key, index_files),
        }
        # Git distrusts the index for every file that is not older than it.
        written_ns = max((mtime_ns for *_, mtime_ns in versions), default=0) + 2 * 10**9
        top = listing.tree_path(repository.top / ".git", self._project)
        found = {f"{top}/{name}": Entry(tree.FOLDER) for name in ("objects", "refs")}
        for name, (digest, size) in content.items():
            found[f"{top}/{name}"] = Entry(tree.FILE, 0o644, size, written_ns, digest)
        folders = {parent for path in found for parent in tree.parents(path)} - code.keys()
        return {**dict.fromkeys(folders, Entry(tree.FOLDER)), **found}

    def _from_repository_top(self, code: Tree) -> Tree:
        project, top = self._project, self._repository.top
        if top == project:
            return code
        if project.is_relative_to(top):
            prefix = f"{project.relative_to(top)}/"
            return {prefix + path: entry for path, entry in code.items()}
        prefix = f"{top.relative_to(project)}/"
        return {p.removeprefix(prefix): entry for p, entry in code.items() if p.startswith(prefix)}

    def _excluded(self, sent: Tree, mounts: Collection[str]) -> list[str]:
        """Return the job's paths that git ignores here, perhaps by a rule that is not sent."""
        repository = self._repository
        ignored = (path[len(str(repository.top)) + 1 :] for path in repository.ignored)
        links = self._from_repository_top(dict.fromkeys(mounts, Entry(tree.LINK)))
        return sorted(
            [path for path in ignored if path in sent]
            + [
                link
                for link in links
                if not any(tree.is_under(p, [link]) for p in repository.untracked)
            ]
        )

    def _remembered(
        self, name: str, key: object, make: Callable[[], dict[str, bytes]]
    ) -> dict[str, tuple[str, int]]:
        """Return the hash and size of each file that `make` gives, which depends on `key` alone."""
        path = self.folder / f"{name}.json"
        fingerprint = files.digest_of(ascii((__version__, key)).encode())
        memo = records.read_cache(path)
        if memo.get("key") != fingerprint or not all(map(self._has, memo["files"].values())):
            made = {file: (self._add(content), len(content)) for file, content in make().items()}
            records.write(path, memo := {"key": fingerprint, "files": made})
            self._prune()
        found: dict[str, tuple[str, int]] = memo["files"]
        return found

    def _has(self, file: tuple[str, int]) -> bool:
        try:
            return (self.folder / file[0]).stat().st_size == file[1]
        except FileNotFoundError:
            return False

    def _add(self, content: bytes) -> str:
        digest = files.digest_of(content)
        path = files.private_folder(self.folder) / digest
        if not self._has((digest, len(content))):
            self.new.add(digest)
        with tempfiles.replacing(path) as temporary:
            temporary.write_bytes(content)
        return digest

    def _prune(self) -> None:
        memos = [records.read_cache(path) for path in self.folder.glob("*.json")]
        in_use = {digest for memo in memos for digest, _ in memo.get("files", {}).values()}
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                is_old = time.time() - path.stat().st_mtime > _KEPT_S
                if is_old and path.suffix != ".json" and path.name not in in_use:
                    path.unlink()
