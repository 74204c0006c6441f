"""Turns local files into trees, and tells the user which of them the job will not have."""

import os
import shlex
import threading
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpuferry.core.model import tree
from gpuferry.core.model.plan import DATA_NAME
from gpuferry.core.rpc.supply import Source, WantedFile
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import ContentChanged
from gpuferry.core.system.quantities import first_few
from gpuferry.jobs.reporter import Reporter
from gpuferry.link import transfer
from gpuferry.link.client import AgentClient
from gpuferry.plan import containers, hashes, homes, ignores, listing
from gpuferry.plan.git_cache import GitCache
from gpuferry.plan.hashes import Hashes, version_of
from gpuferry.plan.listing import CREDENTIAL, IGNORED, OUTSIDE, Listing
from gpuferry.plan.program import SHELL
from gpuferry.plan.repository import Repository
from gpuferry.plan.spec import Spec

if TYPE_CHECKING:
    from gpuferry.plan.data_sets import DataSet

_UNASKED_BYTES = 2 * 1024 * 1024  # up to this, sending is cheaper than asking the host first
_MOST_UNASKED = 2000
_MOST_NAMED = 12
_WAYS_TO_SEND = {
    IGNORED: "a line !PATH in .ferryignore sends one, and --data PATH a data set",
    OUTSIDE: f"the job can write there; to read a file, copy it to {tree.PARENT}/, which means ..",
}
FETCHING = threading.Lock()  # several hosts are planned for at once, and share what is downloaded


