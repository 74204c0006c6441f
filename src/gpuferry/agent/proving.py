"""No silent CPU run: an environment proves itself the first time it meets a host's GPUs."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Sequence

from gpuferry.agent import files, launch, records, tools
from gpuferry.agent.environments import Environment
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import Attempt, Job
from gpuferry.agent.naming import host_name
from gpuferry.agent.processes import this_machine
from gpuferry.agent.records import Json

_SCRIPT = str(Path(__file__).resolve().parents[1] / "runtime" / "proof.py")
_REFUTED = 3


def prove(
    job: Job,
    attempt: Attempt,
    environment: Environment,
    gpus: Sequence[Json],
    check: Callable[[], None],
) -> None:
    plan = job.plan
    if not (gpus and plan.framework):
        return
    circumstances = (this_machine(), plan.driver, gpus[0]["name"], environment.key)
    key = files.digest_of(repr((*circumstances, environment.modules, plan.setup)).encode())[:20]
    record = files.private_folder(job.root.proofs) / f"{key}.json"
    if record.exists():
        return
    attempt.note(f"checking, once, that {plan.framework} computes on this GPU")
    uuids = [gpu["uuid"] for gpu in gpus]
    command, folder, variables = launch.prepare(
        job, attempt, environment, uuids, [_SCRIPT, plan.framework]
    )
    try:
        tools.run(command, variables, folder, check)
    except tools.ToolFailed as failure:
        said = (failure.output or str(failure)).strip().rpartition("\n")[2]
        if failure.exit_status == _REFUTED:
            raise FerryError(
                f"{plan.framework} cannot compute on the GPU of {host_name()}: {said}",
                "ferry env, to see what was chosen; or --gpus 0 for the CPU",
            ) from None
        attempt.note(f"warning: could not tell whether {plan.framework} uses the GPU")
    else:
        records.write(record, {"framework": plan.framework})
