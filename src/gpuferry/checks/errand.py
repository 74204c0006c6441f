"""Running one of ferry's own scripts on a target, as an ordinary job that leaves nothing behind."""

import io
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuferry.agent import files
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import KILL
from gpuferry.agent.plan import Console
from gpuferry.agent.records import Json
from gpuferry.backends.base import Backend
from gpuferry.jobs import index, status
from gpuferry.jobs.follow import Follower
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit import Submission
from gpuferry.plan import homes
from gpuferry.plan.needs import discovery
from gpuferry.plan.options import Options
from gpuferry.plan.program import SCRIPT, Program
from gpuferry.plan.spec import Spec
from gpuferry.plan.stack.choice import names_framework

_SCRIPTS = Path(__file__).parents[1] / "runtime"
_OPTIONS_THAT_APPLY = ("gpus", "gpu_ids", "python", "with_", "module", "setup", "env")


class Answer(NamedTuple):
    items: list[Json]  # the lines that began with the label
    report: Json
    complaints: str


def run(
    backend: Backend,
    spec: Spec,
    words: Sequence[str],
    requirements: Sequence[str],
    label: str,
    reporter: Reporter,
) -> Answer:
    """`spec` gives the target and the options; `words`, the script and its arguments."""
    project = files.private_folder(homes.cache_folder().resolve() / f"errand-{os.getpid()}")
    kept = {name: getattr(spec.options, name) for name in _OPTIONS_THAT_APPLY}
    errand = Spec(project, "", Program(SCRIPT, words, words[0]), Options(**kept), spec.target, ())
    try:
        for script in _SCRIPTS.glob("[a-z]*.py"):
            shutil.copy(script, project)
        (project / "requirements.txt").write_text("\n".join(requirements))
        job = Submission(backend, errand, Console(), reporter, proves_gpu=False).submit()
    finally:
        files.remove(project)
    stdout, stderr = io.BytesIO(), io.BytesIO()
    try:
        sinks = {"stdout": stdout, "stderr": stderr}
        report = Follower(backend.storage, job.id, sinks, reporter).run(until_the_end=True)
    finally:
        with suppress(FerryError):
            backend.cancel(job.id, KILL)
            status.await_stop(job)
            choices = {"older_than_s": 0, "force": True, "dry_run": False}
            backend.storage.call("clean", only=[job.id], **choices)
            index.forget(job.id)
    lines = [line.partition(" ") for line in stdout.getvalue().decode(errors="replace").split("\n")]
    complaints = stderr.getvalue().decode(errors="replace").strip()
    reporter.detail(complaints)
    return Answer(
        [json.loads(rest) for first, _, rest in lines if first == label], report, complaints
    )


def framework_requirements(spec: Spec) -> list[str]:
    """The frameworks that `--with` or the current project names, else TensorFlow."""
    if spec.options.has_own_interpreter or any(map(names_framework, spec.options.with_)):
        return []
    needs = discovery.discover(spec.project, spec.folder, spec.program)
    return list(filter(names_framework, needs.requirements)) or ["tensorflow"]
