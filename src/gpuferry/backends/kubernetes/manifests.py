"""Builds the Kubernetes objects that ferry creates, without side effects."""

import base64
import copy
import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model import kubernetes
from gpuferry.core.model.kubernetes import HolderAccess
from gpuferry.core.model.plan import DEFAULT_GRACE_S
from gpuferry.core.model.topology import Topology
from gpuferry.core.system import files, records
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import PACKAGE_FOLDER, PYTHON_FLAGS
from gpuferry.link import bundle
from gpuferry.plan.config import DEFAULT_ROOT, TOLERATION, PodSettings, Target
from gpuferry.plan.options import Options
from gpuferry.plan.spec import Spec

STOCK_IMAGE = "python:3.12"  # with gcc and git, unlike the slim one
CONTAINER = "ferry"
GPU = "nvidia.com/gpu"
DISK = "ephemeral-storage"
HOLDER_LABEL = "gpuferry/holder"
JOB_LABEL = "gpuferry/job"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
IMAGE_ANNOTATION = "gpuferry/image"  # on the holder's claim

_SERVICE_LABEL = "gpuferry/service"  # only the holder's pod has this label
_ANY_USER = _ANY_GROUP = 1000
_HOLDER_RESOURCES = {"cpu": "500m", "memory": "1Gi", DISK: "1Gi"}

_MOUNT = "/ferry"
_SPARE_PODS = 3  # replacements for pods that are lost before their attempt starts
_IDLE_WITH_A_VOLUME_S = 600
_SECRETS_LINGER_S = 60
_AGENT = Path(PACKAGE_FOLDER, "agent")
# GKE mounts the driver in /usr/local/nvidia, where only NVIDIA's own images look.
_FIND_DRIVER = (
    '[ -d /usr/local/nvidia ] && export PATH="$PATH:/usr/local/nvidia/bin" '
    'LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"; '
)
_NOT_TO_BE_MOVED = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


class Site(NamedTuple):
    """The names, folder and settings of one user's holder in a namespace."""

    holder: str  # the name of the holder's Job, claim and Service
    root: str
    settings: PodSettings

    @classmethod
    def of(cls, target: Target, user: str) -> "Site":
        own = re.sub(r"[^\w.-]+", "-", user) if target.root == DEFAULT_ROOT else target.root
        root = f"{_MOUNT}/{'/'.join(re.findall(r'[^/~.][^/]*', own)) or 'root'}"
        # Users who share a folder on a volume must share its holder, and so the holder's labels.
        place = json.dumps([target.pods.volume or f"of {user}", root])
        return cls(f"ferry-holder-{files.digest_of(place.encode())[:10]}", root, target.pods)


def claim(site: Site) -> Json:
    """Return the claim for a volume that only the holder mounts."""
    spec: Json = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{site.settings.volume_size}Mi"}},
    }
    if site.settings.storage_class:
        spec["storageClassName"] = site.settings.storage_class
    return _of_the_holder(site, "PersistentVolumeClaim", spec)


def service(site: Site) -> Json:
    """Return the Service by whose address pods find the holder, and any replacement of it."""
    spec = {
        "selector": {_SERVICE_LABEL: site.holder},
        "ports": [{"name": "tcp-ferry", "port": kubernetes.HOLDER_PORT}],
        "ipFamilies": ["IPv4"],
    }
    return _of_the_holder(site, "Service", spec)


def holder(site: Site, image: str, service_address: str | None, queue: str | None) -> Json:
    """Return the holder's Job. Given a Service's address, the pod mounts the holder's claim."""
    port = 0 if site.settings.volume else kubernetes.HOLDER_PORT
    idle_s = _IDLE_WITH_A_VOLUME_S if site.settings.volume else site.settings.hold
    call = f"hold({site.root!r}, {port}, {idle_s}, {bundle.digest()!r})"
    code = f"{(_AGENT / 'schedulers/kubernetes/holder.py').read_text()}{call}\n"
    volume = site.holder if service_address else site.settings.volume or None
    pod = _pod(site, image, ["-c", code], _holder_resources(site), volume)
    if service_address:
        pod["metadata"]["labels"][_SERVICE_LABEL] = site.holder
        variable = {"name": kubernetes.SERVICE_ADDRESS, "value": service_address}
        pod["spec"]["containers"][0]["env"].append(variable)
    pod["spec"].update(restartPolicy="OnFailure", terminationGracePeriodSeconds=1)
    labels = {HOLDER_LABEL: site.holder}
    return _job(site.holder, labels, queue, pod, ttlSecondsAfterFinished=0, backoffLimit=10**6)


