"""Checks that an environment computes on a kind of GPU, before its first job on that kind."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Callable

from gpuferry.agent.env import tools
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.run import launch
from gpuferry.agent.store.attempts import Attempt
from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.plan import PROVE_GPU
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.processes import this_machine
from gpuferry.core.system.this_agent import RUNTIME_FOLDER, host_name

_SCRIPT = f"{RUNTIME_FOLDER}/proof.py"
_REFUTED = "REFUTED "


def prove(
    job: Job,
    attempt: Attempt,
    environment: Environment,
    gpu_variables: dict[str, str],
    check: Callable[[], None],
) -> None:
    """Raise if a framework of the job would silently run on the CPU."""
    plan, gpus = job.plan, job.task.status().gpus
    if not gpus or attempt.number > 1 or plan.variables.get(PROVE_GPU) == "0":
        return
    for framework in plan.frameworks or environment.frameworks:
        # One proof covers a cluster: its nodes are alike, and there are too many to prove each.
        site = plan.batch.site if plan.batch else os.environ.get("SLURM_CLUSTER_NAME")
        site = plan.engine.machines if plan.engine else site
        machine = (site, _driver_version()) if site else this_machine()
        pairing = (machine, plan.driver, gpus[0]["name"], environment, framework)
        name = f"{files.digest_of(repr(records.to_json(pairing)).encode())[:20]}.json"
        record = files.private_folder(job.root.gpu_proofs) / name
        if record.exists():
            continue
        attempt.note(f"checking, once, that {framework} computes on this GPU")
        command, folder, variables, _ = launch.prepare(
            job, attempt, environment, gpu_variables, [_SCRIPT, framework]
        )
        try:
            tools.run(command, variables, folder, check)
        except tools.ToolFailed as failure:
            _report_failure(job, attempt, framework, failure)
        else:
            records.write(record, {"framework": framework})


def _driver_version() -> str | None:
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text()
    return None


def _report_failure(job: Job, attempt: Attempt, framework: str, failure: tools.ToolFailed) -> None:
    refutation = failure.output.partition(_REFUTED)[2]
    lines = [*str(failure).splitlines()[-4:], *filter(None, [refutation])]
    evidence = [job.secrets.redact(line)[:300] for line in lines]  # a cut secret would not match
    # The proof runs without `--setup`, which must not run twice but may supply what is missing.
    if not refutation or job.plan.setup:
        last = evidence[-1] if evidence else "it crashed"
        attempt.note(f"warning: could not show that {framework} uses the GPU: {last}")
        return
    first = "ferry doctor" if job.plan.frameworks else f"--with {framework}, so that it is planned"
    raise FerryError(
        f"{framework} cannot compute on the GPU of {host_name()}:"
        + "".join(f"\n    {line}" for line in evidence),
        f"{first}; or --gpus 0 for the CPU; or --env {PROVE_GPU}=0 to run all the same",
    )