class Packer:
    """Hashes one submission's files, and is the `Supplier` of their content."""

    def __init__(self, reporter: Reporter) -> None:
        self.summary: dict[str, tuple[int, int]] = {}  # files and bytes, by what was packed
        self.project_files: dict[str, int] = {}  # the size of each file that is sent
        self.code_paths: Collection[str] = ()
        self.left_out: dict[str, str] = {}  # why each path of the project stays behind
        self.repository: Repository | None = None  # the one that the project is in
        self.reporter = reporter
        self._files: dict[str, tuple[str, int]] = {}
        self._contents: dict[str, bytes] = {}
        self._trees: dict[str, tuple[tree.Tree, int]] = {}  # with their sizes when encoded
        self._project = Path()
        self.code: tree.Tree = {}
        self._new: set[str] = set()  # the hashes of files that no host is likely to have
        self._hashed_folders: list[Path] = []
        self._data_sets: dict[str, DataSet] = {}  # by the hash of each one's tree
        self._hosts: list[AgentClient] = []

    def add_code(self, spec: Spec) -> str:
        options = spec.options
        mounts = _mounts_of(spec)
        listed = listing.list_project(spec.project, mounts, options.env_file)
        listing.require_program(spec.project, listed, spec.program, mounts)
        listing.add_named_folders(spec.project, spec.folder, spec.program, listed)
        entries = self._hash(listed, spec.project)
        self._leave_out(listed.left_out, spec)
        _warn_of_left_out(listed.left_out, spec, self.reporter)
        if spec.program.kind == SHELL and (path := spec.program.path) in listed.files:
            entries[path] = self._as_unix_text(spec.project / path, entries[path])
        self._count("code", entries)
        self.code_paths = listed.files
        if options.dry_run:
            self.project_files = {p: e.size for p, e in entries.items() if e.kind != tree.FOLDER}
        for repository in listed.repositories:
            entries.update(self._git_folder(spec.project, repository, entries, mounts))
            if spec.project.is_relative_to(repository.top):
                self.repository = repository
        self._project, self.code = spec.project, entries
        return self.add_tree(entries)

    def look_at_code(self, spec: Spec) -> tree.Tree:
        """Return the files that a launch would send now, without `.git`. Print no warnings."""
        listed = listing.list_project(spec.project, _mounts_of(spec), spec.options.env_file)
        entries = self._hash(listed._replace(warnings=[]), spec.project)
        if spec.program.kind == SHELL and (path := spec.program.path) in listed.files:
            entries[path] = self._as_unix_text(spec.project / path, entries[path])
        self._project, self.code = spec.project, entries
        return entries

    def add_data(self, spec: Spec, path: str) -> str:
        from gpuferry.plan.data_sets import DataSet  # late, since most launches have none

        data = DataSet(
            spec.project,
            path,
            spec.options.env_file,
            lambda size: self.reporter.progress("reading", size),
        )
        for warning in data.warnings:
            self.reporter.warn(warning)
        self._leave_out(dict.fromkeys(data.credentials, CREDENTIAL), spec)
        self.summary[path] = (data.summary.files, data.summary.size)
        self._data_sets[data.summary.digest] = data
        return data.summary.digest

    def add_tree(self, entries: tree.Tree) -> str:
        digest, size = files.digest_and_size(tree.encode_in_parts(tree.in_parts(entries)))
        self._trees[digest] = entries, size
        return digest

    def read_tree(self, digest: str) -> tree.Tree:
        """Return a tree that was added here, or that an earlier job's host has."""
        return tree.decode(b"".join(self.source(digest)(0)))

    def add_file(self, path: Path) -> str:
        info = os.stat(path)
        cache = Hashes(path, [version_of(path.name, info)])
        if cache.unknown:
            cache.read(0, str(path), info.st_size, lambda _: None)
            cache.save()
        digest = cache[0]
        self._files[digest] = (str(path), info.st_size)
        return digest

    def add_files(self, paths: Iterable[Path], label: str = "wheels") -> str:
        """Add a data tree that has these files side by side."""
        entries = {DATA_NAME: tree.Entry(tree.FOLDER)}
        for path in paths:
            entry = tree.Entry(tree.FILE, 0, path.stat().st_size, 0, self.add_file(path))
            entries[f"{DATA_NAME}/{path.name}"] = entry
        self._count(label, entries)
        return self.add_tree(entries)

    def add_host(self, agent: AgentClient) -> None:
        """Add an earlier job's host as a source of the blobs that are not here."""
        self._hosts.append(agent)

    def likely_missing(self) -> list[str]:
        """Return the small blobs that have changed since the last job, to send unasked."""
        sizes = {digest: len(content) for digest, content in self._contents.items()}
        sizes.update((digest, size) for digest, (_, size) in self._trees.items())
        sizes.update((d, s.summary.tree_bytes) for d, s in self._data_sets.items() if s.is_new)
        sizes.update((digest, self._files[digest][1]) for digest in self._new)
        budget, digests = _UNASKED_BYTES, []
        for digest, size in sizes.items():
            if size <= budget:
                budget -= size
                digests.append(digest)
        return digests

    def source(self, digest: str) -> Source:
        if digest in self._contents:
            return transfer.from_chunks(lambda: [self._contents[digest]])
        if digest in self._trees:
            entries, _ = self._trees[digest]
            return transfer.from_chunks(lambda: tree.encode_in_parts(tree.in_parts(entries)))
        if digest in self._data_sets:
            return transfer.from_chunks(self._data_sets[digest].encoded_tree)
        if found := self._find(digest):
            return transfer.from_file(*found, digest)
        if not self._hosts:
            raise ContentChanged(digest)  # the host wants something that was never announced
        return transfer.from_hosts(self._hosts, digest)

    def path_of(self, digest: str) -> str | None:
        found = self._find(digest)
        return found[0] if found else None

    def read_files(self, tree_digest: str, wanted: Sequence[WantedFile]) -> Iterator[bytes]:
        if data := self._data_sets.get(tree_digest):
            yield from data.read_files(wanted)
        else:  # the data set is an earlier job's, whose host is the first in `_hosts`
            with self._hosts[0].open_data_files(tree_digest, wanted) as channel:
                yield from channel.chunks()

    def distrust(self, digest: str) -> str:
        """Forget all cached hashes, because a file did not match `digest`. Return its path."""
        for folder in self._hashed_folders:
            hashes.forget(folder)
        for data in self._data_sets.values():
            data.forget()
        return self.path_of(digest) or "a file"

    def _find(self, digest: str) -> tuple[str, int] | None:
        """Return the place and size of a file on this machine that has this hash."""
        if digest in self._files:
            return self._files[digest]
        if path := self._code_path_of(digest):
            return f"{self._project}/{path}", self.code[path].size
        in_data = (
            data.find(digest, only_large=only_large)
            for only_large in (True, False)
            for data in self._data_sets.values()
        )
        return next(filter(None, in_data), None)

    def _code_path_of(self, digest: str) -> str | None:
        paths = self._code_files_by_hash
        place = bisect_left(paths, digest, key=self._hash_at)
        is_found = place < len(paths) and self._hash_at(paths[place]) == digest
        return paths[place] if is_found else None

    @cached_property
    def _code_files_by_hash(self) -> list[str]:
        """Return the files' paths sorted by hash. A dictionary would take far more memory."""
        paths = (path for path, entry in self.code.items() if entry.kind == tree.FILE)
        return sorted(paths, key=self._hash_at)

    def _hash_at(self, path: str) -> str:
        return self.code[path].content

    def _leave_out(self, paths: dict[str, str], spec: Spec) -> None:
        self.left_out.update(paths)
        _warn_of_credentials(paths, spec, self.reporter)

    def _git_folder(
        self, project: Path, repository: Repository, code: tree.Tree, mounts: Collection[str]
    ) -> tree.Tree:
        cache = GitCache(project, repository)
        entries = cache.entries(code, mounts)
        for entry in entries.values():
            if entry.kind == tree.FILE:
                self._files[entry.content] = (f"{cache.folder}/{entry.content}", entry.size)
        self._new |= cache.new
        return entries

    def _hash(self, listed: Listing, top: Path) -> tree.Tree:
        """Return the listing's entries with their hashes. Private keys move to its `left_out`."""
        for warning in listed.warnings:
            self.reporter.warn(warning)
        cache, entries = Hashes(top, listed.versions), listed.entries
        size = sum(entries[listed.files[place]].size for place in cache.unknown)
        with self.reporter.progress("reading", size) as advance:
            for place in cache.unknown:
                path = listed.files[place]
                local, size = f"{top}/{path}", entries[path].size
                is_key = cache.read(place, local, size, advance)
                if is_key and not (ignores.may_quote_a_key(path) or path in listed.asked_for):
                    del entries[path]
                    listed.left_out[path] = CREDENTIAL
                elif len(self._new) < _MOST_UNASKED:
                    self._new.add(cache[place])
                    self._files[cache[place]] = (local, size)
        cache.save()
        self._hashed_folders.append(top)
        for place, path in enumerate(listed.files):
            if path in entries:
                entries[path] = tree.Entry(*entries[path][:-1], cache[place])
        return entries

    def _as_unix_text(self, script: Path, entry: tree.Entry) -> tree.Entry:
        """Strip the byte order mark and line ends that Windows editors add, for the shell."""
        from gpuferry.plan import textfiles

        content = script.read_bytes()
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            content = textfiles.decode(content).encode()
        content = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        if b"\n" not in content:
            content = content.replace(b"\r", b"\n")
        return entry._replace(size=len(content), content=self._add_content(content))

    def _count(self, label: str, entries: tree.Tree) -> None:
        count = sum(entry.kind == tree.FILE for entry in entries.values())
        self.summary[label] = (count, tree.total_size(entries))

    def _add_content(self, content: bytes) -> str:
        digest = files.digest_of(content)
        self._contents[digest] = content
        return digest


