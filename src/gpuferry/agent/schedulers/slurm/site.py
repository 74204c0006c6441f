"""Reads a Slurm cluster's partitions, nodes and GPUs."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from gpuferry.agent.schedulers.node_facts import NodeFacts
from gpuferry.agent.schedulers.slurm import commands
from gpuferry.agent.schedulers.slurm.commands import Refused, Unreachable
from gpuferry.agent.store.root import Root
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.slurm import (
    ANY_GPU,
    Cluster,
    Nodes,
    SbatchAnswer,
    expand_ranges,
    gpus_in,
    is_number,
    seconds_in,
)
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import this_machine
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import agent_command

_SETTINGS_LAST_S = 24 * 3600
_MOST_GPUS = 1024  # of a node
_NODE_FIELDS = ("Partition", "NodeList", "NodeAIOT", "CPUs", "Memory", "Gres", "Time", "Features")
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|inval|unknown|future|.*\*")
_SET_ASIDE = re.compile(r"reserved|maint")


class Site:
    """The cluster that this machine submits to. Several clusters can share one home."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._nodes: list[Json] | None = None
        self.cache = root.slurm / "logins" / _file_name(this_machine())

    def describe(self) -> Cluster:
        settings = self._settings()
        folder = _folder(self._root, settings["name"])
        seen = _node_facts(self._root, settings["name"]).read()
        return Cluster(
            name=settings["name"],
            nodes=[records.from_json(Nodes, group) for group in self._read_nodes()],
            seen={kind: found[-1] for kind, found in seen.items()},
            gpu_option=(records.read(folder / "site.json") or {}).get("gpu_option", "gres"),
            largest_array=settings["largest_array"],
            root=str(self._root.path),
            agent=agent_command("")[:-1],
            has_gpu_resource=settings.get("has_gpu_resource", True),
        )

    def name(self) -> str:
        return str(self._settings()["name"])

    def learn_gpu_option(self, used: str | None, complaint: str) -> bool:
        """Switch between `--gres` and `--gpus` if a refusal names the other. Say whether it did."""
        other = {"gres": "gpus", "gpus": "gres"}.get(used or "")
        if not (other and f"--{other}" in complaint):
            return False
        folder = files.private_folder(_folder(self._root, self.name()))
        records.write(folder / "site.json", {"gpu_option": other})
        return True

    def verdict(self, options: Sequence[str]) -> SbatchAnswer:
        found = commands.test_only(options)
        used = re.search(r"^--(gres(?==.*\bgpu:)|gpus(?==))", "\n".join(options), re.MULTILINE)
        is_corrected = self.learn_gpu_option(used[1] if used else None, found.refusal)
        return found._replace(has_corrected_facts=is_corrected)

    def _settings(self) -> Json:
        known = records.read(self.cache / "settings.json")
        if known and time.time() - known["read"] < _SETTINGS_LAST_S:
            return known
        try:
            settings = _read_settings()
        except Unreachable:
            if known:
                return known
            raise
        self._keep("settings.json", {**settings, "read": time.time()})
        return settings

    def _read_nodes(self) -> list[Json]:
        """Ask `sinfo` once. If the controller is unreachable, return the last saved answer."""
        if self._nodes is None:
            known = (records.read(self.cache / "nodes.json") or {}).get("nodes")
            try:
                rows = _sinfo(_NODE_FIELDS, "--exact") or []
                self._nodes = [records.to_json(_nodes(*row)) for row in sorted(rows) if row[1]]
            except Unreachable:
                if known is None:
                    raise
                self._nodes = known
            if self._nodes != known:
                self._keep("nodes.json", {"nodes": self._nodes})
        return self._nodes

    def _keep(self, name: str, record: Json) -> None:
        with suppress(OSError):  # on a full disk, `ls` and `clean` still have to work
            records.write(files.private_folder(self.cache) / name, record)


def record_node(root: Root, cluster: str, kind: str, facts: HostFacts) -> None:
    _node_facts(root, cluster).record(_file_name(kind), kind, facts)


def _node_facts(root: Root, cluster: str) -> NodeFacts:
    return NodeFacts(_folder(root, cluster) / "nodes", "key")


