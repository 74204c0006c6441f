"""Sends a job to its target, in one round trip if the remembered facts about the host hold."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from gpuferry.backends.base import Backend, Receipt
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.plan import NOTIFY_URL, Console
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import KILL
from gpuferry.core.rpc.protocol import Channel
from gpuferry.core.system import records
from gpuferry.core.system.errors import ContentChanged, FerryError, LinkCut, LinkLost
from gpuferry.core.system.quantities import count_of
from gpuferry.core.system.records import Json
from gpuferry.core.system.threads import BeforeExit
from gpuferry.jobs import index
from gpuferry.jobs.index import KnownJob
from gpuferry.jobs.reporter import Reporter
from gpuferry.jobs.submit import inputs, resolving
from gpuferry.jobs.submit.inputs import PreviousJob
from gpuferry.jobs.submit.packing import FETCHING, Packer, named_last_time
from gpuferry.jobs.submit.uploading import upload
from gpuferry.plan import containers, planner, variables
from gpuferry.plan.config import Target
from gpuferry.plan.planner import JobRequest, Placement, Planned
from gpuferry.plan.spec import Spec, read_secrets

_MAX_TRIPS = 12
_MAX_SNAPSHOTS = 3


class Preview(NamedTuple):
    """What a dry run shows."""

    job_request: JobRequest
    sizes: dict[str, tuple[int, int]]
    files: dict[str, int]  # the size of each project file that would be sent
    left_out: dict[str, str]  # why each other path would not be sent
    planned: Planned | None  # None if the target is out of reach and was never seen
    request: Json | None
    shown: str  # what a scheduler would be given


class Submission:
    """One job on its way to a target: it packs, plans, and resends until the host accepts."""

    def __init__(
        self,
        backend: Backend,
        spec: Spec,
        console: Console,
        reporter: Reporter,
        earlier: PreviousJob | None = None,
    ) -> None:
        backend.refuse_unsupported(spec.typed)
        self.sent: KnownJob | None = None  # set once the host may have the job
        self.backend = backend
        self._host_may_have_job = False
        self._spec = spec._replace(
            options=backend.passing_over_unsupported(spec.options, reporter.say)
        )
        self.console = console
        self._reporter = reporter
        self._earlier = earlier
        self.preferred: Sequence[str] = ()  # package versions, kept wherever they fit
        # Called with the job's id once the host has all that it needs. It may raise to stop there.
        self.before_accepting: Callable[[str], object] | None = None
        # Runs jobs that learn the drivers of a scheduler's nodes, when the plan depends on them.
        self.probe_nodes: Callable[[Backend, Target, Placement, Reporter], None] | None = None
        self.new_packer: Callable[[], Packer] = lambda: Packer(reporter)
        self.prefetches_logs = False  # for a caller that will follow the job from its start
        self.inherited: str | None = None  # a tree that the packer has, to lay over the code
        self.secrets = read_secrets(spec.options)
        self._notify_url = {NOTIFY_URL: spec.options.notify} if spec.options.notify else {}

    def preview(self) -> Preview:
        with ExitStack() as links:
            packer = Packer(self._reporter)
            job_request = self._gather(packer, links)
        try:
            planned: Planned | None = self._plan(job_request, self.backend.facts(), packer)
        except LinkLost as error:
            facts = self.backend.remembered_facts()
            basis = "what it was like last time" if facts else "what is known without it"
            self._reporter.warn(f"{error.message}; showing {basis}")
            planned = facts and plan_for(self.backend, job_request, facts, packer, resolves=False)
        if planned and planned.is_guesswork:
            unknown = " and ".join(planned.placement.probes)
            self._reporter.warn(f"a run would first learn the driver of {unknown}, and plan for it")
        request = self.backend.render(planned) if planned else None
        shown = self.backend.shown(request) if request else ""
        return Preview(
            job_request,
            packer.summary,
            packer.project_files,
            packer.left_out,
            planned,
            request,
            shown,
        )

    def submit(self) -> KnownJob:
        try:
            return self._submit_a_snapshot()
        except KeyboardInterrupt:
            self.withdraw()
            raise

    def _submit_a_snapshot(self) -> KnownJob:
        for _ in range(_MAX_SNAPSHOTS):
            packer = self.new_packer()
            try:
                with ExitStack() as links:
                    job_request = self._gather(packer, links)
                    # Reuse the id, so that the host starts only one job if two snapshots reach it.
                    job = self._send(
                        job_request._replace(id=self.sent.id) if self.sent else job_request, packer
                    )
                if packer.code:
                    BeforeExit(_keep_code, job_request.inputs.code, packer).start()
                return job
            except ContentChanged as change:
                culprit = packer.distrust(change.message)
                self._reporter.detail(f"{culprit} changed while it was being sent")
        if self.sent and not self._host_may_have_job:
            index.forget(self.sent.id)
        raise FerryError(f"{culprit} keeps changing as it is sent", "name it in .ferryignore")

    def withdraw(self) -> None:
        """Kill the job after `submit` was cut short, since the host may have taken it."""
        if self.sent and (self.backend.link.has_connected or self._host_may_have_job):
            self.backend.link.on_trouble = lambda _: None
            with suppress(FerryError):
                self.backend.cancel(self.sent.id, KILL)

    def _gather(self, packer: Packer, links: ExitStack) -> JobRequest:
        if self._spec.options.data and not (self._earlier or self._spec.options.dry_run):
            self._prefetch_data_checks()
        job_request = inputs.gather(self._spec, self._earlier, self.console, packer, links)
        needs, unread = job_request.needs, job_request.needs.files_unread
        leaves = None if self._earlier else self._spec.program.warning_of_cd(self._spec.project)
        for warning in filter(None, (*needs.warnings, leaves)):
            self._reporter.warn(warning)
        if unread and not named_last_time("unread", unread, self._spec).issuperset(unread):
            self._reporter.warn(needs.unread_warning)
        if note := containers.note_on_requirements(self._spec):
            self._reporter.say(note)
        if not self._earlier:
            self._warn_of_variables()
        if self.inherited:
            job_request = job_request._replace(
                inputs=job_request.inputs._replace(inherited=self.inherited)
            )
        preferred = job_request.preferred or self.preferred
        job_request = job_request._replace(preferred=preferred)
        return self._complete(job_request, packer)

    def _prefetch_data_checks(self) -> None:
        """Have the host check its copy of each data set, while this machine lists its own."""
        from gpuferry.plan import data_sets

        for path in self._spec.options.data:
            if digest := data_sets.last_digest(self._spec.project, path):
                self.backend.agent.prefetch_data_check(digest)

    def _warn_of_variables(self) -> None:
        """Name, once, the variables that the program's own file reads and the job will lack."""
        spec, program = self._spec, self._spec.program
        read = variables.read_by(program.text(spec.project), in_shell=not program.in_python)
        names = variables.left_behind(read, spec.target, spec.options, self.secrets)
        if names and not named_last_time("variables", names, spec).issuperset(names):
            self._reporter.warn("{}; use {}".format(*variables.describe(names)))

    def _complete(self, job_request: JobRequest, packer: Packer) -> JobRequest:
        return job_request

    def _known(self, job_request: JobRequest) -> KnownJob:
        spec = job_request.spec
        return KnownJob(
            job_request.id, job_request.submitted, spec.target, None,
            str(spec.stands_in_for or spec.project), spec.folder, records.to_json(spec.options),
            code=job_request.inputs.code, data=job_request.inputs.data,
        )  # fmt: skip

    def _send(self, job_request: JobRequest, packer: Packer) -> KnownJob:
        planned = self._plan_on_a_guess(job_request, packer)
        if planned.is_guesswork and self.probe_nodes:
            self.probe_nodes(
                self.backend, job_request.spec.target, planned.placement, self._reporter
            )
            planned = self._plan(job_request, self.backend.facts(), packer)
        job = self._known(job_request)
        self.sent = index.save(job)  # first, so that a job whose reply is lost can be found
        try:
            planned, report = self.deliver(job_request, planned, packer)
        except ContentChanged:
            raise
        except FerryError as error:
            if self._host_may_have_job:
                hint = f"ferry ls shows whether job {job.id} began"
                raise FerryError(error.message, hint) from None
            index.forget(job.id)
            raise
        for warning in planned.warnings:
            self._reporter.warn(warning)
        for note in planned.notes:
            self._reporter.say(note)
        return index.update(job, report)

    def deliver(
        self, job_request: JobRequest, planned: Planned, packer: Packer
    ) -> tuple[Planned, JobReport]:
        """Send until the host has taken the job."""
        unasked, gate = packer.likely_missing(), self.before_accepting
        for _ in range(_MAX_TRIPS):
            request = self.backend.render(planned)
            receipt = self._round_trip(
                {**request, "only_files": True} if gate else request, packer, unasked
            )
            unasked = []
            if receipt.is_ready and gate:
                gate(job_request.id)
                gate = None
            if receipt.job:
                for warning in (receipt.warning or "").splitlines():
                    self._reporter.warn(warning)
                return planned, receipt.job
            if receipt.facts:
                planned = self._plan(job_request, HostFacts.from_json(receipt.facts), packer)
            if receipt.needs_wheels:
                job_request = self._with_wheels(job_request, planned, packer)
                planned = self._plan(job_request, planned.placement.basis, packer)
        raise FerryError(f"{self.backend.link.name} keeps changing under the plan", "again later")

    def _with_wheels(self, job_request: JobRequest, planned: Planned, packer: Packer) -> JobRequest:
        from gpuferry.jobs.submit.resolvers import variables_here
        from gpuferry.link import wheelhouse

        why = f"{self.backend.link.name} cannot reach a package index"
        if planned.plan.batch and planned.plan.batch.builds_on_node:
            why = "the nodes are unlike the login node"
        self._reporter.say(f"{why}; fetching the job's packages from here")
        stack = planned.plan.stack
        for_uv = variables_here(stack, {**planned.plan.variables, **self.secrets})
        with FETCHING:
            wheels = packer.add_files(wheelhouse.fetch(stack, planned.placement.facts, for_uv))
        return job_request._replace(inputs=job_request.inputs._replace(wheels=wheels))

    def _round_trip(self, request: Json, packer: Packer, unasked: Sequence[str]) -> Receipt:
        self._reporter.detail(f"sending the plan and {count_of(len(unasked), 'file')}")
        link, pending = self.backend.link, [unasked]

        def send_files(channel: Channel) -> None:
            if self.prefetches_logs:
                self.backend.agent.prefetch_logs(request["plan"]["id"], channel)
            # After a break, send nothing unasked: the host then says what it still lacks.
            upload(link, channel, packer, pending.pop() if pending else [], self._reporter)

        def once() -> Receipt:
            try:
                return self.backend.submit(
                    request,
                    {**self.secrets, **(self._notify_url if request["plan"]["notifies"] else {})},
                    send_files,
                )
            except FerryError as error:
                is_refusal = link.is_up and not isinstance(error, LinkLost)
                # The request is sent before the host has answered, to save a round trip.
                may_have_arrived = link.has_connected or isinstance(error, LinkCut)
                self._host_may_have_job |= may_have_arrived and not is_refusal
                raise

        return link.persist(once)

    def _plan_on_a_guess(self, job_request: JobRequest, packer: Packer) -> Planned:
        if facts := self.backend.remembered_facts():
            with suppress(FerryError):  # only fresh facts may refuse a job, so plan again below
                if not (planned := self._plan(job_request, facts, packer)).is_guesswork:
                    return planned
        return self._plan(job_request, self.backend.facts(), packer)

    def _plan(self, job_request: JobRequest, facts: HostFacts, packer: Packer) -> Planned:
        return plan_for(self.backend, job_request, facts, packer)


