"""What Kubernetes reports of troubles that one healthy node without a registry cannot have."""

from datetime import datetime, timedelta, timezone

import pytest

from gpuferry.backends.kubernetes.observation import View, why_unbound


def observed(phase, state, job_spec=(), events=(), **status):
    about = {"name": "p", "uid": "u", "labels": {}, "creationTimestamp": "2020-01-01T00:00:00Z"}
    statuses = [{"name": "ferry", "state": state}]
    pod = {
        "metadata": about,
        "spec": {"containers": [{"name": "ferry", "image": "own:1"}]},
        "status": {"phase": phase, "containerStatuses": statuses, **status},
    }
    job = {"metadata": about, "spec": dict(job_spec), "status": {"active": 1}}
    return View([job], [pod], [{"involvedObject": {"uid": "u"}, **e} for e in events]).observed()


def disrupted(reason):
    return {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": reason}]}


@pytest.mark.parametrize(
    ("ended", "status", "words"),
    [
        ("OOMKilled", {}, "more memory than it may"),
        ("Error", {"reason": "Evicted", "message": "Low on disk. "}, "was evicted: Low on disk"),
        ("Error", disrupted("PreemptionByScheduler"), "for one of higher priority"),
    ],
)
def test_endings(ended, status, words):
    seen = observed("Failed", {"terminated": {"exitCode": 137, "reason": ended}}, **status)
    assert seen.endings["p"].reason.endswith(words) and seen.stopped == ["p"]


def test_a_failed_pod_whose_message_is_blank_is_described_by_its_status():
    seen = observed("Failed", {"terminated": {"exitCode": 3, "message": "\n"}})
    assert seen.endings["p"].reason == "its pod p failed: status 3"


def test_a_pod_that_is_only_marked_failed_may_still_run():
    seen = observed("Failed", {"running": {}}, **disrupted("DeletionByPodGC"))
    assert "lost with its node" in seen.endings["p"].reason and not seen.stopped


@pytest.mark.parametrize(
    ("message", "tries", "is_final"),
    [
        ("own:1: not found", 1, True),
        ("dial tcp: i/o timeout", 2, False),
        ("dial tcp: i/o timeout", 3, True),
        ("toomanyrequests: slow down", 9, False),
    ],
)
def test_a_pull_is_given_up_only_when_that_is_certain(message, tries, is_final):
    events = [{"message": "Failed to pull image", "count": tries}]
    seen = observed(
        "Pending", {"waiting": {"reason": "ErrImagePull", "message": message}}, (), events
    )
    assert "cannot pull the image own:1" in seen.waiting and bool(seen.obstacle) == is_final


def test_a_pod_for_which_a_node_is_coming_says_so():
    unplaced = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no GPU"}]}
    events = [{"reason": "TriggeredScaleUp", "message": "pod triggered scale-up"}]
    assert observed("Pending", {}, **unplaced).waiting == "it is unschedulable: no GPU"
    assert "adding a node" in observed("Pending", {}, (), events, **unplaced).waiting


def test_a_suspended_job_waits():
    assert observed("Pending", {}, {"suspend": True}).waiting == "it is suspended"


@pytest.mark.parametrize(
    ("reason", "count", "minutes", "is_final"),
    [
        ("ProvisioningFailed", 2, 1, False),
        ("ProvisioningFailed", 3, 1, True),
        ("ExternalProvisioning", 9, 4, False),
        ("ExternalProvisioning", 9, 6, True),
    ],
)
def test_a_claim_is_given_up_once_its_provisioner_keeps_failing_or_stays_silent(
    reason, count, minutes, is_final
):
    created = datetime.now(timezone.utc) - timedelta(minutes=minutes)
    claim = {"metadata": {"creationTimestamp": created.isoformat()}, "status": {}}
    why = why_unbound(claim, [{"reason": reason, "count": count, "message": "no disks today"}])
    assert why.endswith("no disks today") if is_final else why is None
