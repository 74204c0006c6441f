"""Parses and merges sbatch's options, from `#SBATCH` lines and `--sbatch`, by their long names."""

import re
import shlex
from collections.abc import Iterable

from gpuferry.core.system.errors import UsageError

Directives = dict[str, str | None]  # by long name; None for a flag

GPU_NAMES = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")

_SHORT = {
    "A": "account",
    "a": "array",
    "B": "extra-node-info",
    "b": "begin",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "N": "nodes",
    "n": "ntasks",
    "O": "overcommit",
    "o": "output",
    "p": "partition",
    "Q": "quiet",
    "q": "qos",
    "S": "core-spec",
    "t": "time",
    "s": "oversubscribe",
    "v": "verbose",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
# Ways to say one thing, of which sbatch takes only one.
_RIVALS = (
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("cpus-per-task", "cpus-per-gpu"),
    ("requeue", "no-requeue"),
)
_MEANINGFUL = {*_SHORT.values(), *GPU_NAMES, *sum(_RIVALS, ()), "gres", "signal", "ntasks-per-node"}


def read(lines: Iterable[str], origin: str) -> Directives:
    found: Directives = {}
    for line in lines:
        try:
            words = shlex.split(re.sub(r"""(^|\s)#[^"']*$""", "", line))
        except ValueError:
            words = _before_comment(line, origin)
        found = override(found, _read_words(words, f"{origin} {line.strip()}"), is_one_source=True)
    return found


def override(
    weaker: Directives, stronger: Directives, *, is_one_source: bool = False
) -> Directives:
    beaten = {name for rivals in _RIVALS if stronger.keys() & set(rivals) for name in rivals}
    if asks_for_gpus(stronger) and not is_one_source:
        weaker = without_gpus(weaker)
    merged = {name: value for name, value in weaker.items() if name not in beaten} | stronger
    if weaker.get("gres") and stronger.get("gres") and not is_one_source:
        merged["gres"] = f"{weaker['gres']},{stronger['gres']}"
    if weaker.get("mail-type") and stronger.get("mail-type"):  # the one that sbatch adds up
        merged["mail-type"] = f"{weaker['mail-type']},{stronger['mail-type']}"
    return merged


def asks_for_gpus(directives: Directives) -> bool:
    return without_gpus(directives) != directives


def without_gpus(directives: Directives) -> Directives:
    kept = {name: value for name, value in directives.items() if name not in GPU_NAMES}
    resources = (kept.pop("gres", None) or "").split(",")
    others = [item for item in resources if item and item.partition(":")[0] != "gpu"]
    return kept | ({"gres": ",".join(others)} if others else {})


def as_words(directives: Directives) -> list[str]:
    return [f"--{name}" + ("" if v is None else f"={v}") for name, v in directives.items()]


def as_line(word: str) -> str:
    name, equals, value = word.partition("=")
    if not re.fullmatch(r"[\w@%+=:,./&|\[\]()*-]*", value):
        value = shlex.quote(value.replace("\n", " "))
    return f"#SBATCH {name}{equals}{value}"


def _before_comment(line: str, origin: str) -> list[str]:
    """Split a line whose comment has a lone quote, as in `# don't change`."""
    try:
        return shlex.split(line, comments=True)
    except ValueError:
        raise UsageError(f"{origin} {line.strip()}: a quote is not closed") from None


def _read_words(words: list[str], where: str) -> Directives:
    found: Directives = {}
    while words:
        word = words.pop(0)
        if word.startswith("#"):
            break
        if word.lower() in ("hetjob", "packjob"):
            raise UsageError(f"{where}: ferry cannot run a heterogeneous job", "sbatch itself")
        if match := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word, re.DOTALL):
            name, value = _in_full(match[1]), match[2]
        elif word[:1] == "-" and word[1:2] in _SHORT:
            name, value = _SHORT[word[1]], word[2:] or None
        else:
            raise UsageError(
                f"{where}: {word!r} is not an option of sbatch",
                "--name=value, with two plain hyphens and no space around the =",
            )
        if value is None and words and not words[0].startswith(("-", "#")):
            value = words.pop(0)
        found[name] = value
    return found


def _in_full(name: str) -> str:
    """Expand an abbreviated name, such as `--cluster`, as sbatch does."""
    candidates = [known for known in _MEANINGFUL if known.startswith(name)]
    return candidates[0] if len(candidates) == 1 else name
