"""Makes sure that the failure of a remote op is raised.

An op is sent without waiting, and TensorFlow reports its failure only when its result is read. So
each result is checked: some ops later, or before any other value is fetched from the host.
"""

from __future__ import annotations

import re
import time
from collections import deque
from contextlib import suppress
from typing import Any

from gpuferry.borrowing.inside.lender import is_remote
from gpuferry.borrowing.inside.patches import Patches, internal

_MOST_UNSEEN = 16  # each unchecked result holds memory on the host
_PAUSES_BEFORE_TRIALS_S = (0, 0, 0, 0.05, 0.2, 1)  # gRPC recovers slowly on a busy machine
_ONLY_STORES = re.compile(r"Assign.*|Destroy.*|Resource(Sparse)?Apply.*|DisableCopyOnRead")


class Outcomes:
    def __init__(self, tf: Any, patches: Patches) -> None:
        self._tf = tf
        self._unseen: deque[Any] = deque()
        self._raised: str | None = None  # the message of an error raised since the last op
        patches.around(internal("eager.core"), "_status_to_exception")(self._note)
        patches.around(internal("framework.ops")._EagerTensorBase, "_numpy")(self._read)

    def before_op(self) -> None:
        """Wait for gRPC to recover from a remote failure. Until then, every op fails alike."""
        if (raised := self._raised) is None:
            return
        self._raised = None
        try:
            self.look()
        except self._tf.errors.OpError as error:
            if error.message not in raised:
                raise
        for pause_s in _PAUSES_BEFORE_TRIALS_S:
            time.sleep(pause_s)
            self._raised = None
            with suppress(self._tf.errors.OpError):
                self._tf.raw_ops.Neg(x=1.0).numpy()
                break
        self._raised = None

    def after_op(self, op: str, results: Any) -> None:
        first = next(iter(results), None) if isinstance(results, (list, tuple)) else results
        if first is not None:
            self._unseen.append(first)
            self.look(_MOST_UNSEEN)
        elif not _ONLY_STORES.fullmatch(op):
            self.wait()

    def look(self, but_for: int = 0) -> None:
        try:
            with suppress(IndexError):  # another thread was quicker
                while len(self._unseen) > but_for:
                    _ = self._unseen.popleft().shape
        except self._tf.errors.OpError as error:
            self._raised = error.message  # reading a shape raises without passing through `_note`
            self._unseen.clear()
            raise

    def wait(self) -> None:
        """Wait for every op that this thread has sent."""
        self.look()
        runtime = internal("pywrap_tfe")
        executor = runtime.TFE_ContextGetExecutorForThread(
            internal("eager.context").context()._handle
        )
        try:
            runtime.TFE_ExecutorWaitForAllPendingNodes(executor)
        except self._tf.errors.OpError as error:
            self._raised = error.message
            raise
        finally:
            runtime.TFE_DeleteExecutor(executor)

    def _note(self, original: Any, status: Any) -> Any:
        if status.code != self._tf.errors.OUT_OF_RANGE:
            self._raised = status.message
        return original(status)

    def _read(self, original: Any, tensor: Any) -> Any:
        if self._unseen and is_remote(tensor):
            self.look()
        return original(tensor)
