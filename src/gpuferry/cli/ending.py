"""How `run`, `attach` and `wait` end: as any job's following does, and a sweep with its table."""

from pathlib import Path

from gpuferry.cli import ranking
from gpuferry.cli.output import voice
from gpuferry.jobs import ending
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.outputs import pull, trials
from gpuferry.link.client import AgentClient
from gpuferry.plan.options import Options


def conclude(agent: AgentClient, job: KnownJob, options: Options, *, shows_table: bool) -> int:
    status = ending.conclude(agent, job, options, voice)
    if job.is_sweep and job.report and job.report.started:
        _rank(agent, job, options, shows_table)
    return status


def _rank(agent: AgentClient, job: KnownJob, options: Options, shows_table: bool) -> None:
    metric = trials.metric_of(job.report, options.metric)
    rows = trials.fetch(agent, job.id, metric)
    if shows_table:
        ranking.print_trials(rows, metric)
    if options.csv:
        ranking.export(rows, metric, Path(options.csv))
    folder = Path(options.to) if options.to else pull.runs_folder(job) / job.id
    if not options.no_pull and folder.exists():
        ranking.keep_beside_outputs(rows, metric, folder)
