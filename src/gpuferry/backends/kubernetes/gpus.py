"""Lists and selects a Kubernetes cluster's GPUs, as far as the user may see them."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from gpuferry.backends.kubernetes.kubectl import Forbidden, Kubectl
from gpuferry.core.model.gpu import GpuRequest, is_model
from gpuferry.core.system.records import Json
from gpuferry.plan.config import PodSettings

_MEMORY_LABEL = "nvidia.com/gpu.memory"
_REPORTED_SHARE = 0.92  # a GPU reports at least this share of its advertised memory
_ACTIVE = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"


def nodes_with_gpus(kubectl: Kubectl, resource: str) -> list[Json] | None:
    """Return the nodes that have GPUs at present, or None if the user may not list nodes."""
    with suppress(Forbidden):
        nodes = kubectl.items("nodes")
        return [node for node in nodes if _count(node["status"].get("capacity"), resource)]
    return None


def affinity(request: GpuRequest, label: str, nodes: Sequence[Json] | None) -> list[Json]:
    """Return node affinity terms for the GPU request, with the model spelt as on the nodes."""
    terms: list[Json] = []
    if request.model:
        values = [value for value in _models(label, nodes) if is_model(value, request.model)]
        terms.append({"key": label, "operator": "In", "values": values or [request.model]})
    if request.memory_mib:
        least = str(int(request.memory_mib * _REPORTED_SHARE))
        terms.append({"key": _MEMORY_LABEL, "operator": "Gt", "values": [least]})
    return terms


def shortage(request: GpuRequest, settings: PodSettings, nodes: Sequence[Json]) -> str | None:
    """Say why the job will wait if no node suits it, as when a node pool is scaled to zero."""
    models = _models(settings.gpu_label, nodes)
    waits = "so the job waits for the cluster to add one"
    if request.model and not any(is_model(value, request.model) for value in models):
        others = f"; there are {', '.join(models)}" if models else ""
        return (
            f"no node's {settings.gpu_label} is {request.model} at present, {waits} with exactly "
            f"that label; a label is usually a whole name, such as NVIDIA-A100-SXM4-80GB{others}"
        )
    if not nodes:
        return f"no node has {settings.gpu_resource} at present, {waits}; --gpus 0 uses the CPU"
    return None


def _models(label: str, nodes: Sequence[Json] | None) -> list[str]:
    return sorted({node["metadata"]["labels"].get(label) for node in nodes or ()} - {None})


def overview(kubectl: Kubectl, settings: PodSettings, say: Callable[[str], None]) -> list[Json]:
    """Return a row for each GPU. Kubernetes only counts them, and knows no index or load."""
    resource = settings.gpu_resource
    nodes = nodes_with_gpus(kubectl, resource)
    try:
        pods = kubectl.items("pods", "--all-namespaces", _ACTIVE)
    except Forbidden:
        pods = kubectl.items("pods", _ACTIVE)
        if nodes is not None:
            say("you may see only your own namespace's pods, so others may use the free ones")
    users: dict[str, list[str]] = {}
    for pod in pods:
        if node_name := pod["spec"].get("nodeName"):
            limits = (each["resources"].get("limits") for each in pod["spec"]["containers"])
            taken = sum(_count(each, resource) for each in limits)
            users.setdefault(node_name, []).extend([pod["metadata"]["name"]] * taken)
    if nodes is None:
        rows = [_row(name, n, user) for name, on in users.items() for n, user in enumerate(on)]
        left = _left_of_quota(kubectl, resource)
        quota = "it has no quota" if left is None else f"its quota leaves {left}"
        say(f"you may not see the nodes; your namespace uses {len(rows)} GPUs, and {quota}")
        return rows + [_row("quota", n, None) for n in range(left or 0)]
    return [row for node in nodes for row in _rows(node, settings, users)]


def _rows(node: Json, settings: PodSettings, users: dict[str, list[str]]) -> list[Json]:
    name, labels = node["metadata"]["name"], node["metadata"]["labels"]
    conditions = {c["type"]: c["status"] for c in node["status"].get("conditions", ())}
    fault = "the node is cordoned" if node["spec"].get("unschedulable") else None
    fault = fault if conditions.get("Ready") == "True" else "the node is not ready"
    on, rows = users.get(name, []), []
    for index in range(_count(node["status"]["capacity"], settings.gpu_resource)):
        is_sound = index < _count(node["status"].get("allocatable"), settings.gpu_resource)
        row = _row(name, index, on[index] if index < len(on) else None)
        row["name"] = labels.get(settings.gpu_label, "GPU")
        if labels.get(_MEMORY_LABEL, "").isdigit():
            row["memory_total_mib"] = int(labels[_MEMORY_LABEL])
        if not row["users"] and (fault or not is_sound):
            row.update(state="broken", fault=fault or "its device plugin calls it unhealthy")
        rows.append(row)
    return rows


def _row(host: str, index: int, user: str | None) -> Json:
    unknown = ("uuid", "memory_total_mib", "memory_used_mib", "load_percent", "capability")
    return {
        **dict.fromkeys((*unknown, "reserved_by", "fault")),
        "host": host,
        "index": index,
        "name": "GPU",
        "users": [user] if user else [],
        "state": "busy" if user else "free",
    }


def _left_of_quota(kubectl: Kubectl, resource: str) -> int | None:
    key = f"requests.{resource}"
    with suppress(Forbidden):
        statuses = [quota.get("status", {}) for quota in kubectl.items("resourcequotas")]
        limited = [status for status in statuses if key in status.get("hard", {})]
        return min(
            (_count(s["hard"], key) - _count(s.get("used"), key) for s in limited), default=None
        )
    return None


def _count(amounts: Json | None, key: str) -> int:
    amount = (amounts or {}).get(key, "")
    return int(amount) if amount.isdigit() else 0
