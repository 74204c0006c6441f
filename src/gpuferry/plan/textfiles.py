"""Reading the files that users write, however their editor or shell saved them."""

import codecs
import sys
from pathlib import Path
from typing import Any

from gpuferry.core.system.errors import UsageError


def read_text(path: Path) -> str:
    """The text with no byte-order mark, and every line ending in a newline alone."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {shown(path)}: {error.strerror}") from None
    return decode(content).replace("\r\n", "\n").replace("\r", "\n")


def decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if 0 in content[:2]:
        return content.decode("utf-16-le" if content[0] else "utf-16-be", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        table: dict[str, Any] = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{shown(path)}: invalid TOML{' in its block' * (path.suffix == '.py')}: {error}"
        ) from None
    return table


def where(path: Path, needle: str) -> str:
    """`FILE, line N` for the first line that has `needle`, for parsers that do not count lines."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if needle in line and (path.suffix == ".py" or not line.lstrip().startswith("#")):
            return f"{shown(path)}, line {number}"
    return shown(path)


def shown(path: Path) -> str:
    """A path as the user would type it."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
