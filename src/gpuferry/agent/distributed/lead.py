"""What the supervisor of a distributed job does that another does not."""

from __future__ import annotations

import os
from contextlib import suppress

from gpuferry.agent.commands import agent_command
from gpuferry.agent.distributed import peers
from gpuferry.agent.distributed.member import locate
from gpuferry.agent.distributed.shape import Endpoint
from gpuferry.agent.errors import FerryError
from gpuferry.agent.jobs import ATTEMPT_MARK, Attempt, Job
from gpuferry.agent.launch import Launch


def coordinator(job: Job, attempt: Attempt) -> Launch:
    command = agent_command("coordinate", str(job.root.path), job.id)
    return Launch(command, job.path, {**os.environ, ATTEMPT_MARK: str(attempt.path)})


def dismiss_nodes(job: Job) -> None:
    """Returns when they have ended. One that is out of reach ends by itself, a little later."""

    def dismiss(endpoint: Endpoint) -> None:
        with suppress(FerryError):
            if located := locate(job, endpoint):
                peers.dial(located, peers.secret_of(job), peers.silence_s(job)).call("dismiss")

    if job.plan.shape and job.secrets():
        peers.side_by_side(dismiss, job.plan.shape.endpoints)
