"""Accepting a job: its files first, and its folder only once everything it needs is here.

Launches side by side send shared content once. Each upload announces the blobs that its client is
asked for. Another that lacks them waits, and takes them over if the first falls silent.
"""

from __future__ import annotations

import os
import time
from collections import deque
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator

from gpuferry.agent.env import environments, script_environments
from gpuferry.agent.main import reports
from gpuferry.agent.schedulers.base import Schedulers
from gpuferry.agent.store import working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import Pins, wait_for_cleaning
from gpuferry.agent.store.root import Root
from gpuferry.core.model import tree
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.plan import Plan, Stack
from gpuferry.core.model.uv_query import Query
from gpuferry.core.rpc.file_stream import FileReceiver, tap
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files, records, tempfiles
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.locks import FileLock
from gpuferry.core.system.processes import Process
from gpuferry.core.system.quantities import format_size
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name

_SILENCE_S = 15
_HEARTBEAT_S = 1
_LONGEST_WAIT_S = 5  # after which the client hears that it waits, and asks again


class _NoRoom(FerryError):
    """The job does not fit on the host's disk."""


class SubmitCalls:
    """The calls that lead to a job. A client repeats each until the host has all that it needs."""

    def __init__(self, root: Root, schedulers: Schedulers, pins: Pins) -> None:
        self._root = root
        self._schedulers = schedulers
        self._pins = pins
        self._uploads: dict[str, _Upload] = {}  # by job, or by the blob of uv
        self._refused: list[Job] = []

    def on_open_submit(
        self,
        channel: Channel,
        plan: Json,
        secrets: Json,
        planned_for: Json,
        only_files: bool = False,
    ) -> Json:
        """Take the blobs that follow. Answer with the job, or with what has to change first.

        With `only_files`, answer that all is ready in place of accepting the job.
        """
        request, store = Plan.from_json(plan), BlobStore(self._root)
        upload = self._uploads.setdefault(request.id, _Upload(self._root, request.id))
        read_facts = self._schedulers[request.scheduler].on_facts
        with self._freeing_room_on_failure(upload):
            self._pins.add(trees=request.cargo.trees, blobs=request.blobs)
            upload.receive(channel, store)
            if (current := read_facts(channel)) not in (planned_for, None):
                return {"facts": current}
            # Again: a cleaner that began before the trees came could not see what they pin.
            wait_for_cleaning(self._root)
            _check_references(self._root, request)
            missing = _ask_for_blobs(self._root, store, request, upload, channel)
        if missing is not None:
            return {"missing": missing, "is_waiting": not missing}
        if _needs_wheels(self._root, request, secrets):
            return {"needs_wheels": True}
        if only_files:
            return {"is_ready": True}
        del self._uploads[request.id]
        controller = self._schedulers.controller_for(request)
        job = Job.create(self._root, request, secrets if controller.keeps_secrets else {})
        try:
            controller.accept(job, HostFacts.from_json(planned_for))
        except FerryError:
            self._refused.append(job)
            if (current := read_facts(channel)) not in (planned_for, None):
                self.on_acknowledge_refusal(channel)
                return {"facts": current}  # the refusal has corrected them
            raise
        self._pins.release()
        return {"job": reports.report(job, controller), "warning": controller.warning(job)}

    def on_open_resolve(self, channel: Channel, query: Json, uv: str, variables: Json) -> Json:
        """Take the blob of uv if it follows. Answer the query, or say that the blob is missing."""
        from gpuferry.agent.env.uv import answer

        store = BlobStore(self._root)
        upload = self._uploads.setdefault(uv, _Upload(self._root, os.urandom(8).hex()))
        with self._freeing_room_on_failure(upload):
            self._pins.add(blobs=[uv])
            upload.receive(channel, store)
        if missing := store.missing((), [uv]):
            return {"missing": upload.ask_for(channel, store, missing, upload.announce(missing))}
        upload.end()
        asked = Query.from_json(query)
        return answer(self._root, uv, asked, variables, lambda: channel.sleep(0))._asdict()

    def on_built_frameworks(self, _: Channel, stack: Json) -> list[str] | None:
        known = environments.resolved(self._root, Stack.from_json(stack))
        return known.frameworks if known and environments.is_built(known) else None

    @contextmanager
    def _freeing_room_on_failure(self, upload: _Upload) -> Iterator[None]:
        """Remove an upload that does not fit, so that running jobs do not find the disk full."""
        try:
            yield
        except (_NoRoom, OSError) as error:
            upload.end()
            if not isinstance(error, OSError) or error.errno in DISK_FULL:
                from gpuferry.agent.main.clean import remove_blobs

                self._pins.release()
                remove_blobs(self._root, upload.received)
            raise

    def on_acknowledge_refusal(self, _: Channel) -> None:
        """Discard refused jobs. Until now they stayed as failed, in case the client was killed."""
        while self._refused:
            if (job := self._refused.pop()).exists() and not job.status().is_active:
                job.discard()


