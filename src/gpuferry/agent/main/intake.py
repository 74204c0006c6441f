"""Accepting a job: its files first, and its folder only once everything it needs is here."""

from __future__ import annotations

from gpuferry.agent.env import resolutions
from gpuferry.agent.store import uploads, working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.agent.store.uploads import Upload
from gpuferry.core.model import tree
from gpuferry.core.model.plan import Plan
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.quantities import format_size
from gpuferry.core.system.records import Json


class NoRoom(FerryError):
    """The job does not fit on the host's disk."""


def check_references(root: Root, plan: Plan) -> None:
    """Raise if a path or an earlier job that the plan names is not here."""
    for path, host_path in () if plan.engine else plan.links.items():  # its machines are others
        working_copy.link_target(path, host_path)
    for earlier in filter(None, plan.sweep.resumed if plan.sweep else ()):
        Job.open(root, earlier.partition(".")[0])  # which says so, if it has been cleaned


def ask_for_blobs(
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


def needs_wheels(root: Root, plan: Plan, secrets: dict[str, str]) -> bool:
    """Whether packages have to be installed, and the client has to bring them."""
    if not (plan.stack.uv and plan.stack.requirements) or plan.cargo.wheels:
        return False
    if plan.batch and plan.batch.builds_on_node:  # where no allocation is to wait for a download
        return True
    if (known := resolutions.known(root, plan.stack)) and resolutions.is_built(known):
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
