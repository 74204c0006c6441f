"""Runs a command in a job's container, with the job's folders and variables.

Apptainer garbles arguments that are not UTF-8, lets an image's variables win over the caller's, and
has a shell evaluate those that it is told to set. So the command is in a script, and each variable
travels under another name, which that script undoes. No value is in a file or on a command line.
"""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from gpuferry.agent.env import local_packages
from gpuferry.agent.env.activation import STARTUP_HOOKS
from gpuferry.agent.env.apptainer import Apptainer
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.store.attempts import ATTEMPT_MARK
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.working_copy import link_target
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.this_agent import RUNTIME_FOLDER

# The image may have no bash.
SHELL = ("/bin/sh", "-c", 'exec "$(command -v bash || echo /bin/sh)" "$@"', "sh")

_CARRIER = "_FERRY_SET_"
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")  # the job's go before the image's
_ALWAYS_SET = ("HOME", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_NAMING_PATHS = ("HOME", "TMPDIR", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# The login's variables that describe the host's own software.
_OF_THE_HOST = re.compile(
    r"PATH|(LD|CONDA|BASH_FUNC)_.*|PYTHON(PATH|HOME|USERBASE|NOUSERSITE)|VIRTUAL_ENV|BASH_ENV"
    r"|CUDA_(HOME|PATH|ROOT)|CC|CXX|CPATH|LIBRARY_PATH|SSL_CERT_DIR"
)
_MOST_LINKS = 40  # as in the kernel


def login_variables() -> dict[str, str]:
    """Return those of the login's variables that make sense in a container."""
    return {name: value for name, value in os.environ.items() if not _OF_THE_HOST.fullmatch(name)}


def activate(job: Job, environment: Environment, variables: dict[str, str]) -> None:
    """Add ferry's hooks, the project's packages and those of `--with` to the variables."""
    for name, value in job.plan.stack.toolchain.variables.items():
        variables.setdefault(name, value)
    # This hides the host's ~/.local, and gives `pip install` a place to write.
    own_base = variables.setdefault("PYTHONUSERBASE", str(job.task.path / "user"))
    programs, packages = [f"{own_base}/bin"], [STARTUP_HOOKS, *local_packages.import_paths(job)]
    if "/" in (job.plan.stack.interpreter or ""):
        programs.insert(0, os.path.dirname(environment.python))
    if environment.layer:
        programs.append(f"{environment.layer}/scripts")
        packages.append(f"{environment.layer}/packages")
    if (site := local_packages.site_folder(job)).exists():
        variables["FERRY_SITE"] = str(site)
    for name, folders in (("PATH", programs), ("PYTHONPATH", packages)):
        variables[name] = os.pathsep.join(filter(None, [*folders, variables.get(name)]))


def enter(
    job: Job,
    environment: Environment,
    command: Sequence[str],
    folder: Path,
    variables: Mapping[str, str],
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the variables that run `command` in the environment's image."""
    assert environment.image and environment.apptainer
    apptainer = Apptainer(environment.apptainer, environment.modules)
    login, chosen = login_variables(), {*_ALWAYS_SET, *job.plan.variables, *job.secrets.variables()}
    own = {k: v for k, v in variables.items() if k in chosen or login.get(k) != v}
    carried = [name for name in own if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]
    outside = {
        name: value
        for name, value in apptainer.variables(job.root, variables).items()
        if name in login or name not in os.environ or name in ("PATH", "LD_LIBRARY_PATH")
    }
    for name, value in own.items():
        outside[_CARRIER + name if name in carried else name] = value
    if ATTEMPT_MARK in variables:  # so that Apptainer's own processes count as the job's
        outside[ATTEMPT_MARK] = variables[ATTEMPT_MARK]
    options = ["--nv"] if job.plan.gpus.number or variables.get("CUDA_VISIBLE_DEVICES") else []
    options += [f"--bind={bind}" for bind in _binds(job, variables)]
    script = _write_script(job, command, folder, carried)
    arguments = [*options, "--pwd=/", environment.image, "/bin/sh", str(script)]
    return apptainer.command("exec", *arguments), outside


def _write_script(job: Job, command: Sequence[str], folder: Path, carried: Sequence[str]) -> Path:
    lines = [f"cd {shlex.quote(str(folder))} || exit"]
    for name in carried:
        rest = f"${{{name}:+:${name}}}" if name in _SEARCH_PATHS else ""
        lines.append(f'export {name}="${_CARRIER}{name}{rest}"; unset {_CARRIER}{name}')
    content = os.fsencode("\n".join([*lines, f"exec {shlex.join(command)}", ""]))
    script = job.task.path / f"enter-{files.digest_of(content)[:12]}.sh"
    with tempfiles.replacing(script) as temporary:
        temporary.write_bytes(content)
    return script


def _binds(job: Job, variables: Mapping[str, str]) -> list[str]:
    """Return what makes each folder that the job needs appear at the path that it has outside."""
    plan = job.plan
    wanted = [variables.get(name, "") for name in _NAMING_PATHS]
    wanted += [str(job.root.path), RUNTIME_FOLDER]
    wanted += [str(link_target(path, host_path)) for path, host_path in plan.links.items()]
    if plan.shape and plan.shape.shards:
        pattern = str(Path.home() / os.path.expanduser(plan.shape.shards))
        wanted.append(os.path.dirname(re.split(r"[*?[]", pattern)[0]))
    binds = (
        f"{os.path.realpath(path)}:{spelling}"
        for path in wanted
        if os.path.isabs(path) and path != "/" and os.path.exists(path)
        for spelling in reversed(list(_spellings(Path(path))))
    )
    return list(dict.fromkeys(binds))


def _spellings(path: Path) -> Iterator[Path]:
    """Yield the path, and what it becomes as each link in it is followed.

    A link in a bound folder may lead through others, which the container does not have.
    """
    for _ in range(_MOST_LINKS):
        yield path
        link = next((part for part in (*reversed(path.parents), path) if part.is_symlink()), None)
        if link is None:
            return
        path = Path(os.path.normpath(link.parent / os.readlink(link) / path.relative_to(link)))
