"""Follows a job as if it ran here, with its streams, its ports, Ctrl-C and Ctrl-\\."""

import math
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from gpuferry import backends
from gpuferry.backends.base import Backend
from gpuferry.cli.output import reporter, standard_streams
from gpuferry.core.model.plan import Console
from gpuferry.core.model.state import INTERRUPT, KILL
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.threads import in_background
from gpuferry.jobs import index
from gpuferry.jobs.follow import Follower
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import prefetching
from gpuferry.jobs.terminal import InputForwarder
from gpuferry.plan.options import Options

if TYPE_CHECKING:
    from gpuferry.jobs.submit.pools import Offer


class Detached(BaseException):
    """Raised when the user stops following a job and leaves it running."""

    def __init__(self, exit_status: int) -> None:
        self.exit_status = exit_status


def detach(signal_number: int, _: object = None) -> None:
    """Handle a signal by leaving the job running."""
    raise Detached(0 if signal_number == signal.SIGQUIT else 128 + signal_number)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Have `handler` take these signals during the block."""
    with ExitStack() as restoring:
        for number in numbers:
            restoring.callback(signal.signal, number, signal.signal(number, handler))
        yield


def say_detached(job: KnownJob) -> None:
    reporter.warn(f"detached from job {job.id}, which goes on; ferry attach {job.id} returns to it")


def attend(
    backend: Backend,
    job: KnownJob,
    console: Console,
    options: Options,
    notes_to_skip: int = 0,
) -> int:
    """Follow the job from its start to its end, and return ferry's exit status."""
    agent = backend.agent
    agent.link.on_trouble = lambda text: reporter.say(f"{text} (the job goes on; Ctrl-\\ detaches)")
    follower = Follower(agent, job.id, standard_streams(), reporter)
    follower.notes_to_skip = notes_to_skip
    keyboard = InputForwarder(agent, job.id, console)
    try:
        with ExitStack() as stack:
            interrupted = stack.enter_context(signals_go_to([(backend, job)]))
            stack.enter_context(keyboard)
            stack.enter_context(prefetching.in_background(agent, job, options, reporter))
            if options.port:
                from gpuferry.jobs import ports

                stack.enter_context(ports.forwarded(backend, job.id, options.port, reporter))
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
    from gpuferry.cli import results
    from gpuferry.jobs import ending

    ended = index.update(job, report)
    return results.present(ending.conclude(agent, ended, options, reporter), options)


def attend_on_pool(
    backend: Backend, job: KnownJob, console: Console, offers: "Sequence[Offer]"
) -> int:
    """Follow a job that is on the first offer's host, and return ferry's exit status."""
    from gpuferry.jobs.submit.migrator import Migrator

    with ExitStack() as links:
        migrator = Migrator(backend, job, console, offers, links, reporter)
        with handling((signal.SIGQUIT, signal.SIGTERM), detach):
            try:
                migrator.until_started()
            except Detached as leaving:
                say_detached(migrator.job_after_any_move())
                return leaving.exit_status
            except KeyboardInterrupt:
                job = migrator.job_after_any_move()
                with suppress(FerryError), backends.connect(job.target) as its_host:
                    its_host.cancel(job.id, KILL)
                raise
        options = offers[0].spec.options
        return attend(migrator.backend, migrator.job, console, options, migrator.notes.note_count)


def attend_parts(sweep: KnownJob, options: Options) -> int:
    """Follow all parts of a sweep on a pool to their end, and return ferry's exit status."""
    from gpuferry.cli import results
    from gpuferry.jobs import control

    try:
        conclusion = control.wait_for_parts(sweep, options, reporter, signals_go_to)
    except Detached as leaving:
        say_detached(sweep)
        return leaving.exit_status
    return results.present(conclusion, options)


@contextmanager
def signals_go_to(jobs: Sequence[tuple[Backend, KnownJob]]) -> Iterator[threading.Event]:
    """Send Ctrl-C to the jobs, and detach on other signals. The first Ctrl-C sets the event."""
    escalation, interrupted = [INTERRUPT, KILL], threading.Event()

    def send(how: str) -> None:
        interrupted.set()
        reporter.say(
            "interrupting the job; Ctrl-C again kills it" if how == INTERRUPT else "killing the job"
        )
        for backend, job in jobs:
            in_background(cancel, backend, job, how)

    def cancel(backend: Backend, job: KnownJob, how: str) -> None:
        with suppress(FerryError):
            backend.link.persist(lambda: backend.cancel(job.id, how), math.inf)

    def on_signal(number: int, _: object) -> None:
        if number == signal.SIGINT and escalation:
            # In a thread, since the interrupted code may hold the link's locks.
            in_background(send, escalation.pop(0))
        else:
            detach(number)

    numbers = [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP; keep it so
        numbers.append(signal.SIGHUP)
    with handling(numbers, on_signal):
        yield interrupted


def _finish_line(follower: Follower) -> None:
    if follower.ended_mid_line and not reporter.quiet:
        with suppress(OSError):
            print(file=sys.stderr)
