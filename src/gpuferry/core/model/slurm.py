"""A Slurm cluster as planning sees it, and parsers for Slurm's GRES, time and host notations."""

from __future__ import annotations

import re
from collections import Counter
from itertools import product
from typing import NamedTuple, Sequence

from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.quantities import count_of, format_duration
from gpuferry.core.system.records import Json, from_json

ANY_GPU = ""  # the type of a GPU that the site has given none
NO_GPU = "no GPU"
UNSHARED_ROOT = "the compute nodes cannot use"  # in a job's reason, if nodes cannot use the root
MAX_HOSTLIST_NAMES = 100_000  # Slurm itself takes no more than 65,536 nodes


class Nodes(NamedTuple):
    """Nodes of one partition that are alike."""

    partition: str
    names: str  # a host list
    number: int  # how many such nodes there are
    cpus: int
    memory_mib: int
    gpus: dict[str, int]  # how many GPUs each node has, by type
    features: Sequence[str]
    time_limit_s: int | None
    is_default: bool
    is_up: bool  # at least one of these nodes is up


class Cluster(NamedTuple):
    name: str
    nodes: Sequence[Nodes]
    seen: dict[str, Json]  # compute nodes' facts from earlier jobs, by `node_facts_key`
    gpu_option: str  # `gres` or `gpus`
    largest_array: int
    root: str
    agent: Sequence[str]  # the command that starts the agent there
    # Whether `GresTypes` has `gpu`. Where the nodes are private, nothing else shows that.
    has_gpu_resource: bool = True

    @property
    def has_default(self) -> bool:
        """Whether a partition is the default. If none is, a site plug-in probably chooses one."""
        return any(nodes.is_default for nodes in self.nodes)

    @classmethod
    def from_json(cls, record: Json) -> Cluster:
        return from_json(cls, record)._replace(nodes=[from_json(Nodes, n) for n in record["nodes"]])


class SbatchAnswer(NamedTuple):
    """What `sbatch --test-only` says to a request. The defaults stand for no answer."""

    is_accepted: bool = False
    partition: str | None = None  # where the site would put the job
    refusal: str = ""
    has_corrected_facts: bool = False  # the refusal showed how the site wants GPUs asked for

    @property
    def lacks_nodes(self) -> bool:
        """Whether `--test-only` found no node. Unlike a real sbatch, it skips drained nodes."""
        return bool(re.search("node configuration is not available|node not avail", self.refusal))

    @property
    def is_final(self) -> bool:
        """Whether sbatch itself is sure to refuse the request too."""
        return bool(self.refusal) and not self.lacks_nodes


class RootCandidate(NamedTuple):
    """A folder that could be a target's root, and the room that it has within any quota."""

    path: str
    free_bytes: int
    free_files: int | None
    quota: str  # the quota's use and limits, in words


class UserResources(NamedTuple):
    """What a user has on a cluster."""

    accounts: dict[str, list[str]]  # by account, the QOS that the account may use
    default_account: str | None
    partitions: dict[str, list[str]]  # by partition, the user's accounts that it bars
    folders: Sequence[RootCandidate]  # the present root comes first

    @classmethod
    def from_json(cls, record: Json) -> UserResources:
        folders = [from_json(RootCandidate, folder) for folder in record["folders"]]
        return from_json(cls, record)._replace(folders=folders)


def node_facts_key(partition: str, gpu_type: str) -> str:
    return f"{partition}/{gpu_type}"


def is_number(text: str) -> bool:
    """Say whether `int` accepts the text, which `str.isdigit` does not guarantee."""
    return bool(re.fullmatch(r"[0-9]{1,18}", text))


def gpus_in(gres: str) -> dict[str, int]:
    """Count the GPUs by type in a GRES string such as `gpu:a100:4(S:0-1),gpu:2,shard:8`."""
    found: Counter[str] = Counter()
    for item in re.sub(r"\([^)]*\)", "", gres).split(","):
        name, *rest = item.strip().split(":")
        if name in ("gpu", "gres/gpu"):
            number = int(rest.pop()) if rest and is_number(rest[-1]) else 1
            found[next((w for w in rest if w and w != "no_consume"), ANY_GPU)] += number
    return dict(found)


def seconds_in(limit: str) -> int | None:
    """Parse a time limit such as `MIN`, `MIN:SEC`, `H:MIN:SEC` or `DAYS-H`. None is no limit."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", limit.strip())
    if not (match and all(map(is_number, filter(None, match.groups())))):
        return None
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] or match[4]:
        return ((days * 24 + first) * 60 + second) * 60 + third or None
    return first * 60 + second or None


def offers(nodes: Sequence[Nodes]) -> str:
    """Describe what each partition has, as indented lines for an error message."""
    counts: Counter[tuple[str, str]] = Counter()
    for group in nodes:
        gpus = " and ".join(f"{n} {kind or 'GPU'}" for kind, n in group.gpus.items()) or NO_GPU
        limit = format_duration(group.time_limit_s) if group.time_limit_s else None
        each = f"{gpus}, {count_of(group.cpus, 'CPU')}, {group.memory_mib / 1024:.3g}G of memory"
        name = f"{group.partition} (the default)" if group.is_default else group.partition
        counts[name, each + (f"; up to {limit}" if limit else "")] += group.number
    return "".join(
        f"\n    {name}: {count_of(number, 'node')} with {each}"
        for (name, each), number in counts.items()
    )


def expand_hostlist(hostlist: str) -> list[str]:
    """List the names in a host list such as `gpu[01-03,07],big1`."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", hostlist):
        choices, combinations = [], 1
        for index, piece in enumerate(re.split(r"\[([^\]]*)\]", pattern)):
            choices.append(expand_ranges(piece) if index % 2 else [piece])
            combinations *= len(choices[-1])
            _check_count(len(names) + combinations, hostlist)
        names += map("".join, product(*choices))
    return names


def expand_ranges(ranges: str) -> list[str]:
    """List the numbers in ranges such as `01-03,07`. A range's first number sets the width."""
    found: list[str] = []
    for first, last in re.findall(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", ranges):
        low, high = int(first), int(last or first)
        _check_count(len(found) + high - low + 1, ranges)
        found += (str(number).zfill(len(first)) for number in range(low, high + 1))
    return found


def _check_count(count: int, text: str) -> None:
    if count > MAX_HOSTLIST_NAMES:
        raise FerryError(f"the list {text[:60]} has more than {MAX_HOSTLIST_NAMES:,} members")
