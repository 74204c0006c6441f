"""Chooses the Keras for a script that uses a TensorFlow strategy. The nodes check it again."""

import re

from packaging.specifiers import SpecifierSet

from gpuferry.core.model import topology
from gpuferry.core.model.plan import Plan
from gpuferry.core.model.topology import KERAS
from gpuferry.plan.stack.builds import Machine
from gpuferry.plan.stack.requested import Requested, overlap

_FIRST_WITH_KERAS_3 = 16
_MINORS = range(_FIRST_WITH_KERAS_3, 100)


def provide(plan: Plan, machine: Machine) -> tuple[Plan, list[str]]:
    """Return the plan with a Keras that works under the strategy, and notes on what changed."""
    shape, stack = plan.shape, plan.stack
    assert shape
    requested = Requested(stack.requirements, stack.constraints, stack.python, machine)
    names = [name for name in ("tensorflow", "tensorflow-cpu") if name in requested]
    minors = [
        minor
        for minor in (_MINORS if names else ())
        if overlap(requested.specifier(names[0]), SpecifierSet(f"==2.{minor}.*"))
    ]
    if not minors or not overlap(requested.specifier("keras"), SpecifierSet(">=3")):
        return plan, []
    if shape.keras == KERAS or plan.variables.get(topology.LEGACY_KERAS) == "0":
        if shape.servers:
            raise topology.keras_3_refusal()
        if shape.keras_fits and not requested.specifier("keras"):
            major, minor = topology.MENDED_KERAS[1]
            stack = stack._replace(constraints=[*stack.constraints, f"keras<{major}.{minor + 1}"])
        return plan._replace(stack=stack), []
    if "tf-keras" not in requested:
        stack = stack._replace(
            requirements=_with_tf_keras(list(stack.requirements), minors[-1]),
            looser=stack.looser and _with_tf_keras(list(stack.looser), minors[-1]),
        )
    return plan._replace(stack=stack, variables={**plan.variables, topology.LEGACY_KERAS: "1"}), [
        topology.LEGACY_KERAS_NOTE
    ]


def _with_tf_keras(lines: list[str], newest_minor: int) -> list[str]:
    """Add tf-keras. It requires `tensorflow`, so replace `tensorflow-cpu`, which would clash."""
    renamed = [re.sub(r"(?i)^tensorflow[-_]cpu", "tensorflow", line) for line in lines]
    return [*renamed, f"tf-keras<2.{newest_minor + 1}"]
