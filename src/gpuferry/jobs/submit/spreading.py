"""Divides a sweep's trials among the hosts of a pool, and submits each host's part."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from threading import Barrier, BrokenBarrierError

from gpuferry.core.model.plan import Console, Sweep
from gpuferry.core.model.state import KILL
from gpuferry.core.system.errors import ContentChanged, FerryError
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.threads import map_in_threads
from gpuferry.jobs import index
from gpuferry.jobs.connections import ConnectionPool
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter, WithoutBars
from gpuferry.jobs.submit.inputs import PreviousJob
from gpuferry.jobs.submit.packing import Packer
from gpuferry.jobs.submit.pools import Offer
from gpuferry.jobs.submit.submission import Submission
from gpuferry.plan.config import Target
from gpuferry.plan.planner import JobRequest
from gpuferry.plan.spec import Spec


def deal(count: int, weights: Sequence[int]) -> list[list[int]]:
    """Deal the numbers 1 to `count` into one list for each weight, in proportion to the weights."""
    hands: list[list[int]] = [[] for _ in weights]
    for number in range(1, count + 1):
        takers = (place for place, weight in enumerate(weights) if weight)
        hands[min(takers, key=lambda p: (len(hands[p]) + 1) / weights[p])].append(number)
    return hands


def divide(sweep: Sweep, offers: Sequence[Offer]) -> list[Spec]:
    """Return a spec for each host that gets trials. A resumed trial stays where its folder is."""
    weights = [offer.room(only_free=True) for offer in offers]
    if not any(weights):
        weights = [max(offer.room(only_free=False), 1) for offer in offers]
    if sweep.max_parallel:
        weights = [len(hand) for hand in deal(sweep.max_parallel, weights)]
    hands = deal(len(sweep.rows), weights)
    places = [offer.spec.target.place for offer in offers]
    for number, earlier in enumerate(sweep.resumed, 1):
        if earlier and (job := index.load(earlier.partition(".")[0])):
            if job.target.place not in places:
                raise FerryError(
                    f"trial {earlier} can resume only on {job.target.name}, which is out of reach",
                    "again later, or ferry resume for each trial",
                )
            next(hand for hand in hands if number in hand).remove(number)
            hands[places.index(job.target.place)].append(number)
    limits: Sequence[int | None] = [None] * len(offers)
    if sweep.max_parallel:
        beyond_one_each = max(sweep.max_parallel - sum(map(bool, hands)), 0)
        limits = [1 + len(more) for more in deal(beyond_one_each, list(map(len, hands)))]
    return [
        offer.spec._replace(sweep=sweep._replace(own_numbers=sorted(hand), own_parallel=limit))
        for offer, hand, limit in zip(offers, hands, limits, strict=True)
        if hand
    ]


class PoolSweep(Submission):
    """Sends every part its files, and then submits them.

    The first part is submitted before the rest. Its report lists all parts, so however the launch
    is cut short, a missing one is noticed.
    """

    def __init__(
        self,
        pool: Target,
        specs: Sequence[Spec],
        earlier: PreviousJob | None,
        reporter: Reporter,
        connection_pool: ConnectionPool,
    ) -> None:
        super().__init__(connection_pool[specs[0].target], specs[0], Console(), reporter, earlier)
        self._pool, self._connection_pool = pool, connection_pool
        self._parts = [
            _Part(
                pool, connection_pool, spec, reporter if spec is specs[0] else WithoutBars(reporter)
            )
            for spec in specs
        ]

    def withdraw(self) -> None:
        for part in self._parts:
            if part.sent:
                with suppress(FerryError):
                    part.backend.cancel(part.sent.id, KILL)

    def _send(self, job_request: JobRequest, packer: Packer) -> KnownJob:
        ids = [index.part_id(job_request.id, number) for number in range(len(self._parts))]
        all_have_files = Barrier(len(ids))
        results = [Future[KnownJob]() for _ in ids]

        def wait_for_first_part(place: int) -> None:
            all_have_files.wait()
            if place and results[0].exception():
                raise BrokenBarrierError

        def send(place: int) -> None:
            self._parts[place].before_accepting = lambda _: wait_for_first_part(place)
            try:
                results[place].set_result(self._parts[place].send(job_request, ids, place, packer))
            except Exception as error:
                if not results[0].done():
                    all_have_files.abort()
                results[place].set_exception(error)

        map_in_threads(send, range(len(ids)))
        if results[0].exception():
            errors = list(filter(None, (result.exception() for result in results)))
            # Only the first part can have reached its host.
            is_unsent = isinstance(errors[0], BrokenBarrierError | ContentChanged)
            index.forget(*(ids if is_unsent else ids[1:]))
            raise next(error for error in errors if not isinstance(error, BrokenBarrierError))
        jobs = []
        for place, result in enumerate(results):
            try:
                jobs.append(result.result())
            except FerryError as error:
                jobs.append(self._send_to_first_host(error, job_request, ids, place, packer))
        shares = (f"{len(j.last_report.own_numbers)} on {j.target.name}" for j in jobs)
        total = count_of(sum(len(job.last_report.own_numbers) for job in jobs), "trial")
        self._reporter.say(f"{total}: {', '.join(shares)}")
        return jobs[0]

    def _send_to_first_host(
        self,
        error: FerryError,
        of_whole: JobRequest,
        ids: Sequence[str],
        place: int,
        packer: Packer,
    ) -> KnownJob:
        """Send a part that its host refused at the last moment to the first part's host."""
        spec = self._spec._replace(sweep=self._parts[place].sweep)
        if not index.load(ids[place]):  # a part still in the index may have reached its host
            self._reporter.warn(f"{error.message}; its trials go to {spec.target.name}")
            self._parts[place] = _Part(self._pool, self._connection_pool, spec, self._reporter)
            with suppress(FerryError):
                return self._parts[place].send(of_whole, ids, place, packer)
        raise FerryError(
            f"sweep {ids[0]} has begun, but may lack some of its trials: {error.message}",
            f"ferry ls shows whether it has them all; or ferry cancel {ids[0]}",
        )


class _Part(Submission):
    def __init__(
        self, pool: Target, connection_pool: ConnectionPool, spec: Spec, reporter: Reporter
    ) -> None:
        super().__init__(connection_pool[spec.target], spec, Console(), reporter)
        self._pool = pool
        assert spec.sweep
        self.sweep = spec.sweep

    def send(
        self, of_whole: JobRequest, ids: Sequence[str], place: int, packer: Packer
    ) -> KnownJob:
        spec = self._spec._replace(sweep=self.sweep._replace(parts=ids))
        return self._send(of_whole._replace(id=ids[place], spec=spec), packer)

    def _known(self, job_request: JobRequest) -> KnownJob:
        return super()._known(job_request)._replace(pool=self._pool)
