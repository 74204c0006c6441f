"""Imports a framework ahead of its jobs, and reports what the import read and left behind."""

import os
import shutil
import signal
import sys
import tempfile
from typing import Any, Dict, List, Optional, Sequence, Set

_LONGEST_IMPORT_S = 900
# Each job has its own values, so an import must not change them.
_SEARCH_PATHS = ("PATH", "PYTHONPATH")
_SETTINGS = (
    ("keras", "KERAS_HOME", "~/.keras", "keras.json"),
    ("tensorflow", "KERAS_HOME", "~/.keras", "keras.json"),
    ("matplotlib", "MPLCONFIGDIR", "~/.config/matplotlib", "matplotlibrc"),
)


class _ImportWatcher:
    """Notes the modules that are looked for and the temporary folders that are made."""

    def __init__(self) -> None:
        self.modules: Set[str] = set()
        self.folders: List[str] = []
        self._make_folder = tempfile.mkdtemp

    def __enter__(self) -> "_ImportWatcher":
        sys.meta_path.insert(0, self)
        vars(tempfile)["mkdtemp"] = self._mkdtemp
        return self

    def __exit__(self, *_: Any) -> None:
        sys.meta_path.remove(self)
        vars(tempfile)["mkdtemp"] = self._make_folder

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        self.modules.add(name)

    def _mkdtemp(self, *arguments: Any, **keywords: Any) -> str:
        self.folders.append(self._make_folder(*arguments, **keywords))
        return self.folders[-1]


def import_ahead(modules: Sequence[str]) -> Dict[str, Any]:
    """Import the modules.

    The report has an `objection` if a fork would differ from a cold start.
    """
    files, variables = _open_files(), dict(os.environ)
    with _ImportWatcher() as watcher:
        objection = _import(modules) or _residue(files, variables, watcher.folders)
    for folder in watcher.folders:
        shutil.rmtree(folder, ignore_errors=True)
    return {
        "objection": objection,
        "looked_up": sorted({name.partition(".")[0] for name in (*watcher.modules, *sys.modules)}),
        "stamps": {path: _stamp(path) for path in _files_read()},
    }


def _import(modules: Sequence[str]) -> Optional[str]:
    signal.alarm(_LONGEST_IMPORT_S)
    try:
        for module in modules:
            __import__(module)
    except BaseException as error:
        return f"importing {module} failed with {type(error).__name__}"
    finally:
        signal.alarm(0)
    return None


def _residue(files: Set[str], variables: Dict[str, str], folders: List[str]) -> Optional[str]:
    # Fork once, because a fork-aware thread pool, such as OpenBLAS's, then ends its threads.
    os.waitpid(os.fork() or os._exit(0), 0)
    opened = sorted(_open_files() - files)
    if opened:  # this also catches an import that has opened a GPU
        return f"the import leaves {opened[0]} open, which jobs would share"
    if len(os.listdir("/proc/self/task")) > 1:
        return "the import starts threads, which a fork would lack"
    if any(map(os.path.exists, folders)):
        return "the import makes a temporary folder, which jobs would share"
    changed = [name for name in _SEARCH_PATHS if os.environ.get(name) != variables.get(name)]
    return f"the import changes {changed[0]}" if changed else None


def _open_files() -> Set[str]:
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    return {os.readlink(link) for link in links if os.path.lexists(link)}


def _files_read() -> Set[str]:
    # Bypass `getattr`, which would make a lazy module load.
    spaces = (
        object.__getattribute__(module, "__dict__")
        for module in list(sys.modules.values())
        if issubclass(type(module), type(sys))
    )
    settings = [
        os.path.join(os.environ.get(variable, usual), name)
        for package, variable, usual, name in _SETTINGS
        if package in sys.modules
    ]
    paths = [*(space.get("__file__") for space in spaces), *sys.path, *settings]
    return {os.path.expanduser(path) for path in paths if isinstance(path, str) and path}


def _stamp(path: str) -> Optional[str]:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return f"{info.st_ino} {info.st_size} {info.st_mtime_ns}"
