"""Submits and cleans jobs on Kubernetes. The holder pod has their folders."""

import copy
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from gpuferry.backends import engines
from gpuferry.backends.base import Receipt, Upload
from gpuferry.backends.kubernetes import gpus, manifests, patching, trigger_manifests
from gpuferry.backends.kubernetes.holder import HolderTransport, NoHolder
from gpuferry.backends.kubernetes.kubectl import Forbidden
from gpuferry.backends.kubernetes.storage import SCRATCH_HINT, is_being_deleted
from gpuferry.backends.kubernetes.watcher import JobWatcher
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import GpuRequest
from gpuferry.core.model.kubernetes import HolderAccess
from gpuferry.core.model.plan import KUBERNETES, Engine
from gpuferry.core.model.report import JobReport
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError, LinkLost, NoSuchJob
from gpuferry.core.system.records import Json
from gpuferry.link.link import Link
from gpuferry.plan.options import Options
from gpuferry.plan.planner import Placement, Planned
from gpuferry.plan.spec import Spec

_LIKE_THE_STOCK_IMAGE = HostFacts("x86_64", "2.36", "3.12.0")
_DISK_MIB, _DISK_WITH_CUDA_MIB = 5 * 1024, 16 * 1024  # the environment, and room for outputs
_UNSUPPORTED = {
    "gpu-ids": ("Kubernetes chooses the GPUs", "--gpus N, or --gpus MODEL:N"),
    "share": (
        "Kubernetes gives a pod whole GPUs",
        "leave it out; --gpu-memory alone picks a model",
    ),
    "warm": ("no process outlasts a pod", "leave it out"),
    "module": ("a pod has no site modules", "--image with one that has the software"),
    "shards": ("pods hold no data of their own", "--data, or a volume by `patch` and --link"),
    "profile": ("its requests do not reach a pod", "the framework's own profiler"),
}
_WITHOUT_A_VOLUME = {
    "cache": ("pods share no disk", "a shared `volume` for this target in config.toml")
}


