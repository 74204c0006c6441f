"""Parses and merges sbatch's options by their long names, and adds a distributed job's."""

import re
import shlex
from collections.abc import Iterable

from gpuferry.core.model.slurm import expand_hostlist
from gpuferry.core.model.topology import Topology
from gpuferry.core.system.errors import UsageError
from gpuferry.plan.spec import Spec

Directives = dict[str, str | None]  # by long name; None for a flag

GPU_NAMES = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")

_GPU_SHARES = ("shard", "mps")  # resources that are parts of one GPU

_SHORT = {
    "A": "account",
    "a": "array",
    "B": "extra-node-info",
    "b": "begin",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "N": "nodes",
    "n": "ntasks",
    "O": "overcommit",
    "o": "output",
    "p": "partition",
    "Q": "quiet",
    "q": "qos",
    "S": "core-spec",
    "t": "time",
    "s": "oversubscribe",
    "v": "verbose",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
# Groups of mutually exclusive options: sbatch takes only one of each group.
_RIVALS = (
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("cpus-per-task", "cpus-per-gpu"),
    ("requeue", "no-requeue"),
)
_MEANINGFUL = {*_SHORT.values(), *GPU_NAMES, *sum(_RIVALS, ()), "gres", "signal", "ntasks-per-node"}
# These options set a job's name, start and output, and request no resources.
_NOT_RESOURCES = (
    *("job-name", "array", "begin", "deadline", "dependency", "hold", "kill-on-invalid-dep"),
    *("chdir", "input", "output", "error", "open-mode", "mail-type", "mail-user", "signal"),
    *("requeue", "no-requeue", "wait", "parsable", "quiet", "verbose", "wrap"),
)

# A distributed job asks Slurm for one task of ferry's on each node, in one or two components.
_OF_EVERY_PART = (
    *("partition", "account", "qos", "time", "reservation", "requeue", "no-requeue"),
    *("job-name", "chdir", "output", "error", "open-mode", "clusters"),
)
_OF_THE_WHOLE_ONLY = ("signal", "requeue", "error", "hold", "nodelist", "mail-type", "dependency")


def read(lines: Iterable[str], origin: str) -> Directives:
    found: Directives = {}
    for line in lines:
        try:
            words = shlex.split(re.sub(r"""(^|\s)#[^"']*$""", "", line))
        except ValueError:
            words = _before_comment(line, origin)
        found = override(found, _read_words(words, f"{origin} {line.strip()}"), is_one_source=True)
    return found


def override(
    weaker: Directives, stronger: Directives, *, is_one_source: bool = False
) -> Directives:
    beaten = {name for rivals in _RIVALS if stronger.keys() & set(rivals) for name in rivals}
    if asks_for_gpus(stronger) and not is_one_source:
        weaker = without_gpus(weaker)
    merged = {name: value for name, value in weaker.items() if name not in beaten} | stronger
    if weaker.get("gres") and stronger.get("gres") and not is_one_source:
        merged["gres"] = f"{weaker['gres']},{stronger['gres']}"
    # sbatch adds up --mail-type values instead of overriding them.
    if weaker.get("mail-type") and stronger.get("mail-type"):
        merged["mail-type"] = f"{weaker['mail-type']},{stronger['mail-type']}"
    return merged


def asks_for_gpus(directives: Directives) -> bool:
    return without_gpus(directives) != directives


def without_gpus(directives: Directives) -> Directives:
    kept = {name: value for name, value in directives.items() if name not in GPU_NAMES}
    resources = (kept.pop("gres", None) or "").split(",")
    others = [
        item for item in resources if item and item.partition(":")[0] not in ("gpu", *_GPU_SHARES)
    ]
    return kept | ({"gres": ",".join(others)} if others else {})


def shares_a_gpu(directives: Directives) -> bool:
    resources = (directives.get("gres") or "").split(",")
    return any(item.partition(":")[0] in _GPU_SHARES for item in resources)


def for_resources(directives: Directives) -> Directives:
    """Return the directives by which a site admits, routes and places a job."""
    return {name: value for name, value in directives.items() if name not in _NOT_RESOURCES}


def as_words(directives: Directives) -> list[str]:
    return [f"--{name}" + ("" if v is None else f"={v}") for name, v in directives.items()]


def as_line(word: str) -> str:
    name, equals, value = word.partition("=")
    if not re.fullmatch(r"[\w@%+=:,./&|\[\]()*-]*", value):
        value = shlex.quote(value.replace("\n", " "))
    return f"#SBATCH {name}{equals}{value}"


def _before_comment(line: str, origin: str) -> list[str]:
    """Split a line whose comment has a lone quote, as in `# don't change`."""
    try:
        return shlex.split(line, comments=True)
    except ValueError:
        raise UsageError(f"{origin} {line.strip()}: a quote is not closed") from None


def _read_words(words: list[str], where: str) -> Directives:
    found: Directives = {}
    while words:
        word = words.pop(0)
        if word.startswith("#"):
            break
        if word.lower() in ("hetjob", "packjob"):
            raise UsageError(f"{where}: ferry cannot run a heterogeneous job", "sbatch itself")
        if match := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word, re.DOTALL):
            name, value = _in_full(match[1]), match[2]
        elif word[:1] == "-" and word[1:2] in _SHORT:
            name, value = _SHORT[word[1]], word[2:] or None
        else:
            raise UsageError(
                f"{where}: {word!r} is not an option of sbatch",
                "--name=value, with two plain hyphens and no space around the =",
            )
        if value is None and words and not words[0].startswith(("-", "#")):
            value = words.pop(0)
        found[name] = value
    return found


