"""Reading a plain `ferry run` line without click, whose import would add a sixth to a launch.

Anything unusual is left to click, which remains the authority: help, mistakes, bundled flags.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpuferry.core.system.records import Json
from gpuferry.plan.options import BY_NAME, FLAG, OF_RUN, ONE
from gpuferry.plan.program import COMMAND, MODULE

_OF_RUN = [BY_NAME[name] for name in OF_RUN]
_BY_SPELLING = {word: o for o in _OF_RUN for word in (f"--{o.name}", o.short) if word}


class RunLine(NamedTuple):
    what: Sequence[str]
    kind: str | None
    typed: Json


def read(arguments: Sequence[str]) -> RunLine | None:
    typed: Json = {}
    kind, words = None, list(arguments)
    if not words or words.pop(0) != "run":
        return None
    while words and words[0].startswith("-"):
        word = words.pop(0)
        spelling, equals, value = word.partition("=")
        option = _BY_SPELLING.get(spelling)
        if word == "--":
            kind = kind or COMMAND
            break
        if word == "-m":
            kind = MODULE
        elif option and option.shape == FLAG and not equals:
            typed[option.name] = True
        elif option and option.shape != FLAG and (equals or words):
            value = value if equals else words.pop(0)
            typed[option.name] = (
                value if option.shape == ONE else (*typed.get(option.name, ()), value)
            )
        else:
            return None
    return RunLine(tuple(words), kind, typed) if words else None
