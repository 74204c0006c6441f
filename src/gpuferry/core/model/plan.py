"""The plan: everything a host needs to know to run a job. It holds no secret's value.

Plans are stored with their jobs, so a field is only ever added, and with a default.
"""

from __future__ import annotations

import re
from enum import Enum
from typing import Any, Mapping, NamedTuple, Sequence, TypeVar

from gpuferry.core.model.gpu import GpuRequest
from gpuferry.core.model.native import CondaPackages, Toolchain
from gpuferry.core.model.package_indexes import Indexes
from gpuferry.core.model.topology import Topology
from gpuferry.core.system.records import Json, from_json

NO_INPUT, PIPE, TERMINAL = "none", "pipe", "terminal"
HOST, SLURM, KUBERNETES, SPARK = SCHEDULERS = ("host", "slurm", "kubernetes", "spark")
PLACEHOLDER = r"(?<!\$)\{([^{}]*)\}"  # in a sweep; `${NAME}` is a shell's, or Hydra's
PROVE_GPU = "FERRY_PROVE_GPU"  # set to "0" in a job's variables, it skips the GPU check
NOTIFY_URL = "_FERRY_NOTIFY_URL"  # sent and stored with the secrets, but not set in the job
DEFAULT_GRACE_S = 60
REQUEUEING_S = 10  # the time kept free at the end of a Slurm allocation to requeue the job
DATA_NAME = "data"  # a data tree's only top entry, which may be a file or a folder

_Part = TypeVar("_Part")


class Console(NamedTuple):
    """What the job's standard streams are to look like."""

    stdin: str = NO_INPUT
    terminals: Sequence[str] = ()  # which of "stdout" and "stderr" are terminals
    size: Sequence[int] = (24, 80)
    term: str = "dumb"


_INDEX_SETTINGS = ("index", "index-url", "extra-index-url", "find-links", "no-index")
DATE_SETTINGS = ("exclude-newer", "exclude-newer-package")
ANY_DAY = "false"  # the value by which uv exempts a package from `exclude-newer`


class LocalPackage(NamedTuple):
    """A package whose source is in the project. It is used from each job's own copy."""

    path: str
    import_paths: Sequence[str] = ()
    name: str | None = None
    version: str | None = None
    extras: Sequence[str] = ()
    # A hash of the package's metadata, set if only a build can tell what it needs and provides.
    build_key: str | None = None