def _in_full(name: str) -> str:
    """Expand an abbreviated name, such as `--cluster`, as sbatch does."""
    candidates = [known for known in _MEANINGFUL if known.startswith(name)]
    return candidates[0] if len(candidates) == 1 else name


def topology_with_nodes(topology: Topology, spec: Spec, job_id: str, asked: Directives) -> Topology:
    """Return the topology with its nodes named. A batch script may give their number."""
    if "array" in asked:
        raise UsageError("a job array cannot be a distributed job")
    if not spec.options.nodes:
        count = asked.get("nodes") or str(len(expand_hostlist(asked.get("nodelist") or "")) or 1)
        if not count.isdigit():
            raise UsageError(f"ferry has to know the number of nodes, not {count}", "--nodes N")
        if topology.shards and not asked.keys() & {"nodes", "nodelist"}:
            raise UsageError(
                "only a job can see what a cluster's nodes hold",
                "--sbatch=--nodelist=NODES for those with the partitions, or --nodes N",
            )
        topology = topology._replace(nodes=int(count), most_nodes=int(count))
    return topology.with_unplaced_nodes(job_id)


def for_workers(topology: Topology, asked: Directives) -> Directives:
    kept = {name: value for name, value in asked.items() if name != "ntasks"}
    if "gpus" in kept:  # --gpus would be the total over all nodes
        kept["gpus-per-node"] = kept.pop("gpus")
    return {**kept, "nodes": str(topology.nodes), "ntasks-per-node": "1"}


def for_servers(spec: Spec, final: Directives) -> list[str]:
    """Return a second component, so that servers' nodes come with the workers' and have no GPU."""
    if not (spec.shape and spec.shape.server_nodes):
        return []
    own: Directives = {name: value for name, value in final.items() if name in _OF_EVERY_PART}
    own.update({"nodes": str(spec.shape.server_nodes), "ntasks-per-node": "1"})
    if spec.options.cpus:
        own["cpus-per-task"] = str(spec.options.cpus)
    if memory := spec.options.ps_memory or spec.options.memory:
        own["mem"] = f"{memory}M"
    return ["hetjob", *as_words(own)]


def for_the_command_line(spec: Spec, options: Directives) -> Directives:
    """Keep the options that suit every component, since sbatch applies them to all."""
    if spec.shape and spec.shape.server_nodes:
        return {name: value for name, value in options.items() if name in _OF_EVERY_PART}
    return options


def for_extra_node(spec: Spec, final: Directives) -> list[str]:
    """Return the options for a job that adds one node to an elastic job."""
    if not (spec.shape and spec.shape.is_elastic):
        return []
    own = {name: value for name, value in final.items() if name not in _OF_THE_WHOLE_ONLY}
    log = (final["output"] or "").replace("slurm.log", "annex.log")
    return as_words({**own, "nodes": "1", "chdir": "/", "output": log, "no-requeue": None})
