"""What a backend does: place and start tasks. Files and logs are the agent's, through `storage`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from gpuferry.agent import records
from gpuferry.agent.facts import HostFacts
from gpuferry.agent.records import Json
from gpuferry.link import transfer
from gpuferry.link.link import Link
from gpuferry.link.transfer import Advance, Blob
from gpuferry.plan.planner import Placement, Planned
from gpuferry.plan.spec import Spec


class Receipt(NamedTuple):
    """The answer to a submission: the job, or a reason to submit again."""

    job: Json | None = None
    facts: Json | None = None  # the plan was made for facts that no longer hold
    missing: Sequence[Json] = ()
    needs_wheels: bool = False  # the host cannot reach a package index
    warning: str | None = None


class Backend(ABC):
    facts_call: ClassVar[str]  # the agent's call that describes this kind of target
    starts_nodes: ClassVar[bool]  # of a distributed job; else each is submitted to its own host

    def __init__(self, storage: Link) -> None:
        self.storage = storage  # to where the job folders are, which need not be where tasks run

    def __enter__(self) -> "Backend":
        return self

    def __exit__(self, *exception: object) -> None:
        self.storage.close()

    @abstractmethod
    def refuse_unsupported(self, option_names: Iterable[str]) -> None:
        """Raise if one of these options cannot be honoured."""

    @abstractmethod
    def place(self, spec: Spec, job_id: str, facts: HostFacts) -> Placement:
        """Where the job would run. Pure; raises if it never could."""

    @abstractmethod
    def gpus(self) -> list[Json]:
        """Each GPU, and who is on it now."""

    @abstractmethod
    def outlook(self, plan: Json) -> Json:
        """What the job would meet there now, by which a pool's hosts are compared."""

    @abstractmethod
    def reservations(self) -> list[Json]:
        """Everyone's."""

    @abstractmethod
    def checkup(self, run_there: Callable[[Sequence[str]], str]) -> list[Any]:
        """Findings about a machine that tasks run on. `run_there` runs a command as a job."""

    def expect_job(self) -> None:
        """Let the target begin whatever a submission would otherwise wait for."""
        self.storage.may_install_python = True
        self.storage.tell(self.facts_call)  # it takes a while, and the agent keeps the answer

    def facts(self) -> HostFacts:
        record = self._ask_for_facts()
        self.storage.remember(**{self.facts_call: record})
        return HostFacts.from_json(record)

    def remembered_facts(self) -> HostFacts | None:
        """The same as of the last contact, at no cost."""
        record = self.storage.memory.get(self.facts_call)
        return HostFacts.from_json(record) if record else None

    def render(self, planned: Planned) -> Json:
        """The request that `submit` takes, and that a dry run shows."""
        return {
            "plan": records.to_json(planned.plan),
            "planned_for": records.to_json(planned.placement.basis),
        }

    def submit(
        self, request: Json, secrets: dict[str, str], blobs: Iterable[Blob], advance: Advance
    ) -> Receipt:
        """Send the blobs and start the job. The same request twice starts it once."""
        with self.storage.open("submit", **request, secrets=secrets) as channel:
            transfer.upload(channel, blobs, advance)
            receipt = records.from_json(Receipt, channel.result())
        if receipt.facts:
            self.storage.remember(**{self.facts_call: receipt.facts})
        return receipt

    def status(self, job_ids: Sequence[str] | None) -> list[Json]:
        """Reports on those of the jobs that exist; with None, on all of the user's."""
        reports: list[Json] = self.storage.call("status", ids=job_ids)
        return reports

    def cancel(self, job_id: str, how: str) -> None:
        """`how` is one of `agent.jobs.REQUESTS`."""
        self.storage.call("request", job=job_id, what=how)

    def _ask_for_facts(self) -> Json:
        record: Json = self.storage.call(self.facts_call)
        return record