class KubernetesBackend(engines.EngineBackend):
    scheduler = KUBERNETES

    def __init__(self, link: Link, transport: HolderTransport) -> None:
        super().__init__(link)
        self._transport = transport
        self._kubectl = transport.kubectl
        self._site = transport.site
        self._settings = transport.site.settings
        self._has_durable_holder = False
        self._watcher = JobWatcher(self.agent, transport)
        self.unsupported = _UNSUPPORTED | ({} if self._settings.volume else _WITHOUT_A_VOLUME)

    def close(self) -> None:
        self._watcher.stop()
        super().close()

    def expect_job(self, options: Options) -> None:
        self._transport.image = self._settings.image or options.image or self._transport.image
        self._transport.queue, self._transport.expects_job = options.queue, True
        super().expect_job(options)

    def place(self, spec: Spec, job_id: str, facts: HostFacts) -> Placement:
        options, notes = spec.options, []
        topology = spec.shape and engines.fixed_topology(spec.shape, job_id, KUBERNETES)
        if topology and topology.shards:
            self.refuse_unsupported(["shards"])
        if spec.sweep and (spec.sweep.stops_early or options.notify) and not self._settings.volume:
            option = "--stop-early" if spec.sweep.stops_early else "--notify"
            why, hint = _WITHOUT_A_VOLUME["cache"]
            raise FerryError(f"{option} cannot be honoured for a sweep: {why}", hint)
        model, number = options.gpus or (None, spec.usual_gpus)
        request = (
            GpuRequest(number, model, memory_mib=options.gpu_memory) if number else GpuRequest()
        )
        nodes = self._gpu_nodes if number else None
        shortage = None if nodes is None else gpus.shortage(request, self._settings, nodes)
        affinity = gpus.affinity(request, self._settings.gpu_label, nodes)
        if request.model and nodes is None:
            notes.append(f"the nodes cannot be seen, so {model} has to be their label exactly")
        given_s = patching.termination_s(self._settings.patch)
        if given_s is not None and given_s < (needed_s := manifests.termination_s(options)):
            notes.append(
                f"the patch's terminationGracePeriodSeconds, {given_s}, is all that an evicted pod "
                f"gets; --grace and the delivery of its files need {needed_s}"
            )
        kind = [options.image, number > 0, request.model, request.memory_mib]
        if number and self._settings.gpu_resource != manifests.GPU:
            kind.append(self._settings.gpu_resource)
        placed = engines.placement(spec, facts, Engine(KUBERNETES, json.dumps(kind)), request)
        placed = placed._replace(warnings=[shortage] if shortage else [])
        objects = manifests.jobs(self._site, spec, job_id, topology, number, affinity)
        return placed._replace(shape=topology, objects=objects, notes=[*placed.notes, *notes])

    def render(self, planned: Planned) -> Json:
        objects, stack = planned.placement.objects, planned.plan.stack
        if stack.uv and not self._settings.volume:  # each pod builds the environment on its disk
            size_mib = _DISK_WITH_CUDA_MIB if stack.disk_bytes else _DISK_MIB
            is_limited = any(limit < size_mib for limit in self._default_disk_limits_mib)
            objects = [manifests.with_disk(job, size_mib, is_limited=is_limited) for job in objects]
        objects = [patching.patched(self._kubectl, job, self._settings.patch) for job in objects]
        trigger = []
        if planned.plan.after:
            trigger = trigger_manifests.objects_for(objects, planned.plan.id)
            objects = [trigger_manifests.suspended(job, planned.plan.id) for job in objects]
        return {**super().render(planned), "objects": objects, "trigger": trigger}

    def why_no_step_can_wait(self) -> str | None:
        missing = trigger_manifests.missing_rights(self._kubectl)
        return f"you may not {', '.join(missing)} on {self._kubectl.name}" if missing else None

    def shown(self, request: Json) -> str:
        import yaml

        objects = [*request["objects"], *request["trigger"]]
        return yaml.safe_dump_all(json.loads(json.dumps(objects)), sort_keys=False)

    def submit(self, request: Json, secrets: dict[str, str], upload: Upload) -> Receipt:
        if self._settings.volume is None and not self._has_durable_holder:
            self._require_durable_holder()
        for_holder = {
            key: value for key, value in request.items() if key not in ("objects", "trigger")
        }
        receipt = super().submit(for_holder, secrets, upload)
        if receipt.job:
            job_id = receipt.job.id
            try:
                self._create(job_id, request["objects"], request["trigger"], secrets)
            except LinkLost:
                raise
            except FerryError:
                with suppress(FerryError):
                    self._watcher.delete([job_id], waits=False)
                self.agent.kubernetes.withdraw(job_id)
                raise
            self.agent.kubernetes.mark_created(job_id)
            self._watcher.hurry()
            # Start no new holder for this job from now on, since it would not know the job.
            self.link.expects_job = self._transport.expects_job = False
        return receipt

    def status(self, job_ids: Sequence[str] | None) -> list[JobReport]:
        try:
            self._watcher.look()
            return super().status(job_ids)
        except NoHolder:
            return []

    def cancel(self, job_id: str, how: str) -> None:
        try:
            super().cancel(job_id, how)
        except NoSuchJob:  # the job's pods can outlive the holder's record of it
            if job_id not in self._watcher.present():
                raise
            self._watcher.delete([job_id], waits=True)

    def clean(self, **choices: Any) -> Json:
        try:
            self._watcher.look()
            self.agent.kubernetes.drop_stale_locks()
            account = super().clean(**choices)
            needs = self.agent.kubernetes.needs()
        except NoHolder:
            account = {"removed": [], "kept": [], "nodes": [], "freed_bytes": 0, "freed": []}
            needs = None
        if choices["only"] or (needs and needs["is_receiving"]):
            return account
        holder = {"kind": "holder", "name": "", "bytes": 0}
        if choices["dry_run"]:
            if needs and not account["kept"] and set(needs["jobs"]) <= set(account["removed"]):
                account["freed"].append(holder)
            return account
        # List the Jobs before asking the holder, or a new job would look like a stray.
        present = self._watcher.present()
        if present and not needs:  # a launch may have started a holder meanwhile
            with suppress(NoHolder):
                needs = self.agent.kubernetes.needs()
        known = self.agent.kubernetes.needs()["jobs"] if needs else ()
        strays = sorted(present.keys() - known)
        for job_id in [job_id for job_id in strays if present[job_id] and not choices["force"]]:
            strays.remove(job_id)
            reason = "its holder is gone, and its pod has the only copy of its outputs"
            account["kept"].append({"id": job_id, "reason": reason})
        if strays:
            self.link.on_trouble(f"waiting for the pods of {', '.join(strays)} to end")
            self._watcher.delete(strays, waits=True)
        if not needs:
            self._transport.remove_if_never_started()
        elif self.agent.kubernetes.retire(keeps_files=bool(self._settings.volume)):
            self.close()
            self._transport.remove(with_claim=needs["has_own_claim"])
            account["freed"].append(holder)
        return account

    def gpus(self) -> list[Json]:
        return gpus.overview(self._kubectl, self._settings, self.link.on_trouble)

    @cached_property
    def _gpu_nodes(self) -> list[Json] | None:
        with suppress(LinkLost):  # a dry run works without the cluster
            return gpus.nodes_with_gpus(self._kubectl, self._settings.gpu_resource)
        return None

    @cached_property
    def _default_disk_limits_mib(self) -> list[float]:
        """The namespace's default disk limits, which apply to a container that sets none."""
        with suppress(LinkLost, Forbidden):
            ranges = self._kubectl.items("limitranges")
            defaults = (rule.get("default", {}) for r in ranges for rule in r["spec"]["limits"])
            return [_mebibytes(each[manifests.DISK]) for each in defaults if manifests.DISK in each]
        return []

    def _ask_for_facts(self) -> Json | None:
        """Ask for the facts without creating a holder, which a dry run must not do."""
        may_create, self._transport.may_create = self._transport.may_create, False
        try:
            return super()._ask_for_facts()
        except NoHolder:
            record: Json = records.to_json(_LIKE_THE_STOCK_IMAGE)
            return record
        finally:
            self._transport.may_create = may_create

    def _require_durable_holder(self) -> None:
        """Refuse to put a job where it would last only as long as the holder's pod."""
        on = self._transport.target_name
        if not self.agent.kubernetes.has_own_claim():
            trouble = f"the holder pod on {on} was started without a volume"
        elif (claim := self._transport.storage.find()) and is_being_deleted(claim):
            # A deleted claim lasts only as long as the pod that mounts it.
            trouble = f"the claim of the holder pod on {on} has been deleted"
        else:
            self._has_durable_holder = True
            return
        raise FerryError(
            f"{trouble}, so an eviction would lose this job's outputs",
            f"ferry pull its jobs once they have ended, and ferry clean --on {on}, after which "
            f"ferry claims a volume; or {SCRATCH_HINT}",
        )

    def _create(
        self, job_id: str, jobs: Sequence[Json], trigger: Sequence[Json], secrets: dict[str, str]
    ) -> None:
        access = records.from_json(HolderAccess, self.agent.kubernetes.holder_access(job_id))
        if self._settings.volume:
            access = access._replace(holder=None)
        if access.is_confined:
            jobs, trigger = _confined(jobs), _confined(trigger)
        objects = [manifests.secret(self._site, job_id, access, secrets), *jobs]
        uid = self._kubectl.create(objects, self._settings.patch)
        # Make the Job own the Secret, so that both are deleted together. The Secret was created
        # first, or the pod would wait for it.
        name = jobs[-1]["metadata"]["name"]
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
        self._kubectl.add_metadata(f"secret/{manifests.name_of(job_id)}", ownerReferences=[owner])
        if trigger:
            owned = [
                {**o, "metadata": {**o["metadata"], "ownerReferences": [owner]}} for o in trigger
            ]
            self._kubectl.create(owned, self._settings.patch)


def _confined(objects: Sequence[Json]) -> list[Json]:
    return [manifests.confined(copy.deepcopy(o)) if o["kind"] == "Job" else o for o in objects]


def _mebibytes(quantity: str) -> float:
    """Convert a size as the API server writes it, such as 1Gi or 500M."""
    digits, prefix, is_binary = re.findall(r"(\d+)([kKMGTP]?)(i?)", quantity)[0]
    power = " KMGTP".index(prefix.upper() or " ")
    return float(int(digits) * (1024 if is_binary else 1000) ** power / 2**20)
