"""Splits a requirements file into lines, and a line into its parts, by the rules that pip has."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from gpuferry.core.system.errors import UsageError

_FLAGS = ("--no-index", "--pre", "--prefer-binary", "--require-hashes", "--no-require-hashes")
PER_REQUIREMENT = ("--hash", "--config-settings", "--global-option")
_WITH_VALUES = (
    *("--requirement", "--constraint", "--index-url", "--pypi-url", "--extra-index-url"),
    *("--find-links", "--trusted-host", "--no-binary", "--only-binary", "--all-releases"),
    *("--only-final", "--use-feature", *PER_REQUIREMENT),
)
_ALIASES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-f": "--find-links",
    "-i": "--index-url",
    "--pypi-url": "--index-url",
    "-C": "--config-settings",
}
# getopt's spelling: a colon or an equals sign marks an option that takes a value.
_SHORT = "r:c:f:i:C:"
_LONG = [*(flag[2:] for flag in _FLAGS), *(f"{option[2:]}=" for option in _WITH_VALUES)]

ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_ADDRESS = re.compile(r"(?i)(?!file:)[a-z][a-z+]+://|(git|hg|svn|bzr)\+\S+:|git@")
_OTHER_VCS = {"hg": "Mercurial", "svn": "Subversion", "bzr": "Bazaar"}


class Line(NamedTuple):
    requirement: str  # a name with its versions, an address or a path; "" if it has only options
    options: list[tuple[str, str]]  # pairs of an option's full name and its value
    is_editable: bool = False


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line and its number, joined to its continuations and without its comment."""
    start, pending = 0, ""
    for number, physical in enumerate([*text.split("\n"), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", physical.replace("\ufeff", "")).rstrip()
        start = start if pending else number
        pending += line.removesuffix("\\")
        if not line.endswith("\\"):
            if pending.strip():
                yield start, " ".join(pending.split())
            pending = ""


def parse(line: str, where: str) -> Line:
    editable = re.match(r"(-e|--ed[a-z]*)[\s=]*", line)
    requirement, *options = re.split(
        r"(?:^|\s)(?=-)", line[editable.end() if editable else 0 :], maxsplit=1
    )
    if editable and not requirement:
        raise UsageError(f"{where}: {editable[1]} needs a folder or an address", "-e .")
    requirement = requirement.strip()
    if editable and requirement[0] in "'\"":
        requirement = requirement.replace(requirement[0], "", 2)
    return Line(requirement, _options(options[0], where) if options else [], bool(editable))


def _options(text: str, where: str) -> list[tuple[str, str]]:
    import getopt  # like pip, getopt accepts any unambiguous abbreviation

    words = shlex.shlex(text, posix=True)
    # No escape character, so that the backslashes in Windows paths survive.
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        found, others = getopt.gnu_getopt(list(words), _SHORT, _LONG)
    except getopt.GetoptError as error:
        is_removed = error.opt == "install-option"
        raise UsageError(
            f"{where}: {error.msg}",
            "--config-settings=--build-option=VALUE, which has replaced it in pip"
            if is_removed
            else "only the options that pip takes in a requirements file",
        ) from None
    except ValueError:
        raise UsageError(f"{where}: a quotation mark is not closed") from None
    if others:
        raise UsageError(
            f"{where}: a word follows the options, where pip ignores it",
            "a line of its own for each requirement, and quotes around a path with spaces",
        )
    # getopt leaves the `=` of `-r=FILE` in the value.
    return [(_ALIASES.get(option, option), value.removeprefix("=")) for option, value in found]


def is_address(text: str) -> bool:
    return bool(_ADDRESS.match(text))


def as_path(place: str) -> str:
    return unquote(re.sub(r"^file:(//)?|#.*", "", place)).replace("\\", "/")


def split_marker(text: str) -> tuple[str, str]:
    """Separate an address or a path from its marker. An address may itself have a semicolon."""
    location, *marker = re.split(r"\s;|;\s" if is_address(text) else ";", text, maxsplit=1)
    return location.strip(), "".join(marker).strip()


def with_name_first(text: str, where: str) -> str:
    """Turn `ADDRESS#egg=NAME` into `NAME @ ADDRESS`, with an address that uv can fetch."""
    address, marker = split_marker(text)
    egg = re.search(r"[#&]egg=([A-Za-z0-9][\w.-]*?)(?:-[0-9][\w.]*)?(\[.*?\])?(?![\w.-])", address)
    name = f"{egg[1]}{egg[2] or ''} @ " if egg else ""
    return name + for_uv(address, where) + (f" ; {marker}" if marker else "")


def for_uv(address: str, where: str) -> str:
    """Return the address with a scheme that uv knows."""
    if system := _OTHER_VCS.get(re.split("[+:]", address)[0]):
        raise UsageError(
            f"{where}: uv, which builds the environment, cannot fetch from {system}",
            "check the package out inside the project, and require it as -e ./FOLDER",
        )
    address = re.sub(r"^(?:git\+)?(\w+@[\w.-]+):/?", r"git+ssh://\1/", address)
    # Git's own protocol proves nothing about the server, and the large hosts have turned it off.
    return re.sub(r"^(git\+)?git://", "git+https://", address)


def download(address: str, where: str) -> str:
    """Return the text of a requirements file that another includes by its address."""
    from http.client import HTTPException

    from gpuferry.plan import downloads, textfiles

    way_out = "save that file in the project, and name it by its path"
    if re.search(r"\$\{|://[^/]*@", address):
        raise UsageError(f"{where}: ferry sends no login or variable to fetch a file", way_out)
    try:
        with downloads.open_url(address, 30) as reply:
            return "\n".join(textfiles.decode(reply.read()).splitlines())
    except (OSError, ValueError, HTTPException) as error:
        raise UsageError(f"{where}: cannot fetch {address}: {error}", way_out) from None
