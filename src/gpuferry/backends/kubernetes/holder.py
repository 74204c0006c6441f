"""The way to the holder pod, which is made when it is first needed."""

import re
import time
from collections.abc import Callable
from contextlib import suppress

from gpuferry.agent.errors import FerryError, LinkLost, NoSuchJob
from gpuferry.backends.kubernetes.kubectl import Kubectl
from gpuferry.link import bundle
from gpuferry.link.transport import Unprepared, last_line
from gpuferry.plan.config import Target

_NOT_RUNNING = re.compile(
    r"NotFound|not found|does not have a host|completed pod|timed out waiting|not running"
    r"|not created|stopped (container|state)|CONTAINER_EXITED"
)
_LONGEST_POLL_S = 3
_PATIENCE_S = 60


class NoHolder(Unprepared, NoSuchJob):
    pass


class HolderTransport:
    agent_may_linger = False  # or the holder would count as in use

    def __init__(self, target: Target, place: str) -> None:
        from gpuferry.backends.kubernetes.manifests import STOCK_IMAGE, Site

        self.kubectl = Kubectl(place)
        self.name = target.address
        self.image = target.pods.image or STOCK_IMAGE
        self.may_create = bool(target.pods.volume)  # with which a new one has the old one's jobs
        self._unreachable: LinkLost | None = None
        try:
            user = self.kubectl.identify()
        except LinkLost as error:  # for the first call to raise, since a dry run does without
            user, self._unreachable = "user", error
        self.site = Site.of(target, user)

    def command(self) -> list[str]:
        import shlex

        if self._unreachable:
            return ["false"]
        holder = (f"job/{self.site.holder}", "--container=ferry", "--pod-running-timeout=1s")
        return self.kubectl.command("exec", "-i", *holder, "--", *shlex.split(bundle.shell_line()))

    def settled(self) -> None:
        pass

    def close(self) -> None:
        pass

    def explain(self, exit_status: int, complaints: str) -> FerryError:
        if known := self._unreachable or self.kubectl.explain(complaints):
            return known
        if _NOT_RUNNING.search(complaints):
            return NoHolder(
                f"{self.name} holds no jobs of yours: the holder pod has expired or was removed",
                "a `volume` for this target; a running pod logs how to copy its outputs",
            )
        return LinkLost(f"lost the holder pod on {self.name}: {last_line(complaints)}")

    def prepare(self, say: Callable[[str], None], *, for_job: bool) -> bool:
        from gpuferry.backends.kubernetes import looking, manifests

        began, told, is_ours = time.monotonic(), None, False
        selector = f"{manifests.HOLDER_LABEL}={self.site.holder},!{manifests.JOB_LABEL}"
        while True:
            view = looking.View.take(self.kubectl, selector)
            if any(map(looking.is_running, view.pods)):
                return True
            sight, may_be_restarting = view.sight(), any(map(looking.has_run, view.pods))
            if not (for_job or self.may_create or may_be_restarting):
                return False  # one that has yet to start holds nothing
            if not view.jobs:
                say(f"starting a small pod on {self.name} that holds your code and outputs")
                self._create()
                is_ours = True
            elif any(map(looking.has_exited, view.pods)):  # a sidecar can keep its pod alive
                self.remove()
            elif looking.is_stuck(sight) and not (is_ours or may_be_restarting):
                self.remove()  # the settings that it was made with may have been mended since
            elif sight.obstacle:
                self.remove()
                _, _, reason, hint, *_ = sight.obstacle
                raise FerryError(f"the holder pod cannot start: {reason}", hint)
            elif not for_job and time.monotonic() - began > _PATIENCE_S:
                raise LinkLost(f"the holder pod is not running: {sight.waiting or 'it is slow'}")
            elif sight.waiting and sight.waiting != told:
                say(f"waiting for the holder pod: {(told := sight.waiting)}")
            time.sleep(min(0.15 + (time.monotonic() - began) / 20, _LONGEST_POLL_S))

    def _create(self) -> None:
        from gpuferry.backends.kubernetes import manifests, patching

        patch = self.site.settings.patch
        job = patching.patched(self.kubectl, manifests.holder(self.site, self.image), patch)
        self.kubectl.create([manifests.as_holder(job)], patch)

    def remove(self) -> None:
        with suppress(LinkLost):
            self.kubectl.delete([f"job/{self.site.holder}"], waits=True)
