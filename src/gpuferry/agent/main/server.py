"""The calls that a client can make. Each runs in a thread of its own."""

from __future__ import annotations

import os
import threading
import time
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Callable, Iterator, NoReturn, Sequence

from gpuferry.agent.main import intake, reports, roles
from gpuferry.agent.run.controller import JobController
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.run.sweep_controller import SweepController
from gpuferry.agent.schedulers.base import Scheduler, scheduler_named
from gpuferry.agent.schedulers.host.scheduler import Host
from gpuferry.agent.store import logs, outputs, samples, working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import Pins, following, wait_for_cleaning
from gpuferry.agent.store.root import Root
from gpuferry.agent.store.uploads import Upload
from gpuferry.core.model import facts
from gpuferry.core.model.plan import HOST, Plan
from gpuferry.core.model.state import PAGE_OF_JOBS, WAITING_STATES
from gpuferry.core.model.tree import is_under
from gpuferry.core.rpc.protocol import Channel, Connection
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import (
    DISK_FULL,
    FerryError,
    LinkLost,
    NoSuchJob,
    from_host_failure,
)
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.polling import PollInterval
from gpuferry.core.system.records import Json

_TAIL_BYTES = 16 * 1024
_WIND_DOWN_S = 30
_SHORTEST_POLL_S = 0.002


def serve(root: str, spawner: Spawner | None = None, *, is_beside_job: bool = False) -> NoReturn:
    """Answer on stdin and stdout until the client goes away."""
    operations = Operations(
        Root(Path(root)), spawner or roles.fork_server(Root(Path(root))), is_beside_job
    )
    connection = Connection(1)
    calls: list[threading.Thread] = []

    def on_open(channel: Channel, name: str, arguments: Json) -> None:
        call = threading.Thread(
            target=operations.answer, args=(connection, channel, name, arguments)
        )
        calls[:] = [*filter(threading.Thread.is_alive, calls), call]
        call.start()

    with open(0, "rb", closefd=False) as requests:
        connection.read_until_closed(requests, on_open)
    connection.fail(LinkLost("the client is gone"))
    deadline = time.monotonic() + _WIND_DOWN_S
    for call in calls:
        call.join(max(deadline - time.monotonic(), 0))
    operations.pins.release()
    os._exit(0)


