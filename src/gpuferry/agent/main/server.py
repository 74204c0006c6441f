"""The calls that a client can make on its agent, in one class for each subject."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, Sequence, cast

from gpuferry.agent.main import handed_streams, reports, roles
from gpuferry.agent.main.submission import SubmitCalls
from gpuferry.agent.run.spawning import Spawner
from gpuferry.agent.schedulers.base import Schedulers
from gpuferry.agent.schedulers.host.scheduler import Host
from gpuferry.agent.store import error_log, logs, outputs, samples, working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.output_sender import OutputSender
from gpuferry.agent.store.pins import Pins, following
from gpuferry.agent.store.root import Root
from gpuferry.agent.store.supplying import StoreSupplier
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.plan import HOST, SLURM
from gpuferry.core.model.state import PAGE_OF_JOBS, WAITING_STATES
from gpuferry.core.model.tree import is_under
from gpuferry.core.rpc.dispatch import methods_of, serve_stdio
from gpuferry.core.rpc.download import OutputRequest
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.rpc.supply import WantedFile
from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError, NoSuchJob
from gpuferry.core.system.records import Json
from gpuferry.core.system.waiting import PollInterval

_TAIL_BYTES = 16 * 1024
_SHORTEST_POLL_S = 0.002


def serve(root_path: str, spawner: Spawner | None = None) -> NoReturn:
    """Answer calls on stdin and stdout until the client goes away.

    A call with a dotted name, such as `slurm.gpus`, goes to that scheduler.
    """
    root = Root(Path(root_path))
    schedulers, pins = Schedulers(root, spawner or roles.fork_server(root)), Pins(root)
    with suppress(OSError, FerryError):
        cast(Host, schedulers[HOST]).controller.revive_dispatcher()
    subjects = (SubmitCalls, JobCalls, LiveCalls, FileCalls, MachineCalls)
    services = [subject(root, schedulers, pins) for subject in subjects]

    def handle(channel: Channel, full_name: str, arguments: Json) -> Any:
        scheduler, _, name = full_name.rpartition(".")
        handler = methods_of(schedulers[scheduler]) if scheduler else methods_of(*services)
        return handler(channel, name, arguments)

    serve_stdio(handle)
    pins.release()
    os._exit(0)


class _Calls:
    """Each `on_NAME` method of a subclass is the call NAME."""

    def __init__(self, root: Root, schedulers: Schedulers, pins: Pins) -> None:
        self._root = root
        self._schedulers = schedulers
        self._controller_of = schedulers.controller_of
        self._pins = pins

    def _job(self, job_id: str) -> Job:
        return Job.open(self._root, job_id)


class JobCalls(_Calls):
    """Asking about a job, and asking it to stop."""

    def on_status(self, _: Channel, ids: list[str] | None, after: str = "") -> list[Json]:
        """Report on those of `ids` that exist, or on the page of all jobs that follows `after`."""
        if ids is None:
            later = (job for job in Job.each(self._root, after) if not job.plan.is_node)
            jobs = list(islice(later, PAGE_OF_JOBS))
        else:
            jobs = list(filter(None, map(self._find, ids)))
        found = []
        for job in jobs:
            with suppress(NoSuchJob):  # it has been cleaned meanwhile
                found.append(reports.report(job, self._controller_of(job)))
        return found

    def on_trials(self, _: Channel, job: str, with_metrics: bool) -> list[Json]:
        sweep = self._job(job)
        return reports.trials(
            sweep, self._controller_of(sweep.trial(sweep.trial_numbers()[0])), with_metrics
        )

    def on_plan(self, _: Channel, job: str, keep: bool) -> Any:
        """Return the job's plan. With `keep`, pin the job while another is made from it."""
        if keep:
            self._pins.add(jobs=[job])
        return records.to_json(self._job(job).plan)

    def on_request_stop(self, _: Channel, job: str, how: str) -> None:
        found = self._job(job)
        if self._controller_of(found).status(found).is_active:
            found.stop_requests.make(how)
            self._controller_of(found).deliver_request(found)

    def on_peek_logs(
        self, _: Channel, job: str, attempt: int, offsets: dict[str, int], reach: int
    ) -> Json:
        return logs.peek(self._job(job), attempt, offsets, reach)

    def on_resource_usage(self, _: Channel, job: str) -> Json | None:
        return samples.ResourceHistory(self._job(job).task).summary(samples.MOST_SPANS)

    def on_curves(self, _: Channel, job: str) -> Json:
        from gpuferry.agent.store import curves

        return curves.learning_curves(self._job(job))

    def on_metrics(self, _: Channel, job: str) -> Json:
        from gpuferry.agent.store import metrics

        return metrics.final_values(self._job(job))

    def on_log_tail(self, _: Channel, job: str, task: str | None) -> str:
        attempt, prefix = self._job(job).task.last_attempt(), f"{task}." if task else ""
        return "\n".join(
            logs.tail(attempt, prefix + name, _TAIL_BYTES) for name in ("stdout", "stderr")
        )

    def _find(self, job_id: str) -> Job | None:
        try:
            return self._job(job_id)
        except NoSuchJob:
            return None