class Stack(NamedTuple):
    """The job's Python and packages."""

    interpreter: str | None = None  # used as it is; with neither this nor `uv`, the agent's own
    uv: str | None = None  # the blob that builds the environment
    python: str | None = None  # a version or a specifier
    requirements: Sequence[str] = ()
    constraints: Sequence[str] = ()
    index_options: Sequence[str] = ()  # lines of a requirements file
    preferred: Sequence[str] = ()  # an earlier job's packages, kept wherever they still fit
    local_packages: Sequence[LocalPackage] = ()
    as_of: str | None = None  # a date, after which no package may have been published
    # The fallback if `requirements` cannot be met. `as_of` applies to it only if `is_date_firm`.
    looser: Sequence[str] = ()
    torch_backend: str | None = None
    micromamba: str | None = None  # the blob that installs conda packages
    conda: Sequence[str] = ()  # CUDA libraries for an old framework
    disk_bytes: int = 0  # roughly what building it takes
    uv_settings: Mapping[str, Any] = {}  # from the project's `[tool.uv]`
    conda_packages: CondaPackages | None = None  # from the project's conda or pixi file
    toolchain: Toolchain = Toolchain()
    activates: str | None = None  # the name or folder of the environment that the script activates
    overrides_activation: bool = False  # the user's options ask ferry to build one instead
    refreshed_by: str | None = None  # the job that asks for versions to be chosen anew
    is_date_firm: bool = False  # `as_of` comes from --as-of, so no fallback may drop it
    later_days: Mapping[str, str] = {}  # by package, a day or `ANY_DAY` to replace a firm `as_of`

    @property
    def indexes(self) -> Indexes:
        return Indexes(self.index_options)

    @property
    def has_own_indexes(self) -> bool:
        return bool(self.index_options or self.uv_settings.keys() & _INDEX_SETTINGS)

    def for_sent_wheels(self) -> Stack:
        """Return the stack for a host that installs from a folder, whose files have no dates."""
        unwanted = (*_INDEX_SETTINGS, *DATE_SETTINGS, "sources", "no-binary", "no-binary-package")
        return self._without_settings(unwanted)._replace(index_options=())

    def for_pins(self) -> Stack:
        """Return the stack for installing exact versions, which no setting may change."""
        return self._without_settings((*DATE_SETTINGS, "override-dependencies"))

    def _without_settings(self, keys: Sequence[str]) -> Stack:
        kept = {key: value for key, value in self.uv_settings.items() if key not in keys}
        return self._replace(uv_settings=kept)

    @property
    def index_arguments(self) -> list[str]:
        """The uv options that choose the index, on whichever side can reach it."""
        backend = ["--torch-backend", self.torch_backend] if self.torch_backend else []
        strategy = self.indexes.strategy
        return [*backend, "--index-strategy", strategy] if strategy else backend

    @property
    def date_arguments(self) -> list[str]:
        """The uv options for `as_of`. Ferry's own date exempts NVIDIA's wheels.

        The wheels for an old CUDA were published after the frameworks that load them.
        """
        if not self.as_of:
            return []
        late = (
            self.later_days if self.is_date_firm else dict.fromkeys(self.nvidia_packages, ANY_DAY)
        )
        exemptions = [f"--exclude-newer-package={name}={_end_of(late[name])}" for name in late]
        return [f"--exclude-newer={_end_of(self.as_of)}", *exemptions]

    @property
    def firm_date_arguments(self) -> list[str]:
        """The uv options for the user's `--as-of`, which also applies to a build's tools."""
        return self.date_arguments if self.is_date_firm else []

    @property
    def nvidia_packages(self) -> list[str]:
        return re.findall(r"^(?:nvidia-[\w-]+|tensorrt)", "\n".join(self.requirements), re.M)

    @classmethod
    def from_json(cls, record: Json) -> Stack:
        packages = [from_json(LocalPackage, item) for item in record["local_packages"]]
        conda = record.get("conda_packages")
        return from_json(cls, record)._replace(
            local_packages=packages,
            conda_packages=from_json(CondaPackages, conda) if conda else None,
            toolchain=from_json(Toolchain, record.get("toolchain", {})),
        )


def _end_of(day: str) -> str:
    """Return the day's last moment in UTC, since uv reads a bare day in the machine's own zone."""
    return day if day == ANY_DAY else f"{day}T23:59:59.999Z"


class Inputs(NamedTuple):
    """The trees from which the working copy is made."""

    code: str
    data: dict[str, str]  # by path in the project
    inherited: str | None = None  # laid over the code; not outputs unless changed
    # A whole working copy that replaces `code` and `inherited`: that of a job on this host, or a
    # tree from another host.
    resumed_job: str | None = None
    resumed_tree: str | None = None
    wheels: str | None = None  # for a host that reaches no index
    image: str | None = None  # the tree with the `--image` file, if that is on the user's machine
    awaited_job: str | None = None  # the job whose outputs become `inherited` once it succeeds
    # With `awaited_job`: the files in `code` that a pull wrote, which are not the user's edits.
    pulled: Sequence[str] = ()

    @property
    def needed_trees(self) -> list[str]:
        fresh = () if self.resumed_job or self.resumed_tree else (self.code, self.inherited)
        return [
            digest
            for digest in (*fresh, self.resumed_tree, self.wheels, self.image, *self.data.values())
            if digest
        ]

    @property
    def trees(self) -> list[str]:
        return [*self.needed_trees, *filter(None, (self.code, self.inherited))]


class Batch(NamedTuple):
    """What Slurm is asked for: the batch script and the settings that go with it."""

    script: str
    options: Sequence[str]  # those of its #SBATCH lines that ferry sets
    site: str  # the name of the login node's cluster
    cluster: str | None = None  # a different cluster, if the user named one
    places: Sequence[Sequence[str]] = ()  # where the job may run: facts key, partition, host list
    gpu_option: str | None = None  # if ferry chose between `gres` and `gpus`
    warning_s: int = 0  # how long before its time limit the job gets a warning signal
    builds_on_node: bool = False  # what the login node builds would not run there
    log_copies: Mapping[str, str] = {}  # a file name pattern, by stream
    tasks: Sequence[int] = ()  # of a job array, by trial
    # By the user's own directives:
    script_signal: int | None = None  # the warning signal, in place of ferry's TERM
    appends_to_logs: bool = False
    is_held: bool = False
    may_be_requeued: bool = False
    annex: Sequence[str] = ()  # options for one more node of an elastic job
    # Where GPUs are not a resource of Slurm's:
    picks_gpus: bool = False  # the job picks the planned GPUs from those of its node
    keeps_all_gpus: bool = False  # the job sees every GPU of its node, as under plain sbatch


