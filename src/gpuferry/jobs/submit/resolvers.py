"""Puts a query to the host's uv, or to this machine's."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from uv import find_uv_bin

from gpuferry.backends.base import Backend
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.plan import Stack
from gpuferry.core.model.uv_query import (
    UNREACHABLE,
    WHEEL_FOLDERS,
    Answer,
    Query,
    require_variables,
    variables_in,
    with_main_index,
)
from gpuferry.core.system import records
from gpuferry.jobs.submit.packing import FETCHING, Packer
from gpuferry.jobs.submit.uploading import upload
from gpuferry.link import tools

Ask = Callable[[Query], Answer]
_UV_LOGIN = re.compile(r"UV_INDEX_\w+_(USERNAME|PASSWORD)")


def without_builds_or_secrets(ask: Ask) -> Ask:
    """Restrict `ask` for a command that only shows things, perhaps of a stranger's project.

    No package's build code runs, and no variable's value goes out in an address.
    """

    def look(query: Query) -> Answer:
        if variables_in(query.stack):
            return Answer(error="an address among them needs a variable, which only a run gets")
        return ask(query._replace(arguments=[*dict.fromkeys([*query.arguments, "--no-build"])]))

    return look


def variables_here(stack: Stack, of_job: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a uv on this machine, with the job's logins to its indexes."""
    named = variables_in(stack)
    logins = {k: v for k, v in of_job.items() if k in named or _UV_LOGIN.fullmatch(k)}
    require_variables(
        stack, variables := {**os.environ, **with_main_index(stack, logins), "NO_COLOR": "1"}
    )
    return variables


def ask_here(query: Query, of_job: Mapping[str, str] | None = None) -> Answer:
    impatient = {"UV_HTTP_RETRIES": "0", **variables_here(query.stack, of_job or {})}
    with tempfile.TemporaryDirectory() as scratch:
        command = [find_uv_bin(), *query.write(Path(scratch))]
        done = subprocess.run(
            command, cwd=scratch, env=impatient, stdin=subprocess.DEVNULL, capture_output=True
        )
    pins, error = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
    return Answer(error=error.strip() or "uv crashed") if done.returncode else Answer(pins)


class HostResolver:
    """Asks the host's uv, or this machine's if the host reaches no index and needs wheels sent."""

    def __init__(
        self, backend: Backend, facts: HostFacts, variables: Mapping[str, str], packer: Packer
    ) -> None:
        self._backend = backend
        self._packer = packer
        with FETCHING:
            self._uv = packer.add_file(tools.uv_for(facts))
        self._variables = variables
        self._reaches_index = True

    def ask(self, query: Query) -> Answer:
        # The host has no copy of the project yet, and so none of its wheels.
        if self._reaches_index and WHEEL_FOLDERS not in query.stack.uv_settings:
            answer = self._backend.link.persist(lambda: self._ask_host(query))
            if not re.search(UNREACHABLE, answer.error or ""):
                return answer
            self._reaches_index = False
        return ask_here(query, self._variables)

    def _ask_host(self, query: Query) -> Answer:
        with self._backend.agent.open_resolve(query, self._uv, self._variables) as channel:
            upload(self._backend.link, channel, self._packer, (), self._packer.reporter)
            return records.from_json(Answer, channel.result())
