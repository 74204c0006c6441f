"""Writes a job's logs to a pair of streams, from its record here or else from its host."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from gpuferry.core.model.report import JobReport
from gpuferry.core.model.topology import CHIEF, TaskId, Topology, place_tasks
from gpuferry.core.system.errors import UsageError
from gpuferry.jobs import connections, failover, index, pool_sweeps
from gpuferry.jobs.ending import warn_of_gap
from gpuferry.jobs.follow import Follower, PrefixedSink, Sink
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import record, trials
from gpuferry.jobs.outputs.record import Record
from gpuferry.jobs.reporter import Reporter
from gpuferry.link.client import AgentClient


class LogWriter:
    """Writes logs to `stdout` and `stderr`. For a sweep, each line is marked with its trial."""

    def __init__(self, streams: Mapping[str, Sink], reporter: Reporter, *, follow: bool) -> None:
        """With `follow`, write until the job has ended, and report the supervisor's notes too."""
        self._streams = streams
        self._reporter = reporter
        self._follow = follow

    def write(self, job: KnownJob, role: str | None = None) -> None:
        """Write the logs. A sweep's part that cannot be read raises only after the others."""
        _, failures = pool_sweeps.try_each_part(job, lambda part: self._write_part(part, role))
        if failures:
            raise failures[0]

    def _write_part(self, part: KnownJob, role: str | None) -> None:
        if saved := record.with_logs(part):
            self._replay(saved, role)
        else:
            reached = failover.by_any_host(part)
            with connections.connect(reached.target, self._reporter) as backend:
                self._stream(backend.agent, reached, role)

    def _replay(self, saved: Record, role: str | None) -> None:
        if self._follow:
            saved.replay_notes(self._reporter)
        tasks = [TaskId(task.role, task.index, "") for task in saved.report.tasks or ()]
        saved.replay(self._of_role(role, saved.report.id, tasks) if role else self._streams)
        self._explain(saved.report)
        for trial in saved.trials:
            if of_trial := record.load(trial.id):
                with self._of_trial(trial.id) as sinks:
                    of_trial.replay(sinks)
                warn_of_gap(of_trial.report, self._reporter)

    def _stream(self, agent: AgentClient, job: KnownJob, role: str | None) -> None:
        sinks = self._streams
        if role:
            topology = agent.plan(job.id).shape
            tasks = topology and place_tasks(topology, [""] * topology.most_nodes)
            sinks = self._of_role(role, job.id, tasks)
        if job.is_sweep:
            self._stream_each_trial(agent, job.id)
        else:
            follower = Follower(agent, job.id, sinks, self._reporter if self._follow else None)
            job = index.update(job, follower.run(until_the_end=self._follow))
            self._explain(job.last_report)
        if job.is_sweep or not job.is_active:
            record.try_to_fetch(agent, job, self._reporter)

    def _stream_each_trial(self, agent: AgentClient, sweep_id: str) -> None:
        for trial in trials.fetch(agent, sweep_id):
            if self._follow or trial.started:
                with self._of_trial(trial.id) as sinks:
                    report = Follower(agent, trial.id, sinks, None).run(until_the_end=self._follow)
                warn_of_gap(report, self._reporter)

    def _explain(self, report: JobReport) -> None:
        warn_of_gap(report, self._reporter)
        if not report.started:
            why = f": {report.reason}" if report.reason else ""
            self._reporter.say(f"job {report.id} has not run ({report.state}){why}")

    def _of_role(
        self, role: str, job_id: str, tasks: Sequence[TaskId] | None
    ) -> Mapping[str, Sink]:
        """Return the sinks for a role's tasks. If there are several, each line gets a prefix."""
        chosen = _tasks_named(role, job_id, tasks or place_tasks(Topology(), [""]))
        if not tasks:
            return self._streams
        sinks: dict[str, Sink] = {}
        for task in chosen:
            streams = self._marked(task.title) if chosen[1:] else self._streams
            sinks.update({f"{task.name}.{name}": stream for name, stream in streams.items()})
        return sinks

    @contextmanager
    def _of_trial(self, trial_id: str) -> Iterator[Mapping[str, Sink]]:
        sinks = self._marked(f"trial {trial_id.partition('.')[2]}")
        yield sinks
        for sink in sinks.values():
            sink.end_line()

    def _marked(self, mark: str) -> dict[str, PrefixedSink]:
        prefix = f"[{mark}] ".encode()
        return {name: PrefixedSink(stream, prefix) for name, stream in self._streams.items()}


def _tasks_named(role: str, job_id: str, tasks: Sequence[TaskId]) -> Sequence[TaskId]:
    wanted = re.sub(r"[-: ]+", "-", role.strip().lower())
    chosen = tasks[:1] if wanted == CHIEF else [t for t in tasks if wanted in (t.role, t.name)]
    if not chosen:
        last = {task.role: task.number for task in tasks}
        has = ", ".join(f"{name}:0 to {name}:{n}" if n else f"{name}:0" for name, n in last.items())
        raise UsageError(f"job {job_id} has no task {role}", f"--role with {has}")
    return chosen