def _holder_resources(site: Site) -> Json:
    """Return equal requests and limits, which quotas and Autopilot expect."""
    own = dict(site.settings.holder_resources)
    requests = {**_HOLDER_RESOURCES, **own}
    limits = dict(requests)
    # With no volume, every job's files are on the holder's disk, so it gets no limit.
    if site.settings.volume is False and DISK not in own:
        del limits[DISK]
    return {"requests": requests, "limits": limits}


def confined(job: Json) -> Json:
    """Add what Pod Security's level `restricted` demands, unless the user's patch sets it."""
    pod = job["spec"]["template"]["spec"]
    user = {"runAsNonRoot": True, "runAsUser": _ANY_USER}
    seccomp = {"seccompProfile": {"type": "RuntimeDefault"}}
    pod["securityContext"] = {**user, **seccomp, **(pod.get("securityContext") or {})}
    powerless = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    for container in (*pod["containers"], *pod.get("initContainers", ())):
        container["securityContext"] = {**powerless, **(container.get("securityContext") or {})}
        if container["name"] == CONTAINER:
            container["env"].append({"name": kubernetes.CONFINED, "value": "1"})
    return job


def with_disk(job: Json, size_mib: int, *, is_limited: bool) -> Json:
    """Return a copy whose pods request `size_mib` of disk, also as a limit if `is_limited`."""
    job = copy.deepcopy(job)
    [container] = job["spec"]["template"]["spec"]["containers"]
    for kind in ("requests", "limits") if is_limited else ("requests",):
        container["resources"].setdefault(kind, {})[DISK] = f"{size_mib}Mi"
    return job


def as_helper(job: Json, resources: Json) -> Json:
    """Remove the patch's resources, placement and sidecars, which are meant for workers."""
    pod = job["spec"]["template"]["spec"]
    for field in ("nodeSelector", "nodeName", "resourceClaims"):
        pod.pop(field, None)
    own = next(container for container in pod["containers"] if container["name"] == CONTAINER)
    elsewhere = {"matchExpressions": [{"key": f"{GPU}.present", "operator": "DoesNotExist"}]}
    preferences = [{"weight": 100, "preference": elsewhere}]
    pod["containers"] = [{**own, "resources": resources}]
    pod["affinity"] = {
        "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences}
    }
    return job


def as_holder(site: Site, job: Json, *, has_own_claim: bool) -> Json:
    """Make a patched Job fit to be the holder, which has to be able to write to its claim."""
    pod = as_helper(job, _holder_resources(site))["spec"]["template"]["spec"]
    [own] = pod["containers"]
    context = pod.get("securityContext") or {}
    user = (own.get("securityContext") or {}).get("runAsUser", context.get("runAsUser"))
    # The `python:` images run as root, and need no fsGroup.
    if has_own_claim and (user or not own["image"].startswith("python:")):
        # A new disk belongs to root. OnRootMismatch changes its group only once, which keeps the
        # modes of stored files.
        sharing = {"fsGroup": user or _ANY_GROUP, "fsGroupChangePolicy": "OnRootMismatch"}
        pod["securityContext"] = {**sharing, **context}
    return job


def jobs(
    site: Site,
    spec: Spec,
    job_id: str,
    topology: Topology | None,
    gpus: int,
    affinity: Sequence[Json],
) -> list[Json]:
    """Return the job's Job, and a second for parameter servers that have nodes of their own."""
    options = spec.options
    count = topology.nodes if topology else len(spec.sweep.rows) if spec.sweep else 1
    at_once = min(spec.sweep.max_parallel or count, count) if spec.sweep else count
    parts = [("", 0, count, at_once, gpus, options.memory)]
    if topology and (servers := topology.server_nodes):
        parts.append(("-ps", count, servers, servers, 0, options.ps_memory or options.memory))
    labels = {HOLDER_LABEL: site.holder, JOB_LABEL: job_id}
    has_secrets = options.secret or options.env_file or options.notify
    image, volume = options.image or STOCK_IMAGE, site.settings.volume or None
    start = [
        f"{kubernetes.SECRET_FOLDER}/start.py",
        kubernetes.WORKER_ROLE,
        site.root,
        bundle.digest(),
        job_id,
    ]
    made = []
    for suffix, first, completions, parallelism, number, memory_mib in parts:
        memory = memory_mib and f"{memory_mib}Mi"
        amounts = {site.settings.gpu_resource: number, "cpu": options.cpus, "memory": memory}
        limits = {name: str(amount) for name, amount in amounts.items() if amount}
        pod = _pod(site, image, [*start, str(first)], {"limits": limits}, volume)
        _equip_for_work(pod["spec"], name_of(job_id), affinity if number else ())
        if number:
            pod["spec"]["tolerations"].append(_toleration(f"{GPU}:NoSchedule"))
        pod["spec"]["terminationGracePeriodSeconds"] = termination_s(options)
        job = _job(
            name_of(job_id) + suffix,
            labels,
            options.queue,
            pod,
            completionMode="Indexed",
            completions=completions,
            parallelism=parallelism,
            backoffLimitPerIndex=options.retries * (completions if topology else 1) + _SPARE_PODS,
            podReplacementPolicy="Failed",
            # The Secret is deleted only with the Job, which also records how the pods ended. So an
            # ended Job is kept for long only if it has no secrets.
            ttlSecondsAfterFinished=_SECRETS_LINGER_S if has_secrets else int(site.settings.hold),
            **({"maxFailedIndexes": 0} if topology else {}),
        )
        made.append(job)
    return made


