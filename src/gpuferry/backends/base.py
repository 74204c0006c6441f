"""The interface of a backend, which only places and starts jobs. The agent has files and logs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import PAGE_OF_JOBS
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError, LinkLost, NotYet
from gpuferry.core.system.records import Json
from gpuferry.link.client import AgentClient
from gpuferry.link.link import Link
from gpuferry.plan.options import BY_NAME, OPTIONS, Options
from gpuferry.plan.planner import Placement, Planned
from gpuferry.plan.spec import Spec
from gpuferry.plan.stack.builds import Machine, numbers

Upload = Callable[[Channel], None]  # sends whatever the host asks for, until the call ends


class Receipt(NamedTuple):
    """The answer to a submission: the job, or a reason to submit again."""

    job: JobReport | None = None
    facts: Json | None = None  # the plan was made for facts that no longer hold
    needs_wheels: bool = False  # the host cannot reach a package index
    warning: str | None = None
    is_ready: bool = False  # the host has all the job's files, but was asked not to start it


class Backend(ABC):
    """The client's side of one kind of target: a plain host, Slurm, Kubernetes or Spark."""

    scheduler: ClassVar[str]  # one of `core.model.plan.SCHEDULERS`
    has_console: ClassVar[bool] = True  # a job can have the user's terminal and input
    unsupported: Mapping[str, tuple[str, str]] = {}  # option name: (reason, hint)

    def __init__(self, link: Link) -> None:
        self.link = link  # reaches the host of the job folders, which may not be where tasks run
        self.agent = AgentClient(link)
        self._facts_key = f"{self.scheduler}.facts"

    def __enter__(self) -> "Backend":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.link.close()

    def refuse_unsupported(self, option_names: Iterable[str]) -> None:
        """Raise if one of these options cannot be honoured."""
        for name in option_names:
            if objection := self._objection_to(name):
                raise objection

    def passing_over_unsupported(self, options: Options, say: Callable[[str], None]) -> Options:
        """Drop the unsupported options that came from a file or an earlier job.

        Each is reported through `say`, unless it is simply meant for another scheduler.
        """
        for option in OPTIONS:
            if getattr(options, option.field) and self._objection_to(option.name):
                options = options.without(option)
                if option.name in self.unsupported:
                    say(f"passing over `{option.name}`: {self.unsupported[option.name][0]}")
        return options

    @abstractmethod
    def place(self, spec: Spec, job_id: str, facts: HostFacts) -> Placement:
        """Work out where the job would run, without side effects. Raise if it never could."""

    @abstractmethod
    def gpus(self) -> list[Json]:
        """Return each GPU, and who is using it now."""

    def queue(self) -> list[Json]:
        """Return everyone's jobs that wait in ferry's own queue, the oldest first."""
        return []

    def why_no_step_can_wait(self) -> str | None:
        """Return why a job cannot wait here for earlier ones, or None if it can."""
        return None

    def outlook(self, plan: Json) -> Json:
        """Return how soon the job would start here, by which a pool's hosts are compared."""
        raise FerryError("a cluster cannot be part of a pool", "--on with the cluster alone")

    @abstractmethod
    def reservations(self) -> list[Json]:
        """Return every user's reservations."""

    @abstractmethod
    def checkup(self, run_there: Callable[[Sequence[str]], str]) -> list[Any]:
        """Return findings about a machine that tasks run on.

        `run_there` runs a command as a job.
        """

    def smallest_probe_options(self, probe: Spec) -> Options:
        """Return the options of the smallest job that would learn the same as this probe."""
        return probe.options

    def expect_job(self, options: Options) -> None:
        """Tell the target that a job is coming, so that it can prepare before the submission."""
        self.link.expects_job = True
        self.agent.prefetch_facts(self.scheduler)

    def facts(self) -> HostFacts:
        record = self._ask_for_facts() or {}
        self.link.remember(**{self._facts_key: record})
        return HostFacts.from_json(record)

    def remembered_facts(self) -> HostFacts | None:
        """Return the facts as of the last contact, without asking the host."""
        record = self.link.memory.get(self._facts_key)
        return HostFacts.from_json(record) if record else None

    def render(self, planned: Planned) -> Json:
        """Return the request that `submit` takes, and that a dry run shows."""
        return {
            "plan": records.to_json(planned.plan),
            "planned_for": records.to_json(planned.placement.basis),
        }

    def shown(self, request: Json) -> str:
        """Return what a scheduler would be given, such as a batch script, for a dry run."""
        return ""

    def submit(self, request: Json, secrets: dict[str, str], upload: Upload) -> Receipt:
        """Send the files and start the job. Repeating a request does not start a second job."""
        with self.agent.open_submit(request, secrets) as channel:
            try:
                upload(channel)
                answer = channel.result()
            except FerryError as error:
                if not isinstance(error, LinkLost | NotYet):
                    with suppress(FerryError):
                        self.agent.acknowledge_refusal()
                raise
        job = JobReport.from_json(answer["job"]) if answer.get("job") else None
        receipt = records.from_json(Receipt, {**answer, "job": job})
        if receipt.facts:
            self.link.remember(**{self._facts_key: receipt.facts})
        return receipt

    def status(self, job_ids: Sequence[str] | None) -> list[JobReport]:
        """Return reports on those of the jobs that exist; with None, on the first page of all."""
        return self.agent.status(job_ids)

    def every_status(self) -> Iterator[JobReport]:
        page = self.status(None)
        yield from page
        while len(page) == PAGE_OF_JOBS:
            page = self.agent.status(None, after=page[-1].id)
            yield from page

    def cancel(self, job_id: str, how: str) -> None:
        """Ask the job to stop. `how` is one of `state.REQUESTS`."""
        self.agent.request_stop(job_id, how)

    def clean(self, **choices: Any) -> Json:
        """Free disk on the target, and return what was removed. See `agent.main.clean`."""
        return self.agent.clean(**choices)

    def _objection_to(self, name: str) -> FerryError | None:
        if name in self.unsupported:
            why, hint = self.unsupported[name]
            return FerryError(f"--{name} cannot be honoured: {why}", hint)
        takers = BY_NAME[name].schedulers
        if not takers or self.scheduler in takers:
            return None
        names = " and ".join(map(str.title, takers))
        return FerryError(f"--{name} is for {names}, not {self.scheduler.title()}", "leave it out")

    def _ask_for_facts(self) -> Json | None:
        return self.agent.facts(self.scheduler)


def least_machine(
    name: str,
    facts: HostFacts,
    drivers: Iterable[str | None],
    capabilities: Iterable[str | None],
    *,
    on_gpu: bool,
) -> Machine:
    """Return a machine with these facts, the oldest of the drivers, and all the capabilities."""
    return Machine(
        name=name,
        on_gpu=on_gpu,
        driver=min(filter(None, drivers), key=numbers, default=None),
        capabilities=sorted(filter(None, capabilities)) if on_gpu else [],
        glibc=facts.glibc,
        processor=facts.processor,
        python=facts.python,
    )
