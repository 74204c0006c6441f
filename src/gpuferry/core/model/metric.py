"""The figure by which trials are ranked, and the rule that stops those which fall behind."""

from __future__ import annotations

import math
import re
from typing import Iterable, Mapping, NamedTuple, Optional, Sequence, TypeVar

Series = Sequence[Optional[float]]  # a metric's values in the order logged; None is not finite

_Value = TypeVar("_Value")

_LESS_IS_BETTER = re.compile(
    r"(loss(es)?|error|entropy|perplexity|divergence)(?![a-z])"
    r"|(?<![a-z])(err|cost|time|latency|l[12](?!\d)"
    r"|mae|mse|rmse|mape|msle|nll|ppl|wer|cer|fid|bpb|bpc|eer)(?![a-z])"
)
_WORD_START = re.compile(r"(?<=[a-z]{2})(?=[A-Z])")  # as in valMAE, but not in mAP
_FIRST_RUNG = 2  # trials are first compared at their second value; one says too little
_REDUCTION = 3  # each rung is this many times further on, and 1 in this many trials passes


class Metric(NamedTuple):
    name: str
    less_is_better: bool

    @classmethod
    def parse(cls, text: str) -> Metric:
        """Parse `NAME`, `NAME:min` or `NAME:max`."""
        name, _, direction = text.rpartition(":")
        if name and direction in ("min", "max"):
            return cls(name, direction == "min")
        return cls(text, bool(_LESS_IS_BETTER.search(_WORD_START.sub("_", text).lower())))

    def name_in(self, names: Iterable[str]) -> str | None:
        """Return this metric's spelling among the names, which may be in another case."""
        alike = [name for name in names if name.casefold() == self.name.casefold()]
        return self.name if self.name in alike else next(iter(alike), None)

    def find(self, by_name: Mapping[str, _Value]) -> _Value | None:
        name = self.name_in(by_name)
        return None if name is None else by_name[name]

    def cost(self, value: float | None) -> float:
        """Return a number that is lower for a better value, and infinite for None."""
        return math.inf if value is None else value if self.less_is_better else -value


class Standing(NamedTuple):
    """How far a trial has come, in asynchronous successive halving."""

    length: int  # how many values the trial has logged
    costs: Sequence[float]  # the trial's best cost up to each rung that it has reached

    @classmethod
    def of(cls, series: Series, metric: Metric) -> Standing:
        costs, rung = [], _FIRST_RUNG
        while rung <= len(series):
            has_diverged = series[rung - 1] is None
            costs.append(math.inf if has_diverged else min(map(metric.cost, series[:rung])))
            rung *= _REDUCTION
        return cls(len(series), costs)

    def has_fallen_behind(self, others: Sequence[Standing]) -> bool:
        """Say whether this trial is outside the best third of those that reached its last rung.

        A trial that no other has outrun is never behind, since it may be about to end.
        """
        if not self.costs or all(other.length <= self.length for other in others):
            return False
        rung = len(self.costs) - 1
        rivals = [other.costs[rung] for other in others if len(other.costs) > rung]
        ahead = sum(cost < self.costs[rung] for cost in rivals)
        return ahead >= math.ceil((len(rivals) + 1) / _REDUCTION)
