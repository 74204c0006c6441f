"""The options of `run`: one table, from which both the command line and the files are read."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuferry.agent.distributed.shape import LAUNCHERS, NO_LAUNCHER
from gpuferry.agent.errors import UsageError
from gpuferry.agent.plan import KUBERNETES, SCHEDULERS, SLURM, SPARK
from gpuferry.agent.records import Json
from gpuferry.plan.units import parse_duration, parse_size


class Options(NamedTuple):
    """Checked values. `data`, `link` and `cache` hold paths from the top of the project."""

    on: str | None = None
    gpus: tuple[str | None, int] | None = None  # model, number
    gpu_ids: Sequence[int] | None = None
    gpu_memory: int | None = None  # MiB
    share: bool = False
    cpus: int | None = None
    memory: int | None = None  # MiB
    time: float | None = None
    idle: float | None = None
    name: str | None = None
    env: Mapping[str, str] = {}
    env_file: Sequence[str] = ()
    secret: Sequence[str] = ()
    data: Sequence[str] = ()
    link: Mapping[str, str] = {}
    cache: Sequence[str] = ()
    from_: str | None = None
    to: str | None = None
    outputs: Sequence[str] = ()
    no_pull: bool = False
    python: str | None = None
    with_: Sequence[str] = ()
    module: Sequence[str] = ()
    setup: Sequence[str] = ()
    retries: int = 0
    warm: bool = False
    nodes: tuple[int, int] | None = None  # least, most
    workers_per_node: int | None = None
    ps: int = 0
    ps_nodes: int = 0
    ps_memory: int | None = None  # MiB
    evaluator: bool = False
    launcher: str | None = None
    shards: str | None = None
    profile: bool = False
    metric: str | None = None
    csv: str | None = None
    port: Sequence[tuple[int, int]] = ()  # here, there
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    sbatch: Sequence[str] = ()
    image: str | None = None
    queue: str | None = None
    via: str | None = None
    spark_conf: Mapping[str, str] = {}
    detach: bool = False
    dry_run: bool = False
    quiet: bool = False
    verbose: bool = False

    @property
    def has_own_interpreter(self) -> bool:
        return self.python is not None and not self.python[0].isdigit()

    @property
    def is_distributed(self) -> bool:
        roles = (self.nodes, self.workers_per_node, self.ps, self.ps_nodes, self.ps_memory)
        others = (self.evaluator, self.shards, self.profile)
        return any((*roles, *others)) or self.launcher not in (None, NO_LAUNCHER)


class Place(NamedTuple):
    """Where a value was written, which decides what its paths mean."""

    project: Path
    base: Path
    confined: bool = False  # a project's own files may name nothing outside it


FLAG, ONE, LIST, GROWING_LIST, TABLE = "flag", "one", "list", "growing list", "table"


class Option(NamedTuple):
    name: str
    shape: str  # growing lists and tables add to those of a lower layer; the rest replace
    metavar: str
    help: str
    parse: Callable[[str, Place], Any] = lambda text, _: text
    short: str | None = None
    schedulers: Sequence[str] = ()  # the only ones that take it

    @property
    def field(self) -> str:
        field = self.name.replace("-", "_")
        return field if field in Options._fields else f"{field}_"

    def read(self, value: Any, place: Place) -> Any:
        """Check what was typed, or what a TOML file holds, and bring it into `Options` form."""
        if self.shape == FLAG:
            if not isinstance(value, bool):
                raise UsageError(f"{value!r} is neither true nor false")
            return value
        if self.shape == TABLE and isinstance(value, dict):
            value = [f"{key}={_text(item)}" for key, item in value.items()]
        items = value if isinstance(value, list | tuple) else [value]
        if self.shape == ONE:
            if len(items) != 1 and self.name not in ("on", "gpu-ids", "partition"):
                raise UsageError("it takes one value, not a list")
            if self.name == "python" and isinstance(value, float):
                raise UsageError("TOML reads 3.10 as the number 3.1", 'quotes, as in "3.10"')
            return self.parse(",".join(map(_text, items)), place)
        parsed = [self.parse(_text(item), place) for item in items]
        return dict(parsed) if self.shape == TABLE else parsed


def merge(*layers: Json) -> Options:
    """Later layers take precedence."""
    merged: Json = {}
    for layer in layers:
        if layer.get("gpus") is not None or layer.get("gpu_ids") is not None:
            merged.update(gpus=None, gpu_ids=None)  # two ways to say one thing
        for option in OPTIONS:
            if (value := layer.get(option.field)) is None:
                continue
            if option.shape == TABLE:
                value = {**merged.get(option.field, {}), **value}
            elif option.shape == GROWING_LIST:
                value = list(dict.fromkeys([*merged.get(option.field, ()), *value]))
            merged[option.field] = value
    return Options(**merged)


def _gpu_ids(text: str, _: Place) -> list[int]:
    ids: list[int] = []
    for part in re.split(r"[,\s]+", text.strip(", ")):
        match = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UsageError(f"{text!r} is not a list of GPU numbers", "4,5 as nvidia-smi counts")
        ids += range(int(match[1]), int(match[2] or match[1]) + 1)
    return sorted(set(ids))


def _variable_name(name: str, _: Place | None = None) -> str:
    if "=" in name:  # the rest is likely a secret's value, so it is not repeated
        name = name.partition("=")[0]
        raise UsageError("it takes only a name", f"export {name}=..., and then --secret {name}")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise UsageError(f"{name!r} is not a variable's name")
    return name


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise UsageError(f"{value!r} is not a plain value")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _gpus(text: str, _: Place) -> tuple[str | None, int]:
    match = re.fullmatch(r"(?:(.+):)?\s*([0-9]+)", text.strip())
    if not match:
        example = f"{text}:1" if re.fullmatch(r"\w*[A-Za-z]\w*\d\w*", text) else "A100:2"
        raise UsageError(f"{text!r} is neither N nor MODEL:N", f"--gpus 1, or --gpus {example}")
    return match[1], int(match[2])


def _time_limit(text: str, _: Place) -> float:
    if not (seconds := parse_duration(text)):
        raise UsageError("a time limit must be more than zero")
    return seconds


def _name(text: str, _: Place) -> str:
    if text == "latest" or not text.strip() or not text.isprintable():
        raise UsageError(f"{text!r} cannot be a job's name")
    return text


def _variable(text: str, _: Place) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"{name} has no value", f"{name}=VALUE, or --secret {name} to pass yours")
    if name == "CUDA_VISIBLE_DEVICES":
        raise UsageError(f"ferry sets {name} itself", "--gpu-ids to choose, --gpus 0 for the CPU")
    return _variable_name(name), value


def _setting(text: str, _: Place) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and re.fullmatch(r"spark\.\S+", name)):
        raise UsageError(f"{name!r} is not spark.NAME=VALUE", "spark.executor.memory=4g")
    return name, value


def _local_path(text: str, place: Place) -> str:
    path = Path(os.path.abspath(place.base / os.path.expanduser(text)))
    if place.confined and not path.resolve().is_relative_to(place.project):
        raise UsageError(f"{text} is outside the project", "give it on the command line")
    return str(path)


def _project_path(text: str, place: Place) -> str:
    path = Path(os.path.abspath(place.base / os.path.expanduser(text)))
    if not path.is_relative_to(place.project):
        path = path.parent.resolve() / path.name  # perhaps the project, by way of a link
    if path == place.project:
        raise UsageError(f"{text} is the whole project", "a file or folder inside it")
    if not path.is_relative_to(place.project):
        raise UsageError(
            f"{text} is not a path inside the project {place.project}",
            f"link it in (ln -s {text} data) and give the link's name",
        )
    return path.relative_to(place.project).as_posix()


def _data(text: str, place: Place) -> str:
    _local_path(text, place)
    return _project_path(text, place)


def _link(text: str, place: Place) -> tuple[str, str]:
    path, _, host_path = text.partition("=")
    if not path or not host_path:
        raise UsageError(f"{text!r} is not PATH=HOSTPATH", "--link data=/datasets/imagenet")
    return _project_path(path, place), host_path


def _python(text: str, _: Place) -> str:
    if "/" not in text and not re.fullmatch(r"[23](\.[0-9]+){0,2}|python[0-9.]*", text):
        raise UsageError(
            f"{text!r} is neither a version nor a path", "3.11, or /opt/env/bin/python"
        )
    if text.startswith("2"):
        raise UsageError("ferry builds only with Python 3", "the path of a Python 2 on the host")
    return text


def _count(text: str, _: Place) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise UsageError(f"{text!r} is not a whole number")
    return int(text)


def _positive(text: str, place: Place) -> int:
    if not (number := _count(text, place)):
        raise UsageError("it must be more than zero")
    return number


def _nodes(text: str, _: Place) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5})(?:\s*(?:\.\.|-|:)\s*([0-9]{1,5}))?", text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise UsageError(f"{text!r} is neither a number of nodes nor a rising range", "4, or 2..4")
    return int(match[1]), int(match[2] or match[1])


def _launcher(text: str, _: Place) -> str:
    if text.lower() not in LAUNCHERS:
        raise UsageError(f"there is no launcher {text}", f"one of {', '.join(LAUNCHERS)}")
    return text.lower()


def _shards(text: str, _: Place) -> str:
    if text.startswith("ignite:"):
        from gpuferry.agent.ignite.cache import Cache

        Cache.named_by(text)
    elif not re.search(r"[*?[]", text):
        hint = "quotes around it, as in '/data/part-*'; or ignite:CACHE"
        raise UsageError(f"{text!r} is not a pattern", hint)
    return text


def _size(text: str, _: Place) -> int:
    return parse_size(text)


def _word(text: str, _: Place) -> str:
    if not re.fullmatch(r"\S+", text := re.sub(r"\s*,\s*", ",", text.strip())):
        raise UsageError(f"{text!r} is not a name")
    return text


def _port(text: str, _: Place) -> tuple[int, int]:
    match = re.fullmatch(r"(?:([0-9]+):)?([0-9]+)", text)
    if not match or not all(0 < int(port) < 65536 for port in match.groups() if port):
        raise UsageError(f"{text!r} is not a port", "--port 6006, or --port 16006:6006")
    return int(match[1] or match[2]), int(match[2])


def _for(takers: Sequence[str], *row: Any) -> Option:
    return Option(*row)._replace(schedulers=takers)


# fmt: off
OPTIONS = (
    Option("on", ONE, "TARGET", "local, HOST[,HOST], slurm:HOST, k8s:CONTEXT or spark:MASTER."),
    Option("gpus", ONE, "[MODEL:]N", "GPUs to take; 0 for the CPU. [default: 1 if any]", _gpus),
    Option("gpu-ids", ONE, "I,J", "Take exactly these GPUs.", _gpu_ids),
    Option("gpu-memory", ONE, "SIZE", "A GPU with at least this much, such as 20G.", _size),
    Option("share", FLAG, "", "Take only --gpu-memory, beside other sharing jobs."),
    Option("time", ONE, "DURATION", "Time limit, such as 90m or 1-00:00:00.", _time_limit),
    Option("idle", ONE, "DURATION", "End after so long unused. [default: 30m]", _time_limit),
    Option("retries", ONE, "N", "Start again after a failure or the time limit.", _count),
    Option("warm", FLAG, "", "Start from a process that has imported the framework."),
    Option("nodes", ONE, "N[..M]", "Hosts with workers; with --ps, also a range.", _nodes),
    Option("workers-per-node", ONE, "N", "Workers on each, who divide its GPUs.", _positive),
    Option("ps", ONE, "N", "Parameter servers, and a chief.", _count),
    Option("ps-nodes", ONE, "N", "Hosts of their own for the servers.", _count),
    Option("evaluator", FLAG, "", "Add a task that reads the chief's checkpoints."),
    Option("launcher", ONE, "NAME", "tf, torchrun, jax, horovod or none.", _launcher),
    Option("shards", ONE, "GLOB", "A worker on each host with these, or ignite:CACHE.", _shards),
    Option("profile", FLAG, "", "Open the workers to `ferry profile`."),
    Option("name", ONE, "NAME", "A name that other commands accept for the job.", _name),
    Option("python", ONE, "VERSION|PATH", "A version to build with, or a path to use.", _python),
    Option("with", GROWING_LIST, "REQUIREMENT", "An extra package."),
    Option("module", LIST, "NAME", "A site module to load; `auto` for CUDA and cuDNN."),
    Option("setup", LIST, "SHELL", "A shell line to run before the job."),
    Option("env", TABLE, "NAME=VALUE", "A variable.", _variable),
    Option("env-file", GROWING_LIST, "FILE", "Variables to keep secret, from a file.", _local_path),
    Option("secret", GROWING_LIST, "NAME", "A variable of yours, kept secret.", _variable_name),
    Option("data", GROWING_LIST, "PATH", "Send a large or ignored path once, read-only.", _data),
    Option("link", TABLE, "PATH=HOSTPATH", "Make PATH lead to data that is on the host.", _link),
    Option("cache", GROWING_LIST, "PATH", "A folder shared by the project's jobs.", _project_path),
    Option("from", ONE, "JOB", "Start with an earlier job's outputs in place."),
    Option("to", ONE, "DIR", "Where outputs land. [default: ferry-runs/JOB]", _local_path),
    Option("outputs", LIST, "GLOB", "Pull only these outputs."),
    Option("no-pull", FLAG, "", "Leave the outputs on the host."),
    Option("metric", ONE, "NAME[:min|:max]", "Rank a sweep's trials by this figure."),
    Option("csv", ONE, "FILE", "Write the table of a sweep's trials there.", _local_path),
    Option("port", LIST, "[HERE:]THERE", "Forward a port of the job while attached.", _port),
    Option("detach", FLAG, "", "Print the job's id and return.", short="-d"),
    Option("dry-run", FLAG, "", "Show the plan, and start nothing."),
    Option("quiet", FLAG, "", "Say only what goes wrong.", short="-q"),
    Option("verbose", FLAG, "", "Say more, and show tracebacks.", short="-v"),
    _for(SCHEDULERS, "cpus", ONE, "N", "On a cluster: CPUs for each node.", _positive),
    _for(SCHEDULERS, "memory", ONE, "SIZE", "On a cluster: memory, such as 32G.", _size),
    _for([SLURM, KUBERNETES], "ps-memory", ONE, "SIZE", "The same for --ps-nodes.", _size),
    _for([SLURM], "partition", ONE, "NAME", "Slurm: the partition.", _word),
    _for([SLURM], "account", ONE, "NAME", "Slurm: the account to charge.", _word),
    _for([SLURM], "qos", ONE, "NAME", "Slurm: the quality of service.", _word),
    _for([SLURM], "sbatch", GROWING_LIST, "OPTION", "Slurm: any option of sbatch."),
    _for([KUBERNETES], "image", ONE, "NAME", "Kubernetes: an image with Python 3.8+.", _word),
    _for([KUBERNETES], "queue", ONE, "NAME", "Kubernetes: the Kueue queue.", _word),
    _for([SPARK], "via", ONE, "HOST", "Spark: the edge host that runs the driver.", _word),
    _for([SPARK], "spark-conf", TABLE, "NAME=VALUE", "Spark: any of its settings.", _setting),
)
# fmt: on
BY_NAME = {option.name: option for option in OPTIONS}
OF_RUN = [name for name in BY_NAME if name not in ("metric", "csv", "idle")]
OF_THE_PLACE = [  # fields that bear on which machine a job gets
    *("gpus", "gpu_ids", "gpu_memory"),
    *(option.field for option in OPTIONS if option.schedulers and option.name != "ps-memory"),
]
OF_DISTRIBUTED_JOBS = (
    *("nodes", "workers-per-node", "ps", "ps-nodes", "ps-memory"),
    *("evaluator", "launcher", "shards", "profile"),
)
