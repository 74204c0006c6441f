"""The agent's calls as typed methods. No other code on the client names a call by string."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpuferry.core.model import tree
from gpuferry.core.model.plan import Plan, Stack
from gpuferry.core.model.report import JobReport, TrialReport
from gpuferry.core.model.slurm import SbatchAnswer, UserResources
from gpuferry.core.model.uv_query import Query
from gpuferry.core.rpc.download import OutputListing, OutputRequest
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.rpc.supply import WantedFile
from gpuferry.core.system.records import Json, from_json, to_json
from gpuferry.link.link import Link


class AgentClient:
    """What the client can ask of one host's agent.

    A method that returns a result is repeated if the link fails, so it must be safe to run twice.
    One named `open_...` returns a channel for streaming, and its caller decides about repeating.

    The handler of NAME is `on_NAME`: in `agent/main`, or for SCHEDULER.NAME in that scheduler.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self.name = link.name
        self.host = HostCalls(link)
        self.kubernetes = KubernetesCalls(link)
        self._prefetched_logs: tuple[Json, Channel] | None = None  # with the call's arguments

    # The target

    def facts(self, scheduler: str) -> Json | None:
        """Return the target's `HostFacts` as JSON, or None while its scheduler does not answer."""
        return self.link.call(f"{scheduler}.facts")

    def prefetch_facts(self, scheduler: str) -> None:
        """Have the agent start reading its facts, which takes a while. It keeps the answer."""
        self.link.tell(f"{scheduler}.facts")

    def now(self) -> float:
        """Return the time by the host's clock."""
        return self.link.call("now")

    def recent_errors(self, within_s: float) -> list[str]:
        """Return the tracebacks of ferry's own processes on the host."""
        return self.link.call("recent_errors", within_s=within_s)

    def clean(self, **choices: Any) -> Json:
        return self.link.call("clean", **choices)

    def disk_usage(self) -> Json:
        return self.link.call("disk_usage")

    def slurm_gpus(self) -> list[Json]:
        return self.link.call("slurm.gpus")

    def slurm_survey(self) -> UserResources:
        return UserResources.from_json(self.link.call("slurm.survey"))

    def slurm_verdict(self, options: Sequence[str]) -> SbatchAnswer:
        """Return what `sbatch --test-only` says to a job with these options."""
        return SbatchAnswer(**self.link.call("slurm.verdict", options=options))

    def spark_node_command(self, job: str) -> list[str]:
        """Return the command with which an executor runs one node of the job."""
        return self.link.call("spark.node_command", job=job)

    # Starting and stopping jobs

    def open_submit(self, request: Json, secrets: Mapping[str, str]) -> Channel:
        return self.link.open("open_submit", **request, secrets=secrets)

    def prefetch_data_check(self, digest: str) -> None:
        """Have the agent start checking a data set that a submission will probably name."""
        self.link.tell("check_data", digest=digest)

    def open_resolve(self, query: Query, uv: str, variables: Mapping[str, str]) -> Channel:
        return self.link.open("open_resolve", query=to_json(query), uv=uv, variables=variables)

    def built_frameworks(self, stack: Stack) -> list[str] | None:
        """Return the frameworks in the stack's environment, or None if it has not been built."""
        return self.link.call("built_frameworks", stack=to_json(stack))

    def acknowledge_refusal(self) -> None:
        """Let the agent discard the job that it refused on this same connection."""
        with self.link.open("acknowledge_refusal") as channel:
            channel.result()

    def request_stop(self, job: str, how: str) -> None:
        """Ask the job to stop. `how` is one of `state.REQUESTS`."""
        self.link.call("request_stop", job=job, how=how)

    # The state of jobs

    def status(self, ids: Sequence[str] | None, after: str = "") -> list[JobReport]:
        """Report on those of `ids` that exist, or with None, on the page of jobs after `after`."""
        return list(map(JobReport.from_json, self.link.call("status", ids=ids, after=after)))

    def trials(self, sweep: str, *, with_metrics: bool) -> list[TrialReport]:
        rows: list[Json] = self.link.call("trials", job=sweep, with_metrics=with_metrics)
        return list(map(TrialReport.from_json, rows))

    def plan(self, job: str, *, keep: bool = False) -> Plan:
        """Return the job's plan. With `keep`, the job is safe from cleaning for this connection."""
        return Plan.from_json(self.link.call("plan", job=job, keep=keep))

    def resource_usage(self, job: str) -> Json | None:
        return self.link.call("resource_usage", job=job)

    def metrics(self, job: str) -> dict[str, float | None]:
        """Return the last value of each metric that the job has logged."""
        return self.link.call("metrics", job=job)

    def curves(self, job: str) -> Json:
        return self.link.call("curves", job=job)

    # Logs

    def open_logs(
        self, job: str, names: Sequence[str], attempt: int, offsets: Json, *, follow: bool
    ) -> Channel:
        arguments = _logs_arguments(job, names, attempt, offsets, follow)
        if self._prefetched_logs and self._prefetched_logs[0] == arguments:
            (_, channel), self._prefetched_logs = self._prefetched_logs, None
            return channel
        return self.link.open("open_logs", **arguments)

    def prefetch_logs(self, job: str, submission: Channel) -> None:
        """Ask for all of the job's logs right behind its submission, for `open_logs` to return.

        If the host answers that submission without a job, this call fails, and nobody reads it.
        """
        if self._prefetched_logs:
            self._prefetched_logs[1].abandon()
        arguments = _logs_arguments(job, ["notes", "stdout", "stderr"], 1, {}, True)
        channel = submission.connection.open("open_logs", after_call=submission.number, **arguments)
        self._prefetched_logs = arguments, channel

    def peek_logs(self, job: str, attempt: int, offsets: Mapping[str, int], reach: int) -> Json:
        return self.link.call("peek_logs", job=job, attempt=attempt, offsets=offsets, reach=reach)

    def log_tail(self, job: str, task: str | None) -> str:
        """Return the end of the latest attempt's stdout and stderr."""
        return self.link.call("log_tail", job=job, task=task)

    # Files

    def outputs(self, job: str) -> OutputListing:
        answer = self.link.call("outputs", job=job)
        return from_json(OutputListing, {**answer, "entries": tree.from_json(answer["entries"])})

    def open_download(
        self, job: str, wanted: Sequence[OutputRequest], *, only_closed: bool = False
    ) -> Channel:
        return self.link.open("open_download", job=job, wanted=wanted, only_closed=only_closed)

    def mark_fetched(self, job: str, versions: Json) -> None:
        self.link.call("mark_fetched", job=job, versions=versions)

    def was_sent(self, job: str, path: str) -> bool:
        return self.link.call("was_sent", job=job, path=path)

    def freeze_outputs(self, job: str) -> Json:
        """Store the job's outputs as blobs, and return their listing."""
        return self.link.call("freeze_outputs", job=job)

    def freeze_sandbox(self, job: str) -> str:
        """Store the job's whole working copy as blobs, and return the hash of its tree."""
        return self.link.call("freeze_sandbox", job=job)

    def open_blob(self, digest: str, offset: int) -> Channel:
        return self.link.open("open_blob", digest=digest, offset=offset)

    def open_data_files(self, tree: str, wanted: Sequence[WantedFile]) -> Channel:
        return self.link.open("open_data_files", tree=tree, wanted=wanted)

    # Reaching into a running job

    def open_input(self, job: str, header: Sequence[object]) -> Channel:
        return self.link.open("open_input", job=job, header=header)

    def open_port(self, job: str, port: int) -> Channel:
        return self.link.open("open_port", job=job, port=port)

    def open_service(self, job: str, name: str) -> Channel:
        return self.link.open("open_service", job=job, name=name)

    def start_shell(self, job: str, name: str) -> None:
        """Start a shell beside the job's program, as the service `name`."""
        with self.link.open("start_shell", job=job, name=name) as channel:
            channel.end()
            channel.result()

    def profile(self, job: str, seconds: float) -> Json:
        return self.link.call("profile", job=job, seconds=seconds)