def _mounts_of(spec: Spec) -> set[str]:
    options = spec.options
    return {*options.data, *options.link, *options.cache, *containers.paths_in_project(spec)}


def _warn_of_credentials(left_out: Mapping[str, str], spec: Spec, reporter: Reporter) -> None:
    """Name the credentials at every launch, and say how the job can have them."""
    paths = sorted(path for path, why in left_out.items() if why == CREDENTIAL)
    env_files = [path for path in paths if ignores.is_env_file(path.rpartition("/")[2])]
    if env_files:
        typed = shlex.quote(
            os.path.relpath(spec.project / env_files[0], spec.project / spec.folder)
        )
        reporter.warn(
            f"credentials are not sent: {_listed(env_files)}; "
            f"--env-file {typed} passes its variables on"
        )
    if others := [path for path in paths if path not in env_files]:
        reporter.warn(
            f"credentials are not sent: {_listed(others)}; "
            f"the line !{others[0]} in .ferryignore would send that one"
        )


def _warn_of_left_out(left_out: Mapping[str, str], spec: Spec, reporter: Reporter) -> None:
    """Warn of each kind of path that is not sent, if any of them is new since the last launch."""
    paths = sorted(path for path, why in left_out.items() if why in _WAYS_TO_SEND)
    named = named_last_time("left-out", paths, spec)
    # The new ones first, and among them those nearest to the top, in case the line is cut.
    paths.sort(key=lambda path: (path in named, path[:-1].count("/")))
    for why, way in _WAYS_TO_SEND.items():
        if not named.issuperset(of_kind := [path for path in paths if left_out[path] == why]):
            reporter.warn(f"{why}, so not sent: {_listed(of_kind)}; {way}")


def named_last_time(topic: str, paths: Sequence[str], spec: Spec) -> set[str]:
    """Return the paths that the project's last launch warned of, and record this one's."""
    key = files.digest_of(os.fsencode(spec.project))[:24]
    memo = homes.cache_folder() / topic / f"{key}.json"
    named = set(records.read_cache(memo).get("paths", ()))
    if named != set(paths) and not spec.options.dry_run:
        with suppress(OSError):
            files.private_folder(memo.parent)
            records.write(memo, {"paths": paths})
    return named


def _listed(paths: Sequence[str]) -> str:
    return first_few(paths, _MOST_NAMED) + (" (see --dry-run)" if paths[_MOST_NAMED:] else "")
