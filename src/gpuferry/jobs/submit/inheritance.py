"""Chooses which of an earlier job's outputs `--from` lays over the project as it is now."""

import os
from pathlib import Path

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Tree, has_same_content
from gpuferry.core.system import files
from gpuferry.core.system.quantities import first_few
from gpuferry.core.system.records import Json
from gpuferry.jobs import index
from gpuferry.jobs.outputs import output_dir
from gpuferry.jobs.reporter import Reporter

_MOST_NAMED = 10


def choose(job_id: str, frozen: Json, code: Tree, project: Path, reporter: Reporter) -> Tree:
    """Return the job's outputs, except at paths that the user has changed in `code` since.

    `frozen` is the host's answer: the outputs, and what the job was sent in their places.
    """
    outputs, originals = tree.from_json(frozen["entries"]), tree.from_json(frozen["originals"])
    rivals = [p for p in outputs.keys() & code.keys() if not has_same_content(code[p], outputs[p])]
    differing = tree.edited_since(originals, code, outputs)
    ignored = {path for path in differing - code.keys() if os.path.lexists(project / path)}
    changed = {path: code[path] for path in differing & code.keys()}
    edited = sorted(differing - ignored - pulled_into(project, changed))
    if edited:
        reporter.warn(
            f"you have changed {first_few(edited, _MOST_NAMED)} since job {job_id}, "
            "so what that job saved there is not used"
        )
    for path in frozen["cut_short"][:_MOST_NAMED]:
        outcome = "the project's is used" if path in rivals else "it may be incomplete"
        reporter.warn(f"job {job_id} was killed with {path} open for writing, so {outcome}")
    return tree.without(outputs, [*edited, *set(rivals).intersection(frozen["cut_short"])])


def pulled_into(project: Path, candidates: Tree) -> set[str]:
    """Return the candidates that `--to .` fetched into the project, and so are not user edits."""
    names = files.names_in(index.pull_records()) if candidates else []
    return {
        path
        for name in names
        for folder, path, landed in output_dir.fetched_files(index.pull_records() / name)
        if folder == project and path in candidates and landed.digest == candidates[path].content
    }
