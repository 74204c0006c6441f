"""What a backend does: place and start tasks. Files and logs are the agent's, through `storage`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuferry.agent.facts import HostFacts
from gpuferry.agent.records import Json
from gpuferry.link.link import Link
from gpuferry.link.transfer import Advance, Blob
from gpuferry.plan.planner import Planned


class Receipt(NamedTuple):
    """The answer to a submission: the job, or a reason to submit again."""

    job: Json | None = None
    facts: Json | None = None  # the plan was made for facts that no longer hold
    missing: Sequence[Json] = ()
    needs_wheels: bool = False  # the host cannot reach a package index
    warning: str | None = None


class Backend(ABC):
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
    def expect_job(self) -> None:
        """Let the target begin whatever a submission would otherwise wait for."""

    @abstractmethod
    def facts(self) -> HostFacts:
        """About the machines that tasks run on."""

    @abstractmethod
    def remembered_facts(self) -> HostFacts | None:
        """The same as of the last contact, at no cost."""

    @abstractmethod
    def gpus(self) -> list[Json]:
        """Each GPU, and who is on it now."""

    @abstractmethod
    def render(self, planned: Planned) -> Json:
        """The request that `submit` takes, and that a dry run shows."""

    @abstractmethod
    def submit(
        self, request: Json, secrets: dict[str, str], blobs: Iterable[Blob], advance: Advance
    ) -> Receipt:
        """Send the blobs and start the job. The same request twice starts it once."""

    @abstractmethod
    def status(self, job_ids: Sequence[str] | None) -> list[Json]:
        """Reports on those of the jobs that exist; with None, on all of the user's."""

    @abstractmethod
    def cancel(self, job_id: str, how: str) -> None:
        """`how` is one of `agent.jobs.REQUESTS`."""
