"""Run a training script on a remote GPU host with one command.

The public surface is the `ferry` command, and what `__all__` names. Every other module is private.
"""

import sys

TYPE_CHECKING = False  # everything is imported late, since `ferry` itself starts here
if TYPE_CHECKING:
    from gpuferry import ignite, spark
    from gpuferry.api.borrowed import Loan, borrow
    from gpuferry.api.functions import Executor, RemoteFunction, remote
    from gpuferry.api.job import Job, run
    from gpuferry.core.system.errors import FerryError
    from gpuferry.runtime.library.gpuferry import shards
    from gpuferry.version import __version__ as __version__

__all__ = [
    "Executor",
    "FerryError",
    "Job",
    "Loan",
    "RemoteFunction",
    "borrow",
    "ignite",
    "remote",
    "run",
    "shards",
    "spark",
]

_HOMES = {
    "__version__": "version",
    "Executor": "api.functions",
    "FerryError": "core.system.errors",
    "Job": "api.job",
    "Loan": "api.borrowed",
    "RemoteFunction": "api.functions",
    "borrow": "api.borrowed",
    "remote": "api.functions",
    "run": "api.job",
    "shards": "runtime.library.gpuferry",
}

if not TYPE_CHECKING:  # or a type checker would take any misspelt name

    def __getattr__(name: str) -> object:
        if sys.platform == "win32" and name in __all__ and name != "shards":
            from gpuferry.core.system.errors import NOT_ON_WINDOWS

            raise ImportError(NOT_ON_WINDOWS)
        if name in ("ignite", "spark"):
            return __import__(f"gpuferry.{name}", fromlist=["__all__"])
        if name not in _HOMES:
            raise AttributeError(f"module 'gpuferry' has no attribute {name!r}")
        return getattr(__import__(f"gpuferry.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
