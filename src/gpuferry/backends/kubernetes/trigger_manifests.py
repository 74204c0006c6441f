"""The objects by which a pipeline's step waits: its suspended Jobs, a trigger, and its account.

The trigger is a small pod that releases the Jobs once the earlier steps have succeeded.
"""

import copy
import json
from collections.abc import Sequence

from gpuferry.backends.kubernetes import manifests
from gpuferry.backends.kubernetes.kubectl import Kubectl
from gpuferry.backends.kubernetes.manifests import DISK, QUEUE_LABEL
from gpuferry.core.model.kubernetes import TRIGGER_ROLE, WORKER_ROLE
from gpuferry.core.system.records import Json
from gpuferry.core.system.threads import map_in_threads

ANNOTATION = "gpuferry/trigger"  # on a suspended Job: the name of its trigger's Job
NO_QUEUE = "ferry-waiting"  # no such queue exists, so Kueue admits nothing from it

_SUFFIX = "-trigger"
_RIGHTS = ("patch jobs", "create serviceaccounts", "create roles", "create rolebindings")
_RBAC = "rbac.authorization.k8s.io"
_RESOURCES = {"cpu": "100m", "memory": "256Mi", DISK: "1Gi"}
_POSTING_S = 15
_WITHOUT_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}


def missing_rights(kubectl: Kubectl) -> list[str]:
    """Return the rights that the user lacks for creating a trigger."""
    answers = map_in_threads(lambda right: kubectl.can_i(*right.split()), _RIGHTS)
    return [right for right, is_allowed in zip(_RIGHTS, answers, strict=True) if not is_allowed]


def suspended(job: Json, job_id: str) -> Json:
    job = copy.deepcopy(job)
    job["spec"]["suspend"] = True
    if QUEUE_LABEL in job["metadata"]["labels"]:
        job["metadata"]["labels"][QUEUE_LABEL] = NO_QUEUE
    job["metadata"]["annotations"] = {ANNOTATION: _name_of(job_id)}
    return job


def objects_for(jobs: Sequence[Json], job_id: str) -> list[Json]:
    """Return an account that may change these Jobs alone, and the trigger that runs under it."""
    name, labels = _name_of(job_id), jobs[0]["metadata"]["labels"]
    job_names = [job["metadata"]["name"] for job in jobs]
    metadata = {"name": name, "labels": labels}
    rule = {
        "apiGroups": ["batch"],
        "resources": ["jobs"],
        "resourceNames": job_names,
        "verbs": ["patch", "delete"],
    }
    binding = {
        "subjects": [{"kind": "ServiceAccount", "name": name}],
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name},
    }
    spec = {"backoffLimit": 10**6, "template": _pod(jobs[0], name, job_names)}
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        {"apiVersion": f"{_RBAC}/v1", "kind": "Role", "metadata": metadata, "rules": [rule]},
        {"apiVersion": f"{_RBAC}/v1", "kind": "RoleBinding", "metadata": metadata, **binding},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec},
    ]


def _pod(job: Json, account: str, job_names: Sequence[str]) -> Json:
    """Return the trigger's pod: a small copy of the job's, with its image, user and volume."""
    resources = {"requests": _RESOURCES, "limits": _RESOURCES}
    pod: Json = manifests.as_helper(copy.deepcopy(job), resources)["spec"]["template"]
    [container] = pod["spec"]["containers"]
    queue = job["metadata"]["labels"].get(QUEUE_LABEL)
    release = (
        {"metadata": {"labels": {QUEUE_LABEL: queue}}} if queue else {"spec": {"suspend": False}}
    )
    *words, _first_index = container["command"]
    words[words.index(WORKER_ROLE)] = TRIGGER_ROLE
    container["command"] = [*words, json.dumps(release), *job_names]
    others = (each for each in container["env"] if each["name"] != _WITHOUT_GPUS["name"])
    container["env"] = [*others, _WITHOUT_GPUS]
    pod["spec"].update(
        restartPolicy="OnFailure",
        serviceAccountName=account,
        automountServiceAccountToken=True,
        # Process 1 ignores TERM, so it has this long to notify that the job was cancelled.
        terminationGracePeriodSeconds=_POSTING_S,
    )
    return pod


def is_trigger(pod: Json) -> bool:
    return bool(pod["metadata"]["labels"].get("job-name", "").endswith(_SUFFIX))


def _name_of(job_id: str) -> str:
    return manifests.name_of(job_id) + _SUFFIX
