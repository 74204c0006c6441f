"""Fetches a running job's finished outputs ahead of time, so that little is left for its end.

They wait in the staging folder. Only the pull at the end puts files in place, so a checkpoint that
the job has deleted by then never appears, and one that it has changed is fetched again.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuferry.core.model.tree import Tree
from gpuferry.core.system import threads
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.waiting import duration_s
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter, WithoutBars
from gpuferry.link.client import AgentClient
from gpuferry.plan.options import Options

_SHORTEST_REST_S = 3
_LONGEST_REST_S = 60
_RESTS_PER_LISTING = 50  # so that listing costs the host's filesystem little


@contextmanager
def in_background(
    agent: AgentClient, job: KnownJob, options: Options, reporter: Reporter
) -> Iterator[None]:
    """Prefetch while the block runs."""
    prefetcher = _Prefetcher(agent, job, options, WithoutBars(reporter))
    if not options.no_pull:
        threads.in_background(prefetcher.run)
    try:
        yield
    finally:
        prefetcher.has_to_stop.set()


class _Prefetcher:
    def __init__(
        self, agent: AgentClient, job: KnownJob, options: Options, reporter: Reporter
    ) -> None:
        self.has_to_stop = threading.Event()
        self._agent = agent
        self._job = job
        self._options = options
        self._reporter = reporter
        self._listed: dict[str, Tree] = {}  # by job or trial, as of the last look
        self._staged: dict[str, Tree] = {}
        self._bytes = 0

    def run(self) -> None:
        began, least_s = time.monotonic(), duration_s("prefetch", _SHORTEST_REST_S)
        rest_s = least_s
        while not self.has_to_stop.wait(rest_s):
            listing_s = 0.0
            with suppress(FerryError, OSError):  # the final pull reports any lasting error
                listing_s = self._look() if self._agent.link.is_up else 0
            by_age_s = min((time.monotonic() - began) / 20, _LONGEST_REST_S)
            rest_s = max(least_s, by_age_s, listing_s * _RESTS_PER_LISTING)

    def _look(self) -> float:
        """Stage the files unchanged since the last look. Return the seconds that listing took."""
        from gpuferry.jobs.outputs import fetching, pull  # late, to keep launches quick

        began = time.monotonic()
        selection = pull.Selection(self._options.to, self._options.outputs, only_stages=True)
        pulls = fetching.main_pulls(self._agent, self._job, self._reporter, selection)
        listing_s = time.monotonic() - began
        for each in pulls:
            before, staged = self._listed.get(each.source, {}), self._staged.get(each.source, {})
            self._listed[each.source], self._staged[each.source] = each.wanted, staged
            due, room = {}, pull.AUTOMATIC_LIMIT_BYTES - self._bytes
            for path, entry in each.wanted.items():
                if entry == before.get(path) != staged.get(path) and entry.size <= room:
                    due[path], room = entry, room - entry.size
            for path in each.stage(due, self._count) if due else ():
                staged[path] = due[path]
        return listing_s

    def _count(self, size: int) -> None:
        self._bytes += size
        if self.has_to_stop.is_set():
            raise FerryError("the job has ended")
