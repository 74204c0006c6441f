"""Builds the spec: the user's request, with the configuration files merged in."""

import os
import re
from collections.abc import Collection, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.plan import HOST, SLURM, Sweep
from gpuferry.core.model.topology import Topology
from gpuferry.core.model.tree import is_under
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import as_of, config, program, textfiles
from gpuferry.plan.config import Target, UserConfig
from gpuferry.plan.options import BY_NAME, Options, merge
from gpuferry.plan.program import Program
from gpuferry.plan.projects import find_project
from gpuferry.plan.values import Origin


class Spec(NamedTuple):
    """What the user asked for, checked, and before any host is contacted."""

    project: Path
    folder: str  # where in the project the job starts
    program: Program
    options: Options
    target: Target
    typed: Sequence[str]  # the options from the command line, which no target may ignore
    given: Collection[str] = ()  # the fields of `options` that were set, even if to their default
    sweep: Sweep | None = None
    shape: Topology | None = None
    usage: Json | None = None  # the `ScriptTraits` from which the topology was chosen
    stands_in_for: Path | None = None  # the user's project, where `project` is a temporary one

    @property
    def uses_apptainer(self) -> bool:
        """Say whether ferry itself starts a container. Kubernetes starts its own."""
        return bool(self.options.image) and self.target.scheduler in (HOST, SLURM)

    @property
    def usual_gpus(self) -> int:
        """Return the GPUs that each node gets unless the options name a number."""
        return self.shape.workers_per_node if self.shape and not self.options.share else 1


def build(words: Sequence[str], kind: str | None, typed: Json) -> Spec:
    """Build the spec for the current folder. `typed` holds the command line's options by name."""
    here = Path.cwd()
    project, user = find_project(here), UserConfig()
    layers = [config.project_layer(project, user), read_typed(typed, project)]
    target = user.target(merge(*layers).on or user.default, merge(*layers).via)
    layers = [*user.layers(target.name, project), *layers]
    options, given = merge(*layers), set().union(*layers)
    folder = "" if here == project else here.relative_to(project).as_posix()
    what = program.identify(words, kind, project, here)
    return checked(Spec(project, folder, what, options, target, asked_for(typed), given))


def for_members(spec: Spec) -> dict[str, Spec]:
    """Return a spec for each host of a pool, by address. Its config fills in unset options."""
    user = UserConfig()
    values, unset = spec.options._asdict(), Options()._asdict()
    given = {
        name: value for name, value in values.items() if name in spec.given or value != unset[name]
    }
    return {
        host.address: checked(
            spec._replace(target=host, options=merge(*user.layers(host.name, spec.project), given))
        )
        for host in user.members(spec.target)
    }


def without_program(typed: Json) -> Spec:
    """Build a spec with a placeholder program, for a command that supplies its own."""
    return build(["true"], program.COMMAND, typed)


def chosen_target(on: str | None) -> Target:
    """Return the target that `run` would use from the current folder."""
    user = UserConfig()
    name = on or config.project_layer(find_project(Path.cwd()), user).get("on")
    return user.target(name or user.default)


def asked_for(typed: Json) -> list[str]:
    """Return the typed options that a target must honour. Flags turned off are left out."""
    return [name for name, value in typed.items() if value is not False]


def read_typed(typed: Json, project: Path) -> Json:
    """Check the command line's options, and return them as a layer for `merge`."""
    layer = {}
    for name, value in typed.items():
        try:
            layer[BY_NAME[name].field] = BY_NAME[name].read(value, Origin(project, Path.cwd()))
        except UsageError as error:
            raise UsageError(f"--{name}: {error.message}", error.hint) from None
    return layer


def checked(spec: Spec) -> Spec:
    """Refuse options that contradict each other, and put a day in place of `--as-of commit`."""
    options = spec.options
    check_gpus(options)
    if options.detach and "port" in spec.typed:
        raise UsageError("--port forwards only while attached", "ferry attach --port N JOB, later")
    if options.to and os.path.isfile(options.to):
        raise UsageError(f"--to: {options.to} is a file, not a folder")
    if spec.program.path and is_under(spec.program.path, options.cache):
        raise UsageError(f"--cache would hide {spec.program.path}", "a folder of its own")
    shell, flag, script, *_ = *spec.program.words, "", ""
    is_inline = os.path.basename(shell) in ("sh", "bash", "zsh") and re.fullmatch(r"-\w*c", flag)
    if options.resume_arg and is_inline and not re.search(r"\$\{?[@*\d]", script):
        raise UsageError(
            f"--resume-arg would be lost, since the script of {shell} {flag} reads no arguments",
            f"""{shell} {flag} 'python train.py "$@"' {shell}""",
        )
    for one, other in combinations([*options.data, *options.link, *options.cache], 2):
        if is_under(one, [other]) or is_under(other, [one]):
            raise UsageError(
                f"{one} and {other} overlap", "give --data, --link and --cache separate paths"
            )
    return _with_python_of_image(spec) if spec.uses_apptainer else _with_day(spec)


def _with_python_of_image(spec: Spec) -> Spec:
    """Return the spec with the image's own Python, which is used as it is."""
    options = spec.options
    if "as-of" in spec.typed:
        raise UsageError("--as-of cannot change the packages of an image", "an older --image")
    if options.has_own_interpreter:
        return spec
    if "python" in spec.typed:
        raise UsageError(
            f"the job runs the image's Python, so ferry cannot give it {options.python}",
            "--python with a path in the image, or leave it out",
        )
    return spec._replace(options=options._replace(python="python3"))


def _with_day(spec: Spec) -> Spec:
    """Return the spec with the day for which `--as-of commit` stands."""
    options = spec.options
    if options.has_own_interpreter and "as-of" in spec.typed:
        raise UsageError(
            f"--as-of cannot change {options.python}, which is used as it is",
            "--python with a version, so that ferry builds an environment",
        )
    if options.as_of == as_of.COMMIT and not options.has_own_interpreter:
        return spec._replace(options=options._replace(as_of=as_of.day_of_commit(spec.project)))
    return spec


def check_gpus(options: Options) -> None:
    if options.gpus and options.gpu_ids and options.gpus[1] != len(options.gpu_ids):
        raise UsageError("--gpus and --gpu-ids ask for different numbers of GPUs", "give only one")
    if options.share and not options.gpu_memory:
        raise UsageError("--share needs to know how much the job takes", "--gpu-memory 8G")


def read_secrets(options: Options) -> dict[str, str]:
    secrets: dict[str, str] = {}
    for path in options.env_file:
        secrets.update(_read_env_file(Path(path)))
    for name in options.env:
        secrets.pop(name, None)  # the more specific option wins
    for name in options.secret:
        if name not in os.environ:
            raise UsageError(f"--secret {name}: no such variable is set here", f"export {name}=...")
        secrets[name] = os.environ[name]
    return secrets


def _read_env_file(path: Path) -> dict[str, str]:
    import io

    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

    text = textfiles.read_text(path)
    for binding in parse_stream(io.StringIO(text)):
        written = binding.original.string
        line = binding.original.line + written[: -len(written.lstrip())].count("\n")
        # The line itself stays out of the messages, since it may hold a secret.
        where = f"{textfiles.shown(path)}, line {line}"
        if binding.error or (binding.key and (binding.value is None or "\0" in binding.value)):
            raise UsageError(f"{where}: this is not NAME=VALUE")
        textfiles.require_decoded(binding.value or "", where)
    return {name: value or "" for name, value in dotenv_values(stream=io.StringIO(text)).items()}