def gpu_overview() -> list[Json]:
    """Return each GPU of each node. Slurm knows neither their memory nor their load."""
    fields = ("NodeList", "PartitionName", "Gres", "GresUsed", "StateLong")
    gpus: dict[tuple[str, int], Json] = {}
    if (rows := _sinfo(fields, "--Node")) is None:
        raise FerryError(
            "this cluster hides its nodes from users (PrivateData)",
            "the site's documentation for its GPUs; jobs run all the same",
        )
    for node, partition, gres, used, state in rows:
        for index, (gpu_type, is_busy) in enumerate(_each_gpu(gres, used)):
            idle = "reserved" if _SET_ASIDE.match(state) else "free"
            fault = f"the node is {state}" if _OUT_OF_SERVICE.match(state) else None
            gpu: Json = {
                **dict.fromkeys(("uuid", "memory_total_mib", "memory_used_mib", "load_percent")),
                "host": node,
                "index": index,
                "name": gpu_type or "GPU",
                "capability": None,
                "reserved_by": None,
                "users": [],
                "state": "busy" if is_busy else "broken" if fault else idle,
                "fault": fault,
                "partitions": [],
            }
            gpus.setdefault((node, index), gpu)["partitions"].append(partition)
    return list(gpus.values())


def _sinfo(fields: Sequence[str], *options: str) -> list[list[str]] | None:
    """Return rows of `sinfo`, or None at a site that keeps its nodes or partitions private."""
    try:
        return commands.table("sinfo", fields, *options)
    except Refused as refusal:
        if "Access/permission denied" not in refusal.message:
            raise
        return None


def _read_settings() -> Json:
    found = commands.configuration()
    largest_array = found.get("MaxArraySize", "0").strip()
    if "ClusterName" not in found or not is_number(largest_array):
        raise Unreachable("scontrol show config gave no ClusterName and MaxArraySize")
    return {
        "name": found["ClusterName"],
        "largest_array": int(largest_array),
        "has_gpu_resource": "gpu" in found.get("GresTypes", "").strip().split(","),
    }


def _each_gpu(gres: str, used: str) -> list[tuple[str, bool]]:
    if sum(gpus_in(gres).values()) > _MOST_GPUS:
        raise Unreachable(f"sinfo shows a node with more than {_MOST_GPUS:,} GPUs: {gres}")
    types = [gpu_type for gpu_type, number in gpus_in(gres).items() for _ in range(number)]
    listed = ",".join(re.findall(r"\bgpu:[^,(]*(?:\(null\)[^,(]*)?\(IDX:([^)]*)\)", used))
    busy = set(map(int, expand_ranges(listed)))
    if not busy:  # where the site names no device files, Slurm gives only counts
        for gpu_type, number in gpus_in(used).items():
            busy.update([i for i, t in enumerate(types) if gpu_type in (t, ANY_GPU)][:number])
    return [(gpu_type, index in busy) for index, gpu_type in enumerate(types)]


def _nodes(
    partition: str, names: str, counts: str, cpus: str, mib: str, gres: str, limit: str, tags: str
) -> Nodes:
    figures = [*counts.split("/")[2:], cpus.rstrip("+"), mib.rstrip("+")]
    if len(figures) != 4 or not all(map(is_number, figures)):
        raise Unreachable(f"sinfo gave no numbers for {names}, but {counts}, {cpus} and {mib}")
    out_of_service, number, cpus_each, memory_mib = map(int, figures)
    return Nodes(
        partition=partition.rstrip("*"),
        names=names,
        number=number,
        cpus=cpus_each,
        memory_mib=memory_mib,
        gpus=gpus_in(gres),
        features=[] if tags == "(null)" else tags.split(","),
        time_limit_s=seconds_in(limit),
        is_default=partition.endswith("*"),
        is_up=out_of_service < number,
    )


def _folder(root: Root, cluster: str) -> Path:
    return root.slurm / "clusters" / _file_name(cluster)


def _file_name(text: str) -> str:
    return files.digest_of(text.encode())[:16]
