"""Reads from Jobs, pods and events why a job waits, and how its pods ended."""

import re
import time
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from gpuferry.backends.kubernetes import trigger_manifests
from gpuferry.backends.kubernetes.kubectl import Forbidden, Kubectl
from gpuferry.backends.kubernetes.manifests import CONTAINER, JOB_LABEL, QUEUE_LABEL
from gpuferry.core.model.kubernetes import RETRY_HINT, ObservedStatus
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system.records import Json
from gpuferry.link import bundle

_SLOW_START_S = 8
_STARTING = "its pod is starting"
_INSECURE = "violates PodSecurity"
_SCALING = ("TriggeredScaleUp", "Nominated")  # the events of the cluster autoscaler and Karpenter
_PULLS = _PROVISIONINGS = 3
_BINDING_S = 300
_THROTTLED = re.compile(r"toomanyrequests|QPS exceeded|429")
_NO_SUCH_IMAGE = re.compile(r"not found|denied|unauthorized|manifest unknown|does not exist", re.I)
_PULL_TROUBLE = ("ErrImagePull", "ImagePullBackOff")
_NEVER_PULLED = ("InvalidImageName", "ErrImageNeverPull")
_ANOTHER_IMAGE = "--image with one that the cluster can pull; imagePullSecrets go in `patch`"
_DISRUPTIONS = {
    "PreemptionByScheduler": "was pre-empted for one of higher priority",
    "EvictionByEvictionAPI": "was evicted, as when its node is drained",
    "DeletionByTaintManager": "was evicted, since its node is tainted or out of reach",
    "DeletionByPodGC": "was lost with its node",
}