class HostCalls:
    """The calls for a host on which ferry's own queue allocates the GPUs."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def gpus(self, ignored: Sequence[str]) -> list[Json]:
        return self._link.call("host.gpus", ignored=ignored)

    def queue(self) -> list[Json]:
        return self._link.call("host.queue")

    def checkup(self) -> list[Any]:
        return self._link.call("checkup")

    def reservations(self, ignored: Sequence[str]) -> list[Json]:
        return self._link.call("host.reservations", ignored=ignored)

    def reserve(
        self,
        name: str,
        request: Json,
        start: float | None,
        length_s: float,
        note: str,
        not_after: float | None,
    ) -> Json:
        when = {"start": start, "length_s": length_s, "not_after": not_after}
        return self._link.call("host.reserve", name=name, request=request, note=note, **when)

    def release(self, reservation: str) -> None:
        self._link.call("host.release", reservation=reservation)

    def outlook(self, plan: Json) -> Json:
        return self._link.call("host.outlook", plan=plan)

    def hold(self, job: str, successor: str) -> bool:
        """Keep a queued job from starting while it is moved. Return False if it has started."""
        return self._link.call("host.hold", job=job, successor=successor)

    def has_arrived(self, job: str) -> bool:
        """Say whether the host has the job. If not, it will refuse that job from now on."""
        return self._link.call("host.has_arrived", job=job)

    def end_move(self, job: str, successor: str, *, has_moved: bool) -> None:
        """Discard a held job that has moved, or let it start again."""
        self._link.call("host.end_move", job=job, successor=successor, has_moved=has_moved)

    def count_partitions(self, pattern: str) -> int:
        return self._link.call("count_partitions", pattern=pattern)

    def ignite_view(self, cache: Json, settings: Mapping[str, str]) -> Json | None:
        return self._link.call("ignite_view", cache=cache, settings=settings)


class KubernetesCalls:
    """The calls for the holder pod, which learns about its jobs' pods only from the client."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def has_own_claim(self) -> bool:
        return self._link.call("kubernetes.has_own_claim")

    def holder_access(self, job: str) -> Json:
        """Return what the job's pods need in order to reach the holder."""
        return self._link.call("kubernetes.holder_access", job=job)

    def mark_created(self, job: str) -> None:
        """Tell the holder that the job's objects exist."""
        self._link.call("kubernetes.mark_created", job=job)

    def withdraw(self, job: str) -> None:
        """Discard a job whose objects could not be created."""
        self._link.call("kubernetes.withdraw", job=job)

    def retire(self, *, keeps_files: bool) -> bool:
        return self._link.call("kubernetes.retire", keeps_files=keeps_files)

    def drop_stale_locks(self) -> None:
        self._link.call("kubernetes.drop_stale_locks")

    def needs(self) -> Json:
        """Return what the holder is still needed for."""
        return self._link.call("kubernetes.needs")

    def unsettled_jobs(self) -> list[str]:
        """Return the jobs whose objects the client should look at."""
        return self._link.call("kubernetes.unsettled_jobs")

    # The rest serve a background thread, and do nothing while the link is down.

    def poll_unsettled_jobs(self) -> list[str]:
        return self._if_connected("kubernetes.unsettled_jobs") or []

    def wait_for_change(self, patience_s: float) -> None:
        self._if_connected("kubernetes.wait_for_change", patience_s=patience_s)

    def ended_jobs(self) -> list[str]:
        return self._if_connected("kubernetes.ended_jobs") or []

    def report_observed(self, statuses: Mapping[str, Json]) -> dict[str, str]:
        """Send each job's `ObservedStatus`. Return the states of those whose objects can go."""
        return self._if_connected("kubernetes.report_observed", statuses=statuses) or {}

    def mark_deleted(self, jobs: Sequence[str]) -> None:
        self._if_connected("kubernetes.mark_deleted", jobs=jobs)

    def _if_connected(self, operation: str, **arguments: object) -> Any:
        if not self._link.is_up:
            return None
        with self._link.open(operation, **arguments) as channel:
            return channel.result()


def _logs_arguments(
    job: str, names: Sequence[str], attempt: int, offsets: Json, follow: bool
) -> Json:
    return {"job": job, "names": names, "attempt": attempt, "offsets": offsets, "follow": follow}
