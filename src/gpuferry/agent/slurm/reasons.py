"""Why Slurm keeps a job waiting, in plain words."""

from __future__ import annotations

import re
import time

from gpuferry.agent.quantities import format_duration
from gpuferry.agent.slurm.queue import Entry

_NEVER = re.compile(r"Partition(TimeLimit|Config)|(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin")
_WORDS = (
    ("None|Cleaning", "Slurm has not looked at it yet"),
    ("Resources", "it is next, and waits for resources to come free"),
    ("Priority", "jobs of higher priority are ahead of it"),
    ("BeginTime", "its earliest start has not come; after a requeue, Slurm makes a short pause"),
    ("DependencyNeverSatisfied", "a job that it depends on has failed, so it will never start"),
    ("Dependency", "it waits for another job"),
    ("JobHeldUser", "it is held; scontrol release lets it go"),
    ("JobHeldAdmin", "an administrator holds it"),
    ("JobHoldMaxRequeue|.*requeued.held", "Slurm failed to launch it, and holds it"),
    ("JobArrayTaskLimit", "as many of its sweep are running as may"),
    (".*Reserved for maintenance", "it would run into a maintenance; a shorter --time may fit"),
    ("ReqNodeNotAvail|NodeDown|Nodes required", "the nodes for it are down, drained or taken"),
    ("Reservation", "its reservation has not begun"),
    ("Licenses", "it waits for a licence"),
    ("Prolog", "its node is being set up"),
    ("Partition(Down|Inactive)", "its partition is not running jobs"),
    ("PartitionTimeLimit", "its time limit is longer than the partition allows"),
    ("PartitionNodeLimit", "the partition has too few nodes in service for it"),
    (
        "PartitionConfig|BadConstraints",
        "the partition lacks the nodes or the time that it asks for",
    ),
    (r"(QOS|Assoc)MaxWall", "its time limit is longer than your QOS or account allows"),
    (r"(QOS|Assoc)Max\w*Per(Job|Node)", "it asks for more than your QOS or account gives a job"),
    ("QOSMin", "it asks for less than the least that its QOS takes"),
    (r"(QOS|Assoc)Grp\w*Min", "the hours of your account or QOS are used up, or spoken for"),
    (r"(QOS|Assoc)Grp|Max\w*PerAccount", "your group is using all that it may at a time"),
    (r"(QOS|Assoc)", "your other jobs are using all that you may at a time"),
    ("InvalidAccount|AccountNotAllowed", "Slurm does not accept its account"),
    ("InvalidQOS", "Slurm does not accept its QOS"),
)


def explain(reason: str) -> str:
    words = next((words for pattern, words in _WORDS if re.match(pattern, reason)), None)
    if words is None:
        return f"Slurm's reason is {reason}"
    return words if reason == "None" else f"{words} ({reason})"


def waiting(entry: Entry) -> str:
    text = explain(entry.reason)
    if is_hopeless(entry):
        return f"{text}; it will not start unless that changes"
    if entry.start and (left_s := entry.start - time.time()) > 0:
        rounded_s = max(round(left_s / 60), 1) * 60
        text += f"; Slurm expects to start it in about {format_duration(rounded_s)}"
    return text


def is_hopeless(entry: Entry) -> bool:
    """With several partitions, the reason is that of only one."""
    return (
        entry.state == "PENDING" and "," not in entry.partition and bool(_NEVER.match(entry.reason))
    )
