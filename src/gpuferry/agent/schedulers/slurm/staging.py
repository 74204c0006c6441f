"""Prepares a job on the login node: its working copy, its environment, and the call of sbatch."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Callable, Sequence, TypeVar

from gpuferry.agent.distributed.node import keras
from gpuferry.agent.env import profiles, provision
from gpuferry.agent.run import pipelines
from gpuferry.agent.run.runner import JobRunner
from gpuferry.agent.schedulers.slurm import commands, queue
from gpuferry.agent.schedulers.slurm.commands import Refused, Unreachable
from gpuferry.agent.schedulers.slurm.queue import Queue
from gpuferry.agent.schedulers.slurm.site import Site
from gpuferry.agent.schedulers.slurm.submission import SlurmJob, Submission, could_be, task_suffix
from gpuferry.agent.store import working_copy
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.pins import wait_for_cleaning
from gpuferry.core.model.slurm import offers
from gpuferry.core.model.state import Outcome, State
from gpuferry.core.system import tempfiles
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.waiting import Wakeup

_Result = TypeVar("_Result")

_LONGEST_DELAY_S = 60
_SETTLING_S = 3  # lets a controller that is back work through the requests it was sent
# Without these limits, uv would take every core of a shared login node.
_FEW_THREADS = {
    "UV_CONCURRENT_INSTALLS": "2",
    "UV_CONCURRENT_BUILDS": "1",
    "RAYON_NUM_THREADS": "2",
}


class Stager(JobRunner):
    """Gets a job into Slurm's queue, and then ends: nothing stays on the login node."""

    def __init__(self, job: Job, wakeup: Wakeup) -> None:
        super().__init__(job, wakeup)
        self._batch = job.plan.slurm_request
        self._submission = Submission(job)
        self._site = Site(job.root)

    def run(self) -> None:
        if self._submission.is_handed_over():
            return
        # An earlier stager was killed while it withdrew the job.
        if outcome := self._submission.withdrawal():
            self._withdraw(outcome)
            return
        try:
            with self.job.task.supervisor.beating():
                self._stage()
        except Exception as failure:
            if self.job.task.last_attempt().start() and self._submission.slurm_job():
                raise  # the job may be running, so leave it to the next stager
            self._withdraw(self.outcome_of(failure))

    def _stage(self) -> None:
        # The build and the job get a login's variables, as if the user had typed sbatch.
        profiles.adopt()
        self._await_slurm_ids()
        builds_here = not self._batch.builds_on_node
        if builds_here and provision.needs_building(self.job):
            self._submit_once(held=True)
        if self.status.state == State.PREPARING:
            wait_for_cleaning(self.job.root)
            working_copy.make(self.job, lambda: self.pause(0.2))
            if builds_here:
                self._build_with_few_threads()
            self.update(state=State.QUEUED)
        slurm_job = self._submit_once(held=False)
        if self._submission.was_held() and not self._batch.is_held:
            self._until_answered(
                lambda: commands.run("scontrol", "release", slurm_job.id, cluster=slurm_job.cluster)
            )
        self._refuse_if_hopeless(slurm_job)
        self._submission.hand_over()

    def _await_slurm_ids(self) -> None:
        """Wait until Slurm has the earlier steps, so that this one can depend on them."""
        while self.job.plan.after and not self._submission.slurm_job():
            is_known = ids_of_awaited(self.job) is not None
            pipelines.cancel_if_doomed(self.job)
            self.pause(0 if is_known else 0.5)
            if is_known:
                return

    def _build_with_few_threads(self) -> None:
        limits = {name: value for name, value in _FEW_THREADS.items() if name not in os.environ}
        os.environ.update(limits)
        try:
            environment = provision.provide(self.job, self.pause, self.note)
            # Called only to refuse an unsuitable Keras before the job runs.
            keras.variables_for(self.job, environment, lambda _: None)
        finally:
            for name in limits:
                del os.environ[name]

    def _submit_once(self, *, held: bool) -> SlurmJob:
        try:
            return self._until_answered(
                lambda: submit_once(self.job, self._submission, self.pause, held=held)
            )
        except Refused as refusal:
            self._site.learn_gpu_option(self._batch.gpu_option, refusal.message)
            raise self._refusal(refusal.message) from None

    def _refuse_if_hopeless(self, slurm_job: SlurmJob) -> None:
        """Raise if the job can never start. Later it is not checked, as limits may change back."""
        with suppress(Unreachable, Refused):
            first = slurm_job.id + "".join(map(task_suffix, self.job.trials()[:1]))
            entry = Queue(self._site.cache, slurm_job.cluster).ask().entries.get(first)
            if entry and queue.is_hopeless(entry):
                raise self._refusal(queue.explain(entry.reason))

    def _refusal(self, why: str) -> FerryError:
        listing = ""
        with suppress(FerryError):
            if nodes := self._site.describe().nodes:
                listing = f"\n  The partitions offer:{offers(nodes)}"
        return FerryError(
            f"Slurm will not run the job: {why}{listing}",
            "other --partition, --account, --qos, --time or resources; --dry-run shows the request",
        )

    def _withdraw(self, outcome: Outcome) -> None:
        if slurm_job := self._submission.slurm_job():
            # Record the reason first, so that whoever finds the job cancelled in Slurm can say why.
            self.insist(lambda: self._submission.record_withdrawal(outcome))
            # If Slurm starts the batch script anyway, it finds the job ended.
            commands.try_run("scancel", slurm_job.id, cluster=slurm_job.cluster)
        self.finish(outcome)

    def _until_answered(self, action: Callable[[], _Result]) -> _Result:
        delay_s = 1
        while True:
            try:
                return action()
            except Unreachable:
                self.note("Slurm's controller does not answer; waiting for it")
                self.sleep(delay_s)
                delay_s = min(delay_s * 2, _LONGEST_DELAY_S)


