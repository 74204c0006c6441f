"""Finds the partition for a job, by asking the site wherever `sinfo` leaves it in doubt."""

from collections.abc import Callable, Sequence

from gpuferry.backends.slurm.directives import Directives
from gpuferry.backends.slurm.fitting import NodeRequest, refusal
from gpuferry.core.model.slurm import Cluster, Nodes, SbatchAnswer

Ask = Callable[[Directives], SbatchAnswer]  # what `sbatch --test-only` says to a request

_MOST_QUESTIONS = 16  # each question loads the Slurm controller, which all users share


def choose_nodes(
    cluster: Cluster, needs: NodeRequest, among: Sequence[Nodes], ask: Ask
) -> tuple[list[Nodes] | None, str | None]:
    """Return the nodes that the job may get, if known, and a partition that has to be named.

    If the job fits where it would go anyway, `ask` is not called: the real sbatch will decide.
    """
    asked, fitting = needs.directives, needs.fitting(among)
    is_settled = "partition" in asked or not cluster.has_default
    if likely := [nodes for nodes in fitting if is_settled or nodes.is_default]:
        return likely, None
    as_it_is = ask(asked)
    there = [nodes for nodes in cluster.nodes if nodes.partition == as_it_is.partition]
    # Slurm accepts a job that is too long for its partition, and then never starts it.
    if as_it_is.is_accepted and (not there or any(map(needs.fits_time_of, there))):
        return needs.fitting(there) or None, None
    if not fitting:
        named = asked.get("partition")
        lack = f"partition {named} has no" if named else "no partition has"
        words = f" (Slurm says: {as_it_is.refusal})" if as_it_is.is_final else ""
        raise refusal(cluster, f"{lack} room for {needs}{words}")
    names = list(dict.fromkeys(nodes.partition for nodes in fitting))
    verdicts = {name: ask({**asked, "partition": name}) for name in names[:_MOST_QUESTIONS]}
    admitting = [name for name in names if not verdicts.get(name, SbatchAnswer()).is_final]
    if len(admitting) > 1:  # partitions differ in price and pre-emption, which ferry cannot weigh
        choices = " or ".join(f"--partition {name}" for name in admitting)
        raise refusal(cluster, f"the default partition has no room for {needs}", choices)
    if admitting:
        return [nodes for nodes in fitting if nodes.partition == admitting[0]], admitting[0]
    if as_it_is.lacks_nodes and not all(nodes.is_up for nodes in fitting):
        return fitting, None  # the site may have routed the job to nodes that will come back up
    answers = {"with no partition": as_it_is, **{f"in {name}": verdicts[name] for name in names}}
    listing = "".join(f"\n    {where}: {v.refusal}" for where, v in answers.items() if v.refusal)
    raise refusal(
        cluster,
        f"Slurm will not run the job:{listing}\n",
        "other --account, --qos, --time or resources; ferry doctor looks for what the site takes",
    )
