"""Reads the text files that users write, and names places in them for error messages."""

import json
import re
from pathlib import Path
from typing import Any

from gpuferry.core.system.errors import UsageError


def read_text(path: Path) -> str:
    """Return a file's text without a byte-order mark, and with Unix line ends."""
    return decode(read_bytes(path)).replace("\r\n", "\n").replace("\r", "\n")


def read_pasted(path: Path) -> str:
    """Return the text of a list of packages, without what pasting it from a web page adds."""
    return re.sub(r"(?m)^```\w*$", "", read_text(path)).replace("\xa0", " ")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {shown(path)}: {error.strerror}") from None


def decode(content: bytes) -> str:
    """Decode UTF-8 or UTF-16. Other bytes become U+FFFD, which does no harm in a comment."""
    return content.decode(json.detect_encoding(content), errors="replace")


def require_decoded(text: str, what: str) -> None:
    """Refuse a value that `decode` could not read, rather than pass on a damaged one."""
    if "\ufffd" in text:
        raise UsageError(f"{what} has a character that is not UTF-8", "save the file as UTF-8")


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    import tomli  # tomli reads TOML 1.1, as uv and pixi do

    try:
        table: dict[str, Any] = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        part = " in its block" if path.suffix == ".py" else ""
        # Text pasted from a web page often has these, and a no-break space is invisible.
        pasted = {"\xa0": "a plain space for each no-break space", "```": "without the ``` lines"}
        hint = next((hint for mark, hint in pasted.items() if mark in text), None)
        raise UsageError(f"{shown(path)}: invalid TOML{part}: {error}", hint) from None
    return table


def where(path: Path, needle: str) -> str:
    """Return `FILE, line N` for the first line with `needle`, for parsers that count no lines."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if needle in line and (path.suffix == ".py" or not line.lstrip().startswith("#")):
            return f"{shown(path)}, line {number}"
    return shown(path)


def shown(path: Path) -> str:
    """Return a path as the user would type it."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
