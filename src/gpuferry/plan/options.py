"""The options of `run`: one table, from which both the command line and the files are read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gpuferry.core.model.plan import KUBERNETES, SCHEDULERS, SLURM, SPARK
from gpuferry.core.model.topology import NO_LAUNCHER
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import values
from gpuferry.plan.values import Place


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
    grace: float | None = None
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
            value = [f"{key}={values.as_text(item)}" for key, item in value.items()]
        items = value if isinstance(value, list | tuple) else [value]
        if self.shape == ONE:
            if len(items) != 1 and self.name not in ("on", "gpu-ids", "partition"):
                raise UsageError("it takes one value, not a list")
            if self.name == "python" and isinstance(value, float):
                raise UsageError("TOML reads 3.10 as the number 3.1", 'quotes, as in "3.10"')
            return self.parse(",".join(map(values.as_text, items)), place)
        parsed = [self.parse(values.as_text(item), place) for item in items]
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


def _for(takers: Sequence[str], *row: Any) -> Option:
    return Option(*row)._replace(schedulers=takers)


# fmt: off
OPTIONS = (
    Option("on", ONE, "TARGET", "local, HOST[,HOST], slurm:HOST, k8s:CONTEXT or spark:MASTER."),
    Option("gpus", ONE, "[MODEL:]N", "GPUs to take; 0 for the CPU. [default: 1 if any]",
           values.gpus),
    Option("gpu-ids", ONE, "I,J", "Take exactly these GPUs.", values.gpu_ids),
    Option("gpu-memory", ONE, "SIZE", "A GPU with at least this much, such as 20G.",
           values.mebibytes),
    Option("share", FLAG, "", "Take only --gpu-memory, beside other sharing jobs."),
    Option("time", ONE, "DURATION", "Time limit, such as 90m or 1-00:00:00.", values.time_limit),
    Option("grace", ONE, "DURATION", "Time to save between TERM and KILL. [default: 60s]",
           values.duration),
    Option("idle", ONE, "DURATION", "End after so long unused. [default: 30m]", values.time_limit),
    Option("retries", ONE, "N", "Start again after a failure or the time limit.", values.count),
    Option("warm", FLAG, "", "Start from a process that has imported the framework."),
    Option("nodes", ONE, "N[..M]", "Hosts with workers; with --ps, also a range.", values.nodes),
    Option("workers-per-node", ONE, "N", "Workers on each, who divide its GPUs.", values.positive),
    Option("ps", ONE, "N", "Parameter servers, and a chief.", values.count),
    Option("ps-nodes", ONE, "N", "Hosts of their own for the servers.", values.count),
    Option("evaluator", FLAG, "", "Add a task that reads the chief's checkpoints."),
    Option("launcher", ONE, "NAME", "tf, torchrun, jax, horovod or none.", values.launcher),
    Option("shards", ONE, "GLOB", "A worker on each host with these, or ignite:CACHE.",
           values.shards),
    Option("profile", FLAG, "", "Open the workers to `ferry profile`."),
    Option("name", ONE, "NAME", "A name that other commands accept for the job.", values.job_name),
    Option("python", ONE, "VERSION|PATH", "A version to build with, or a path to use.",
           values.python),
    Option("with", GROWING_LIST, "REQUIREMENT", "An extra package."),
    Option("module", LIST, "NAME", "A site module to load; `auto` for CUDA and cuDNN."),
    Option("setup", LIST, "SHELL", "A shell line to run before the job."),
    Option("env", TABLE, "NAME=VALUE", "A variable.", values.variable),
    Option("env-file", GROWING_LIST, "FILE", "Variables to keep secret, from a file.",
           values.local_path),
    Option("secret", GROWING_LIST, "NAME", "A variable of yours, kept secret.",
           values.variable_name),
    Option("data", GROWING_LIST, "PATH", "Send a large or ignored path once, read-only.",
           values.data),
    Option("link", TABLE, "PATH=HOSTPATH", "Make PATH lead to data that is on the host.",
           values.link),
    Option("cache", GROWING_LIST, "PATH", "A folder shared by the project's jobs.",
           values.project_path),
    Option("from", ONE, "JOB", "Start with an earlier job's outputs in place."),
    Option("to", ONE, "DIR", "Where outputs land. [default: ferry-runs/JOB]", values.local_path),
    Option("outputs", LIST, "GLOB", "Pull only these outputs."),
    Option("no-pull", FLAG, "", "Leave the outputs on the host."),
    Option("metric", ONE, "NAME[:min|:max]", "Rank a sweep's trials by this figure."),
    Option("csv", ONE, "FILE", "Write the table of a sweep's trials there.", values.local_path),
    Option("port", LIST, "[HERE:]THERE", "Forward a port of the job while attached.", values.port),
    Option("detach", FLAG, "", "Print the job's id and return.", short="-d"),
    Option("dry-run", FLAG, "", "Show the plan, and start nothing."),
    Option("quiet", FLAG, "", "Say only what goes wrong.", short="-q"),
    Option("verbose", FLAG, "", "Say more, and show tracebacks.", short="-v"),
    _for(SCHEDULERS, "cpus", ONE, "N", "On a cluster: CPUs for each node.", values.positive),
    _for(SCHEDULERS, "memory", ONE, "SIZE", "On a cluster: memory, such as 32G.", values.mebibytes),
    _for([SLURM, KUBERNETES], "ps-memory", ONE, "SIZE", "The same for --ps-nodes.",
         values.mebibytes),
    _for([SLURM], "partition", ONE, "NAME", "Slurm: the partition.", values.word),
    _for([SLURM], "account", ONE, "NAME", "Slurm: the account to charge.", values.word),
    _for([SLURM], "qos", ONE, "NAME", "Slurm: the quality of service.", values.word),
    _for([SLURM], "sbatch", GROWING_LIST, "OPTION", "Slurm: any option of sbatch."),
    _for([KUBERNETES], "image", ONE, "NAME", "Kubernetes: an image with Python 3.8+.", values.word),
    _for([KUBERNETES], "queue", ONE, "NAME", "Kubernetes: the Kueue queue.", values.word),
    _for([SPARK], "via", ONE, "HOST", "Spark: the edge host that runs the driver.", values.word),
    _for([SPARK], "spark-conf", TABLE, "NAME=VALUE", "Spark: any of its settings.", values.setting),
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
