"""Identifies what a job runs: a script, a notebook, a module or a command."""

import json
import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.system.errors import UsageError
from gpuferry.plan import spelling, textfiles

SCRIPT, MODULE, SHELL, COMMAND = "script", "module", "shell", "command"
NOTEBOOK, SERVICE = "notebook", "service"  # the latter: a module of `runtime.services`
CUDA, BINARY = "cuda", "binary"  # a .cu file, and an executable that was compiled for Linux

_SHELL_SUFFIXES = (".sh", ".sbatch", ".slurm")
_CD = re.compile(r"""(?m)^(?:[^#\n]*[;&])?[ \t]*(?:cd|pushd) +["']?([^\s"';&]+).*""")
_STAYS_WITH_THE_JOB = r"(SLURM_SUBMIT_DIR|PBS_O_WORKDIR|(OLD)?PWD|\w*TMP\w*|FERRY_\w+|BASH_SOURCE)$"
_ACTIVATION = re.compile(
    r"""(?m)^[^#\n]*?(?:\b(?:(?:conda|mamba|micromamba|source) +activate\b"""
    r"""|conda +run .*?(?:-n|--name)\b) *["']?([^\s"';&|]*)"""
    r"""|(?:\bsource|(?<!\S)\.) +["']?([^\s"']+?)["']?/bin/activate\b["']? *([\w./-]*))"""
)
_MAKES_ENVIRONMENT = re.compile(r"(conda|mamba) +(env +)?create")
_FOREIGN_EXECUTABLES = {
    b"\xcf\xfa\xed\xfe": "macOS",
    b"\xca\xfe\xba\xbe": "macOS",
    b"MZ\x90\0": "Windows",
}
# CUDAARCHS is CMake's list of GPUs, such as `75;80`. The executable stays out of the outputs.
_COMPILE_AND_RUN = """\
for gpu in $(echo "$CUDAARCHS" | tr ';' ' '); do
    code="$code --generate-code=arch=compute_$gpu,code=sm_$gpu"
done
program="$FERRY_ATTEMPT_FOLDER/$(basename "$0" .cu)"
nvcc -O3 -std=c++17 $code "$0" $FERRY_LINK_FLAGS -o "$program" && exec "$program" "$@"
"""


