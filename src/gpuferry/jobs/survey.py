"""Asking several hosts about their GPUs, side by side."""

import threading
import time
from collections.abc import Sequence

from gpuferry import backends
from gpuferry.agent.errors import FerryError
from gpuferry.agent.records import Json
from gpuferry.plan.config import Target

PATIENCE_S = 30  # a little more than an agent gives a hung driver


def survey(targets: Sequence[Target]) -> dict[str, list[Json] | FerryError]:
    """Each host's GPUs, or why it gave none. One that hangs holds up no other."""
    silence = FerryError(f"no answer within {PATIENCE_S} s")
    answers: dict[str, list[Json] | FerryError] = {target.address: silence for target in targets}

    def ask(target: Target) -> None:
        try:
            with backends.connect(target) as backend:
                answers[target.address] = backend.gpus()
        except FerryError as error:
            answers[target.address] = error

    threads = [threading.Thread(target=ask, args=(target,), daemon=True) for target in targets]
    deadline = time.monotonic() + PATIENCE_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(answers)
