"""Finds the Slurm nodes that could take a job, and how the site spells a model of GPU."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuferry.backends.slurm.directives import GPU_NAMES, Directives, shares_a_gpu
from gpuferry.core.model.gpu import is_model
from gpuferry.core.model.slurm import (
    ANY_GPU,
    Cluster,
    Nodes,
    expand_hostlist,
    gpus_in,
    node_facts_key,
    offers,
    seconds_in,
)
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import count_of, format_duration

_MIG_PROFILE = re.compile(r"\dg\.\d+gb")


class NodeRequest(NamedTuple):
    """What a job needs of each node, as read from its directives."""

    gpus: int
    gpu_type: str
    cpus: int
    memory_mib: int
    time_s: int | None
    nodes: int
    directives: Directives

    @classmethod
    def of(cls, directives: Directives) -> "NodeRequest":
        def number(name: str) -> int:
            return int((re.match(r"\d{1,18}", directives.get(name) or "") or [1])[0])

        gres = [f"gpu:{directives[name]}" for name in GPU_NAMES if directives.get(name)]
        gpus = gpus_in(gres[0] if gres else directives.get("gres") or "")
        gpu_type, count = next(iter(gpus.items()), (ANY_GPU, int(shares_a_gpu(directives))))
        is_total = directives.get("gpus") and directives.get("nodes") != "1"
        return cls(
            gpus=min(count, 1) if is_total else count,
            gpu_type=gpu_type,
            cpus=number("cpus-per-task"),
            memory_mib=_mebibytes(directives.get("mem") or ""),
            # A QOS can lift a partition's limit.
            time_s=None if "qos" in directives else seconds_in(directives.get("time") or ""),
            nodes=number("nodes"),
            directives=directives,
        )

    def __str__(self) -> str:
        parts = [
            self.gpus and count_of(self.gpus, f"{self.gpu_type} GPU".strip()),
            self.cpus > 1 and count_of(self.cpus, "CPU"),
            self.memory_mib and f"{self.memory_mib / 1024:.3g}G of memory",
            (feature := self.directives.get("constraint")) and f"the feature {feature}",
        ]
        each = ", ".join(str(part) for part in parts if part)
        time = f" for {format_duration(self.time_s)}" if self.time_s else ""
        return count_of(self.nodes, "node") + (f" with {each}" if each else "") + time

    def gpu_types_in(self, nodes: Nodes) -> list[str]:
        return [kind for kind in nodes.gpus if self.gpu_type in (ANY_GPU, kind)]

    def fitting(self, candidates: Sequence[Nodes]) -> list[Nodes]:
        fit = [nodes for nodes in candidates if self._fits(nodes)]
        return [
            nodes
            for nodes in fit
            if sum(n.number for n in fit if n.partition == nodes.partition) >= self.nodes
        ]

    def fits_time_of(self, nodes: Nodes) -> bool:
        return (self.time_s or 0) <= (nodes.time_limit_s or float("inf"))

    def _fits(self, nodes: Nodes) -> bool:
        names = set(expand_hostlist(nodes.names))
        wanted = self.directives.get("nodelist") or ""
        return (
            sum(nodes.gpus[kind] for kind in self.gpu_types_in(nodes)) >= self.gpus
            and nodes.cpus >= self.cpus
            and nodes.memory_mib >= self.memory_mib
            and self.fits_time_of(nodes)
            and _has_features(nodes, self.directives.get("constraint") or "")
            and bool(names - set(expand_hostlist(self.directives.get("exclude") or "")))
            and (not wanted or "/" in wanted or bool(names & set(expand_hostlist(wanted))))
        )


def named_partitions(cluster: Cluster, directives: Directives) -> list[Nodes] | None:
    """Return the nodes of the named partitions, or of all.

    Return None where only Slurm can judge: for a hidden partition, or another cluster's.
    """
    names = set(filter(None, (directives.get("partition") or "").split(",")))
    is_elsewhere = directives.get("clusters", cluster.name) != cluster.name
    if is_elsewhere or not cluster.nodes or names - {nodes.partition for nodes in cluster.nodes}:
        return None
    return [nodes for nodes in cluster.nodes if not names or nodes.partition in names]


def spell_model(model: str, cluster: Cluster, among: Sequence[Nodes]) -> tuple[str, str]:
    """Return the GPU type and the constraint that name a model at this site.

    One or both are empty.
    """
    types = sorted({kind for nodes in among for kind in nodes.gpus if kind})

    def seen(kind: str | None) -> list[str]:
        keys = tuple(node_facts_key(nodes.partition, kind or "") for nodes in among)
        return [
            gpu["name"]
            for key, facts in cluster.seen.items()
            if (key in keys if kind else key.startswith(keys))
            for gpu in facts.get("gpus", ())
        ]

    matches = _matches(model, {kind: [kind, *seen(kind)] for kind in types})
    if len(matches) == 1:
        return matches[0], ""
    if constraint := constraint_for(model, [nodes for nodes in among if nodes.gpus]):
        return ANY_GPU, constraint
    if matches:
        raise FerryError(
            f"{model} could be any of {', '.join(matches)}, and Slurm takes one",
            f"--gpus {matches[0]}:1",
        )
    if not types and (names := seen(None)) and all(is_model(name, model) for name in names):
        return ANY_GPU, ""
    raise refusal(cluster, f"Slurm knows no GPU as {model} there")


def constraint_for(model: str, among: Sequence[Nodes]) -> str:
    """Return a constraint that any node feature with this model in its name satisfies."""
    features = sorted({name for nodes in among for name in nodes.features})
    return "|".join(_matches(model, {name: [name] for name in features}))


def refusal(cluster: Cluster, why: str, hint: str | None = None) -> FerryError:
    opening = f"{why}  " if why.endswith("\n") else f"{why}. "
    return FerryError(
        f"{opening}Cluster {cluster.name} offers:{offers(cluster.nodes)}",
        hint or "a --partition, --gpus, --cpus, --memory and --time that fit one of these",
    )


def _matches(model: str, names_of: dict[str, list[str]]) -> list[str]:
    if exact := [word for word in names_of if word.lower() == model.lower()]:
        return exact[:1]
    matches = [word for word, names in names_of.items() if any(is_model(n, model) for n in names)]
    return [word for word in matches if not _MIG_PROFILE.search(word)] or matches


def _has_features(nodes: Nodes, constraint: str) -> bool:
    """Test the nodes against `a&b` or `a|b`. A more complex constraint is left to Slurm."""
    if re.search(r"[\[(*,]", constraint) or ("&" in constraint and "|" in constraint):
        return True
    having = [name in nodes.features for name in re.split("[&|]", constraint) if name]
    return any(having) if "|" in constraint else all(having)


def _mebibytes(size: str) -> int:
    match = re.fullmatch(r"(\d{1,18})([KMGT]?)B?", size.upper())
    return int(int(match[1]) * 1024.0 ** ("KMGT".index(match[2] or "M") - 1)) if match else 0
