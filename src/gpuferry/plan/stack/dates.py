"""Holds a stack to the day of `--as-of`: its Python, and the few packages that may be later."""

from collections.abc import Sequence
from datetime import date, timedelta

from gpuferry.core.model.plan import ANY_DAY, Stack
from gpuferry.plan.stack.builds import USUAL_PYTHON, Choice, Machine, numbers, table
from gpuferry.plan.stack.requested import allows_python, exact_python

BUILD_TOOLS = ("setuptools", "wheel")

# TensorFlow has supported a new Python up to eight months later than numpy.
_TIME_TO_CATCH_UP = timedelta(days=240)
_FIRST_SETUPTOOLS_FOR_UV = "2019-02-06"  # 40.8, whose backend builds a plain setup.py
_TIED_TO_PYTORCH = ("torch", "torchvision", "torchaudio", "torchtext", "torchcodec", "triton")


def pythons_of(day: str | None, possible: Sequence[int]) -> Sequence[int]:
    """Return those of the Pythons that were in common use on the day, or else the oldest one."""
    if not day:
        return possible
    settled = (date.fromisoformat(day) - _TIME_TO_CATCH_UP).isoformat()
    return [minor for minor in possible if _first_wheels(minor) <= settled] or possible[:1]


def apply_day(choice: Choice, asked: Stack, machine: Machine, runners: Sequence[str]) -> Choice:
    """Complete a choice for the day in `asked`. `runners` are the programs that ferry adds."""
    day = asked.as_of
    assert day
    stack, warnings = choice.stack, list(choice.warnings)
    if stack.conda_packages and stack.conda_packages.packages:
        warnings.append("--as-of does not apply to the packages that come from conda")
        choice = choice._replace(warnings=warnings)
    if not stack.requirements and not any(package.build_key for package in stack.local_packages):
        return choice._replace(reasons=[*choice.reasons, "--as-of has no packages to apply to"])
    reasons = [f"packages as of {day}, by --as-of", *choice.reasons]
    if not choice.versions and not exact_python(stack.python):  # else the Python is chosen
        allowed = [minor for minor in range(6, 30) if allows_python(stack.python, minor)]
        usable = pythons_of(day, [minor for minor in allowed if minor > 6 or not runners])
        if usable and not (machine.python and numbers(machine.python)[1] in usable):
            minor = min(usable, key=lambda minor: abs(minor - USUAL_PYTHON))
            stack = stack._replace(python=f"3.{minor}")
            reasons.append(f"Python 3.{minor}, which packages of that day have wheels for")
    python = exact_python(stack.python) or exact_python(machine.python) or USUAL_PYTHON
    if _first_wheels(python) > day:
        warnings.append(
            f"packages of {day} have no wheels for Python 3.{python}, so they may fail to build; "
            f"--python 3.{pythons_of(day, range(6, 30))[-1]} is of that time"
        )
    later = dict.fromkeys(BUILD_TOOLS, max(_FIRST_SETUPTOOLS_FOR_UV, _first_wheels(python)))
    for name, runner in table("dates")["runners"].items():
        if name in runners and runner["day"] > day:
            later |= dict.fromkeys(runner["packages"], runner["day"])
            reasons.append(f"{name} and what it needs as of {runner['day']}, for ferry's own use")
    later = {name: other for name, other in later.items() if other > day}
    later |= dict.fromkeys(_undated(choice, asked), ANY_DAY)
    if by_address := [line.partition("@")[0].strip() for line in asked.requirements if "@" in line]:
        reasons.append(f"no date applies to {', '.join(by_address)}, given by address")
    stack = stack._replace(as_of=day, is_date_firm=True, later_days=later)
    return choice._replace(stack=stack, reasons=reasons, warnings=warnings)


def _undated(choice: Choice, asked: Stack) -> list[str]:
    """Return the packages whose versions follow from the framework's, whatever their own dates."""
    stack = choice.stack
    # The wheels for an old CUDA were published after the frameworks that load them.
    added = stack._replace(requirements=sorted({*stack.requirements} - {*asked.requirements}))
    # A file on PyTorch's own index need not have a date.
    is_elsewhere = "torch" in choice.versions and (stack.torch_backend or stack.has_own_indexes)
    return [*added.nvidia_packages, *(_TIED_TO_PYTORCH if is_elsewhere else ())]


def _first_wheels(minor: int) -> str:
    days = table("dates")["python"]
    return str(days.get(str(minor)) or (days["6"] if minor < 6 else date.today().isoformat()))
