"""Reads from an ELF file the libraries that it needs, and its own soname."""

from __future__ import annotations

import mmap
import os
import struct
from contextlib import suppress
from pathlib import Path

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_PT_LOAD, _PT_DYNAMIC, _DT_NEEDED, _DT_STRTAB, _DT_SONAME = 1, 2, 1, 5, 14


def needed(binary: Path) -> list[str]:
    return _names(binary, _DT_NEEDED)


def sonames(binary: Path) -> list[str]:
    return _names(binary, _DT_SONAME)


def _names(binary: Path, wanted: int) -> list[str]:
    """Return the names with that tag in an ELF file, or none if the file is something else."""
    with suppress(OSError, ValueError, LookupError, struct.error), open(binary, "rb") as file:
        if file.read(len(_ELF_64_LITTLE_ENDIAN)) == _ELF_64_LITTLE_ENDIAN:
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
                return _dynamic_names(image, wanted)
    return []


def _dynamic_names(image: mmap.mmap, wanted: int) -> list[str]:
    table, entry_size, entries = struct.unpack_from("<32xQ14xHH", image)
    segments = [  # kind, offset in the file, address in memory, size in the file
        struct.unpack_from("<I4xQQ8xQ", image, table + number * entry_size)
        for number in range(entries)
    ]
    [dynamic] = [image[at : at + size] for kind, at, _, size in segments if kind == _PT_DYNAMIC]
    tags = list(struct.iter_unpack("<qQ", dynamic))
    strings_address = dict(tags)[_DT_STRTAB]
    [strings] = [
        at + strings_address - address
        for kind, at, address, size in segments
        if kind == _PT_LOAD and address <= strings_address < address + size
    ]
    starts = [strings + value for tag, value in tags if tag == wanted]
    return [os.fsdecode(image[start : image.find(b"\0", start)]) for start in starts]
