"""Accepting a job: its files first, and its folder only once everything it needs is here."""

from __future__ import annotations

from typing import Iterator

from gpuferry.agent import files, resolutions, tree, workspace
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import Job
from gpuferry.agent.naming import host_name
from gpuferry.agent.plan import Plan
from gpuferry.agent.protocol import Channel
from gpuferry.agent.quantities import format_size
from gpuferry.agent.records import Json
from gpuferry.agent.root import Root
from gpuferry.agent.store import Store


def receive_blobs(channel: Channel, store: Store) -> None:
    """Each blob is a message with its hash and offset, its bytes, and an empty message."""
    items = iter(channel)
    for header in items:
        assert isinstance(header, dict)
        store.receive(header["digest"], _bytes_until_message(items), header["offset"])


def still_missing(root: Root, store: Store, plan: Plan) -> list[Json]:
    """What the client has yet to send. Raises if the job cannot work here in any case."""
    for path, host_path in () if plan.engine else plan.links.items():  # its machines are others
        workspace.link_target(path, host_path)
    for earlier in filter(None, plan.sweep.resumed if plan.sweep else ()):
        Job(root, earlier.partition(".")[0])  # which says so, if it has been cleaned
    missing = store.missing(plan.cargo.needed_trees, plan.blobs)
    offsets = store.partial_sizes() if missing else {}
    wanted = [
        {"digest": digest, "size": size, "offset": offsets.get(digest, 0)}
        for digest, size in missing.items()
    ]
    if not missing.keys() & set(plan.cargo.needed_trees):
        upload = sum(max(size - offsets.get(digest, 0), 0) for digest, size in missing.items())
        _check_space(root, upload + tree.total_size(workspace.starting_tree(root, store, plan)))
    return wanted


def needs_wheels(root: Root, plan: Plan, secrets: dict[str, str]) -> bool:
    """Whether packages have to be installed, and the client has to bring them."""
    if not (plan.stack.uv and plan.stack.requirements) or plan.cargo.wheels:
        return False
    if plan.batch and plan.batch.builds_on_node:  # where no allocation is to wait for a download
        return True
    if (known := resolutions.known(root, plan.stack)) and resolutions.is_built(known):
        return False
    from gpuferry.agent import uv

    return not uv.reaches_index(root, plan.stack, {**plan.variables, **secrets})


def _check_space(root: Root, needed: int) -> None:
    free = files.free_bytes(root.path)
    if needed > free:
        raise FerryError(
            f"the job needs {format_size(needed)} in {root.path} on {host_name()}, "
            f"where {format_size(free)} is free",
            "ferry clean, --link for data that is already there, or set `root` to a larger disk",
        )


def _bytes_until_message(items: Iterator[Json | bytes]) -> Iterator[bytes]:
    for item in items:
        if not isinstance(item, bytes):
            return
        yield item
