"""Runs one of ferry's checking scripts on a target, in the project's framework."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpuferry.backends.base import Backend
from gpuferry.core.model.report import JobReport
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import RUNTIME_FOLDER
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit import internal_jobs, resolving
from gpuferry.jobs.submit.packing import Packer
from gpuferry.plan.needs import discovery
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.options import MACHINE_FIELDS, STACK_FIELDS, Options
from gpuferry.plan.program import COMMAND, SCRIPT, Program
from gpuferry.plan.spec import Spec
from gpuferry.plan.stack.choice import choose, names_framework
from gpuferry.plan.stack.framework_bounds import caveat

_SCRIPTS = Path(RUNTIME_FOLDER)
_TIME_LIMIT_S = 1800  # short, so that a scheduler starts the check soon
_BEARS_ON_FRAMEWORK = re.compile(
    r"nvidia-|(numpy|protobuf|keras|jaxlib|tensorrt|torch(vision|audio))\b", re.IGNORECASE
)


class Answer(NamedTuple):
    items: list[Json]  # the lines that began with the label
    report: JobReport
    failure: str | None


def run(
    backend: Backend,
    spec: Spec,
    words: Sequence[str],
    label: str,
    reporter: Reporter,
    *,
    with_keras: bool = False,
) -> Answer:
    """Run the script and arguments in `words`, on the target and with the options of `spec`."""
    options = _kept(spec, (*MACHINE_FIELDS, *STACK_FIELDS))
    needs = _framework_needs(backend, spec, reporter)
    # A check gets no secrets, and installs only public packages.
    lines = [line for line in needs.index_options if "${" not in line]
    lines += [f"--extra-index-url {index['url']}" for index in needs.uv_settings.get("index", ())]
    lines += needs.requirements
    if with_keras and not any("tensorflow" in line.lower() for line in (*lines, *options.with_)):
        lines += ["keras", "scipy"]  # TensorFlow brings its own Keras; on JAX, Keras needs SciPy
    if needs.python and needs.python[0].isdigit():
        options = options._replace(python=options.python or needs.python)
    contents = {script.name: script.read_bytes() for script in _SCRIPTS.glob("[a-z]*.py")}
    if not spec.uses_apptainer:  # under Apptainer, the image's own framework is checked
        contents["requirements.txt"] = "\n".join(lines).encode()
    program = Program(SCRIPT, words, words[0])
    with internal_jobs.started(backend, spec.target, options, program, reporter, contents) as job:
        result = job.result()
    reporter.detail(result.stderr.strip())
    said = [line.partition(" ") for line in result.stdout.split("\n")]
    items = [json.loads(rest) for first, _, rest in said if first == label]
    silence = None if items else "it printed nothing; is that a Python?"
    return Answer(items, result.report, result.failure.message if result.failure else silence)


def output_of(backend: Backend, spec: Spec, command: Sequence[str], reporter: Reporter) -> str:
    """Run a command that needs no environment as a job, and return its stdout."""
    options, program = _kept(spec, MACHINE_FIELDS), Program(COMMAND, command)
    if spec.uses_apptainer:  # the command is about the machine itself
        options = options._replace(image=None)
    with internal_jobs.started(backend, spec.target, options, program, reporter) as job:
        result = job.result()
    if result.failure:
        raise result.failure
    return result.stdout


def _kept(spec: Spec, names: Sequence[str]) -> Options:
    time_s = spec.options.time if "time" in spec.typed else _TIME_LIMIT_S
    return Options(**{name: getattr(spec.options, name) for name in names})._replace(time=time_s)


def _framework_needs(backend: Backend, spec: Spec, reporter: Reporter) -> Needs:
    """Return the project's framework with the pins that bear on it, or else TensorFlow."""
    if any(map(names_framework, spec.options.with_)):
        return Needs("--with")
    needs = discovery.for_spec(spec)
    lines = list(needs.requirements)
    if lines and not spec.options.has_own_interpreter:
        placement = backend.place(spec, "", backend.facts())
        found = resolving.on_host(
            backend, spec, needs, placement, Packer(reporter), for_a_run=False
        )
        if found.error:
            reporter.warn(caveat(found.error))
        planned = choose(needs, spec.options, placement.machine, (), found.frameworks).frameworks
        lines += [each.requirement for each in found.frameworks if each.name in planned]
    kept = [line for line in lines if names_framework(line) or _BEARS_ON_FRAMEWORK.match(line)]
    if not any(map(names_framework, kept)):
        return Needs("ferry's default", requirements=["tensorflow"])
    return needs._replace(requirements=kept, local_packages=(), warnings=())
