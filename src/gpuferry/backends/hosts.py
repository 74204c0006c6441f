"""A machine with no scheduler: this one, or one reached by ssh."""

from collections.abc import Iterable, Sequence

from gpuferry.agent import records
from gpuferry.agent.errors import FerryError
from gpuferry.agent.facts import HostFacts
from gpuferry.agent.records import Json
from gpuferry.backends.base import Backend, Receipt
from gpuferry.link import transfer
from gpuferry.link.transfer import Advance, Blob
from gpuferry.plan.options import BY_NAME
from gpuferry.plan.planner import Planned


class HostBackend(Backend):
    def refuse_unsupported(self, option_names: Iterable[str]) -> None:
        for name in option_names:
            if BY_NAME[name].for_scheduler:
                raise FerryError(
                    f"--{name} is for a scheduler, and {self.storage.name} has none", "leave it out"
                )

    def expect_job(self) -> None:
        self.storage.may_install_python = True
        self.storage.tell("facts")  # reading GPUs takes a while, and the agent keeps the answer

    def facts(self) -> HostFacts:
        record = self.storage.call("facts")
        self.storage.remember(facts=record)
        return HostFacts.from_json(record)

    def remembered_facts(self) -> HostFacts | None:
        record = self.storage.memory.get("facts")
        return HostFacts.from_json(record) if record else None

    def gpus(self) -> list[Json]:
        overview: list[Json] = self.storage.call("gpus")
        return overview

    def render(self, planned: Planned) -> Json:
        return {
            "plan": records.to_json(planned.plan),
            "planned_for": records.to_json(planned.facts),
        }

    def submit(
        self, request: Json, secrets: dict[str, str], blobs: Iterable[Blob], advance: Advance
    ) -> Receipt:
        with self.storage.open("submit", **request, secrets=secrets) as channel:
            transfer.upload(channel, blobs, advance)
            receipt = records.from_json(Receipt, channel.result())
        if receipt.facts:
            self.storage.remember(facts=receipt.facts)
        return receipt

    def status(self, job_ids: Sequence[str] | None) -> list[Json]:
        reports: list[Json] = self.storage.call("status", ids=job_ids)
        return reports

    def cancel(self, job_id: str, how: str) -> None:
        self.storage.call("request", job=job_id, what=how)