def termination_s(options: Options) -> int:
    """Return the time that a pod needs between its TERM and its KILL."""
    grace_s = DEFAULT_GRACE_S if options.grace is None else options.grace
    return math.ceil(grace_s) + kubernetes.DELIVERY_S


def secret(site: Site, job_id: str, given: HolderAccess, secrets: Mapping[str, str]) -> Json:
    def record(content: Json) -> bytes:
        return json.dumps({"version": records.VERSION, **content}).encode()

    contents = {
        "start.py": (_AGENT / "main/pod_boot.py").read_bytes(),
        "ticket.json": record(given._asdict()),
        "secrets.json": record({"values": secrets}),
        **({} if site.settings.volume else {"agent": bundle.packed()}),
    }
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name_of(job_id), "labels": {HOLDER_LABEL: site.holder}},
        "immutable": True,
        "data": {name: base64.b64encode(content).decode() for name, content in contents.items()},
    }


def name_of(job_id: str) -> str:
    return f"ferry-{job_id}"


def _of_the_holder(site: Site, kind: str, spec: Json) -> Json:
    metadata = {"name": site.holder, "labels": {HOLDER_LABEL: site.holder}}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}


def _job(
    name: str, labels: Mapping[str, str], queue: str | None, pod: Json, **settings: object
) -> Json:
    pod["metadata"]["labels"].update(labels)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": {**labels, **({QUEUE_LABEL: queue} if queue else {})}},
        "spec": {**settings, "template": pod},
    }


def _pod(
    site: Site, image: str, python_arguments: Sequence[str], resources: Json, volume: str | None
) -> Json:
    fields = {
        kubernetes.POD_NAME: "metadata.name",
        kubernetes.POD_ADDRESS: "status.podIP",
        kubernetes.NODE_NAME: "spec.nodeName",
    }
    variables: list[Json] = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
        for name, path in fields.items()
    ]
    if site.settings.gpu_resource in resources["limits"]:
        variables.append({"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility"})
    else:  # otherwise an NVIDIA image would expose all of the node's GPUs
        variables.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    line = (
        f"{_FIND_DRIVER}for p in python3 python; do "
        "$p -ISc 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null && "
        f'exec $p {shlex.join(PYTHON_FLAGS)} "$@"; done; exit {bundle.NO_PYTHON}'
    )
    source = {"persistentVolumeClaim": {"claimName": volume}} if volume else {"emptyDir": {}}
    container = {
        "name": CONTAINER,
        "image": image,
        "command": ["sh", "-c", line, "sh", *python_arguments],
        "env": variables,
        "resources": resources,
        "volumeMounts": [{"name": "ferry", "mountPath": _MOUNT}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "metadata": {"labels": {}, "annotations": dict(_NOT_TO_BE_MOVED)},
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "tolerations": list(map(_toleration, site.settings.tolerations)),
            "containers": [container],
            "volumes": [{"name": "ferry", **source}],
        },
    }


def _equip_for_work(pod: Json, secret_name: str, affinity: Sequence[Json]) -> None:
    [container] = pod["containers"]
    pod["volumes"] += [
        {"name": "ferry-secret", "secret": {"secretName": secret_name}},
        # PyTorch needs more than the default 64 MB of /dev/shm.
        {"name": "ferry-shm", "emptyDir": {"medium": "Memory"}},
    ]
    container["volumeMounts"] += [
        {"name": "ferry-secret", "mountPath": kubernetes.SECRET_FOLDER, "readOnly": True},
        {"name": "ferry-shm", "mountPath": "/dev/shm"},
    ]
    if affinity:
        terms = {"nodeSelectorTerms": [{"matchExpressions": list(affinity)}]}
        pod["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        }


def _toleration(text: str) -> Json:
    match = TOLERATION.fullmatch(text)
    assert match
    key, value, effect = match.groups()
    fields = {
        "key": key,
        "operator": "Equal" if value else "Exists",
        "value": value,
        "effect": effect,
    }
    return {name: field for name, field in fields.items() if field}
