"""Copies the chief's outputs into another task's working copy, so that both find one checkpoint.

The copies are not that task's outputs. Its own files that are in the way are moved aside, and
still fetched.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple

from gpuferry.agent.store import outputs, scanning
from gpuferry.agent.store.attempts import Task
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model import tree
from gpuferry.core.model.tree import Entry, Tree
from gpuferry.core.rpc.file_stream import FileReceiver, send_file, write_chunks
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, tempfiles

_SET_ASIDE = "before-attempt-"
_NUMBER = re.compile(r"[0-9]+")


class Listing(NamedTuple):
    """The files of the chief's working copy that the other tasks get."""

    outputs: Tree  # except the event files that only TensorBoard reads
    inherited: Tree  # from a step that had not ended when the nodes were given their files

    @property
    def is_empty(self) -> bool:
        return not (self.outputs or self.inherited)


def listing(job: Job) -> Listing:
    store, inputs = BlobStore(job.root), job.plan.cargo
    found = scanning.readable(outputs.find(job, store))
    late = dict(store.entries(inputs.inherited)) if inputs.awaited_job and inputs.inherited else {}
    present = scanning.readable(scanning.scan(job)) if late else {}
    return Listing(
        {path: entry for path, entry in found.items() if ".tfevents." not in path},
        {path: present[path] for path in late if path in present and path not in found},
    )


def send(job: Job, channel: Channel) -> None:
    """Send the files that the task's node asks for, each with its mtime in the trailer."""
    for path in FileReceiver(channel).next_message()["paths"]:
        # A chief that still runs deletes old checkpoints.
        with suppress(FileNotFoundError), open(job.task.locate(path), "rb", buffering=0) as file:
            mtime_ns = os.fstat(file.fileno()).st_mtime_ns
            send_file(channel, iter(partial(file.read, files.CHUNK_BYTES), b""), path=path)
            channel.send({"mtime_ns": mtime_ns})
    channel.end()
    channel.result()


def receive(
    task: Job,
    channel: Channel,
    listing: Listing,
    attempt: int | None,
    on_arrival: Callable[[Path], None] | None,
) -> None:
    """Receive the chief's files. With no `attempt`, the task may be running, and keeps its own."""
    locate, make_place, borrowed = task.task.locate, task.task.make_place, task.task.borrowed()
    own = {
        path
        for path, entry in outputs.find(task, BlobStore(task.root)).items()
        if entry.kind != tree.FOLDER and not path.startswith(_SET_ASIDE)
    }
    chiefs = listing.outputs
    if attempt:
        for path in displaced(own, set(chiefs), _ranks_of(task)):
            os.replace(locate(path), make_place(f"{_SET_ASIDE}{attempt}/{path}"))
    else:
        chiefs = {path: entry for path, entry in chiefs.items() if path not in own}
    chiefs = {**{p: entry for p, entry in listing.inherited.items() if p not in own}, **chiefs}
    wanted = [path for path, entry in chiefs.items() if not _is_there(locate(path), entry)]
    # The oldest first, since the file that names the latest checkpoint is written last.
    wanted.sort(key=lambda path: chiefs[path].mtime_ns)
    channel.send({"paths": [path for path in wanted if chiefs[path].kind == tree.FILE]})
    try:
        for path in wanted:
            _make_unless_file(task.task, path, chiefs[path], borrowed)
        receiver = FileReceiver(channel)
        for header in receiver:
            target = make_place(path := header["path"])
            if on_arrival and path in listing.outputs:
                on_arrival(target)
            borrowed[path] = _receive_file(target, chiefs[path].mode, receiver)
        for path in sorted(borrowed.keys() - chiefs.keys() - own, reverse=True):
            with suppress(OSError):  # a folder with files of the task's own
                (os.rmdir if borrowed.pop(path).kind == tree.FOLDER else os.unlink)(locate(path))
    finally:
        task.task.record_borrowed(borrowed)


def displaced(own: set[str], chiefs: set[str], ranks: range) -> set[str]:
    """Return the task's files in a numbered series of the chief's, except files numbered by rank.

    So `epoch-7` goes if the chief got only to `epoch-6`, while `rank-1` stays beside `rank-0`.
    If the chief has no outputs, every file goes, since any could be a newer checkpoint.
    """
    series = {_NUMBER.sub("#", path) for path in chiefs}

    def is_by_rank(path: str) -> bool:
        twins = {
            f"{path[: number.start()]}{0:0{width}}{path[number.end() :]}"
            for number in _NUMBER.finditer(path)
            for width in (1, len(number[0]))
            if int(number[0]) in (*ranks, ranks.start // len(ranks))
        }
        return path not in chiefs and bool(twins & (chiefs - own))

    in_series = (path for path in own if _NUMBER.sub("#", path) in series or not chiefs)
    return {path for path in in_series if not is_by_rank(path)}


def _ranks_of(task: Job) -> range:
    processes = max(task.plan.gpus.number // task.plan.topology.workers_per_node, 1)
    return range(task.task.index * processes, (task.task.index + 1) * processes)


def _is_there(target: Path, entry: Entry) -> bool:
    with suppress(OSError):
        present = Entry.from_stat(target.lstat(), str(target))
        return bool(present and present.is_like(entry))
    return False


def _make_unless_file(task: Task, path: str, entry: Entry, borrowed: Tree) -> None:
    if entry.kind == tree.FOLDER:
        task.make_place(path).mkdir(exist_ok=True)
    elif entry.kind == tree.LINK:
        task.make_place(path).unlink(missing_ok=True)
        task.locate(path).symlink_to(entry.content)
    else:
        return
    borrowed[path] = entry


def _receive_file(target: Path, mode: int, receiver: FileReceiver) -> Entry:
    with tempfiles.replacing(target) as temporary:
        write_chunks(temporary, receiver.chunks())
        temporary.chmod(mode & 0o777)
        os.utime(temporary, ns=(receiver.trailer["mtime_ns"],) * 2)
        info = temporary.stat()
    return Entry(tree.FILE, mode, info.st_size, info.st_mtime_ns)
