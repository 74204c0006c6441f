"""What `clean` removes on this machine: its traces of cleaned jobs, and what a kill has left."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuferry.agent import drafts, files
from gpuferry.jobs import index
from gpuferry.plan import homes
from gpuferry.plan.listing import RUNS_FOLDER


def forget(job_ids: Sequence[str]) -> None:
    known = filter(None, map(index.load, job_ids))
    for project in {job.project for job in known if job.project}:
        with suppress(OSError):
            _tidy(Path(project, RUNS_FOLDER), set(job_ids))
    index.forget(*job_ids)
    for folder in (homes.state_folder(), homes.cache_folder()):
        for draft in drafts.abandoned_in(folder, depth=2):
            files.remove(draft)


def _tidy(runs: Path, job_ids: set[str]) -> None:
    for draft in drafts.abandoned_in(runs):
        files.remove(draft)
    unfinished = runs / ".partial"
    for name in files.names_in(unfinished):
        if name.partition(".")[0] in job_ids:
            files.remove(unfinished / name)
    unfinished.rmdir()
