"""Runs several of `fit`'s steps in one request, where that cannot change the result."""

from __future__ import annotations

import copy
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from gpuferry.borrowing.inside.lender import LOCAL_CPU, REMOTE_TASK
from gpuferry.borrowing.inside.patches import internal

tf: Any = import_module("tensorflow")

_HOSTS_CPU = f"{REMOTE_TASK}/device:CPU:0"
_LARGEST_ARRAY_BYTES = 2**30  # half of the 2 GiB that gRPC cannot send
_LARGEST_BUNDLE_BYTES = 4 * 2**20
_LONGEST_LEAD_S = 0.3
_MOST_STEPS = 512
_UNKNOWN = object()
# The stateful ops that only access variables or call other functions.
_HARMLESS = re.compile(r".*(Variable|Resource).*|StatefulPartitionedCall|If|While|Case|Assert")


class Feed:
    """A dataset that depends on nothing that a step does, so that it may be read ahead."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.flush: Callable[[], None] = lambda: None  # sends the steps that wait in a bundle

    def __iter__(self) -> Items:
        return Items(self, iter(self._dataset))

    def batch(self, item: Any, source: Any = None) -> Any:
        return item

    def source_there(self) -> Any:
        return ()

    @staticmethod
    def of(epochs: Any) -> Feed | None:
        adapter, dataset = epochs.data_adapter, epochs._distributed_dataset
        if not isinstance(dataset, tf.data.Dataset):
            return None
        if type(adapter).__name__ == "ArrayDataAdapter" and not epochs.steps_per_epoch:
            arrays = tf.nest.flatten(adapter._inputs)
            if all(map(_is_plain_array, arrays)):
                return _Arrays(adapter, dataset)
        specs = tf.nest.flatten(dataset.element_spec)
        is_dense = all(type(s) is tf.TensorSpec and s.dtype != tf.string for s in specs)
        return Feed(dataset) if is_dense and _is_independent(dataset) else None


class _Arrays(Feed):
    """Arrays that are sent once, not every epoch. Keras's own dataset still chooses the rows."""

    def __init__(self, adapter: Any, dataset: Any) -> None:
        of_numbers = copy.copy(adapter)
        of_numbers._inputs = import_module("numpy").arange(adapter._num_samples)
        super().__init__(of_numbers.get_tf_dataset())
        [whole] = (part for part in _parts_of(dataset) if type(part).__name__ == "_TensorDataset")
        self._here, self._there = tf.nest.pack_sequence_as(whole.element_spec, whole._tensors), None

    def batch(self, item: Any, source: Any = None) -> Any:
        with tf.device(LOCAL_CPU if source is None else "/job:worker/device:CPU:0"):
            arrays = self._here if source is None else source
            return tf.nest.map_structure(lambda array: tf.gather(array, item), arrays)

    def source_there(self) -> Any:
        if self._there is None:
            with tf.device(_HOSTS_CPU):
                self._there = tf.nest.map_structure(tf.identity, self._here)
        return self._there


class Items:
    def __init__(self, feed: Feed, iterator: Iterator[Any]) -> None:
        self.feed = feed
        self.iterator = iterator

    def __next__(self) -> Any:
        return self.feed.batch(next(self.iterator))