class Program(NamedTuple):
    """What a job runs, and how to start it."""

    kind: str
    words: Sequence[str]  # the file, module or command, and then its arguments
    path: str | None = None  # the file's path from the top of the project
    interpreter: Sequence[str] = ()  # the command that runs a shell script
    directives: Sequence[str] = ()  # the script's #SBATCH lines, without that prefix
    has_late_directives: bool = False  # #SBATCH lines follow a command, so sbatch ignores them

    @property
    def in_python(self) -> bool:
        return self.kind in (SCRIPT, MODULE, NOTEBOOK, SERVICE)

    @property
    def as_typed(self) -> list[str]:
        if self.kind == SERVICE:
            return ["ferry", self.words[0]]
        return ["-m", *self.words] if self.kind == MODULE else list(self.words)

    @property
    def command(self) -> list[str]:
        if self.kind in (NOTEBOOK, SERVICE):
            service, *arguments = ["cells", *self.words] if self.kind == NOTEBOOK else self.words
            return ["-m", f"_ferry_services.{service}", *arguments]
        if self.kind == CUDA:
            return ["sh", "-c", _COMPILE_AND_RUN, *self.words]
        return [*self.interpreter, *self.as_typed]

    @property
    def runners(self) -> list[str]:
        """Return the packages without which the program cannot start."""
        if self.kind == NOTEBOOK:
            return ["nbclient", "ipykernel"]
        return ["jupyterlab"] if self.kind == SERVICE and self.words[0] == "notebook" else []

    def text(self, project: Path) -> str:
        """Return the program's words and the text of its file, to be searched."""
        is_text = self.path and self.kind != BINARY
        script = textfiles.read_text(project / str(self.path)) if is_text else ""
        return " ".join([*self.words, script])

    def activates(self, project: Path, folder: str) -> str | None:
        """Return the name or folder of the environment that a shell script activates, if any."""
        text = "" if self.in_python else self.text(project).replace("#!", "\n#!", 1)
        for word in re.findall(r"(?<!\S)[\w.-][\w./-]*\.sh\b", text):
            if (project / folder / word).is_file():
                text += "\n" + textfiles.read_text(project / folder / word)
        if not re.search("activate|conda +run", text) or _MAKES_ENVIRONMENT.search(text):
            return None
        found = [
            name or named or (path and f"{path}/") or "base"
            for name, path, named in _ACTIVATION.findall(text)
        ]
        return found[-1] if found else None

    def warning_of_cd(self, project: Path) -> str | None:
        """Return a warning if a shell script changes to a fixed folder of the host."""
        if self.kind != SHELL or not self.path:
            return None
        text = textfiles.read_text(project / self.path)
        leaving = (found[0] for found in _CD.finditer(text) if _is_fixed_folder(found[1], text))
        if not (line := next(leaving, "").strip()):
            return None
        return (
            f"{textfiles.where(project / self.path, line)}: `{line}` leaves the job's copy of the "
            "project, so the code that is there runs, and what it writes is not fetched; "
            "remove that line, since the job starts in the copy of this folder"
        )

    def python_scripts(self, project: Path, folder: Path) -> list[Path]:
        """Return the Python files that the program runs, as far as its text shows."""
        if self.kind == SERVICE and self.words[0] in ("notebook", "shell"):
            return sorted([*folder.glob("*.py"), *folder.glob("*.ipynb")])
        if self.in_python:
            return [folder / self.words[0]] if self.kind in (SCRIPT, NOTEBOOK) else []
        named = (folder / name for name in re.findall(r"[\w./-]+\.py\b", self.text(project)))
        return [path for path in named if path.is_file() and path.resolve().is_relative_to(project)]


def identify(words: Sequence[str], kind: str | None, project: Path, here: Path) -> Program:
    """Make a program of the words. `kind` is MODULE after `-m`, COMMAND after `--`, else None."""
    if not words:
        raise UsageError("there is nothing to run", "ferry run train.py")
    words = [spelling.argument_as_stored(word, here) for word in words]
    if kind is None:  # the first word is a file, even if it does not look like a path
        words = [spelling.as_stored(words[0], here), *words[1:]]
    first, path = words[0], Path(os.path.abspath(here / words[0]))
    is_script = path.suffix in (".py", ".ipynb", ".cu", *_SHELL_SUFFIXES) or _is_batch_script(path)
    if kind is None and not is_script and path.is_file() and os.access(path, os.X_OK):
        return _executable(words, path, project, here)
    if kind == MODULE or (kind == COMMAND and not (is_script and path.is_file())):
        return Program(kind, list(words))
    if not is_script:
        if (here / f"{first}.py").is_file():
            raise UsageError(f"there is no file {first}", f"{first}.py")
        if re.match(r"[A-Za-z_]\w*=", first):
            raise UsageError(f"{first} is a variable, and no shell reads it", f"--env {first}")
        raise UsageError(
            f"{first} is not a .py, .sh, .ipynb or .cu file, or an executable",
            "-- and the command that builds or runs it, as in -- make run"
            if path.is_file()
            else f"-- before {first}, if it is a command",
        )
    if not path.is_file():
        raise UsageError(f"there is no file {first}", _similar_file(path))
    path = _inside(project, path, first)
    words = [os.path.relpath(path, here), *words[1:]]
    relative = path.relative_to(project).as_posix()
    text = textfiles.read_text(path)
    if path.suffix == ".ipynb":
        notebook_code(path)  # raises if the notebook is broken
        return Program(NOTEBOOK, words, relative)
    if path.suffix == ".cu":
        return Program(CUDA, words, relative)
    if path.suffix == ".py":
        return Program(SCRIPT, words, relative, directives=_directives(text))
    first_line = text.partition("\n")[0]
    named = first_line[2:].split(maxsplit=1) if first_line.startswith("#!") else []
    interpreter = [word.strip() for word in named] or ["bash"]
    if interpreter[-1].rpartition("/")[2] == "sh" and _ACTIVATION.search(text):
        interpreter = ["bash"]  # the only shell in which ferry can intercept the activation
    directives = _directives(text)
    is_late = not directives and bool(re.search("^#SBATCH ", text, re.MULTILINE))
    return Program(SHELL, words, relative, interpreter, directives, is_late)


