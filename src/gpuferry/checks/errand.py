"""Running one of ferry's own scripts on a target, as an ordinary job that leaves nothing behind."""

import io
import json
import os
import re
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
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.options import Options
from gpuferry.plan.program import SCRIPT, Program
from gpuferry.plan.spec import Spec
from gpuferry.plan.stack.choice import names_framework, with_implied_frameworks

_SCRIPTS = Path(__file__).parents[1] / "runtime"
_OPTIONS_THAT_APPLY = ("gpus", "gpu_ids", "python", "with_", "module", "setup", "env")
_BEARS_ON_FRAMEWORK = re.compile(r"nvidia-|(numpy|protobuf|keras|jaxlib|tensorrt)\b", re.IGNORECASE)


class Answer(NamedTuple):
    items: list[Json]  # the lines that began with the label
    report: Json
    complaints: str

    @property
    def failure(self) -> str | None:
        if self.report["state"] == "succeeded":
            return None if self.items else "it printed nothing; is that a Python?"
        last_words = self.complaints.rpartition("\n")[2]
        return str(self.report["reason"] or last_words or f"status {self.report['exit_code']}")


def run(
    backend: Backend,
    spec: Spec,
    words: Sequence[str],
    label: str,
    reporter: Reporter,
    *,
    with_keras: bool = False,
) -> Answer:
    """`spec` gives the target and the options; `words`, the script and its arguments."""
    project = files.private_folder(homes.cache_folder().resolve() / f"errand-{os.getpid()}")
    kept = {name: getattr(spec.options, name) for name in _OPTIONS_THAT_APPLY}
    needs = _framework_needs(spec)
    lines = [*needs.index_options, *needs.requirements]
    if with_keras and not any("tensorflow" in line.lower() for line in (*lines, *kept["with_"])):
        lines.append("keras")  # which TensorFlow brings in the version that it needs
    if needs.python and needs.python[0].isdigit():
        kept["python"] = kept["python"] or needs.python
    errand = Spec(project, "", Program(SCRIPT, words, words[0]), Options(**kept), spec.target, ())
    try:
        for script in _SCRIPTS.glob("[a-z]*.py"):
            shutil.copy(script, project)
        (project / "requirements.txt").write_text("\n".join(lines))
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
    said = [line.partition(" ") for line in stdout.getvalue().decode(errors="replace").split("\n")]
    complaints = stderr.getvalue().decode(errors="replace").strip()
    reporter.detail(complaints)
    return Answer(
        [json.loads(rest) for first, _, rest in said if first == label], report, complaints
    )


def _framework_needs(spec: Spec) -> Needs:
    """The current project's framework with the pins that bear on it; else TensorFlow."""
    needs = discovery.for_spec(spec)
    lines = with_implied_frameworks(needs.requirements)
    if any(map(names_framework, spec.options.with_)):
        return Needs("--with")
    kept = [line for line in lines if names_framework(line) or _BEARS_ON_FRAMEWORK.match(line)]
    if not any(map(names_framework, kept)):
        return Needs("ferry's default", requirements=["tensorflow"])
    return needs._replace(requirements=kept, local_packages=(), warnings=())