class Engine(NamedTuple):
    """The settings of a job that Kubernetes or Spark places."""

    name: str
    machines: str  # the kind of machine that the job asks for; node facts are stored by this key
    arguments: Sequence[str] = ()  # for spark-submit
    is_in_session: bool = False  # the job runs in the user's Spark session, which is its driver
    lacks_gpu_discovery: bool = False  # Spark's settings give executors no way to find their GPUs


class Image(NamedTuple):
    """The container image in which Apptainer runs a job."""

    source: str  # an address such as docker://NAME, or a file's path
    packages: Sequence[str] = ()  # to install on top of it
    refreshes: bool = False  # pull the image again, even if the host has it

    @property
    def name(self) -> str:
        return re.sub("^docker://", "", self.source)


class Sweep(NamedTuple):
    names: Sequence[str]
    rows: Sequence[Sequence[str]]  # each trial's values, in the order of `names`
    max_parallel: int | None = None
    metric: str | None = None
    resumed: Sequence[str | None] = ()  # by trial: the job on this host whose folder it resumes
    stops_early: bool = False
    # On a pool, each host has a part: a sweep with the same table, of which it runs some rows.
    own_numbers: Sequence[int] = ()  # the trials that this part runs, numbered from 1
    own_parallel: int | None = None  # this part's share of `max_parallel`
    parts: Sequence[str] = ()  # the ids of all parts. The first stands for the whole.

    @property
    def numbers(self) -> Sequence[int]:
        return self.own_numbers or range(1, len(self.rows) + 1)


class Kind(Enum):
    SINGLE = "single"  # also a sweep's trial
    SWEEP = "sweep"
    DISTRIBUTED = "distributed"
    NODE = "node"  # one machine's part of a distributed job