class Stepper:
    """Replaces a model's `train_function` or `test_function`, and bundles the calls to it."""

    def __init__(self, plain: Callable[[Any], Any], is_watched: Callable[[], bool]) -> None:
        self._plain = plain
        self._is_watched = is_watched
        self._pace = _Pace()
        self._waiting: list[Any] = []
        self._shapes: list[Any] = []  # the feed and shapes of the last batch that ran unbundled
        self._loop: Any = _UNKNOWN  # the traced loop for batches of those shapes
        self._logs: Any = None
        self._traced: dict[Any, Any] = {}

    def __call__(self, items: Any) -> Any:
        if not isinstance(items, Items):
            return self._pace.follow(self._plain(items), 1)
        feed, item = items.feed, next(items.iterator)
        if self._shapes[:1] != [feed]:
            self._waiting = []  # drop the steps left by an interrupted `fit`
        parts = tf.nest.flatten(item)
        shapes = [feed, *(part._shape_tuple() for part in parts)]
        if shapes != self._shapes or self._is_watched() or not self._loop_for(feed, item):
            self._flush(feed)
            self._shapes, self._loop = shapes, _UNKNOWN
            self._logs = self._pace.follow(self._plain(iter([feed.batch(item)])), 1)
            feed.flush = lambda: self._finish(feed)
            return self._logs
        self._waiting.append(item)
        size = len(self._waiting) * sum(part._num_elements() * part.dtype.size for part in parts)
        if len(self._waiting) >= self._pace.most // 4 or size > _LARGEST_BUNDLE_BYTES:
            self._flush(feed)
        return self._logs

    def _finish(self, feed: Feed) -> None:
        self._flush(feed)
        self._shapes = []  # the list refers to the feed, and would keep its data alive

    def _flush(self, feed: Feed) -> None:
        if waiting := self._waiting:
            self._waiting = []
            with tf.device(LOCAL_CPU):
                stacked = tf.nest.map_structure(lambda *parts: tf.stack(parts), *waiting)
            logs = self._loop_for(feed, waiting[0])(feed.source_there(), stacked)
            # Update in place, since Keras holds a reference to the dict.
            self._logs.update(self._pace.follow(logs, len(waiting)))

    def _loop_for(self, feed: Feed, item: Any) -> Any:
        """Return a function that takes a stack of items, or None if its result might differ."""
        if self._loop is _UNKNOWN:
            key = repr(
                tf.nest.map_structure(tf.TensorSpec.from_tensor, [feed.source_there(), item])
            )
            if key not in self._traced:
                self._traced[key] = self._trace(feed, item) if type(self._logs) is dict else None
            self._loop = self._traced[key]
        return self._loop

    def _trace(self, feed: Feed, item: Any) -> Any:
        def loop(source: Any, stacked: Any) -> Any:
            def step(number: Any) -> Any:
                one = tf.nest.map_structure(lambda part: part[number], stacked)
                return self._plain(iter([feed.batch(one, source)]))

            last = tf.shape(tf.nest.flatten(stacked)[0])[0] - 1
            tf.while_loop(
                lambda n: n < last, lambda n: (step(n), [n + 1])[1], [0], parallel_iterations=1
            )
            return step(last)

        specs = (
            tf.nest.map_structure(tf.TensorSpec.from_tensor, feed.source_there()),
            tf.nest.map_structure(
                lambda part: tf.TensorSpec([None, *part.shape], part.dtype), item
            ),
        )
        traced = tf.function(loop, autograph=False).get_concrete_function(*specs)
        # Refuse other stateful ops: a random op would restart its stream in each copy of the step.
        return traced if all(map(_HARMLESS.fullmatch, _stateful_ops(traced))) else None


class _Pace:
    """Keeps enough steps in flight to fill the link, but few enough for Ctrl-C to be prompt."""

    def __init__(self) -> None:
        self.most = 8
        self._on_their_way: deque[tuple[float, int, Any]] = deque()

    def follow(self, logs: Any, steps: int) -> Any:
        for result in [part for part in tf.nest.flatten(logs) if hasattr(part, "_shape_tuple")][:1]:
            self._on_their_way.append((time.monotonic(), steps, result))
        while sum(steps for _, steps, _ in self._on_their_way) > self.most:
            sent_at, steps, result = self._on_their_way.popleft()
            asked_at = time.monotonic()
            _ = result.shape  # reading the shape waits until the host has finished the steps
            has_waited = time.monotonic() - asked_at > 0.001
            if has_waited and time.monotonic() - sent_at > _LONGEST_LEAD_S:
                self.most = max(self.most - steps, 2)
            elif has_waited or time.monotonic() - sent_at < _LONGEST_LEAD_S:
                self.most = min(self.most + steps, _MOST_STEPS)
        return logs


def _is_plain_array(array: Any) -> bool:
    is_numbers = type(array) is import_module("numpy").ndarray and array.dtype.kind in "biuf"
    return is_numbers and array.nbytes < _LARGEST_ARRAY_BYTES


def _parts_of(dataset: Any) -> list[Any]:
    return [dataset, *(part for source in dataset._inputs() for part in _parts_of(source))]


def _is_independent(dataset: Any) -> bool:
    functions = (each.function for part in _parts_of(dataset) for each in part._functions())
    return not any(
        re.search("Variable|Resource|PyFunc", " ".join(_stateful_ops(f))) for f in functions
    )


def _stateful_ops(function: Any) -> set[str]:
    graph, registry = function.graph.as_graph_def(), internal("framework.op_def_registry")
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return {node.op for node in nodes if getattr(registry.get(node.op), "is_stateful", False)}
