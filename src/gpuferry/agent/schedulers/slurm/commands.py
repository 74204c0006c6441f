"""Runs Slurm's programs, and distinguishes a refusal from an unreachable controller."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Collection, Sequence

from gpuferry.agent.env import profiles
from gpuferry.core.model.slurm import SbatchAnswer
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.this_agent import host_name

LOGIN_NODE_HINT = "--on slurm:HOST with the host where you run sbatch, or leave out `slurm:`"

_TIME_LIMIT_S = 180  # Slurm's own retries end sooner
_TRANSIENT_ERRORS = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were|Connection re(set|fused)"
    r"|Transport endpoint|temporarily unavailable|in standby mode|Message (send|receive) failure"
    r"|Unexpected (message|missing socket)|Communication connection failure|Protocol authentication"
    r"|Problem talking to the database|RPC rate limit|Could not establish a configuration source",
    re.IGNORECASE,
)
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_OUTER_JOB_VARIABLES = re.compile(
    r"SLURMD?_|SRUN_|PMIX?_|FERRY_(?!LEDGER|TEST)|TMPDIR$|ENVIRONMENT$"
    r"|(CUDA|ROCR)_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$|ZE_AFFINITY_MASK$"
)
_FORMAT = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}  # Unix time; nothing cut short
# Users set these to filter and reformat the programs' output, which would break parsing.
_USER_FORMAT_VARIABLES = re.compile(r"(SQUEUE|SINFO|SACCT|SCANCEL|SCONTROL)_")


class Unreachable(FerryError):
    """No answer came, so the request may or may not have taken effect."""


class Refused(FerryError):
    """Slurm, or the site's own plug-in, said no."""


def run(program: str, *arguments: str, cluster: str | None = None) -> str:
    variables = {k: v for k, v in _variables().items() if not _USER_FORMAT_VARIABLES.match(k)}
    where = [f"--clusters={cluster}"] if cluster else []
    return _run([program, *where, *arguments], {**variables, **_FORMAT})


def try_run(program: str, *arguments: str, cluster: str | None = None) -> bool:
    """Run a command that the caller can do without. Return whether it succeeded."""
    try:
        run(program, *arguments, cluster=cluster)
    except FerryError:
        return False
    return True


def table(
    program: str, fields: Sequence[str], *options: str, cluster: str | None = None
) -> list[list[str]]:
    """Return rows of `squeue` or `sinfo`. Only the last field may hold a `|`."""
    layout = ",".join(f"{field}:0|" for field in fields)
    output = run(program, "--noheader", f"--Format={layout}", *options, cluster=cluster)
    rows = (line.rstrip()[:-1].split("|", len(fields) - 1) for line in output.split("\n"))
    return [row for row in rows if len(row) == len(fields)]


def submit(arguments: Sequence[str], withheld: Collection[str]) -> tuple[str, str | None]:
    """Call sbatch with all variables but `withheld`. Return the job's id and cluster."""
    output = _run(["sbatch", "--parsable", *arguments], _for_sbatch(_variables(), withheld))
    # Plug-ins print extra lines, and some sites' wrappers ignore --parsable.
    answers = re.findall(
        r"^(?:Submitted batch job )?([0-9]+)(?:(?:;| on cluster )(\S+))?\s*$", output, re.MULTILINE
    )
    if not answers:
        raise Unreachable(f"sbatch named no job: {output.strip()[-300:]}")
    return answers[-1][0], answers[-1][1] or None


def test_only(options: Sequence[str], script: Path | None = None) -> SbatchAnswer:
    """Ask whether the site would take a job, and in which partition."""
    command = ["sbatch", "--test-only", *options, str(script or "--wrap=true")]
    try:
        output = _run(command, _for_sbatch(_variables(as_at_login=True), ()), with_stderr=True)
    except Unreachable:
        return SbatchAnswer()
    except Refused as refusal:
        return SbatchAnswer(refusal="; ".join(map(str.strip, refusal.message.splitlines())))
    named = re.findall(r"to start at .* in partition (\S+)", output)
    return SbatchAnswer(is_accepted=True, partition=named[-1] if named else None)


def start_step(arguments: Sequence[str], cluster: str | None) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["srun", *([f"--clusters={cluster}"] if cluster else []), *arguments],
        env=_variables(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def configuration() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= (.*)$", run("scontrol", "show", "config"), re.MULTILINE))


def _for_sbatch(variables: dict[str, str], withheld: Collection[str]) -> dict[str, str]:
    dropped = {*withheld, "SBATCH_WAIT", "SBATCH_ARRAY_INX"}
    return {name: value for name, value in variables.items() if name not in dropped}


def _run(command: Sequence[str], variables: dict[str, str], *, with_stderr: bool = False) -> str:
    # Inside an allocation that is ending, Slurm's TERM would reach this child too.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        done = subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT_S,
        )
    except FileNotFoundError:
        raise Refused(
            f"{host_name()} has no {command[0]}, so it is not a Slurm login node",
            LOGIN_NODE_HINT,
        ) from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"{command[0]} gave no answer in {_TIME_LIMIT_S} s") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode == 0:
        return done.stdout + done.stderr if with_stderr else done.stdout
    lines = (done.stderr.strip() or done.stdout.strip() or f"{command[0]} failed").splitlines()
    words = "\n    ".join(re.sub(r"^\S+: (error: )?", "", line) for line in lines[-12:])
    is_transient = done.returncode < 0 or _TRANSIENT_ERRORS.search(done.stderr)
    raise (Unreachable if is_transient else Refused)(words)


def _variables(*, as_at_login: bool = False) -> dict[str, str]:
    variables = dict(os.environ)
    # Some sites put Slurm on PATH in a profile.
    if as_at_login or not shutil.which("sbatch"):
        variables = profiles.with_login_variables(variables)
    if "SLURM_JOB_ID" not in variables:
        return variables
    return {
        name: value
        for name, value in variables.items()
        if name in _CONNECTION_VARIABLES or not _OUTER_JOB_VARIABLES.match(name)
    }
