"""Accepts a job: its files first, and its folder only once everything it needs is here."""

from __future__ import annotations

import os
from contextlib import contextmanager
from functools import partial
from typing import Iterator

from gpuferry.agent.env import environments, script_environments
from gpuferry.agent.main import reports
from gpuferry.agent.schedulers.base import Schedulers
from gpuferry.agent.store import data_sets, working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.intake import Intake
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import Pins, wait_for_cleaning
from gpuferry.agent.store.root import Root
from gpuferry.core.model import tree
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.plan import Plan, Stack
from gpuferry.core.model.uv_query import Query
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import files
from gpuferry.core.system.errors import DISK_FULL, FerryError
from gpuferry.core.system.quantities import format_size
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name


class _NoRoom(FerryError):
    """The job does not fit on the host's disk."""


class SubmitCalls:
    """The calls that lead to a job. During each, the host asks for the files that it lacks."""

    def __init__(self, root: Root, schedulers: Schedulers, pins: Pins) -> None:
        self._root = root
        self._schedulers = schedulers
        self._pins = pins
        self._refused: list[Job] = []

    def on_open_submit(
        self,
        channel: Channel,
        plan: Json,
        secrets: Json,
        planned_for: Json,
        only_files: bool = False,
    ) -> Json:
        """Take the job's files. Answer with the job, or with what has to change first.

        With `only_files`, take the files and answer `is_ready`, but do not accept the job.
        """
        request = Plan.from_json(plan)
        read_facts = self._schedulers[request.scheduler].on_facts
        with self._receiving(channel, request.id) as intake:
            # Pin the job's own id too: if the job is refused, it must not be listed for cleaning.
            jobs = [request.id, *request.after]
            self._pins.add(trees=request.cargo.trees, blobs=request.blobs, jobs=jobs)
            intake.receive_unasked()
            if (current := read_facts(channel)) not in (planned_for, None):
                return {"facts": current}
            _check_references(self._root, request)
            intake.fetch_blobs([*request.cargo.needed_trees, *request.blobs], withdraws=False)
            # Wait again: a cleaner that began before the trees arrived could not see their blobs.
            wait_for_cleaning(self._root)
            copy_bytes = working_copy.starting_size(self._root, request)
            check_space = partial(_check_space, self._root, copy_bytes)
            intake.fetch_for(request, check_space, lambda trees: self._pins.add(trees=trees))
            check_space({})
        if _needs_wheels(self._root, request, secrets):
            return {"needs_wheels": True}
        if only_files:
            return {"is_ready": True}
        controller = self._schedulers.controller_for(request)
        job = Job.create(self._root, request, secrets, saves_secrets=controller.saves_secrets)
        try:
            controller.accept(job, HostFacts.from_json(planned_for))
        except FerryError:
            self._refused.append(job)
            if (current := read_facts(channel)) not in (planned_for, None):
                self.on_acknowledge_refusal(channel)
                return {"facts": current}  # the refusal has corrected the facts
            raise
        self._pins.release()
        return {
            "job": reports.report(job, self._schedulers.controller_of(job)),
            "warning": controller.warning(job),
        }

    def on_open_resolve(self, channel: Channel, query: Json, uv: str, variables: Json) -> Json:
        """Fetch the uv program if this host lacks it, and answer the query with it."""
        from gpuferry.agent.env.uv import answer

        with self._receiving(channel, os.urandom(8).hex()) as intake:
            self._pins.add(blobs=[uv])
            intake.receive_unasked()
            intake.fetch_blobs([uv])
        asked = Query.from_json(query)
        return answer(self._root, uv, asked, variables, lambda: channel.sleep(0))._asdict()

    def on_check_data(self, _: Channel, digest: str) -> None:
        data_sets.check_early(self._root, tree.check_digest(digest))

    def on_built_frameworks(self, _: Channel, stack: Json) -> list[str] | None:
        known = environments.resolved(self._root, Stack.from_json(stack))
        return known.frameworks if known and environments.is_built(known) else None

    @contextmanager
    def _receiving(self, channel: Channel, job_id: str) -> Iterator[Intake]:
        """Yield an `Intake`. Remove its upload if it does not fit, to leave running jobs room."""
        intake = Intake(self._root, channel, job_id)
        try:
            yield intake
        except (_NoRoom, OSError) as error:
            is_full = not isinstance(error, OSError) or error.errno in DISK_FULL
            intake.give_up(frees_room=is_full)
            if is_full:
                from gpuferry.agent.main.clean import remove_upload

                self._pins.release()
                remove_upload(self._root, intake.received)
            raise

    def on_acknowledge_refusal(self, _: Channel) -> None:
        """Discard refused jobs. They were kept as failed in case the client had been killed."""
        while self._refused:
            if (job := self._refused.pop()).exists() and not job.status().is_active:
                job.discard()


def _check_references(root: Root, plan: Plan) -> None:
    """Raise if a path or an earlier job that the plan names is not here."""
    if not plan.engine:  # on Kubernetes and Spark, only the pod or executor has the linked paths
        for path, host_path in plan.links.items():
            working_copy.link_target(path, host_path)
    if plan.sweep and plan.sweep.resumed:
        for earlier in filter(None, (plan.sweep.resumed[n - 1] for n in plan.trial_table.numbers)):
            Job.open(root, earlier.partition(".")[0])  # raises if that job has been cleaned
    for earlier in plan.after:
        Job.open(root, earlier).pipeline.mark_awaited()


def _needs_wheels(root: Root, plan: Plan, secrets: dict[str, str]) -> bool:
    """Say whether packages have to be installed that only the client can download."""
    if not (plan.stack.uv and plan.stack.requirements) or plan.cargo.wheels:
        return False
    if plan.batch and plan.batch.builds_on_node:  # an allocation should not idle over downloads
        return True
    if environments.has_built(root, plan.stack) or script_environments.python_on_host(plan):
        return False
    from gpuferry.agent.env import profiles, uv

    # On Slurm the build has a login's variables, such as a proxy.
    login = profiles.with_login_variables(os.environ) if plan.batch else {}
    added = {name: value for name, value in login.items() if name not in os.environ}
    variables = {**added, **plan.variables, **secrets}
    return not uv.reaches_index(root, plan.stack.uv, plan.stack, variables)


def _check_space(root: Root, copy_bytes: int, coming: dict[str, int]) -> None:
    """Raise unless there is room for the working copy and for all that is on its way."""
    store = BlobStore(root)
    begun = store.partial_sizes() if coming else {}
    needed = copy_bytes + sum(max(size - begun.get(d, 0), 0) for d, size in coming.items())
    if needed > files.free_bytes(root.path):
        store.drop_partials(store.partial_sizes().keys() - coming.keys())
    if needed > (free := files.free_bytes(root.path)):
        raise _NoRoom(
            f"the job needs {format_size(needed)} in {root.path} on {host_name()}, "
            f"where {format_size(free)} is free",
            "ferry clean, --link for data that is already there, or set `root` to a larger disk",
        )
