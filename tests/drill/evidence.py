"""What the checks go by: what ferry said, what the jobs told the witness, and what is left."""

import json
from dataclasses import dataclass, field, replace

SINGLE, SWEEP, DISTRIBUTED = "single", "sweep", "distributed"


@dataclass
class Order:
    name: str
    target: str = "gpu6"
    seconds: float = 0.1
    size: int = 1000  # of its largest output
    statuses: tuple = (0,)  # for each attempt that it is allowed
    in_shell: bool = False  # its logs then go through the keeper
    is_attached: bool = False
    pulls_at_once: bool = False  # after which `clean` may take it before its state is asked for
    cancel_after_s: float | None = None
    kind: str = SINGLE  # a sweep has two trials, and a distributed job two workers
    package: str | None = None  # for which an environment is built


@dataclass
class Run:
    """One start of a job's program, by its own account."""

    attempt: int
    job: str
    printed: int = 0
    saved: bool | None = None  # None if it never came to that
    status: int | None = None
    shared: str | None = None
    misread: bool = False


@dataclass
class Record:
    """What the laptop keeps of a job, a trial or a worker."""

    report: dict
    stdout: str
    stderr: str
    notes: str = ""


@dataclass
class Case:
    order: Order
    project: object = None
    began: float = 0  # when its user turned to it, and was done with it
    ended: float = 0
    job: str | None = None  # its id, once ferry has named it
    was_refused: bool = False  # ferry said that it would not run, and not that it might
    report: dict | None = None  # as `wait --json` gave it
    exit_status: int | None = None  # of the command that followed it to its end
    stdout: str | None = None
    stderr: str | None = None  # with ferry's own words
    is_gone: bool = False  # ferry no longer knew it, before all had been asked
    runs: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)
    record: Record | None = None
    parts: list = field(default_factory=list)  # a `Case` for each trial or worker


@dataclass
class Evidence:
    cases: list = field(default_factory=list)
    complaints: list = field(default_factory=list)  # every command, with what it wrote to stderr
    cleaned: set = field(default_factory=set)  # the jobs that `clean` removed
    bereaved: set = field(default_factory=set)  # those whose keeper or coordinator was killed
    evicted: set = field(default_factory=set)  # those that have lost a pod
    leftovers: list = field(default_factory=list)


def runs_in(diary):
    runs = []
    for line in diary.read_text().splitlines() if diary.exists() else ():
        attempt, event, detail = line.split()
        if event == "began":
            runs.append(Run(int(attempt), detail))
            continue
        run = next(run for run in reversed(runs) if run.attempt == int(attempt))
        if event == "printed":
            run.printed = int(detail)
        elif event == "saved":
            run.saved = detail != "nothing"
        elif event == "ended":
            run.status = int(detail)
        elif event == "shared":
            run.shared = detail
        else:
            run.misread = True
    return runs


def outputs_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and ".ferry" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def record_in(folder, task=""):
    def log(name):
        file = folder / ".ferry" / f"{name}.log"
        return file.read_text() if file.exists() else ""

    if not (folder / ".ferry/job.json").exists():
        return None
    report = json.loads((folder / ".ferry/job.json").read_text())
    return Record(report, log(f"{task}stdout"), log(f"{task}stderr"), log("notes"))


def gather(case, witness):
    """Fill in what the witness and the laptop have of a job, and of each of its parts."""
    order, folder = case.order, case.project / "ferry-runs" / (case.job or "unnamed")
    case.record = record_in(folder)
    if order.kind == SINGLE:
        case.runs, case.outputs = runs_in(witness / order.name), outputs_in(folder)
        return
    for number in (0, 1):
        if order.kind == SWEEP:
            name, own = f"{order.name}t{number + 1}", folder / str(number + 1)
            record = record_in(own)
        else:
            name, own = f"{order.name}w{number}", folder / ("worker-1" if number else "")
            record = record_in(folder, f"worker-{number}.")
        part = Case(replace(order, name=name), job=case.job, was_refused=case.was_refused)
        part.runs, part.outputs, part.record = runs_in(witness / name), outputs_in(own), record
        case.parts.append(part)
