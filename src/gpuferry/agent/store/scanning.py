"""Lists what is in a job's sandbox, while the job may be changing it."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Collection, Iterable

from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.system import files
from gpuferry.core.system.processes import Process

# Ferry's own files in the task's folder, which lie beside a copy that has no `project_path`.
_TASK_FILES = {
    *("attempts", "ballast", "bin", "build", "checked-out", "probe", "site", "supervisor", "work"),
    *("borrowed.json", "built.json", "environment.json", "state.json", "usage.json", "writes.json"),
}


class Scan:
    """A listing of a sandbox, without mounts and Python's by-products. Files are not hashed."""

    def __init__(self, job: Job) -> None:
        self.entries: Tree = {}
        self.ctimes_ns: dict[str, int] = {}  # unlike the mtime, a job cannot set this back
        self._task = job.task
        self._mounts = set(job.plan.mounts)
        folders = job.task.folders_outward()
        self._walk(folders[0], "", ())
        for steps, (inner, folder) in enumerate(zip(folders, folders[1:]), 1):
            count, prefix = len(self.entries), f"{tree.PARENT}/" * steps
            self._walk(folder, prefix, self._names_to_skip(folder, inner))
            if len(self.entries) > count:
                self.entries.update(dict.fromkeys(tree.parents(prefix), Entry(tree.FOLDER)))

    def _names_to_skip(self, folder: Path, inner: Path) -> Collection[str]:
        if folder != self._task.path:
            return [inner.name]
        hidden = (path.name for pattern in (".*", "work.*") for path in folder.glob(pattern))
        return {*_TASK_FILES, *hidden}

    def _walk(self, top: Path, top_prefix: str, skipped: Collection[str]) -> None:
        pending = [(str(top), top_prefix)]
        while pending:
            folder, prefix = pending.pop()
            try:
                listing = files.again_if_stale(partial(_entries, folder))
            except PermissionError:
                self.entries[prefix[:-1]] = Entry(tree.UNREADABLE)
                continue
            for name, entry, ctime_ns in listing:
                path = prefix + name
                is_by_product = name == "__pycache__" or name.endswith(".egg-info")
                is_mount = entry.kind == tree.LINK and path in self._mounts
                if is_by_product or is_mount or (prefix == top_prefix and name in skipped):
                    continue
                self.entries[path], self.ctimes_ns[path] = self._relative(entry, folder), ctime_ns
                if entry.kind == tree.FOLDER:
                    pending.append((f"{folder}/{name}", f"{path}/"))

    def _relative(self, entry: Entry, folder: str) -> Entry:
        """Make a link into the sandbox relative, so that it means the same in a copy of it."""
        if entry.kind != tree.LINK or not os.path.isabs(goal := entry.content):
            return entry
        sandbox = [str(self._task.sandbox)]
        for real, mount in self._real_mounts.items():
            if tree.is_under(goal, [real]) and not tree.is_under(goal, sandbox):
                goal = mount + goal[len(real) :]  # the job has resolved a path through the mount
        if not tree.is_under(goal, sandbox):
            return entry
        return entry._replace(content=os.path.relpath(goal, folder))

    @cached_property
    def _real_mounts(self) -> dict[str, str]:
        places = map(self._task.locate, sorted(self._mounts))
        return {os.path.realpath(place): str(place) for place in places}


def scan(job: Job) -> Tree:
    return Scan(job).entries


def readable(content: Tree) -> Tree:
    return {path: entry for path, entry in content.items() if entry.kind != tree.UNREADABLE}


def open_for_writing(job: Job) -> set[str]:
    """Return the files that the job's processes on this host have open to write."""
    return written_by(job.task.last_attempt().processes())


def written_by(processes: Iterable[Process]) -> set[str]:
    """Return the files that the processes have open to write."""
    found = set()
    for process in processes:
        with suppress(OSError):
            for descriptor in list(os.scandir(f"/proc/{process.pid}/fd")):
                with suppress(OSError):
                    if os.lstat(descriptor).st_mode & 0o200:  # the mode shows how it was opened
                        found.add(os.readlink(descriptor))
    return found


def _entries(folder: str) -> list[tuple[str, Entry, int]]:
    """Return the name, entry and ctime of each item in a folder, or none if it has gone."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError), files.opened_folder(folder) as descriptor:
        for name in os.listdir(descriptor):
            try:
                info = os.lstat(name, dir_fd=descriptor)
                entry = Entry.from_stat(info, f"{folder}/{name}")
            except FileNotFoundError:
                continue
            if entry:
                found.append((name, entry, info.st_ctime_ns))
    return found