class View(NamedTuple):
    """The Jobs, pods and events that kubectl listed at one moment."""

    jobs: list[Json]
    pods: list[Json]
    events: list[Json]

    @classmethod
    def take(cls, kubectl: Kubectl, selector: str) -> "View":
        found = kubectl.items("jobs,pods", f"--selector={selector}")
        jobs, pods = ([item for item in found if item["kind"] == kind] for kind in ("Job", "Pod"))
        view = cls(jobs, sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]), [])
        if any(map(_lacks_pods, jobs)) or any(map(_is_slow_to_start, pods)):
            with suppress(Forbidden):
                return view._replace(events=kubectl.items("events"))
        return view

    def of_job(self, job_id: str) -> "View":
        def own(items: list[Json]) -> list[Json]:
            return [item for item in items if item["metadata"]["labels"].get(JOB_LABEL) == job_id]

        return View(own(self.jobs), own(self.pods), self.events)

    def is_starting(self) -> bool:
        """Say whether a Job is young, and nothing is known to keep it from running."""
        return any(_age_s(job) < _BINDING_S for job in self.jobs) and not self.observed().obstacle

    def observed(self) -> ObservedStatus:
        troubles = [*map(self._of_job, self.jobs), *map(self._of_pod, self.pods)]
        workers = [pod for pod in self.pods if not trigger_manifests.is_trigger(pod)]
        endings = {pod["metadata"]["name"]: _ending(pod) for pod in workers}
        return ObservedStatus(
            is_gone=not self.jobs,
            is_finished=any(_condition(job, "Failed") for job in self.jobs)
            or all(_condition(job, "Complete") for job in self.jobs),
            waiting=next((t.reason for t in troubles if t), None),
            obstacle=next((t for t in troubles if t and t.state == State.FAILED), None),
            endings={name: ending for name, ending in endings.items() if ending},
            stopped=[pod["metadata"]["name"] for pod in self.pods if _has_stopped(pod)],
        )

    def _of_job(self, job: Json) -> Outcome | None:
        if job["spec"].get("suspend"):
            queue = job["metadata"]["labels"].get(QUEUE_LABEL)
            trigger = job["metadata"].get("annotations", {}).get(trigger_manifests.ANNOTATION)
            if trigger and queue in (None, trigger_manifests.NO_QUEUE):
                return self._of_trigger(trigger)
            return _wait(f"Kueue has not admitted it from {queue}" if queue else "it is suspended")
        refusal = self._last_event(job, "FailedCreate") if _lacks_pods(job) else ""
        if not refusal:
            return None
        why = refusal.partition("is forbidden: ")[2] or refusal
        if "exceeded quota" in why and _fits_quota(why):
            return _wait(f"the namespace's quota is used up: {why}")
        if "forbidden" not in refusal and "denied" not in refusal and "invalid" not in refusal:
            return _wait(f"its pod cannot be created yet: {why}")
        hint = "other --gpus, --cpus or --memory; or a `patch` with what the namespace demands"
        if _INSECURE in why:
            hint = "a `patch` without that; or, if the rule is new, ferry clean and again"
        return Outcome(State.FAILED, None, f"Kubernetes forbids its pod: {why}", hint)

    def _of_trigger(self, name: str) -> Outcome | None:
        """Return what keeps a step's trigger from releasing it, if anything does."""
        for status in map(_status, filter(trigger_manifests.is_trigger, self.pods)):
            ended = status.get("lastState", {}).get("terminated", {})
            if words := ended.get("message", "").strip():
                return _wait(f"its trigger fails: {words.splitlines()[-1].removeprefix('ferry: ')}")
        if any(job["metadata"]["name"] == name for job in self.jobs):
            return None
        reason = f"the Job {name}, which was to start it, is gone"
        return Outcome(State.FAILED, None, reason, "ferry rerun")

    def _of_pod(self, pod: Json) -> Outcome | None:
        status, image = _status(pod), _image(pod)
        ended = status.get("state", {}).get("terminated") or {}
        ended = ended or status.get("lastState", {}).get("terminated") or {}
        if ended.get("exitCode") == bundle.NO_PYTHON or ended.get("reason") == "StartError":
            what = ended.get("message") or "it has no Python 3.8 or newer on its PATH"
            hint = "--image with one that has sh and python3"
            return Outcome(State.FAILED, None, f"the image {image} cannot run it: {what}", hint)
        if pod["status"].get("phase") != "Pending" or "deletionTimestamp" in pod["metadata"]:
            return None
        if unplaced := _condition(pod, "PodScheduled", "False"):
            why = re.split(r"\.? (?:no new claims|preemption:)", unplaced.get("message", ""))[0]
            if claim := re.search(r'persistentvolumeclaim "(\S+)" not found', why):
                hint = "correct `volume`, or the `patch`, in config.toml"
                return Outcome(
                    State.FAILED, None, f"the namespace has no volume claim {claim[1]}", hint
                )
            if any(self._last_event(pod, reason) for reason in _SCALING):
                return _wait("the cluster is adding a node for it, which can take minutes")
            return _wait(f"it is unschedulable: {why.rstrip('. ') or unplaced.get('reason')}")
        waiting = status.get("state", {}).get("waiting", {})
        reason, message = waiting.get("reason"), waiting.get("message", "")
        if reason in (*_PULL_TROUBLE, *_NEVER_PULLED):
            words = f"cannot pull the image {image}: {message.rpartition(': ')[2]}"
            is_lasting = self._failed_pulls(pod) >= _PULLS and not _THROTTLED.search(message)
            if reason in _NEVER_PULLED or _NO_SUCH_IMAGE.search(message) or is_lasting:
                return Outcome(State.FAILED, None, words, _ANOTHER_IMAGE)
            return _wait(words)
        if reason == "CreateContainerConfigError":
            return Outcome(
                State.FAILED, None, f"its pod cannot start: {message}", "another `patch`"
            )
        latest = self._last_event(pod) if _is_slow_to_start(pod) else ""
        return _wait(f"{_STARTING}: {latest}") if latest else None

    def _failed_pulls(self, pod: Json) -> int:
        own = (e for e in self.events if e["involvedObject"].get("uid") == pod["metadata"]["uid"])
        return sum(e.get("count") or 1 for e in own if "Failed to pull" in e.get("message", ""))

    def _last_event(self, item: Json, reason: str | None = None) -> str:
        own = [
            event
            for event in self.events
            if event["involvedObject"].get("uid") == item["metadata"]["uid"]
            and reason in (None, event.get("reason"))
        ]
        own.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
        return str(own[-1].get("message", "")) if own else ""


def is_running(pod: Json) -> bool:
    return "running" in _status(pod).get("state", {}) and "deletionTimestamp" not in pod["metadata"]


def is_stuck(observed: ObservedStatus) -> bool:
    return bool(observed.waiting and not observed.waiting.startswith(_STARTING))


def is_insecure(observed: ObservedStatus) -> bool:
    """Say whether Pod Security has refused a pod."""
    return bool(observed.obstacle and _INSECURE in (observed.obstacle.reason or ""))


def has_run(pod: Json) -> bool:
    status = _status(pod)
    is_new = "terminated" not in {**status.get("state", {}), **status.get("lastState", {})}
    return not is_new and "deletionTimestamp" not in pod["metadata"]


