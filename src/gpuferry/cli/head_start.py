"""Starting ssh before click is imported, so that the host wakes up while this side does."""

from collections.abc import Sequence
from contextlib import suppress

from gpuferry import backends
from gpuferry.agent.errors import FerryError
from gpuferry.plan.options import BY_NAME, FLAG
from gpuferry.plan.spec import chosen_target


def begin(run_arguments: Sequence[str]) -> None:
    """Only a guess at the target. The real parse follows, and reports whatever is wrong."""
    on, words = None, iter(run_arguments)
    for word in words:
        if word == "--" or not word.startswith("-"):
            break
        name, equals, value = word.removeprefix("--").partition("=")
        if name in BY_NAME and BY_NAME[name].shape != FLAG:
            value = value if equals else next(words, "")
            on = value if name == "on" else on
    else:
        return  # there is nothing to run
    with suppress(FerryError, OSError):
        backends.connect_ahead(chosen_target(on))
