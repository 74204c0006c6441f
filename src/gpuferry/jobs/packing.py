"""Turning local files into trees, and knowing where each blob's bytes can be had."""

import os
from collections.abc import Iterable
from pathlib import Path

from gpuferry.agent import files, tree
from gpuferry.agent.errors import ContentChanged
from gpuferry.agent.workspace import DATA_NAME
from gpuferry.jobs.reporter import Reporter
from gpuferry.link import transfer
from gpuferry.link.link import Link
from gpuferry.link.transfer import Blob, Source
from gpuferry.plan import listing
from gpuferry.plan.hashes import Hashes, version_of
from gpuferry.plan.listing import Listing
from gpuferry.plan.program import SHELL
from gpuferry.plan.spec import Spec

_UNASKED_BYTES = 2 * 1024 * 1024  # what is cheaper to send than to ask about


class Packer:
    def __init__(self, reporter: Reporter) -> None:
        self.summary: dict[str, tuple[int, int]] = {}  # files and bytes, by what was packed
        self._reporter = reporter
        self._files: dict[str, tuple[str, int]] = {}
        self._contents: dict[str, bytes] = {}
        self._hashes: list[Hashes] = []
        self._hosts: list[Link] = []

    def add_code(self, spec: Spec) -> str:
        options = spec.options
        mounts = {*options.data, *options.link, *options.cache}
        listed = listing.list_project(spec.project, mounts, options.env_file)
        listing.require_program(listed, spec.program, mounts)
        entries = self._hash(listed, spec.project)
        if spec.program.kind == SHELL and (path := spec.program.path) in listed.sources:
            entries[path] = self._as_unix_text(spec.project / path, entries[path])
        return self._add_tree("code", entries)

    def add_data(self, spec: Spec, path: str) -> str:
        source = spec.project / path
        entries = self._hash(listing.list_data(source, DATA_NAME, spec.options.env_file), source)
        # Content alone decides whether a host has it already.
        plain = {name: e._replace(mode=e.mode & 0o100, mtime_ns=0) for name, e in entries.items()}
        return self._add_tree(path, plain)

    def add_file(self, path: Path) -> str:
        info, hashes = os.stat(path), Hashes(path)
        digest = hashes.of(str(path), version_of(info), lambda _: None)
        hashes.save()
        self._files[digest] = (str(path), info.st_size)
        return digest

    def add_files(self, paths: Iterable[Path]) -> str:
        """A data tree with these side by side."""
        entries = {DATA_NAME: tree.Entry(tree.FOLDER)}
        for path in paths:
            entry = tree.Entry(tree.FILE, 0, path.stat().st_size, 0, self.add_file(path))
            entries[f"{DATA_NAME}/{path.name}"] = entry
        return self._add_tree("wheels", entries)

    def add_host(self, link: Link) -> None:
        """Blobs that are not here are to be had from an earlier job's host."""
        self._hosts.append(link)

    def likely_missing(self) -> list[Blob]:
        """What has changed since the last job, if that is little."""
        sizes = {digest: len(content) for digest, content in self._contents.items()}
        sizes.update((d, self._files[d][1]) for hashes in self._hashes for d in hashes.new)
        budget, blobs = _UNASKED_BYTES, []
        for digest, size in sizes.items():
            if size <= budget:
                budget -= size
                blobs.append(Blob(digest, self.source(digest)))
        return blobs

    def source(self, digest: str) -> Source:
        if digest in self._contents:
            return lambda offset: [self._contents[digest][offset:]]
        if digest in self._files:
            return transfer.from_file(*self._files[digest], digest)
        if not self._hosts:
            raise ContentChanged(digest)  # the host wants something that was never announced
        return transfer.from_hosts(self._hosts, digest)

    def distrust(self, digest: str) -> str:
        """Forget all hashes, after a file turned out not to match its own. Returns that file."""
        for hashes in self._hashes:
            hashes.forget()
        return self._files.get(digest, ("a file", 0))[0]

    def _hash(self, listed: Listing, top: Path) -> tree.Tree:
        for warning in listed.warnings:
            self._reporter.warn(warning)
        hashes, entries = Hashes(top), listed.entries
        unread = sum(
            entries[path].size
            for path, (_, version) in listed.sources.items()
            if not hashes.knows(version)
        )
        with self._reporter.progress("reading", unread) as advance:
            for path, (local, version) in listed.sources.items():
                digest = hashes.of(local, version, advance)
                entries[path] = tree.Entry(*entries[path][:-1], digest)
                self._files[digest] = (local, entries[path].size)
        hashes.save()
        self._hashes.append(hashes)
        return entries

    def _as_unix_text(self, script: Path, entry: tree.Entry) -> tree.Entry:
        """A shell chokes on what Windows editors add."""
        from gpuferry.plan import textfiles

        content = script.read_bytes()
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            content = textfiles.decode(content).encode()
        content = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        if b"\n" not in content:
            content = content.replace(b"\r", b"\n")
        return entry._replace(size=len(content), content=self._add_content(content))

    def _add_tree(self, label: str, entries: tree.Tree) -> str:
        count = sum(entry.kind == tree.FILE for entry in entries.values())
        self.summary[label] = (count, tree.total_size(entries))
        return self._add_content(tree.encode(entries))

    def _add_content(self, content: bytes) -> str:
        digest = files.digest_of(content)
        self._contents[digest] = content
        return digest