def _check_references(root: Root, plan: Plan) -> None:
    """Raise if a path or an earlier job that the plan names is not here."""
    for path, host_path in () if plan.engine else plan.links.items():  # a pod or executor has them
        working_copy.link_target(path, host_path)
    for earlier in filter(None, plan.sweep.resumed if plan.sweep else ()):
        Job.open(root, earlier.partition(".")[0])  # which says so, if it has been cleaned


def _ask_for_blobs(
    root: Root, store: BlobStore, plan: Plan, upload: _Upload, channel: Channel
) -> list[Json] | None:
    """Return what the client has yet to send; an empty list while other launches bring the rest.

    Return None once everything is here.
    """
    missing = store.missing(plan.cargo.needed_trees, plan.blobs)
    if not missing:
        upload.end()
        if upload.received:
            _drop_leftovers(root, store)
        _check_space(root, store, plan, {})
        return None
    own = upload.announce(missing)
    if missing.keys().isdisjoint(plan.cargo.needed_trees):  # else its size is not known yet
        expected = upload.expected_from_others().items()
        _check_space(root, store, plan, {**{d: n for d, n in expected if not store.has(d)}, **own})
    return upload.ask_for(channel, store, missing, own)


def _needs_wheels(root: Root, plan: Plan, secrets: dict[str, str]) -> bool:
    """Say whether packages have to be installed that only the client can download."""
    if not (plan.stack.uv and plan.stack.requirements) or plan.cargo.wheels:
        return False
    if plan.batch and plan.batch.builds_on_node:  # where no allocation is to wait for a download
        return True
    if environments.has_built(root, plan.stack) or script_environments.python_on_host(plan):
        return False
    from gpuferry.agent.env import profiles, uv

    # On Slurm the build has a login's variables, such as a proxy.
    login = profiles.with_login_variables(os.environ) if plan.batch else {}
    added = {name: value for name, value in login.items() if name not in os.environ}
    variables = {**added, **plan.variables, **secrets}
    return not uv.reaches_index(root, plan.stack.uv, plan.stack, variables)


def _check_space(root: Root, store: BlobStore, plan: Plan, coming: dict[str, int]) -> None:
    """Raise unless there is room for the working copy and for all blobs that are on their way."""
    begun = store.partial_sizes() if coming else {}
    needed = sum(max(size - begun.get(digest, 0), 0) for digest, size in coming.items())
    needed += tree.total_size(working_copy.starting_tree(root, store, plan))
    if needed > files.free_bytes(root.path):
        store.drop_partials(store.partial_sizes().keys() - coming.keys())
    if needed > (free := files.free_bytes(root.path)):
        raise _NoRoom(
            f"the job needs {format_size(needed)} in {root.path} on {host_name()}, "
            f"where {format_size(free)} is free",
            "ferry clean, --link for data that is already there, or set `root` to a larger disk",
        )


