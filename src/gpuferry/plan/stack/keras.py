"""The Keras that a script under a strategy is built with. Its nodes check what they then have."""

import re

from packaging.specifiers import SpecifierSet

from gpuferry.core.model import keras
from gpuferry.core.model.plan import Plan
from gpuferry.core.model.topology import KERAS
from gpuferry.plan.stack.builds import Machine
from gpuferry.plan.stack.requested import Requested, overlap

_FIRST_WITH_KERAS_3 = 16
_MINORS = range(_FIRST_WITH_KERAS_3, 100)


def provide(plan: Plan, machine: Machine) -> tuple[Plan, list[str]]:
    """With a note on what has changed."""
    shape, stack = plan.shape, plan.stack
    assert shape
    wishes = Requested(stack.requirements, stack.constraints, stack.python, machine)
    names = [name for name in ("tensorflow", "tensorflow-cpu") if name in wishes]
    minors = [
        minor
        for minor in (_MINORS if names else ())
        if overlap(wishes.specifier(names[0]), SpecifierSet(f"==2.{minor}.*"))
    ]
    if not minors or not overlap(wishes.specifier("keras"), SpecifierSet(">=3")):
        return plan, []
    if shape.keras == KERAS or plan.variables.get(keras.LEGACY) == "0":
        if shape.servers:
            raise keras.refusal_under_servers()
        if shape.keras_fits and not wishes.specifier("keras"):
            major, minor = keras.MENDED[1]
            stack = stack._replace(constraints=[*stack.constraints, f"keras<{major}.{minor + 1}"])
        return plan._replace(stack=stack), []
    if "tf-keras" not in wishes:
        stack = stack._replace(
            requirements=_with_tf_keras(list(stack.requirements), minors[-1]),
            looser=stack.looser and _with_tf_keras(list(stack.looser), minors[-1]),
        )
    return plan._replace(stack=stack, variables={**plan.variables, keras.LEGACY: "1"}), [keras.NOTE]


def _with_tf_keras(lines: list[str], newest_minor: int) -> list[str]:
    """It depends on `tensorflow`, whose files would overwrite those of `tensorflow-cpu`."""
    renamed = [re.sub(r"(?i)^tensorflow[-_]cpu", "tensorflow", line) for line in lines]
    return [*renamed, f"tf-keras<2.{newest_minor + 1}"]
