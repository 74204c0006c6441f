"""Gives a new worker the files that earlier workers wrote, as `--from` does for a job."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from gpuferry import backends
from gpuferry.core.model import tree
from gpuferry.core.model.tree import Tree, has_same_content
from gpuferry.core.rpc.supply import Source
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.sessions.functions.snapshots import Snapshot, from_bytes
from gpuferry.jobs.submit import internal_jobs
from gpuferry.link import transfer
from gpuferry.runtime.services.syncing import CODE


@dataclass(eq=False)
class Retired:
    job: KnownJob
    code: Tree  # the project as its last call saw it
    made_by_setup: Tree
    is_disposable: bool = False  # it has no outputs, and is kept only for the next worker

    def files_to_pass_on(self, present: Tree, code: Tree) -> Tree:
        """Return what the worker's calls wrote, except at paths since edited in `code`."""
        edited = {
            path for path in present if not has_same_content(self.code.get(path), code.get(path))
        }
        blocked = [path for path in edited if path in code and code[path].kind != tree.FOLDER]
        kept = {
            path
            for path, entry in tree.without(present, blocked).items()
            if path not in edited
            and not has_same_content(entry, code.get(path))
            and not self._is_from_setup(path, entry)
        }
        kept |= {parent for path in kept for parent in tree.parents(path)}
        return {path: entry for path, entry in present.items() if path in kept}

    def discard(self) -> None:
        with suppress(FerryError), backends.connect(self.job.target) as backend:
            internal_jobs.discard(backend, self.job.id)

    def _is_from_setup(self, path: str, entry: tree.Entry) -> bool:
        """Say whether `--setup` made the file. The next worker's setup may fail on finding it."""
        made = self.made_by_setup.get(path)
        return bool(made and made.is_like(entry._replace(content=made.content)))


class Inheritance(NamedTuple):
    workers: Sequence[Retired]
    files: Tree
    digest: str | None  # of that tree
    sources: dict[str, Source]


class RetiredWorkers:
    """The workers of one pool that have ended, and whose files no later one has taken over."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._workers: list[Retired] = []
        self._lock = threading.Lock()

    def replace(self, predecessors: Sequence[Retired], worker: Retired) -> list[Retired]:
        """Replace `predecessors` with their heir, `worker`. Return those to be discarded."""
        with self._lock:
            unneeded = [w for w in self._workers if w in predecessors and w.is_disposable]
            self._workers = [*(w for w in self._workers if w not in predecessors), worker]
        return unneeded

    def remove(self, worker: Retired) -> None:
        with self._lock:
            self._workers = [other for other in self._workers if other is not worker]

    @contextmanager
    def inheritance_for(self, snapshot: Snapshot) -> Iterator[Inheritance]:
        """Yield the retired workers' files, which can be read from their hosts during the block."""
        workers = self._workers
        inherited: Tree = {}
        sources: dict[str, Source] = {}
        with ExitStack() as links:
            for worker in workers:
                job = worker.job
                try:
                    agent = links.enter_context(backends.connect(job.target)).agent
                    frozen = agent.freeze_outputs(job.id)
                except FerryError as error:
                    self._reporter.warn(
                        f"the new worker lacks the files that job {job.id} wrote: {error.message}"
                    )
                    continue
                for path in frozen["cut_short"]:
                    self._reporter.warn(
                        f"job {job.id} was killed with {path} open, so it may be incomplete"
                    )
                present = tree.from_json(frozen["entries"])
                written = worker.files_to_pass_on(present, snapshot.trees[CODE])
                newer = {
                    path: entry
                    for path, entry in written.items()
                    if path not in inherited or entry.mtime_ns >= inherited[path].mtime_ns
                }
                inherited = tree.overlay(inherited, newer)
                digests = [entry.content for entry in newer.values() if entry.kind == tree.FILE]
                sources.update({digest: transfer.from_hosts([agent], digest) for digest in digests})
            digest = files.digest_of(encoded := tree.encode(inherited))
            sources[digest] = from_bytes(encoded)
            yield Inheritance(workers, inherited, digest if inherited else None, sources)
