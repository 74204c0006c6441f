"""Applies the user's patch to a Job's pod, by way of `kubectl patch --local`."""

import json
from functools import lru_cache
from pathlib import Path

from gpuferry.backends.kubernetes.kubectl import Kubectl
from gpuferry.backends.kubernetes.manifests import CONTAINER
from gpuferry.core.system.errors import FerryError, UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import textfiles

_EXAMPLE = "spec: {runtimeClassName: nvidia}"


def patched(kubectl: Kubectl, job: Json, path: str | None) -> Json:
    if path is None:
        return job
    pod = {"apiVersion": "v1", "kind": "Pod", **job["spec"]["template"]}
    pod["metadata"] = {**pod["metadata"], "name": CONTAINER}
    patch, where = json.dumps(_read(Path(path)), default=str), textfiles.shown(Path(path))
    try:
        pod = json.loads(_merged(kubectl, json.dumps(pod), patch))
    except FerryError as error:
        raise UsageError(f"{where}: {error.message.partition(': ')[2]}", _EXAMPLE) from None
    for container in pod["spec"]["containers"]:
        if "image" not in container:
            raise UsageError(f"{where}: there is no container {container['name']}", CONTAINER)
    del pod["metadata"]["name"]
    template = {"metadata": pod["metadata"], "spec": pod["spec"]}
    return {**job, "spec": {**job["spec"], "template": template}}


def termination_s(path: str | None) -> int | None:
    """Return the patch's terminationGracePeriodSeconds, if it sets any."""
    spec = _read(Path(path)).get("spec") if path else None
    seconds = spec.get("terminationGracePeriodSeconds") if isinstance(spec, dict) else None
    return seconds if isinstance(seconds, int) else None


@lru_cache(maxsize=4)  # a job is rendered for each round trip
def _merged(kubectl: Kubectl, pod: str, patch: str) -> str:
    options = ("--local", "-f-", f"--patch={patch}", "--output=json")
    return kubectl.run("patch", *options, given=json.loads(pod))


def _read(path: Path) -> Json:
    import yaml

    where = textfiles.shown(path)
    try:
        patch = yaml.safe_load(textfiles.read_text(path)) or {}
    except yaml.YAMLError as error:
        raise UsageError(f"{where} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(patch, dict) or patch.keys() - {"apiVersion", "kind", "metadata", "spec"}:
        raise UsageError(f"{where} must be part of a pod, with `metadata` or `spec`", _EXAMPLE)
    if patch.get("kind", "Pod") != "Pod" or "template" in (patch.get("spec") or {}):
        raise UsageError(f"{where} must be part of a pod, not of a Job", _EXAMPLE)
    return patch