class LiveCalls(_Calls):
    """Following a job while it runs, and attaching to it on whichever machine that is."""

    def __init__(self, root: Root, schedulers: Schedulers, pins: Pins) -> None:
        super().__init__(root, schedulers, pins)
        self._paces: dict[str, PollInterval] = {}  # how often each job's logs are polled

    def on_open_logs(
        self,
        channel: Channel,
        job: str,
        names: list[str],
        attempt: int,
        offsets: Json,
        follow: bool,
    ) -> Json:
        found = self._job(job)
        controller, last_key = self._controller_of(found), object()

        def keep_waiting() -> bool:
            return follow and controller.is_active_now(found) and found.exists()

        def new_notice() -> str | None:
            nonlocal last_key
            key, text = controller.notice(found) or (last_key, None)
            is_new, last_key = key != last_key, key
            return text if is_new else None

        pace = self._paces[job] = PollInterval(_SHORTEST_POLL_S)
        with following(found.path):
            reaches_end = follow or not found.status().is_active
            logs.stream(found, channel, names, attempt, offsets, keep_waiting, new_notice, pace)
            if reaches_end and {"stdout", "stderr"} <= set(names) and not found.status().is_active:
                with suppress(OSError):
                    found.logs_receipt.touch(0o600)
            return reports.report(found, controller)

    def on_profile(self, channel: Channel, job: str, seconds: float) -> Json:
        from gpuferry.agent.distributed.coordinator import profiling

        return profiling.request(self._job(job), channel, seconds)

    def on_open_input(self, channel: Channel, job: str, header: list[Any]) -> bool:
        if pace := self._paces.get(job):
            pace.hurry()
        found = self._job(job)
        try:
            return bool(self._attach(found, channel, "input", header=header))
        except FerryError:
            if self._controller_of(found).is_elsewhere():
                return False  # the job is not running yet, or has ended
            raise

    def on_open_port(self, channel: Channel, job: str, port: int) -> None:
        self._attach(self._job(job), channel, "connect", port=port)

    def on_open_service(self, channel: Channel, job: str, name: str) -> None:
        self._attach(self._once_placed(job, channel), channel, "dial", name=name)

    def on_start_shell(self, channel: Channel, job: str, name: str) -> None:
        self._attach(self._once_placed(job, channel), channel, "visit", name=name)

    def _once_placed(self, job_id: str, channel: Channel) -> Job:
        """Wait until the job has a machine, and return it."""
        from gpuferry.agent.schedulers.attach import wait_until

        job = self._job(job_id)
        controller = self._controller_of(job)
        wait_until(lambda: controller.status(job).state not in WAITING_STATES, channel)
        return job

    def _attach(self, job: Job, channel: Channel, operation: str, **arguments: Any) -> Any:
        """Make one of the `AttachCalls` on the job's machine."""
        controller = self._controller_of(job)
        # A shell in an ended Slurm job's folder runs on this machine, such as a login node.
        is_left_here = operation in ("visit", "dial") and not job.status().is_active
        if controller.is_elsewhere() and not (is_left_here and job.plan.scheduler == SLURM):
            return controller.relay(job, channel, operation, **arguments)
        from gpuferry.agent.schedulers.attach import AttachCalls

        return methods_of(AttachCalls(self._root))(channel, operation, {"job": job.id, **arguments})