def _keep_code(digest: str, packer: Packer) -> None:
    from gpuferry.jobs import code_store

    code_store.keep(digest, packer.code, packer)


def plan_for(
    backend: Backend,
    job_request: JobRequest,
    facts: HostFacts,
    packer: Packer,
    *,
    resolves: bool = True,
) -> Planned:
    """Plan the job for this host, and pack the tools that build its environment.

    Without `resolves` the host is asked nothing, and only an earlier resolution counts.
    """
    spec, needs = job_request.spec, job_request.needs
    placement = backend.place(spec, job_request.id, facts)
    if not resolving.is_needed(spec, needs, placement.machine):
        found = None
    elif resolves:
        found = resolving.on_host(
            backend, spec, needs, placement, packer, for_a_run=not spec.options.dry_run
        )
    else:
        found = resolving.remembered(backend, needs, spec.options, placement.machine)
    planned = planner.plan(job_request, placement, found.frameworks if found else ())
    if found and found.error and spec.options.dry_run:  # in a real run, the build reports the error
        from gpuferry.plan.stack.framework_bounds import caveat

        planned.warnings.append(caveat(found.error))
    if not (planned.plan.stack.uv or planned.plan.stack.micromamba):
        return planned
    with FETCHING:
        return _with_tools(planned, packer)


def _with_tools(planned: Planned, packer: Packer) -> Planned:
    from gpuferry.link import tools

    facts = planned.placement.facts
    stack = planned.plan.stack
    if stack.uv:
        stack = stack._replace(uv=packer.add_file(tools.uv_for(facts)))
    if stack.micromamba:
        try:
            stack = stack._replace(
                micromamba=packer.add_file(tools.micromamba_for(facts.processor))
            )
        except FerryError:
            # The host may fetch micromamba itself, or do without.
            stack = stack._replace(micromamba=None)
    return planned._replace(plan=planned.plan._replace(stack=stack))
