"""Finds out whether a job compiles CUDA code, and which CUDA libraries its programs use."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from gpuferry.core.model.native import CUDA_LIBRARY, Toolchain
from gpuferry.plan import textfiles
from gpuferry.plan.program import BINARY, CUDA
from gpuferry.plan.spec import Spec

_SOURCES = (".cu", ".cuh", ".cpp", ".cc", ".c", ".h", ".hpp")
_LIBRARY_HEADER = (
    r"(?m)^\s*#\s*include\s*[<\"](cublasLt|cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|nvjpeg"
    r"|nvrtc|nvml|cuda(?=\.h))(?:_v2|Dn|Sp|Xt|_kernel)?\.h"
)
_OWN_HEADER = r'(?m)^\s*#\s*include\s*"([^"]+)"'
_BUILD_COMMAND = r"(?m)^[^#\n]*?(\b(nvcc|make|cmake|ninja|gcc|build_ext)\b|\bg\+\+)"


def toolchain_for(spec: Spec, sent: Collection[str]) -> Toolchain:
    project, program = spec.project, spec.program
    if program.kind == CUDA:
        sources = _with_own_headers(project / str(program.path))
        return Toolchain(uses_nvcc=True, is_essential=True, includes=_libraries_of(sources))
    has_kernels = any(path.endswith(".cu") for path in sent)
    if program.in_python:  # a Python job gets CUDA's libraries from its framework
        return Toolchain(uses_nvcc=has_kernels and not spec.options.has_own_interpreter)
    text = program.text(project)
    toolchain = Toolchain(uses_nvcc=has_kernels and program.kind != BINARY)
    sources = [project / path for path in sent if path.endswith(_SOURCES)]
    if sources and re.search(_BUILD_COMMAND, text):
        includes = _libraries_of(sources) if has_kernels else ()
        toolchain = toolchain._replace(runs_build=True, includes=includes)
    return toolchain._replace(links=sorted(set(_linked(project / spec.folder, text))))


def _with_own_headers(source: Path) -> list[Path]:
    found = [source]
    for path in found:
        named = re.findall(_OWN_HEADER, textfiles.read_text(path))
        headers = {(path.parent / name).resolve() for name in named}
        found += [header for header in headers if header.is_file() and header not in found]
    return found


def _libraries_of(sources: Collection[Path]) -> list[str]:
    texts = map(textfiles.read_text, sources)
    return sorted({name for text in texts for name in re.findall(_LIBRARY_HEADER, text)})


def _linked(folder: Path, command: str) -> Iterator[str]:
    """Yield the CUDA libraries of the executables that the command names by a relative path."""
    for word in set(re.findall(r"(?<![\w./$}-])[\w.-]+/[\w./-]+", command)):
        if os.path.isfile(folder / word) and os.access(folder / word, os.X_OK):
            from gpuferry.core.system import elf

            yield from filter(CUDA_LIBRARY.fullmatch, elf.needed(folder / word))