class FileCalls(_Calls):
    """Fetching a job's outputs, and storing its files for a job that starts from them."""

    def on_outputs(self, _: Channel, job: str) -> Json:
        found = self._job(job)
        self._controller_of(found).gather_outputs(found)
        return outputs.describe(found, BlobStore(self._root))._asdict()

    def on_open_download(
        self, channel: Channel, job: str, wanted: list[list[Any]], only_closed: bool
    ) -> None:
        sender = OutputSender(self._job(job), channel, only_closed=only_closed)
        sender.send(map(OutputRequest._make, wanted))

    def on_mark_fetched(self, _: Channel, job: str, versions: Json) -> None:
        outputs.mark_fetched(self._job(job), versions)

    def on_was_sent(self, _: Channel, job: str, path: str) -> bool:
        found = self._job(job)
        baseline = working_copy.baseline(BlobStore(self._root), found.plan)
        return is_under(path, found.plan.mounts) or any(sent == path for sent, _ in baseline)

    def on_freeze_sandbox(self, _: Channel, job: str) -> str:
        return outputs.freeze_sandbox(self._job(job), self._pins)

    def on_freeze_outputs(self, _: Channel, job: str) -> Json:
        return outputs.freeze_outputs(self._job(job), self._pins)

    def on_open_data_files(self, channel: Channel, tree: str, wanted: list[list[Any]]) -> None:
        contents = StoreSupplier(self._root).read_files(tree, [WantedFile(*row) for row in wanted])
        channel.send_bytes(b"".join(contents))

    def on_accept_lanes(self, channel: Channel, call: int, name: str) -> None:
        if widened := channel.connection.find(call):
            handed_streams.accept_lanes(widened, name)

    def on_open_blob(self, channel: Channel, digest: str, offset: int) -> bool:
        store = BlobStore(self._root)
        if not store.has(digest):
            return False
        for chunk in files.read_chunks(store.path(digest), offset):
            channel.send_bytes(chunk)
        return True


class MachineCalls(_Calls):
    """Checking and cleaning this machine, and looking at the data that it holds."""

    def on_now(self, _: Channel) -> float:
        return time.time()

    def on_checkup(self, channel: Channel) -> Sequence[Any]:
        from gpuferry.agent.main.checkup import examine

        facts = cast(Host, self._schedulers[HOST]).on_facts(channel)
        return examine(self._root, HostFacts.from_json(facts))

    def on_recent_errors(self, _: Channel, within_s: float) -> list[str]:
        return error_log.recent(self._root, within_s)

    def on_clean(self, _: Channel, **choices: Any) -> Json:
        from gpuferry.agent.main.clean import clean

        return clean(self._root, self._controller_of, **choices)

    def on_disk_usage(self, _: Channel) -> Json:
        from gpuferry.agent.main import disk_usage

        return disk_usage.measure(self._root)

    def on_count_partitions(self, _: Channel, pattern: str) -> int:
        from gpuferry.agent.distributed.data import shards

        return len(shards.find(pattern)[1])

    def on_ignite_view(self, _: Channel, cache: Json, settings: dict[str, str]) -> Json | None:
        from gpuferry.agent.distributed.data import ignite
        from gpuferry.core.model.ignite import Cache

        view = ignite.look(Cache(**cache), settings)
        return view._asdict() if view else None