class Operations:
    """Each `on_NAME` method is the call NAME. Its arguments and its result are JSON."""

    def __init__(self, root: Root, spawner: Spawner, is_beside_job: bool) -> None:
        self._root = root
        self._spawner = spawner
        self._is_beside_job = is_beside_job
        host = Host(root, spawner)
        self._host = host.controller
        self._sweep_controllers: dict[str, SweepController] = {}
        self._refused: list[Job] = []
        self._uploads: dict[str, Upload] = {}  # by job
        self._paces: dict[str, PollInterval] = {}  # at which each job's logs are followed
        self._schedulers: dict[str, Scheduler] = {HOST: host}
        self.pins = Pins(root)
        if not is_beside_job:
            with suppress(OSError, FerryError):
                self._host.revive_dispatcher()

    def answer(self, connection: Connection, channel: Channel, name: str, arguments: Json) -> None:
        try:
            scheduler, _, name = name.rpartition(".")
            callee = self._scheduler(scheduler) if scheduler else self
            operation: Callable[..., Any] = getattr(callee, f"on_{name}")
            channel.end(operation(channel, **arguments))
        except Exception as error:
            channel.abort(from_host_failure(error, host_name()))
        finally:
            connection.forget(channel)

    def on_facts(self, channel: Channel) -> Any:
        return self._scheduler(HOST).on_facts(channel)

    def on_gpus(self, _: Channel) -> list[Json]:
        from gpuferry.agent.queue.occupancy import overview

        return overview()

    def on_queue(self, _: Channel) -> list[Json]:
        from gpuferry.agent.queue.occupancy import queue

        return queue()

    def on_checkup(self, channel: Channel) -> Sequence[Any]:
        from gpuferry.agent.main.checkup import examine

        return examine(self._root, facts.HostFacts.from_json(self.on_facts(channel)))

    def on_submit(
        self,
        channel: Channel,
        plan: Json,
        secrets: Json,
        planned_for: Json,
        only_files: bool = False,
    ) -> Json:
        """Take the blobs that follow. Answer with the job, or with what has to change first.

        With `only_files`, answer that all is ready in place of accepting the job.
        """
        request, store = Plan.from_json(plan), BlobStore(self._root)
        upload = self._uploads.setdefault(request.id, Upload(self._root, request.id))
        read_facts = self._scheduler(request.scheduler).on_facts
        with self._freeing_room_on_failure(upload):
            self.pins.add(trees=request.cargo.trees, blobs=request.blobs)
            upload.receive(channel, store)
            if (current := read_facts(channel)) not in (planned_for, None):
                return {"facts": current}
            # Again: a cleaner that began before the trees came could not see what they pin.
            wait_for_cleaning(self._root)
            intake.check_references(self._root, request)
            missing = intake.ask_for_blobs(self._root, store, request, upload, channel)
        if missing is not None:
            return {"missing": missing, "is_waiting": not missing}
        if intake.needs_wheels(self._root, request, secrets):
            return {"needs_wheels": True}
        if only_files:
            return {"is_ready": True}
        del self._uploads[request.id]
        controller = self._controller_for(request)
        job = Job.create(self._root, request, secrets if controller.keeps_secrets else {})
        try:
            controller.accept(job, facts.HostFacts.from_json(planned_for))
        except FerryError:
            self._refused.append(job)
            if (current := read_facts(channel)) not in (planned_for, None):
                self.on_heard_refusal(channel)
                return {"facts": current}  # the refusal has taught something
            raise
        self.pins.release()
        return {"job": reports.report(job, controller), "warning": controller.warning(job)}

    @contextmanager
    def _freeing_room_on_failure(self, upload: Upload) -> Iterator[None]:
        """An upload that does not fit must not leave the disk full for the jobs that run."""
        try:
            yield
        except (intake.NoRoom, OSError) as error:
            upload.end()
            if not isinstance(error, OSError) or error.errno in DISK_FULL:
                from gpuferry.agent.main.clean import remove_blobs

                self.pins.release()
                remove_blobs(self._root, upload.received)
            raise

    def on_heard_refusal(self, _: Channel) -> None:
        """Until then a refused job stays, as failed, since its client may have been killed."""
        while self._refused:
            if (job := self._refused.pop()).exists() and not job.status().is_active:
                job.discard()

    def on_status(self, _: Channel, ids: list[str] | None, after: str = "") -> list[Json]:
        """Reports on those of `ids` that exist, or on a page of all jobs: those `after` an id."""
        if ids is None:
            later = (job for job in Job.each(self._root, after) if not job.plan.is_node)
            jobs = list(islice(later, PAGE_OF_JOBS))
        else:
            jobs = list(filter(None, map(self._find, ids)))
        return reports.reports(jobs, self._controller)

    def on_trials(self, _: Channel, job: str, with_metrics: bool) -> list[Json]:
        sweep = self._job(job)
        return reports.trials(sweep, self._controller(sweep.trial(1)), with_metrics)

    def on_outlook(self, _: Channel, plan: Json) -> Json:
        from gpuferry.agent.schedulers.host import pooling

        return pooling.outlook(self._root, Plan.from_json(plan))

    def on_hold(self, _: Channel, job: str, move: str) -> bool:
        from gpuferry.agent.schedulers.host import pooling

        return pooling.hold(self._job(job), move)

    def on_has_arrived(self, _: Channel, job: str) -> bool:
        from gpuferry.agent.schedulers.host import pooling

        return pooling.has_arrived(self._root, job, self._host)

    def on_end_move(self, _: Channel, job: str, move: str, has_moved: bool) -> None:
        from gpuferry.agent.schedulers.host import pooling

        if found := self._find(job):
            pooling.end_move(found, move, self._host, has_moved=has_moved)

    def on_now(self, _: Channel) -> float:
        return time.time()

    def on_reserve(self, _: Channel, **wish: Any) -> Json:
        from gpuferry.agent.queue import reservations

        return reservations.reserve(**wish)

    def on_reservations(self, _: Channel) -> list[Json]:
        from gpuferry.agent.queue import reservations

        return reservations.listing()

    def on_release(self, _: Channel, ids: list[str]) -> None:
        from gpuferry.agent.queue import reservations

        reservations.release(ids)

    def on_plan(self, _: Channel, job: str, keep: bool) -> Any:
        """With `keep`, the job is safe from cleaning while another is made from it."""
        if keep:
            self.pins.add(jobs=[job])
        return records.to_json(self._job(job).plan)

    def on_request(self, _: Channel, job: str, what: str) -> None:
        found = self._job(job)
        if self._controller(found).status(found).is_active:
            found.request(what)
            self._controller(found).deliver_request(found)

    def on_logs(
        self,
        channel: Channel,
        job: str,
        names: list[str],
        attempt: int,
        offsets: Json,
        follow: bool,
    ) -> Json:
        found = self._job(job)
        controller, gists = self._controller(found), [object()]

        def keep_waiting() -> bool:
            return follow and controller.is_going(found) and found.exists()

        def new_remark() -> str | None:
            gist, words = controller.remark(found) or (gists[-1], None)
            is_new, gists[-1] = gist != gists[-1], gist
            return words if is_new else None

        pace = self._paces[job] = PollInterval(_SHORTEST_POLL_S)
        with following(found.path):
            reaches_end = follow or not found.status().is_active
            logs.stream(found, channel, names, attempt, offsets, keep_waiting, new_remark, pace)
            if reaches_end and {"stdout", "stderr"} <= set(names) and not found.status().is_active:
                with suppress(OSError):
                    found.logs_receipt.touch(0o600)
            return reports.report(found, controller)

    def on_peek(self, _: Channel, job: str, attempt: int, offsets: dict[str, int]) -> Json:
        return logs.peek(self._job(job), attempt, offsets)

    def on_usage(self, _: Channel, job: str) -> Json | None:
        return samples.Series(self._job(job).task).summary(samples.MOST_SPANS)

    def on_curves(self, _: Channel, job: str) -> Json:
        from gpuferry.agent.store import curves

        return curves.read(self._job(job))

    def on_last_words(self, _: Channel, job: str, task: str | None) -> str:
        attempt, prefix = self._job(job).task.last_attempt(), f"{task}." if task else ""
        return "\n".join(
            logs.tail(attempt, prefix + name, _TAIL_BYTES) for name in ("stdout", "stderr")
        )

    def on_count_partitions(self, _: Channel, pattern: str) -> int:
        from gpuferry.agent.distributed.data import shards

        return len(shards.find(pattern)[1])

    def on_ignite(self, _: Channel, cache: Json, settings: dict[str, str]) -> Json | None:
        from gpuferry.agent.distributed.data import ignite
        from gpuferry.core.model.ignite import Cache

        view = ignite.look(Cache(**cache), settings)
        return view._asdict() if view else None

    def on_profile(self, channel: Channel, job: str, seconds: float) -> Json:
        from gpuferry.agent.distributed.coordinator import profiling

        return profiling.request(self._job(job), channel, seconds)

    def on_input(self, channel: Channel, job: str, header: list[Any]) -> bool:
        from gpuferry.agent.run import keyboard

        if pace := self._paces.get(job):
            pace.hurry()
        found = self._job(job)
        if self._is_elsewhere(found):
            with suppress(FerryError):
                return bool(self._controller(found).relay(found, channel, "input", header=header))
            return False  # not yet, or not any more
        data = b"".join(item for item in channel if isinstance(item, bytes))
        start = found.task.last_attempt().start()
        return bool(start and keyboard.deliver(start.socket, keyboard.Input(*header), data))

    def on_connect(self, channel: Channel, job: str, port: int) -> None:
        from gpuferry.core.rpc import relay

        if self._is_elsewhere(found := self._job(job)):
            self._controller(found).relay(found, channel, "connect", port=port)
        else:
            relay.connect(channel, port)

    def on_dial(self, channel: Channel, job: str, name: str) -> None:
        self._beside(self._job(job), channel, "dial", name)

    def on_visit(self, channel: Channel, job: str, name: str) -> None:
        self._beside(self._job(job), channel, "visit", name)

    def on_outputs(self, _: Channel, job: str) -> Json:
        found = self._job(job)
        self._controller(found).gather_outputs(found)
        return outputs.describe(found, BlobStore(self._root))

    def on_download(self, channel: Channel, job: str, wanted: list[Json]) -> None:
        outputs.send(self._job(job), channel, wanted)

    def on_fetched(self, _: Channel, job: str, versions: Json) -> None:
        outputs.mark_fetched(self._job(job), versions)

    def on_was_sent(self, _: Channel, job: str, path: str) -> bool:
        found = self._job(job)
        in_mount = is_under(path, found.plan.mounts)
        return in_mount or path in working_copy.baseline(BlobStore(self._root), found.plan)

    def on_freeze_sandbox(self, _: Channel, job: str) -> str:
        return outputs.freeze_sandbox(self._job(job), BlobStore(self._root), self.pins)

    def on_freeze_outputs(self, _: Channel, job: str) -> Json:
        return outputs.freeze_outputs(self._job(job), BlobStore(self._root), self.pins)

    def on_blob(self, channel: Channel, digest: str, offset: int) -> bool:
        store = BlobStore(self._root)
        if not store.has(digest):
            return False
        for chunk in files.read_chunks(store.path(digest), offset):
            channel.send_bytes(chunk)
        return True

    def on_clean(self, _: Channel, **choices: Any) -> Json:
        from gpuferry.agent.main.clean import clean

        return clean(self._root, self._controller, **choices)

    def _beside(self, job: Job, channel: Channel, operation: str, name: str) -> None:
        """Call a function of `services` on the job's machine, once the job has one."""
        from gpuferry.agent.main import services

        if not self._is_beside_job:
            controller, waiting = self._controller(job), WAITING_STATES
            services.wait_until(lambda: controller.status(job).state not in waiting, channel)
        if self._is_elsewhere(job):
            self._controller(job).relay(job, channel, operation, name=name)
        else:
            getattr(services, operation)(job, name, channel)

    def _is_elsewhere(self, job: Job) -> bool:
        return not self._is_beside_job and self._controller(job).is_elsewhere()

    def _controller(self, job: Job) -> JobController:
        return self._controller_for(job.plan)

    def _controller_for(self, plan: Plan) -> JobController:
        controller = self._scheduler(plan.scheduler).controller
        if plan.sweep:
            return self._sweep_controllers.setdefault(plan.scheduler, SweepController(controller))
        if plan.shape:
            from gpuferry.agent.distributed.controller import (
                DistributedJobController,
                NodeController,
            )

            return (NodeController if plan.is_node else DistributedJobController)(controller)
        return controller

    def _scheduler(self, name: str) -> Scheduler:
        return self._schedulers.get(name) or self._schedulers.setdefault(
            name, scheduler_named(name)(self._root, self._spawner)
        )

    def _job(self, job_id: str) -> Job:
        return Job.open(self._root, job_id)

    def _find(self, job_id: str) -> Job | None:
        try:
            return self._job(job_id)
        except NoSuchJob:
            return None