def has_exited(pod: Json) -> bool:
    return bool(_status(pod).get("state", {}).get("terminated", {}).get("exitCode") == 0)


def is_backing_off(job: Json) -> bool:
    """Say whether Kubernetes is letting time pass before it replaces the Job's failed pod."""
    status = job.get("status", {})
    return bool(status.get("failed") and not (status.get("active") or status.get("terminating")))


def why_unbound(claim: Json, events: list[Json]) -> str | None:
    """Return why to give up on a pending claim, or None while it may still get a volume."""
    events = sorted(events, key=lambda e: e.get("lastTimestamp") or e.get("eventTime") or "")
    failures = [event for event in events if event.get("reason") == "ProvisioningFailed"]
    if failures and (
        sum(event.get("count") or 1 for event in failures) >= _PROVISIONINGS
        or re.match(r"storageclass\S* \S+ not found", failures[-1]["message"])
    ):
        return str(failures[-1]["message"])
    if any(event.get("reason") == "FailedBinding" for event in events):
        return "the cluster has no default StorageClass, and no free volume fits"
    if _age_s(claim) > _BINDING_S:
        latest = f": {events[-1]['message']}" if events else ""
        return f"its claim got none within {_BINDING_S // 60} minutes{latest}"
    return None


def _wait(reason: str) -> Outcome:
    return Outcome(State.QUEUED, None, reason)


def _ending(pod: Json) -> Outcome | None:
    """Return how the pod was cut short, or None if it was not."""
    status, ended = pod["status"], _status(pod).get("state", {}).get("terminated", {})
    code, hint = ended.get("exitCode") or None, f"ferry resume; {RETRY_HINT}"
    disruption = _condition(pod, "DisruptionTarget") or {}
    if ended.get("reason") == "OOMKilled" and code:
        what, hint = (
            "was killed for using more memory than it may",
            "ferry resume, with more --memory",
        )
    elif status.get("reason") == "Evicted":
        what = f"was evicted: {status.get('message', '').rstrip('. ')}"
    elif disruption:
        what = _DISRUPTIONS.get(disruption["reason"], f"was evicted: {disruption.get('message')}")
    elif "deletionTimestamp" in pod["metadata"]:
        what = "was deleted"
    elif status.get("phase") == "Failed":
        words = (ended.get("message") or status.get("message") or "").strip() or f"status {code}"
        what, code = f"failed: {words.splitlines()[-1].removeprefix('ferry: ')}", None
    else:
        return None
    return Outcome(State.FAILED, code, f"its pod {pod['metadata']['name']} {what}", hint, True)


def _fits_quota(message: str) -> bool:
    """Say whether the pod would fit an unused quota. Only counts are compared, such as GPUs."""
    asked, _, limits = message.partition("requested: ")[2].partition("limited: ")
    counts = [
        dict(re.findall(r"([\w./-]+)=(\d+)(?=,|$)", part))
        for part in (asked.partition("used: ")[0], limits)
    ]
    return all(int(count) <= int(counts[1].get(name, count)) for name, count in counts[0].items())


def _lacks_pods(job: Json) -> bool:
    status, spec = job.get("status", {}), job["spec"]
    left = spec.get("completions", 1) - status.get("succeeded", 0)
    is_over = any(_condition(job, kind) for kind in ("Failed", "Complete", "Suspended"))
    return not is_over and status.get("active", 0) < min(spec.get("parallelism", 1), left)


def _is_slow_to_start(pod: Json) -> bool:
    return bool(pod["status"].get("phase") == "Pending" and _age_s(pod) > _SLOW_START_S)


def _has_stopped(pod: Json) -> bool:
    """Say whether the kubelet saw the pod end. On a lost node, a failed pod may still run."""
    return "terminated" in _status(pod).get("state", {})


def _age_s(pod: Json) -> float:
    began = pod["status"].get("startTime") or pod["metadata"]["creationTimestamp"]
    return time.time() - datetime.fromisoformat(began.replace("Z", "+00:00")).timestamp()


def _status(pod: Json) -> Json:
    statuses = pod["status"].get("containerStatuses", ())
    return next((status for status in statuses if status["name"] == CONTAINER), {})


def _image(pod: Json) -> str:
    return next(str(c["image"]) for c in pod["spec"]["containers"] if c["name"] == CONTAINER)


def _condition(item: Json, kind: str, status: str = "True") -> Json | None:
    conditions = item.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)
