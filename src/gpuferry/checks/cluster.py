"""Finds the settings that a Slurm cluster needs, and writes them as a target's entry."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product
from typing import Any

from gpuferry.backends.slurm.backend import SlurmBackend
from gpuferry.core.model.facts import Finding, HostFacts
from gpuferry.core.model.slurm import Cluster, RootCandidate, SbatchAnswer, UserResources
from gpuferry.core.system.errors import FerryError, LinkLost, UsageError
from gpuferry.core.system.quantities import format_size
from gpuferry.core.system.records import Json
from gpuferry.plan.config import DEFAULT_ROOT, UserConfig
from gpuferry.plan.spec import Spec

ENTRY = "entry"  # the check whose detail is text for config.toml

_MOST_TRIES = 60  # each try loads the Slurm controller, which all users share
_TIME_LIMIT_S = 1800
_ENOUGH_BYTES, _ENOUGH_FILES = 15 * 10**9, 100_000  # for a GPU environment, and uv's cache of it
_OF_GPUS = re.compile(r"gpu|\b(gh|[abhv][1-9]00|l40s?|rtx\w*)\b", re.IGNORECASE)
_NOT_FOR_WORK = re.compile(r"debug|dev|test|interact|preempt|scaveng|requeue", re.IGNORECASE)
_FOR_THE_ENTRY = ("account", "partition", "qos", "gpus", "cpus", "memory", "time", "sbatch")


class SettingsSearch:
    """Searches for settings with which a cluster accepts a job, keeping those the user gave."""

    def __init__(self, backend: SlurmBackend, facts: HostFacts, spec: Spec) -> None:
        self.spec = spec  # with all that has been found so far
        self.is_admitted = False
        self._given = spec
        self._backend = backend
        self._facts = facts
        self._cluster = Cluster.from_json(facts.cluster or {})
        self._survey: UserResources = backend.agent.slurm_survey()
        self._names = UserConfig().names
        self._is_configured = spec.target.name in self._names
        self._uses_own_gpus = False

    def find_admission(self) -> list[Finding]:
        """Ask the site about requests, from the least changed, until it accepts one."""
        accepted, refusals = None, []
        # Some sites require a time limit, so try without one only after the rest is accepted.
        limit = {"time": self.spec.options.time or _TIME_LIMIT_S}
        for changes in islice(self._candidates(), _MOST_TRIES):
            if (verdict := self._try(changes | limit)).refusal:
                refusals.append(verdict.refusal)
            elif (self._is_configured and not changes) or not self._seems_barred(changes, verdict):
                accepted = changes
                break
            elif accepted is None:  # the partition may list a parent of the account
                accepted = changes
        if accepted is not None:
            if self._try(accepted).refusal:
                accepted |= limit
            verdict = self._try(accepted)
            self.spec, self.is_admitted = self._with(accepted), True
            return [self._account(), self._partition(verdict)]
        fix = "the --account, --partition, --qos or --sbatch that the site's documentation names"
        detail = f"the site accepts none of the {len(refusals)} requests tried: {refusals[0]}"
        return [self._account("skipped"), Finding("partition", "fail", detail, fix)]

    def roots(self) -> Iterator[RootCandidate]:
        """Yield the folders that could be the root, best first, and set each as the spec's root."""
        present, *others = self._survey.folders
        folders = sorted([present, *others], key=lambda folder: -_sufficiency(folder))
        if self._given.target.root != DEFAULT_ROOT:  # the user's choice stands if it works
            folders.sort(key=lambda folder: folder is not present)
        for folder in folders:
            root = self._given.target.root if folder is present else folder.path
            self.spec = self.spec._replace(target=self.spec.target._replace(root=root))
            yield folder

    def storage(self, folder: RootCandidate, unshared: Sequence[RootCandidate]) -> list[Finding]:
        """Return the findings about the root that a job has run in."""
        present, detail = self._survey.folders[0], f"the compute nodes share {folder.path}"
        root = Finding("root", "ok", detail)
        if folder is not present:
            why = "they cannot use" if present in unshared else f"only {_room(present)} are free in"
            root = self._lacking("root", f"{detail}; {why} {present.path}", present in unshared)
        detail = f"{_room(folder)} free; " + (
            f"your quota is at {folder.quota}" if folder.quota else "no quota is reported"
        )
        if _sufficiency(folder) == 1:
            return [root, Finding("quota", "ok", detail)]
        fix = "ferry clean, or set `root` to a folder with room for 15 GB and 100,000 files"
        return [root, Finding("quota", "warn", detail, fix)]

    def entry(self, *, has_gpus: bool) -> Iterator[Finding]:
        """Yield the target's entry, or the lines that a configured target lacks, if any."""
        target, given, options = self.spec.target, self._given.options, self.spec.options
        settings: Json = {}
        if target.root != self._given.target.root:
            settings["root"] = target.root
        for name in _FOR_THE_ENTRY:
            value = getattr(options, name)
            # A time limit on the command line is for the checks, unless the site needs one.
            is_typed = name in self.spec.typed and (
                name != "time" or self._try({"time": None}).refusal
            )
            if value and (is_typed or value != getattr(given, name)):
                settings[name] = _as_setting(name, value)
        if has_gpus and self._uses_own_gpus and not target.whole_nodes:
            settings["whole-nodes"] = True
        if self._is_configured:
            if self.spec == self._given and "whole-nodes" not in settings:
                return
            heading = f"# Set these under [targets.{target.name}]"
        else:
            heading, settings = f"[targets.{self._new_name()}]", {"on": target.address, **settings}
        lines = [f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in settings.items()]
        if "time" in settings:
            lines[list(settings).index("time")] += "  # every job's limit; raise it, or give --time"
        yield Finding(ENTRY, "ok", "\n".join([heading, *lines]))

    def _candidates(self) -> Iterator[Json]:
        """Yield changes to the options that were not given, the fewest first."""
        options, nodes = self.spec.options, self._cluster.nodes
        accounts = self._survey.accounts
        charges: list[Json] = [{}]
        charges += [] if options.account else [{"account": name} for name in sorted(accounts)]
        if not options.qos:
            for account, names in accounts.items():
                named = {} if options.account else {"account": account}
                if options.account in (None, account):
                    charges += [{**named, "qos": name} for name in _working_first(names)]
        extras: list[Json] = [{}]
        if options.gpus != (None, 0):
            features = {name for group in nodes if group.gpus for name in group.features}
            for name in sorted(features, key=lambda name: (not _OF_GPUS.search(name), len(name))):
                extras.append({"sbatch": [f"--constraint={name}", *options.sbatch]})
            types = sorted({kind for group in nodes for kind in group.gpus if kind})
            extras += [] if options.gpus else [{"gpus": (kind, 1)} for kind in types]
        changes = ({**a, **b, **c} for a, b, c in product(extras, charges, self._places()))
        return iter(sorted(changes, key=len))

    def _places(self) -> list[Json]:
        options, nodes = self.spec.options, self._cluster.nodes
        if options.partition:
            return [{}]
        names = _working_first(self._survey.partitions)
        if options.gpus != (None, 0):
            if with_gpus := {group.partition for group in nodes if group.gpus}:
                names = [name for name in names if name in with_gpus]
            elif (nodes or not self._cluster.has_gpu_resource) and any(map(_OF_GPUS.search, names)):
                # Slurm knows of no GPUs, so it would accept the job on nodes that have none.
                return [{"partition": name} for name in names if _OF_GPUS.search(name)]
        return [{}, *({"partition": name} for name in names)]

    def _seems_barred(self, changes: Json, verdict: SbatchAnswer) -> bool:
        """Say whether the partition bars the account. By default Slurm still accepts such a job."""
        account = self._with(changes).options.account or self._survey.default_account
        return account in self._survey.partitions.get(verdict.partition or "", ())

    def _with(self, changes: Json) -> Spec:
        return self.spec._replace(options=self.spec.options._replace(**changes))

    def _try(self, changes: Json) -> SbatchAnswer:
        try:
            placement, verdict = self._backend.try_out(self._with(changes), self._facts)
        except (UsageError, LinkLost):
            raise
        except FerryError as error:
            return SbatchAnswer(
                refusal=" ".join(re.split(r"Cluster \S+ offers", error.message)[0].split())
            )
        self._uses_own_gpus = bool(placement.batch and placement.batch.keeps_all_gpus)
        return verdict

    def _account(self, status: str = "ok") -> Finding:
        account, known = self.spec.options.account, self._survey.accounts
        yours = f"yours are {', '.join(sorted(known))}" if known else "Slurm lists none of yours"
        if status != "ok":
            return Finding("account", status, yours)
        if account != self._given.options.account:
            return self._lacking("account", f"the site needs one, and accepts {account}; {yours}")
        return Finding("account", "ok", f"{account or 'none has to be named'}; {yours}")

    def _partition(self, verdict: SbatchAnswer) -> Finding:
        options, given = self.spec.options, self._given.options
        detail = f"jobs go to {verdict.partition or options.partition or 'where the site chooses'}"
        others = dict.fromkeys(group.partition for group in self._cluster.nodes if group.gpus)
        if rest := [name for name in others if name != verdict.partition]:
            detail += f"; there are also GPUs in {', '.join(rest)}"
        changed = [n for n in _FOR_THE_ENTRY[1:] if getattr(options, n) != getattr(given, n)]
        if changed:
            return self._lacking("partition", f"with `{'` and `'.join(changed)}` set, {detail}")
        return Finding("partition", "ok", detail)

    def _lacking(self, check: str, detail: str, is_essential: bool = True) -> Finding:
        """Return a finding that the suggested entry fixes. A new cluster gets only a warning."""
        status = "fail" if self._is_configured and is_essential else "warn"
        return Finding(check, status, detail, "the entry at the end")

    def _new_name(self) -> str:
        """Return the cluster's name, unless that means another target or the login node itself."""
        name = re.sub(r"[^A-Za-z0-9_-]", "-", self._cluster.name)
        while name in (*self._names, re.split("[:@]", self.spec.target.address)[-1]):
            name += "-slurm"
        return name


def _working_first(names: Iterable[str]) -> list[str]:
    return sorted(dict.fromkeys(names), key=lambda name: bool(_NOT_FOR_WORK.search(name)))


def _sufficiency(folder: RootCandidate) -> float:
    """Return the share of the needed room that a folder has, in tenths so that close ones tie."""
    files = 1 if folder.free_files is None else folder.free_files / _ENOUGH_FILES
    return int(min(folder.free_bytes / _ENOUGH_BYTES, files, 1) * 10) / 10


def _room(folder: RootCandidate) -> str:
    files = "" if folder.free_files is None else f" and {folder.free_files:,} files"
    return format_size(folder.free_bytes) + files


def _as_setting(name: str, value: Any) -> Any:
    if name == "gpus":
        return ":".join(str(part) for part in value if part is not None)
    if name == "time":
        return f"{math.ceil(value / 60)}m"
    return f"{value}M" if name == "memory" else value
