"""Serves a shell script that activates an environment of its own.

If the host has that environment, the job uses it. Otherwise the script's line succeeds all the
same, and the script goes on in the environment that ferry has built.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from gpuferry.agent.store.jobs import Job
from gpuferry.core.model.plan import Plan
from gpuferry.core.system import files

_CONDA_HOMES = (".conda", "miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba")

# bash reads this before each script. A real `conda` is asked first, but not through its own shell
# function, which would fail on a name that the host does not have. `source` is replaced for one
# command at a time, since a file that a function sources cannot `declare` or `shift` as usual.
_BASH_ENV = r"""
[ -z "$FERRY_BASH_ENV" ] || builtin source "$FERRY_BASH_ENV"
_ferry_activate() {
    export PATH="$FERRY_PATH:$PATH"
    deactivate() { :; }
}
_ferry_conda() {
    local program lines
    program=$(type -P "${CONDA_EXE:-conda}" || true)
    case "$1" in
        activate | deactivate)
            if [ -z "$FERRY_OVERRIDES" ] && lines=$("$program" shell.posix "$@" 2>/dev/null)
            then eval "$lines"; else _ferry_activate; fi ;;
        run) shift; (_ferry_conda_run "$@") ;;
        init | shell | shell.*) ;;
        info) [ -z "$program" ] || "$program" "$@" ;;
        *) command "${program:-conda}" "$@" ;;
    esac
}
_ferry_conda_run() {
    while true; do
        case "$1" in
            -n | --name | -p | --prefix) _ferry_conda activate "$2"; shift 2 ;;
            --cwd) cd "$2" || return; shift 2 ;;
            -*) shift ;;
            *) "$@"; return ;;
        esac
    done
}
_ferry_define_conda() {
    conda() { _ferry_conda "$@"; }
    mamba() { _ferry_conda "$@"; }
    micromamba() { _ferry_conda "$@"; }
}
_ferry_source() {
    unset -f source .
    if [ "$1" = activate ]; then _ferry_conda "$@"
    elif [ -z "$FERRY_OVERRIDES" ] && [ -e "$1" ]; then builtin source "$@"
    else _ferry_activate; fi
}
_ferry_before_command() {
    case "$BASH_COMMAND" in
        "source "* | ". "*)
            case "$BASH_COMMAND" in *" activate"* | */bin/activate* | */conda.sh* | */mamba.sh*)
                source() { _ferry_source "$@"; }
                .() { _ferry_source "$@"; }
            esac ;;
        conda\ *activate* | mamba\ *activate* | micromamba\ *activate*) _ferry_define_conda ;;
    esac
}
_ferry_define_conda
set -o functrace
trap '{ _ferry_before_command "$_"; } 2>/dev/null' DEBUG
"""

# Shell text that restores ferry's BASH_ENV after a job's set-up, where Lmod replaces it.
KEEP_HOOK = """\
if [ -n "${FERRY_HOOK-}" ] && [ "${BASH_ENV-}" != "$FERRY_HOOK" ]; then
    export FERRY_BASH_ENV="${BASH_ENV-}" BASH_ENV="$FERRY_HOOK"
fi"""


def python_on_host(plan: Plan) -> str | None:
    """Return the interpreter of the environment that the script activates, if the host has it."""
    if not (named := plan.stack.activates) or plan.stack.overrides_activation:
        return None
    home = Path.home()
    if "/" not in named:
        prefixes = [home / conda / "envs" / named for conda in _CONDA_HOMES]
        with suppress(OSError):
            listed = map(Path, (home / ".conda/environments.txt").read_text().splitlines())
            prefixes += [prefix for prefix in listed if prefix.name == named]
    else:  # a relative path is in the job's copy, where only a link can lead to an environment
        path = plan.links.get(os.path.normpath(os.path.join(plan.folder, named)))
        expanded = os.path.expanduser(os.path.expandvars(path or named))
        prefixes = [home / expanded] if path or os.path.isabs(expanded) else []
    return next((str(p / "bin/python") for p in prefixes if (p / "bin/python").exists()), None)


def intercept_activation(job: Job, programs: list[str], variables: dict[str, str]) -> None:
    """Make activation succeed in the job's bash scripts. `programs` are its environment's."""
    script = files.private_folder(job.task.path / "bin") / "bash_env"
    script.write_text(_BASH_ENV)
    variables["FERRY_BASH_ENV"] = variables.get("BASH_ENV", "")
    variables["FERRY_OVERRIDES"] = "1" if job.plan.stack.overrides_activation else ""
    variables.update(
        BASH_ENV=str(script), FERRY_HOOK=str(script), FERRY_PATH=os.pathsep.join(programs)
    )