def _is_fixed_folder(word: str, script: str) -> bool:
    """Say whether a script's word is an absolute path, or a variable that it does not compute."""
    if not (variable := re.match(r"\$\{?([A-Za-z_]\w*)", word)):
        return bool(re.match(r"/(?!tmp\b)|~", word))
    name = variable[1]
    if assigned := re.search(rf"""\b{name}=["']?([^\s"']*).*""", script):
        return _is_fixed_folder(assigned[1], script.replace(assigned[0], ""))
    return not (re.match(_STAYS_WITH_THE_JOB, name) or re.search(rf"(for|read) .*{name}", script))


def _inside(project: Path, path: Path, typed: str) -> Path:
    path = path.parent.resolve() / path.name
    if not path.is_relative_to(project):
        raise UsageError(f"{typed} is outside the project {project}", f"run ferry in {path.parent}")
    return path


def _executable(words: Sequence[str], path: Path, project: Path, here: Path) -> Program:
    path = _inside(project, path, words[0])
    with open(path, "rb") as file:
        magic = file.read(4)
    if system := _FOREIGN_EXECUTABLES.get(magic):
        raise UsageError(
            f"{words[0]} was built for {system}, and hosts run Linux",
            "have the job build it: ferry run kernel.cu, or ferry run -- make run",
        )
    words = [os.path.join(".", os.path.relpath(path, here)), *words[1:]]
    kind = BINARY if magic == b"\x7fELF" else COMMAND
    return Program(kind, words, path.relative_to(project).as_posix())


def _is_batch_script(path: Path) -> bool:
    """Say whether the file has #SBATCH lines, since batch scripts can have any name."""
    try:
        with open(path, "rb") as file:
            return bool(_directives(file.read(64 * 1024).decode(errors="ignore").replace("\0", "")))
    except OSError:
        return False


def _directives(text: str) -> list[str]:
    """Return the #SBATCH lines before the first command, which are those that sbatch reads."""
    head = takewhile(lambda line: line.strip()[:1] in ("", "#"), text.lstrip("\ufeff").splitlines())
    return [line.removeprefix("#SBATCH") for line in head if line.startswith("#SBATCH")]


def _similar_file(path: Path) -> str | None:
    import difflib

    names = [other.name for other in path.parent.glob(f"*{path.suffix}")]
    return next(iter(difflib.get_close_matches(path.name, names, 1)), None)


def notebook_code(path: Path) -> str:
    """Return a notebook's code cells, without IPython's own lines."""
    return re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", notebook_cells(path))


def notebook_cells(path: Path) -> str:
    name = textfiles.shown(path)
    try:
        notebook = json.loads(textfiles.read_text(path))
        cells = ["".join(c["source"]) for c in notebook["cells"] if c["cell_type"] == "code"]
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{name}, line {error.lineno}: this is not a notebook ({error.msg})",
            "look there for the marks of a merge conflict",
        ) from None
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{name} is not a notebook of format 4", "save it from Jupyter") from None
    if not str(language).lower().startswith("python"):
        raise UsageError(f"{name} is in {language}, and ferry runs only Python notebooks")
    return "\n".join(cells)
