"""Patches Keras 3 for a borrowed GPU."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpuferry.borrowing.inside.batches import Feed, Stepper
from gpuferry.borrowing.inside.lender import Lender
from gpuferry.borrowing.inside.patches import Patches

_REPORTING_S = 1


def adapt(lender: Lender, patches: Patches) -> None:
    if state := sys.modules.get("keras.src.backend.common.global_state"):
        # Keras's global seed generator holds a variable, which is lost with the loan.
        patches.on_undo(state.set_global_attribute, "global_seed_generator", None)
    if lender.lends_cpu:  # the CPU is listed as a GPU, but Keras must not use cuDNN or XLA on it
        rnn = sys.modules.get("keras.src.backend.tensorflow.rnn")
        trainer = sys.modules["keras"].Model
        for owner, name in ((rnn, "_is_gpu_available"), (trainer, "_resolve_auto_jit_compile")):
            if hasattr(owner, name):
                patches.set(owner, name, lambda *_: False)


def stop_waiting_for_each_step(lender: Lender, patches: Patches) -> None:
    """Remove `fit`'s round trips. The same batches go through the same step in the same order."""
    step = threading.local()  # the state of each thread's current step
    for phase in ("train", "test"):
        _fetch_logs_seldom(phase, step, patches)
    _bundle_steps(lender, step, patches)


def _fetch_logs_seldom(phase: str, step: Any, patches: Patches) -> None:
    """Read a step's logs only when they are needed, since that is what takes round trips."""
    callbacks, utilities = sys.modules["keras"].callbacks, sys.modules["keras.src.utils"]
    begin, end = f"on_{phase}_batch_begin", f"on_{phase}_batch_end"

    def watches(callback: Any) -> bool:
        if type(callback) in (callbacks.ModelCheckpoint, callbacks.BackupAndRestore):
            return bool(callback.save_freq != "epoch")
        hooks = (getattr(callback, name) for name in (begin, end, "on_batch_begin", "on_batch_end"))
        is_bar = type(callback) is callbacks.ProgbarLogger
        return not (is_bar or all(map(utilities.is_default, hooks)))

    @patches.around(callbacks.CallbackList, begin)
    def on_batch_begin(original: Any, listed: Any, batch: int, logs: Any = None) -> None:
        original(listed, batch, logs)
        step.is_watched = any(map(watches, listed.callbacks))

    @patches.around(callbacks.CallbackList, end)
    def on_batch_end(original: Any, listed: Any, batch: int, logs: Any = None) -> Any:
        if getattr(step, "is_watched", True):
            return original(listed, batch, logs)
        is_shown = getattr(listed._progbar, "verbose", 0) == 1
        if is_due := is_shown and time.monotonic() > getattr(step, "report_at", 0):
            step.report_at = time.monotonic() + _REPORTING_S
        return getattr(listed, f"_{end}")(batch, logs if is_due else None)


def _bundle_steps(lender: Lender, step: Any, patches: Patches) -> None:
    plain_model = sys.modules["keras"].Model
    epochs_type = sys.modules["keras.src.backend.tensorflow.trainer"].TFEpochIterator

    @patches.around(plain_model, "_make_function")
    def make_function(original: Any, model: Any, one_step: Any) -> Stepper:
        return Stepper(original(model, one_step), lambda: getattr(step, "is_watched", True))

    def is_plain(model: Any) -> bool:
        makers = ("make_train_function", "make_test_function", "_make_function")
        functions = filter(None, (model.train_function, model.test_function))
        return (
            all(getattr(type(model), name) is getattr(plain_model, name) for name in makers)
            and all(isinstance(function, Stepper) for function in functions)
            and model.steps_per_execution == 1
            and not model.run_eagerly
            and type(model.distribute_strategy).__name__ == "_DefaultDistributionStrategy"
        )

    # Patch this method, since it gets both the model and its data, and `predict` does not call it.
    @patches.around(plain_model, "_maybe_symbolic_build")
    def symbolic_build(original: Any, model: Any, iterator: Any = None, **rest: Any) -> Any:
        if lender.default_device and iterator is not None and is_plain(model):
            iterator._distributed_dataset = Feed.of(iterator) or iterator._distributed_dataset
        return original(model, iterator=iterator, **rest)

    @patches.around(epochs_type, "catch_stop_iteration")
    @contextmanager
    def epoch(original: Any, epochs: Any) -> Iterator[None]:
        with original(epochs):
            yield
        if isinstance(epochs._distributed_dataset, Feed):
            epochs._distributed_dataset.flush()
