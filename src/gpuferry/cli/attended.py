"""Staying with a job as if it ran here: its streams, its ports, Ctrl-C and Ctrl-\\."""

import math
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from gpuferry.backends.base import Backend
from gpuferry.cli.output import voice
from gpuferry.core.model.plan import Console
from gpuferry.core.model.state import INTERRUPT, KILL
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs import index
from gpuferry.jobs.follow import Follower
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.terminal import InputForwarder
from gpuferry.plan.options import Options


class Detached(BaseException):
    def __init__(self, exit_status: int) -> None:
        self.exit_status = exit_status

    @classmethod
    def by(cls, signal_number: int) -> "Detached":
        return cls(0 if signal_number == signal.SIGQUIT else 128 + signal_number)


def say_detached(job: KnownJob) -> None:
    voice.warn(f"detached from job {job.id}, which goes on; ferry attach {job.id} returns to it")


def attend(
    backend: Backend,
    job: KnownJob,
    console: Console,
    options: Options,
    place: tuple[int, dict[str, int]] | None = None,
) -> int:
    """Returns ferry's exit status. `place` is how far another `Follower` has come."""
    agent = backend.agent
    agent.link.on_trouble = lambda text: voice.say(f"{text} (the job goes on; Ctrl-\\ detaches)")
    follower = Follower(
        agent, job.id, {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}, voice
    )
    follower.place = place or follower.place
    keyboard = InputForwarder(agent, job.id, console)
    try:
        with ExitStack() as stack:
            interrupted = stack.enter_context(_signals_go_to(backend, job))
            stack.enter_context(keyboard)
            if options.port:
                from gpuferry.jobs import ports

                stack.enter_context(ports.forwarded(backend, job.id, options.port, voice))
            try:
                report = follower.run(until_the_end=True)
            except BrokenPipeError:
                if not interrupted.wait(0.2):
                    raise
                # Ctrl-C has also ended the `tee` that we wrote to. The outputs are still wanted.
                report = Follower(agent, job.id, {}, None).run(until_the_end=True)
    except (Detached, BrokenPipeError) as leaving:
        keyboard.say_goodbye()
        _finish_line(follower)
        say_detached(job)
        return leaving.exit_status if isinstance(leaving, Detached) else 128 + signal.SIGPIPE
    _finish_line(follower)
    from gpuferry.cli.ending import conclude

    return conclude(agent, index.update(job, report), options, shows_table=True)


@contextmanager
def _signals_go_to(backend: Backend, job: KnownJob) -> Iterator[threading.Event]:
    """The event is set by the first Ctrl-C."""
    escalation, interrupted = [INTERRUPT, KILL], threading.Event()

    def send(how: str) -> None:
        interrupted.set()
        voice.say(
            "interrupting the job; Ctrl-C again kills it" if how == INTERRUPT else "killing the job"
        )
        with suppress(FerryError):
            backend.link.persist(lambda: backend.cancel(job.id, how), math.inf)

    def on_signal(number: int, _: object) -> None:
        if number == signal.SIGINT and escalation:
            # In a thread, since the interrupted code may hold the link's locks.
            threading.Thread(target=send, args=(escalation.pop(0),), daemon=True).start()
        else:
            raise Detached.by(number)

    # Under nohup, a hang-up stays ignored.
    numbers = [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM]
    numbers += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _finish_line(follower: Follower) -> None:
    if follower.ended_mid_line and not voice.quiet:
        with suppress(OSError):
            print(file=sys.stderr)
