"""Accepting a job: its files first, and its folder only once everything it needs is here."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from gpuferry.agent.env import environments
from gpuferry.agent.main import reports
from gpuferry.agent.schedulers.base import Schedulers
from gpuferry.agent.store import uploads, working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import Pins, wait_for_cleaning
from gpuferry.agent.store.root import Root
from gpuferry.agent.store.uploads import Upload
from gpuferry.core.model import tree
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.plan import Plan
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.quantities import format_size
from gpuferry.core.system.records import Json


class NoRoom(FerryError):
    """The job does not fit on the host's disk."""


class SubmitCalls:
    """The call `open_submit`, which a client repeats until the host has all that the job needs."""

    def __init__(self, root: Root, schedulers: Schedulers, pins: Pins) -> None:
        self._root = root
        self._schedulers = schedulers
        self._pins = pins
        self._uploads: dict[str, Upload] = {}  # by job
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
        upload = self._uploads.setdefault(request.id, Upload(self._root, request.id))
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

    @contextmanager
    def _freeing_room_on_failure(self, upload: Upload) -> Iterator[None]:
        """Remove an upload that does not fit, so that running jobs do not find the disk full."""
        try:
            yield
        except (NoRoom, OSError) as error:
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
    root: Root, store: BlobStore, plan: Plan, upload: Upload, channel: Channel
) -> list[Json] | None:
    """Return what the client has yet to send; an empty list while other launches bring the rest.

    Return None once everything is here.
    """
    missing = store.missing(plan.cargo.needed_trees, plan.blobs)
    if not missing:
        upload.end()
        if upload.received:
            uploads.drop_leftovers(root, store)
        _check_space(root, store, plan, {})
        return None
    own = upload.announce(missing)
    if missing.keys().isdisjoint(plan.cargo.needed_trees):  # else its size is not known yet
        expected = upload.expected_from_others().items()
        _check_space(root, store, plan, {**{d: n for d, n in expected if not store.has(d)}, **own})
    if not own:
        upload.wait_for_others(channel, missing)
    offsets = store.partial_sizes()
    return [{"digest": d, "size": size, "offset": offsets.get(d, 0)} for d, size in own.items()]


def _needs_wheels(root: Root, plan: Plan, secrets: dict[str, str]) -> bool:
    """Say whether packages have to be installed that only the client can download."""
    if not (plan.stack.uv and plan.stack.requirements) or plan.cargo.wheels:
        return False
    if plan.batch and plan.batch.builds_on_node:  # where no allocation is to wait for a download
        return True
    if (known := environments.resolved(root, plan.stack)) and environments.is_built(known):
        return False
    from gpuferry.agent.env import uv

    return not uv.reaches_index(root, plan.stack, {**plan.variables, **secrets})


def _check_space(root: Root, store: BlobStore, plan: Plan, coming: dict[str, int]) -> None:
    """Raise unless there is room for the working copy and for all blobs that are on their way."""
    begun = store.partial_sizes() if coming else {}
    needed = sum(max(size - begun.get(digest, 0), 0) for digest, size in coming.items())
    needed += tree.total_size(working_copy.starting_tree(root, store, plan))
    if needed > files.free_bytes(root.path):
        store.drop_partials(store.partial_sizes().keys() - coming.keys())
    if needed > (free := files.free_bytes(root.path)):
        raise NoRoom(
            f"the job needs {format_size(needed)} in {root.path} on {host_name()}, "
            f"where {format_size(free)} is free",
            "ferry clean, --link for data that is already there, or set `root` to a larger disk",
        )