class _Upload:
    """The blobs that one job's client is sending. A client that reconnects takes this over."""

    def __init__(self, root: Root, job_id: str) -> None:
        self.received: set[str] = set()  # also those that have arrived only in part
        self._root = root
        self._path = root.uploads / f"{files.digest_of(job_id.encode())[:16]}.json"
        self._beat_at = 0.0

    def receive(self, channel: Channel, store: BlobStore) -> None:
        """Store the blobs that the client sends."""
        receiver = FileReceiver(channel)
        for header in receiver:
            self.received.add(header["digest"])
            chunks = tap(receiver.chunks(), self._beat)
            try:
                store.receive(header["digest"], chunks, header["offset"])
            except FileNotFoundError:
                # Another host took the partial file for a leftover, by what its mount had cached.
                # Skip the rest: the blob is asked for again, unless that host has stored it.
                deque(chunks, maxlen=0)

    def announce(self, missing: dict[str, int]) -> dict[str, int]:
        """Take on those of the missing blobs that no other upload is bringing, and return them."""
        with FileLock(self._root.locks / "uploads").holding(lambda: time.sleep(0.01)):
            others = self.expected_from_others()
            own = {digest: size for digest, size in missing.items() if digest not in others}
            earlier = records.read_cache(self._path).get("blobs", {})
            BlobStore(self._root).drop_partials(earlier.keys() - missing.keys())  # edited since
            files.private_folder(self._root.uploads)
            records.write(self._path, {"owner": Process.current(), "blobs": own})
        return own

    def ask_for(
        self, channel: Channel, store: BlobStore, missing: dict[str, int], own: dict[str, int]
    ) -> list[Json]:
        """Return the announced blobs with their offsets. If there are none, wait for the others."""
        if not own:
            self._wait_for_others(channel, missing)
        offsets = store.partial_sizes()
        return [{"digest": d, "size": size, "offset": offsets.get(d, 0)} for d, size in own.items()]

    def expected_from_others(self) -> dict[str, int]:
        """Return the blobs that other uploads have announced, with their sizes where known."""
        return {
            digest: size
            for blobs in self._other_uploads().values()
            for digest, size in blobs.items()
        }

    def _wait_for_others(self, channel: Channel, wanted: Iterable[str]) -> None:
        """Wait for a while, or until an upload that is bringing one of the blobs has ended."""
        uploads = self._other_uploads().items()
        awaited = [path for path, blobs in uploads if not blobs.keys().isdisjoint(wanted)]
        deadline = time.monotonic() + _LONGEST_WAIT_S
        while awaited and all(map(_is_recent, awaited)) and time.monotonic() < deadline:
            channel.sleep(0.05)

    def end(self) -> None:
        """Withdraw the announcement, once its blobs have come or will not."""
        self._path.unlink(missing_ok=True)

    def _other_uploads(self) -> dict[Path, dict[str, int]]:
        found = {}
        for path in (self._root.uploads / name for name in files.names_in(self._root.uploads)):
            if path != self._path and _is_recent(path) and (record := records.read_cache(path)):
                owner = records.from_row(Process, record["owner"])
                if owner.is_alive or not owner.is_here:
                    found[path] = record["blobs"]
        return found

    def _beat(self, _chunk: bytes) -> None:
        if time.monotonic() > self._beat_at:
            self._beat_at = time.monotonic() + _HEARTBEAT_S
            with suppress(FileNotFoundError):
                os.utime(self._path)


def _drop_leftovers(root: Root, store: BlobStore) -> None:
    """Remove the parts of blobs that have come another way, or that nobody resumed for a day."""
    for folder in (root.partial, root.uploads):
        for name in files.names_in(folder):
            if not _is_recent(folder / name, tempfiles.DAY_S):
                (folder / name).unlink(missing_ok=True)
    store.drop_partials(set(filter(store.has, store.partial_sizes())))


def _is_recent(path: Path, within_s: float = _SILENCE_S) -> bool:
    try:
        return time.time() - path.stat().st_mtime < within_s
    except FileNotFoundError:
        return False
