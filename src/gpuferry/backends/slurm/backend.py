"""The backend for Slurm. The agent on the login node runs Slurm's commands."""

import json
import shlex
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gpuferry.backends.base import Backend
from gpuferry.backends.slurm import directives, node_kinds, request
from gpuferry.backends.slurm.directives import Directives
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.plan import SLURM
from gpuferry.core.model.slurm import Cluster, SbatchAnswer
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.link.link import Link
from gpuferry.plan.options import Options
from gpuferry.plan.planner import Placement
from gpuferry.plan.spec import Spec

_Result = TypeVar("_Result")

_PATIENCE_S = 600
_UNSUPPORTED = {
    "gpu-ids": ("Slurm chooses the GPUs", "--gpus N, or --gpus MODEL:N"),
    "share": ("Slurm gives a job whole GPUs", "leave it out; --gpu-memory alone picks a model"),
    "warm": ("no process outlasts an allocation", "leave it out"),
}


class _FactsCorrected(Exception):
    """Slurm's answer has changed the facts that the request was built from."""


class SlurmBackend(Backend):
    scheduler = SLURM
    unsupported = _UNSUPPORTED

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        # Slurm's answers are cached, since a job is planned many times.
        self._verdicts: dict[tuple[str, ...], SbatchAnswer] = {}
        self._is_out_of_reach = self._was_corrected = False

    def place(self, spec: Spec, job_id: str, facts: HostFacts) -> Placement:
        return self._retrying_with_new_facts(
            facts, lambda known: request.place(spec, job_id, known, self._ask)
        )

    def try_out(self, spec: Spec, facts: HostFacts) -> tuple[Placement, SbatchAnswer]:
        """Place a job, and return what the site would say to it. Nothing is submitted."""

        def attempt(known: HostFacts) -> tuple[Placement, SbatchAnswer]:
            placement = request.place(spec, "", known, self._ask)
            assert placement.batch
            words = map(shlex.quote, placement.batch.options)
            return placement, self._ask(directives.read(words, "sbatch"))

        return self._retrying_with_new_facts(facts, attempt)

    def smallest_probe_options(self, probe: Spec) -> Options:
        if smaller := node_kinds.on_one_node(probe.options):
            facts = self.facts()
            verdict = self.try_out(probe._replace(options=smaller), facts)[1]
            if verdict.is_accepted and verdict == self.try_out(probe, facts)[1]:
                return smaller
        return probe.options

    def gpus(self) -> list[Json]:
        return self.agent.slurm_gpus()

    def shown(self, request: Json) -> str:
        return str(request["plan"]["batch"]["script"])

    def reservations(self) -> list[Json]:
        raise FerryError(
            "on Slurm, reservations are the administrators' to make",
            "--sbatch=--reservation=NAME, to use one",
        )

    def checkup(self, run_there: Callable[[Sequence[str]], str]) -> list[Any]:
        cluster = Cluster.from_json(self.facts().cluster or {})
        findings: list[Any] = json.loads(run_there([*cluster.agent, "checkup", cluster.root]))
        return findings

    def _retrying_with_new_facts(
        self, facts: HostFacts, action: Callable[[HostFacts], _Result]
    ) -> _Result:
        try:
            return action(facts)
        except _FactsCorrected:
            return action(self.facts())

    def _ask(self, asked: Directives) -> SbatchAnswer:
        if self._is_out_of_reach:  # without Slurm's controller, a dry run still shows what it can
            return SbatchAnswer()
        words = tuple(sorted(directives.as_words(directives.for_resources(asked))))
        if words not in self._verdicts:
            verdict = self._verdicts[words] = self.agent.slurm_verdict(words)
            if verdict.has_corrected_facts and not self._was_corrected:
                self._was_corrected = True
                raise _FactsCorrected
        return self._verdicts[words]

    def _ask_for_facts(self) -> Json:
        self._is_out_of_reach = True
        record = self._await_controller()
        self._is_out_of_reach = False
        return record

    def _await_controller(self) -> Json:
        deadline, delay_s = time.monotonic() + _PATIENCE_S, 1
        while not (record := super()._ask_for_facts()):
            silence = f"Slurm's controller does not answer on {self.link.name}"
            if time.monotonic() > deadline:
                raise FerryError(silence, "sinfo there, and again when that works")
            if delay_s == 1:
                self.link.on_trouble(f"{silence}; waiting for it")
            time.sleep(delay_s)
            delay_s = min(delay_s * 2, 30)
        return record