class Plan(NamedTuple):
    """One job. Its tags, `kind` and `scheduler`, say which of the optional parts it has."""

    id: str
    name: str | None
    target: str
    host: str
    submitted: float
    command: Sequence[str]
    in_python: bool  # `command` is arguments for the stack's interpreter
    folder: str  # where in the project the job starts
    cargo: Inputs
    links: dict[str, str]  # path in the project -> path on the host
    caches: Sequence[str]
    project_key: str  # jobs with the same key share their caches
    stack: Stack
    gpus: GpuRequest
    variables: dict[str, str]
    setup: Sequence[str]
    time_limit_s: float | None
    retries: int
    console: Console
    spec: Json  # what the user asked for, which only clients read
    modules: Sequence[str] = ()
    cuda: str | None = None  # the versions that the module `auto` is to match
    cudnn: str | None = None
    frameworks: Sequence[str] = ()  # the frameworks that must pass a GPU check first
    driver: str | None = None
    batch: Batch | None = None
    sweep: Sweep | None = None
    parameters: Mapping[str, str] = {}  # a trial's values, by name
    shape: Topology | None = None
    engine: Engine | None = None
    warm: bool = False
    grace_s: float = DEFAULT_GRACE_S  # from TERM to KILL
    project_path: str = ""  # where the project's copy lies in each task's sandbox
    container: Image | None = None
    stall_limit_s: float | None = None
    after: Sequence[str] = ()  # jobs on this target that have to succeed first
    resume_arguments: Sequence[str] = ()  # added to the command on every retry and resume
    is_resumed: bool = False  # even the first attempt continues earlier work
    notifies: bool = False

    @property
    def scheduler(self) -> str:
        return self.engine.name if self.engine else SLURM if self.batch else HOST

    @property
    def kind(self) -> Kind:
        if self.shape:
            return Kind.DISTRIBUTED if self.shape.job == self.id else Kind.NODE
        return Kind.SWEEP if self.sweep else Kind.SINGLE

    @property
    def is_node(self) -> bool:
        return self.kind is Kind.NODE

    @property
    def is_service(self) -> bool:
        """Whether the job is a shell, a notebook or a worker, which waits for a client's calls."""
        return any(word.startswith("_ferry_services.") for word in self.command[:2])

    @property
    def topology(self) -> Topology:
        """The tasks and nodes of a plan whose kind is DISTRIBUTED or NODE."""
        return self._part(self.shape)

    @property
    def trial_table(self) -> Sweep:
        """The trials of a plan whose kind is SWEEP."""
        return self._part(self.sweep)

    @property
    def slurm_request(self) -> Batch:
        """The batch script and its settings, of a plan whose scheduler is SLURM."""
        return self._part(self.batch)

    @property
    def engine_request(self) -> Engine:
        """The settings of a plan whose scheduler is KUBERNETES or SPARK."""
        return self._part(self.engine)

    @property
    def image(self) -> Image:
        """The image of a plan that has a `container`."""
        return self._part(self.container)

    def _part(self, part: _Part | None) -> _Part:
        if part is None:
            raise TypeError(f"job {self.id} is a {self.kind.value} job on {self.scheduler}")
        return part

    @property
    def requires(self) -> list[str]:
        """The features that a release must understand before it may touch this job."""
        needs = {
            self.scheduler: self.scheduler != HOST,
            "sweep": self.sweep,
            "gpu-memory": self.gpus.memory_mib,
            "distributed": self.shape,
            "sandbox": self.project_path,
            "container": self.container,
            "pipeline": self.after,
            "resume-arg": self.resume_arguments,
            "sweep-part": self.sweep and self.sweep.parts,
        }
        return [name for name in needs if needs[name]]

    def for_node(self, node_id: str) -> Plan:
        """Return a node's plan. Only the chief resumes a folder; the others copy its files."""
        return self._replace(
            id=node_id,
            name=None,
            batch=None,
            warm=False,
            cargo=self.cargo._replace(resumed_job=None, resumed_tree=None, awaited_job=None),
            after=(),
            notifies=False,
            shape=self.topology._replace(endpoints=()),
        )

    def trial(self, number: int) -> Plan:
        """Return the plan of one of the sweep's trials, which are numbered from 1."""
        values = dict(zip(self.trial_table.names, self.trial_table.rows[number - 1]))
        program, options = self.spec["program"], self.spec["options"]
        arguments = [fill_in(word, values) for word in program["words"][1:]]

        def with_arguments(words: Sequence[str]) -> list[str]:
            return [*words[: len(words) - len(arguments)], *arguments]

        variables = {name: fill_in(value, values) for name, value in self.variables.items()}
        resumed = self.trial_table.resumed[number - 1] if self.trial_table.resumed else None
        return self._replace(
            id=f"{self.id}.{number}",
            command=with_arguments(self.command),
            variables=variables,
            cargo=self.cargo._replace(resumed_job=resumed),
            resume_arguments=[fill_in(word, values) for word in self.resume_arguments],
            is_resumed=bool(resumed),
            notifies=False,
            sweep=None,
            parameters=values,
            spec={
                **self.spec,
                "command": with_arguments(self.spec["command"]),
                "program": {**program, "words": with_arguments(program["words"])},
                "options": {**options, "env": variables},
            },
        )

    @property
    def mounts(self) -> list[str]:
        """The paths that link out of the working copy, and so hold no outputs."""
        return [*self.cargo.data, *self.links, *self.caches]

    @property
    def blobs(self) -> list[str]:
        # In a working copy from another host, these two listings tell the outputs from the code.
        listings = (self.cargo.code, self.cargo.inherited) if self.cargo.resumed_tree else ()
        return list(filter(None, (self.stack.uv, self.stack.micromamba, *listings)))

    @classmethod
    def from_json(cls, record: Json) -> Plan:
        return from_json(cls, record)._replace(
            cargo=from_json(Inputs, record["cargo"]),
            stack=Stack.from_json(record["stack"]),
            gpus=from_json(GpuRequest, record["gpus"]),
            console=from_json(Console, record["console"]),
            batch=from_json(Batch, record["batch"]) if record.get("batch") else None,
            sweep=from_json(Sweep, record["sweep"]) if record.get("sweep") else None,
            engine=from_json(Engine, record["engine"]) if record.get("engine") else None,
            shape=Topology.from_json(record["shape"]) if record.get("shape") else None,
            container=from_json(Image, record["container"]) if record.get("container") else None,
        )


def fill_in(text: str, values: Mapping[str, str]) -> str:
    """Replace each `{NAME}`. Other braces are left alone, and so is `${NAME}`."""
    return re.sub(PLACEHOLDER, lambda match: values.get(match[1], match[0]), text)
