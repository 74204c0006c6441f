"""The transport to the holder pod. It creates the pod when that is first needed."""

import re
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from gpuferry.backends.kubernetes import manifests, observation, patching, storage
from gpuferry.backends.kubernetes.kubectl import Kubectl
from gpuferry.backends.kubernetes.manifests import STOCK_IMAGE, Site
from gpuferry.backends.kubernetes.storage import HolderStorage
from gpuferry.core.system.errors import FerryError, LinkCut, LinkLost, NoSuchJob
from gpuferry.core.system.records import Json
from gpuferry.link import bundle
from gpuferry.link.transport import Unprepared, last_line
from gpuferry.plan.config import Target

_NOT_RUNNING = re.compile(
    r"NotFound|not found|does not have a host|completed pod|timed out waiting|not running"
    r"|not created|stopped (container|state)|CONTAINER_EXITED"
)
_LONGEST_POLL_S = 3
_PATIENCE_S = 180  # a disk can take minutes to move to another node


class NoHolder(Unprepared, NoSuchJob):
    pass


class HolderTransport:
    """Reaches the agent in the holder, the small pod that keeps a user's job folders."""

    agent_may_linger = False  # an idle agent would make the holder count as in use
    unwritable_root_hint = (
        "free some space on the volume, or have it made writable for the pods' user"
    )

    def __init__(self, target: Target, place: str) -> None:
        self.kubectl = Kubectl(place)
        self.name, self.target_name = target.address, target.name
        self.image = target.pods.image or STOCK_IMAGE
        self.queue = target.pods.queue
        self.expects_job = False
        self._must_confine = False
        self.may_create = True  # a holder may be started just to read earlier jobs on its volume
        self._unreachable: LinkLost | None = None
        try:
            user = self.kubectl.identify()
        except LinkLost as error:
            # Defer the error to the first call, since a dry run works without the cluster.
            user, self._unreachable = "user", error
        self.site = Site.of(target, user)
        self._selector = f"{manifests.HOLDER_LABEL}={self.site.holder},!{manifests.JOB_LABEL}"
        self.storage = HolderStorage(self.kubectl, self.site)

    def command(self) -> list[str]:
        if self._unreachable:
            return ["false"]
        holder = (f"job/{self.site.holder}", "--container=ferry", "--pod-running-timeout=1s")
        return self.kubectl.command("exec", "-i", *holder, "--", *shlex.split(bundle.shell_line()))

    def lane_command(self, held: ExitStack) -> list[str] | None:
        return None

    def settled(self) -> None:
        pass

    def drop_if_dead(self, patience_s: float) -> bool:
        return False

    def close(self) -> None:
        pass

    def explain(self, exit_status: int, stderr: str) -> FerryError:
        if known := self._unreachable or self.kubectl.explain(stderr):
            return known
        if _NOT_RUNNING.search(stderr):
            return NoHolder(
                f"{self.name} holds no jobs of yours: it has no holder pod, and no volume for one",
                "kubectl logs on a pod of the job that still runs, which says how to copy outputs",
            )
        return LinkCut(f"lost the holder pod on {self.name}: {last_line(stderr)}")

    def prepare(self, say: Callable[[str], None], *, for_job: bool) -> bool:
        began, told, is_ours = time.monotonic(), None, False
        for_job |= self.expects_job  # also if `clean` has removed the holder started for the job
        claim: Json | None = None
        is_unused = False  # this call made the claim, so it holds nothing
        while True:
            view = observation.View.take(self.kubectl, self._selector)
            if any(map(observation.is_running, view.pods)):
                if claim and is_ours:
                    self.storage.record_image(claim, self._image_for(claim))
                return True
            if not (claim and view.jobs and storage.is_bound(claim)):
                claim = self.storage.find()
            is_leaving = bool(claim and storage.is_being_deleted(claim))
            has_files = self.site.settings.volume or (
                claim and storage.is_bound(claim) and not is_leaving
            )
            observed, may_be_restarting = view.observed(), any(map(observation.has_run, view.pods))
            if not (for_job or (self.may_create and has_files) or may_be_restarting):
                return False  # a holder that has never started holds nothing
            if claim and is_leaving:
                self.remove()  # a claim is deleted only once no pod refers to it
                observed = observed._replace(waiting="its earlier volume is being deleted")
            elif not view.jobs:
                if not is_ours:
                    say(f"starting a small pod on {self.name} that holds your code and outputs")
                if not claim and for_job and self.site.settings.volume is None:
                    claim, is_unused = self.storage.create(), True
                self._create(claim, is_unused=is_unused)
                is_ours = True
            elif any(map(observation.has_exited, view.pods)):  # a sidecar can keep its pod alive
                self.remove()
            elif not is_ours and (
                observation.is_backing_off(view.jobs[0])  # the back-off can take minutes
                # The user may have corrected the settings since this holder was created.
                or (observation.is_stuck(observed) and not may_be_restarting)
            ):
                self.remove()
                self.storage.delete_if_pending()
                observed = observed._replace(waiting=None)
            elif claim and (refusal := self.storage.refusal_to_bind(claim)):
                self.remove()
                self.storage.delete_if_pending()
                raise refusal
            elif observation.is_insecure(observed) and not self._must_confine:
                self._must_confine = True
                self.remove()
            elif observed.obstacle:
                self.remove(with_claim=is_unused)
                _, _, reason, hint, *_ = observed.obstacle
                raise FerryError(f"the holder pod cannot start: {reason}", hint)
            if not for_job and time.monotonic() - began > _PATIENCE_S:
                raise LinkLost(f"the holder pod is not running: {observed.waiting or 'it is slow'}")
            if observed.waiting and observed.waiting != told:
                say(f"waiting for the holder pod: {(told := observed.waiting)}")
            time.sleep(min(0.15 + (time.monotonic() - began) / 20, _LONGEST_POLL_S))

    def remove(self, *, with_claim: bool = False) -> None:
        with suppress(LinkLost):
            if with_claim:  # delete the claim first, or a launch could start a new holder on it
                self.storage.delete()
            self.kubectl.delete([f"job/{self.site.holder}"], waits=True)

    def remove_if_never_started(self) -> None:
        """Remove a stuck holder and its unbound claim, but not one that is still starting."""
        view = observation.View.take(self.kubectl, self._selector)
        if view.jobs and (view.is_starting() or any(map(observation.is_running, view.pods))):
            return
        if view.jobs:
            self.remove()
        self.storage.delete_if_pending()

    def _create(self, claim: Json | None, *, is_unused: bool) -> None:
        patch = self.site.settings.patch
        try:
            address = self.storage.service_address() if claim else None
            job = manifests.holder(self.site, self._image_for(claim), address, self.queue)
            job = patching.patched(self.kubectl, job, patch)
            job = manifests.confined(job) if self._must_confine else job
            job = manifests.as_holder(self.site, job, has_own_claim=bool(claim))
            self.kubectl.create([job], patch)
        except LinkLost:
            raise
        except FerryError:
            if is_unused:
                self.storage.delete()
            raise

    def _image_for(self, claim: Json | None) -> str:
        return self.site.settings.image or (claim and storage.image_of(claim)) or self.image
