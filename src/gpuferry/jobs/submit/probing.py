"""Learning what machines behind a scheduler are like, from jobs that do nothing else."""

from contextlib import ExitStack

from gpuferry.backends.base import Backend
from gpuferry.core.system.errors import FerryError, LinkLost
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit import internal_jobs
from gpuferry.plan.config import Target
from gpuferry.plan.planner import Placement
from gpuferry.plan.program import COMMAND, Program


def learn(backend: Backend, target: Target, placement: Placement, voice: Reporter) -> None:
    """Run the placement's probe jobs, after which the backend's facts include those nodes."""
    probes = placement.probes
    voice.say(
        f"learning, once, the driver of {' and '.join(probes)} from a short job; "
        "`driver` and `capability` in config.toml would spare the wait"
    )
    nothing, started, refusals = Program(COMMAND, ["true"]), [], {}
    with ExitStack() as stack:
        for label, options in probes.items():
            try:
                errand = internal_jobs.started(backend, target, options, nothing, voice)
                started.append(stack.enter_context(errand))
            except LinkLost:
                raise
            except FerryError as refusal:
                refusals[label] = refusal
        if not (started or placement.machine.driver):
            raise next(iter(refusals.values()))
        for label in refusals:  # nor would the job itself be let onto those
            voice.warn(f"the scheduler gives you none of {label}, so they are not planned for")
        for each in started:
            if failure := each.result().failure:
                raise failure
