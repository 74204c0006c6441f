"""Declares each option of a job, once, as a field of `Options`.

The command line's flags and help, the keys of the configuration files, the keywords of the Python
API and what `rerun` keeps all follow from these declarations.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Flag, auto
from typing import Annotated, Any, Literal, NamedTuple

from gpuferry.core.model.plan import HOST, KUBERNETES, SCHEDULERS, SLURM, SPARK
from gpuferry.core.model.topology import NO_LAUNCHER
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import values
from gpuferry.plan.as_of import parse as parse_as_of
from gpuferry.plan.values import Origin


class Commands(Flag):
    """The commands and functions that take an option. `rerun` and `resume` take every one."""

    RUN = auto()
    SWEEP = auto()
    SESSION = auto()  # notebook, shell, gpuferry.remote and gpuferry.Executor
    BORROW = auto()  # borrow and gpuferry.borrow
    CHECK = auto()  # doctor and bench
    ENV = auto()
    API_RUN = auto()  # gpuferry.run
    DATAFRAME = auto()  # gpuferry.spark

    BATCH = RUN | SWEEP | API_RUN
    JOBS = BATCH | SESSION | BORROW | DATAFRAME
    ALL = JOBS | CHECK | ENV
    # A DataFrame's Spark session has chosen the machines already.
    PLACING = BATCH | SESSION | BORROW | CHECK | ENV


class Group(NamedTuple):
    """A heading of `--help`, and the commands that take its options unless one says otherwise."""

    heading: str
    commands: Commands


JOB = Group("The job", Commands.JOBS)
GPUS = Group("GPUs", Commands.PLACING)
ENVIRONMENT = Group("Environment", Commands.JOBS)
FILES = Group("Data and outputs", Commands.JOBS & ~Commands.BORROW)
DISTRIBUTED = Group("Distributed training", Commands.RUN | Commands.API_RUN)
CLUSTER = Group("Slurm, Kubernetes and Spark", Commands.PLACING)
GENERAL = Group("Options", Commands.ALL)


class Option(NamedTuple):
    """How a field of `Options` is given, checked and passed on.

    The field's name gives the flag and the key. Its default gives the form: `False` makes a flag,
    `()` an option that can be repeated, and `{}` a table of NAME=VALUE.
    """

    group: Group
    metavar: str
    help: str
    parse: Callable[[str, Origin], Any] = lambda text, _: text
    commands: Commands | None = None  # None means the group's commands
    schedulers: Sequence[str] = ()  # set if only these schedulers take the option
    short: str | None = None
    negatable: bool = False  # there is also a --no-NAME
    accumulates: bool = False  # the list extends a weaker layer's list instead of replacing it
    comma_separated: bool = False  # a file may give the one value as a list
    in_project_file: bool = True
    kept_by_rerun: Literal["always", "on the same computer", "never"] = "always"
    # Filled in from the field:
    field: str = ""
    default: Any = None

    @property
    def name(self) -> str:
        return self.field.rstrip("_").replace("_", "-")

    @property
    def is_flag(self) -> bool:
        return self.default is False

    @property
    def is_repeatable(self) -> bool:
        return isinstance(self.default, tuple | dict)

    def read(self, value: Any, origin: Origin) -> Any:
        """Check a value from the command line or a TOML file, and convert it for `Options`."""
        if self.is_flag:
            if not isinstance(value, bool):
                raise UsageError(f"{value!r} is neither true nor false")
            return value
        is_table = isinstance(self.default, dict)
        if is_table and isinstance(value, dict):
            value = [f"{key}={values.as_text(item)}" for key, item in value.items()]
        items = value if isinstance(value, list | tuple) else [value]
        if self.is_repeatable:
            parsed = [self.parse(values.as_text(item), origin) for item in items]
            return dict(parsed) if is_table else parsed
        if len(items) != 1 and not self.comma_separated:
            raise UsageError("it takes one value, not a list")
        if self.parse is values.python and isinstance(value, float):
            raise UsageError("TOML reads 3.10 as the number 3.1", 'quotes, as in "3.10"')
        return self.parse(",".join(map(values.as_text, items)), origin)


# fmt: off
class Options(NamedTuple):
    """A job's checked options. They are stored with the job, so a field is never renamed.

    Sizes are in MiB and durations in seconds. The paths of `data`, `link` and `cache` are relative
    to the project.
    """

    on: Annotated[str | None, Option(
        JOB, "TARGET", "local, HOST[,HOST], slurm:HOST, k8s:CONTEXT or spark:MASTER.",
        commands=Commands.PLACING, comma_separated=True, kept_by_rerun="never",
    )] = None
    name: Annotated[str | None, Option(
        JOB, "NAME", "A name that other commands accept for the job.", values.job_name,
    )] = None
    detach: Annotated[bool, Option(
        JOB, "", "Print the job's id and return.",
        commands=Commands.RUN | Commands.SWEEP, short="-d", kept_by_rerun="never",
    )] = False
    dry_run: Annotated[bool, Option(
        JOB, "", "Show the plan, and start nothing.",
        commands=Commands.RUN | Commands.SWEEP, kept_by_rerun="never",
    )] = False
    time: Annotated[float | None, Option(
        JOB, "DURATION", "Time limit, such as 90m or 1-00:00:00.", values.time_limit,
        commands=Commands.ALL,
    )] = None
    stall_limit: Annotated[float | None, Option(
        JOB, "DURATION", "End or retry the job after so long without progress.", values.time_limit,
        commands=Commands.BATCH | Commands.DATAFRAME,
    )] = None
    grace: Annotated[float | None, Option(
        JOB, "DURATION", "Time to save between TERM and KILL. [default: 60s]", values.duration,
    )] = None
    idle: Annotated[float | None, Option(
        JOB, "DURATION", "End after so long unused. [default: 30m]", values.time_limit,
        commands=Commands.SESSION,
    )] = None
    retries: Annotated[int, Option(
        JOB, "N", "Start again after a failure or the time limit.", values.count,
        commands=Commands.BATCH | Commands.DATAFRAME,
    )] = 0
    resume_arg: Annotated[Sequence[str], Option(
        JOB, "ARG", "An argument to add on every retry and resume.", commands=Commands.BATCH,
    )] = ()
    after: Annotated[Sequence[str], Option(
        JOB, "JOB", "Start when that job has succeeded.",
        commands=Commands.BATCH, in_project_file=False, kept_by_rerun="never",
    )] = ()
    notify: Annotated[str | None, Option(
        JOB, "URL", "Post there when the job ends or stalls.", values.url,
        commands=Commands.BATCH, in_project_file=False, kept_by_rerun="on the same computer",
    )] = None
    warm: Annotated[bool, Option(
        JOB, "", "Start from a process that has imported the framework.",
        commands=Commands.BATCH, negatable=True,
    )] = False
    port: Annotated[Sequence[tuple[int, int]], Option(  # here, there
        JOB, "[HERE:]THERE", "Forward a port of the job while attached.", values.port,
        commands=Commands.RUN, kept_by_rerun="on the same computer",
    )] = ()

    gpus: Annotated[tuple[str | None, int] | None, Option(  # model, number
        GPUS, "[MODEL:]N", "GPUs to take; 0 for the CPU. [default: 1 if any]", values.gpus,
        commands=Commands.ALL,
    )] = None
    gpu_ids: Annotated[Sequence[int] | None, Option(
        GPUS, "I,J", "Take exactly these GPUs.", values.gpu_ids, comma_separated=True,
    )] = None
    gpu_memory: Annotated[int | None, Option(
        GPUS, "SIZE", "A GPU with at least this much, such as 20G.", values.mebibytes,
    )] = None
    share: Annotated[bool, Option(
        GPUS, "", "Take only --gpu-memory, beside other sharing jobs.",
        commands=Commands.JOBS & Commands.PLACING,
    )] = False

    python: Annotated[str | None, Option(
        ENVIRONMENT, "VERSION|PATH", "A version to build with, or a path to use.", values.python,
        commands=Commands.ALL,
    )] = None
    requirements: Annotated[str | None, Option(
        ENVIRONMENT, "FILE", "The requirements or conda file to install from.", values.project_path,
        commands=Commands.ALL, kept_by_rerun="never",
    )] = None
    with_: Annotated[Sequence[str], Option(
        ENVIRONMENT, "REQUIREMENT", "An extra package.", commands=Commands.ALL, accumulates=True,
    )] = ()
    as_of: Annotated[str | None, Option(
        ENVIRONMENT, "DATE|commit", "Take packages as they were on that day.", parse_as_of,
        commands=Commands.ALL,
    )] = None
    refresh: Annotated[bool, Option(
        ENVIRONMENT, "", "Choose the packages' versions anew.", kept_by_rerun="never",
    )] = False
    image: Annotated[str | None, Option(
        ENVIRONMENT, "NAME|FILE", "A container image to run in.", values.image,
        commands=Commands.PLACING, schedulers=[HOST, SLURM, KUBERNETES],
    )] = None
    module: Annotated[Sequence[str], Option(
        ENVIRONMENT, "NAME", "A site module to load; `auto` for CUDA and cuDNN.",
        commands=Commands.ALL,
    )] = ()
    setup: Annotated[Sequence[str], Option(
        ENVIRONMENT, "SHELL", "A shell line to run before the job.",
        commands=Commands.JOBS | Commands.CHECK,
    )] = ()
    env: Annotated[Mapping[str, str], Option(
        ENVIRONMENT, "NAME=VALUE", "A variable.", values.variable,
        commands=Commands.ALL,
    )] = {}
    env_file: Annotated[Sequence[str], Option(
        ENVIRONMENT, "FILE", "Variables to keep secret, from a file.", values.local_path,
        accumulates=True, kept_by_rerun="on the same computer",
    )] = ()
    secret: Annotated[Sequence[str], Option(
        ENVIRONMENT, "NAME", "A variable of yours, kept secret.", values.variable_name,
        accumulates=True, kept_by_rerun="on the same computer",
    )] = ()

    data: Annotated[Sequence[str], Option(
        FILES, "PATH", "Send a large or ignored path once, read-only.", values.data,
        accumulates=True,
    )] = ()
    link: Annotated[Mapping[str, str], Option(
        FILES, "PATH=HOSTPATH", "Make PATH lead to data that is on the host.", values.link,
    )] = {}
    cache: Annotated[Sequence[str], Option(
        FILES, "PATH", "A folder shared by the project's jobs.", values.project_path,
        accumulates=True,
    )] = ()
    from_: Annotated[str | None, Option(
        FILES, "JOB", "Start with another job's outputs in place.", kept_by_rerun="never",
    )] = None
    to: Annotated[str | None, Option(
        FILES, "DIR", "Where outputs land. [default: ferry-runs/JOB]", values.local_path,
        kept_by_rerun="on the same computer",
    )] = None
    outputs: Annotated[Sequence[str], Option(FILES, "GLOB", "Pull only these outputs.")] = ()
    no_pull: Annotated[bool, Option(FILES, "", "Leave the outputs on the host.")] = False
    metric: Annotated[str | None, Option(
        FILES, "NAME[:min|:max]", "Rank a sweep's trials by this figure.", commands=Commands.SWEEP,
    )] = None
    csv: Annotated[str | None, Option(
        FILES, "FILE", "Write the table of a sweep's trials there.", values.local_path,
        commands=Commands.SWEEP, kept_by_rerun="never",
    )] = None

    nodes: Annotated[tuple[int, int] | None, Option(  # least, most
        DISTRIBUTED, "N[..M]", "Hosts with workers; with --ps, also a range.", values.nodes,
        commands=DISTRIBUTED.commands | Commands.DATAFRAME,
    )] = None
    workers_per_node: Annotated[int | None, Option(
        DISTRIBUTED, "N", "Workers on each node, which divide its GPUs.", values.positive,
    )] = None
    ps: Annotated[int, Option(
        DISTRIBUTED, "N", "Parameter servers, and a chief.", values.count,
    )] = 0
    ps_nodes: Annotated[int, Option(
        DISTRIBUTED, "N", "Separate hosts for the parameter servers.", values.count,
    )] = 0
    ps_memory: Annotated[int | None, Option(
        DISTRIBUTED, "SIZE", "On a cluster: memory for each of --ps-nodes.", values.mebibytes,
        schedulers=(SLURM, KUBERNETES),
    )] = None
    evaluator: Annotated[bool, Option(
        DISTRIBUTED, "", "Add a task that reads the chief's checkpoints.",
    )] = False
    launcher: Annotated[str | None, Option(
        DISTRIBUTED, "NAME", "tf, torchrun, jax, horovod or none.", values.launcher,
        commands=DISTRIBUTED.commands | Commands.DATAFRAME,
    )] = None
    shards: Annotated[str | None, Option(
        DISTRIBUTED, "GLOB", "A worker on each host with these, or ignite:CACHE.", values.shards,
    )] = None
    profile: Annotated[bool, Option(
        DISTRIBUTED, "", "Open the workers to `ferry profile`.",
    )] = False
    trust_network: Annotated[bool, Option(
        DISTRIBUTED, "", "Leave the frameworks' ports open to whoever reaches them.",
        commands=DISTRIBUTED.commands | Commands.DATAFRAME, in_project_file=False,
    )] = False

    cpus: Annotated[int | None, Option(
        CLUSTER, "N", "CPUs for each node.", values.positive, schedulers=SCHEDULERS,
    )] = None
    memory: Annotated[int | None, Option(
        CLUSTER, "SIZE", "Memory for each node, such as 32G.", values.mebibytes,
        schedulers=SCHEDULERS,
    )] = None
    partition: Annotated[str | None, Option(
        CLUSTER, "NAME", "Slurm: the partition.", values.word,
        schedulers=[SLURM], comma_separated=True,
    )] = None
    account: Annotated[str | None, Option(
        CLUSTER, "NAME", "Slurm: the account to charge.", values.word, schedulers=[SLURM],
    )] = None
    qos: Annotated[str | None, Option(
        CLUSTER, "NAME", "Slurm: the quality of service.", values.word, schedulers=[SLURM],
    )] = None
    sbatch: Annotated[Sequence[str], Option(
        CLUSTER, "OPTION", "Slurm: any option of sbatch.", schedulers=[SLURM], accumulates=True,
    )] = ()
    queue: Annotated[str | None, Option(
        CLUSTER, "NAME", "Kubernetes: the Kueue queue.", values.word, schedulers=[KUBERNETES],
    )] = None
    via: Annotated[str | None, Option(
        CLUSTER, "HOST", "Spark: the edge host that runs the driver.", values.word,
        schedulers=[SPARK], in_project_file=False,
    )] = None
    spark_conf: Annotated[Mapping[str, str], Option(
        CLUSTER, "NAME=VALUE", "Spark: any of its settings.", values.setting,
        schedulers=[SPARK], in_project_file=False,
    )] = {}

    quiet: Annotated[bool, Option(
        GENERAL, "", "Say only what goes wrong.", short="-q", kept_by_rerun="never",
    )] = False
    verbose: Annotated[bool, Option(
        GENERAL, "", "Say more, and show tracebacks.", short="-v", kept_by_rerun="never",
    )] = False

    @property
    def has_own_interpreter(self) -> bool:
        return self.python is not None and not self.python[0].isdigit()

    @property
    def is_distributed(self) -> bool:
        shaping = self._replace(trust_network=False)  # a target may set it for any job
        given = (getattr(shaping, o.field) for o in OPTIONS if o.group is DISTRIBUTED)
        return any(value and value != NO_LAUNCHER for value in given)

    def without(self, *dropped: Option) -> "Options":
        """Return a copy in which the dropped options have their defaults."""
        return self._replace(**{option.field: option.default for option in dropped})
# fmt: on


OPTIONS: list[Option] = [
    annotation.__metadata__[0]._replace(field=field, default=Options._field_defaults[field])
    for field, annotation in Options.__annotations__.items()
]
BY_NAME = {option.name: option for option in OPTIONS}


def taken_by(command: Commands) -> dict[str, Option]:
    """Return the options that a command takes, by name."""
    return {name: o for name, o in BY_NAME.items() if command in (o.commands or o.group.commands)}


# The fields that a probe or a check copies from a job, to get the same machine and the same stack.
MACHINE_FIELDS = [o.field for o in taken_by(Commands.CHECK).values() if o.group in (GPUS, CLUSTER)]
MACHINE_FIELDS.append("image")  # the image decides a pod's Python and glibc
STACK_FIELDS = [o.field for o in taken_by(Commands.CHECK).values() if o.group is ENVIRONMENT]


def kept_by_rerun(stored: Json, *, is_same_computer: bool) -> Json:
    """Return those of a job's stored options that `rerun` and `resume` pass on to the new job."""
    kept = ("always", "on the same computer") if is_same_computer else ("always",)
    fields = {option.field for option in OPTIONS if option.kept_by_rerun in kept}
    return {field: value for field, value in stored.items() if field in fields}


def merge(*layers: Json) -> Options:
    """Combine layers of checked values, in which a later layer overrides an earlier one."""
    merged: Json = {}
    for layer in layers:
        if layer.get("gpus") is not None or layer.get("gpu_ids") is not None:
            merged.update(gpus=None, gpu_ids=None)  # either option overrides both earlier ones
        for option in OPTIONS:
            if (value := layer.get(option.field)) is None:
                continue
            if isinstance(option.default, dict):
                value = {**merged.get(option.field, {}), **value}
            elif option.accumulates:
                value = list(dict.fromkeys([*merged.get(option.field, ()), *value]))
            merged[option.field] = value
    return Options(**merged)