def submit_once(
    job: Job,
    submission: Submission,
    pause: Callable[[float], None],
    *,
    held: bool,
    extra: Sequence[str] = (),
    after: Sequence[str] = (),
) -> SlurmJob:
    """Call sbatch, unless Slurm has the job from a call whose reply was lost."""
    batch = job.plan.slurm_request
    if not submission.slurm_job() and not submission.mark_tried(held=held):
        _recover(job, submission)
        if not submission.slurm_job():
            pause(_SETTLING_S)
            _recover(job, submission)
    if not submission.slurm_job():
        with tempfiles.replacing(script := job.path / "batch.sh") as temporary:
            temporary.write_text(batch.script, errors="surrogateescape")
        # The options go on the command line too, since the user's SBATCH_* variables override the
        # script's directives.
        options = [*batch.options, *extra]
        # `afterok` would doom this step when an earlier one is submitted anew for a retry.
        if after := [*after, *(ids_of_awaited(job) or ())]:
            own = re.findall(r"^#SBATCH --dependency=(\S+)$", batch.script, re.M)[-1:]
            options.append(f"--dependency={','.join([*own, ':'.join(['afterany', *after])])}")
        if submission.was_held():
            options.append("--hold")
        if job.sweep:
            options.append(f"--array={task_suffix(job)[1:]}")
        slurm_id, cluster = commands.submit(
            [*options, str(script), str(submission.number)], withheld=job.secrets.variables()
        )
        submission.confirm(slurm_id, cluster)
    slurm_job = submission.slurm_job()
    assert slurm_job
    return slurm_job


def ids_of_awaited(job: Job) -> list[str] | None:
    """Return the Slurm ids of the active earlier steps, or None if any has no id yet."""
    ids = []
    for step in pipelines.awaited(job):
        resubmitted = (t for t in step.trials_with_folders() if not Submission(t).is_the_sweeps)
        for part in (step, *(trial for trial in resubmitted if trial.status().is_active)):
            if not (slurm_job := Submission(part).slurm_job()):
                return None
            ids.append(slurm_job.id)
    return ids


def _recover(job: Job, submission: Submission) -> None:
    cluster = job.plan.slurm_request.cluster
    earlier = {b.id for n in range(1, submission.number) if (b := Submission(job, n).slurm_job())}
    for slurm_id, entry in Queue(Site(job.root).cache, cluster).ask().entries.items():
        if (
            could_be(job, slurm_id, entry.folder)
            and not entry.has_ended
            and slurm_id not in earlier
        ):
            submission.confirm(slurm_id.partition("_")[0], cluster)
