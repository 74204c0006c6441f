"""Passes a site's package mirror and proxy on to uv, from pip's settings and the login shell."""

from __future__ import annotations

import configparser
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Mapping

from gpuferry.agent.env import profiles

_FOR_DOWNLOADS = re.compile(r"(PIP|UV|SSL_CERT)_\w+|(?i:(https?|all|no)_proxy)")
_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")
_UV_FILES = ("/etc/uv/uv.toml", "~/.config/uv/uv.toml")
_UV_SOURCE = re.compile(r"(?m)^[^#\n]*\b(index(-url)?|find-links) *[=\]]")
_TRUE = ("1", "true", "yes", "on")


def login_variables() -> dict[str, str]:
    """Return the variables about downloads that a login shell has."""
    return {
        k: v
        for k, v in profiles.with_login_variables(os.environ).items()
        if _FOR_DOWNLOADS.fullmatch(k)
    }


def from_pip(variables: Mapping[str, str]) -> dict[str, str]:
    """Return uv's variables for pip's mirror and wheelhouse, unless uv's files name a source."""
    if "UV_INDEX_URL" in variables or any(map(_names_a_source, _UV_FILES)):
        return {}
    pip = _pip_settings(variables)
    links = [os.path.expanduser(link) for link in pip.get("find-links", "").split()]
    links = [link for link in links if "://" in link or os.path.isdir(link)]  # pip skips the rest
    found = {
        "UV_DEFAULT_INDEX": pip.get("index-url", ""),
        "UV_FIND_LINKS": ",".join(links),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
        "SSL_CERT_FILE": pip.get("cert", ""),
    }
    if links and pip.get("no-index", "").lower() in _TRUE:
        # The wheelhouse stands in as an empty index, since `--no-index` would also shut out the
        # job's own indexes.
        found["UV_DEFAULT_INDEX"] = links[0]
    if "https_proxy" not in variables:
        found["HTTPS_PROXY"] = pip.get("proxy", "")
    return {name: value for name, value in found.items() if value}


def _names_a_source(uv_file: str) -> bool:
    with suppress(OSError):
        return bool(_UV_SOURCE.search(Path(uv_file).expanduser().read_text(errors="replace")))
    return False


def _pip_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the settings of `pip install`. As for pip, a later source overrides an earlier one."""
    named = variables.get("PIP_CONFIG_FILE", "")
    paths = () if named == os.devnull else (*_PIP_FILES, named)
    parser = configparser.RawConfigParser()
    for path in paths:
        with suppress(configparser.Error, UnicodeError):
            parser.read(os.path.expanduser(path))
    sections = filter(parser.has_section, ("global", "install"))
    pairs = [pair for section in sections for pair in parser.items(section)]
    pairs += [(name[4:], value) for name, value in variables.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs if value}
