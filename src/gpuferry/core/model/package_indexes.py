"""Orders the package indexes of a requirements file, and picks uv's index strategy.

pip takes the highest version on any index, so whoever publishes a private package's name on PyPI
gets their code run. Ferry asks private indexes first, and keeps a name to the first that has it.
The vendors' indexes, which are PyTorch's and NVIDIA's, take no stranger's packages. They do hold
old copies of common ones, which must not hide newer ones. So beside one of those, a name comes
from the first index that has a version which fits.
"""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

_MAIN, _EXTRA = "--index-url", "--extra-index-url"
_OWNER = re.compile(r"\w+://(?:[\w.-]+\.)?(\w+)\.(?:org|com)(?:/|$)")
_PYTORCHS_LAYOUT = re.compile(r"/(whl|pytorch-wheels)/(nightly/|test/)?(cu\d+|cpu)/?$")

# The kinds of index, in the order in which they are asked.
_PRIVATE, _VENDORS, _MIRROR_OR_PRIVATE, _PYPI = range(4)


class Index(NamedTuple):
    address: str
    is_main: bool = False

    @property
    def has_login(self) -> bool:
        return "@" in self.address or "${" in self.address

    @property
    def is_pypi(self) -> bool:
        return self.kind == _PYPI and "://test." not in self.address

    @property
    def kind(self) -> int:
        owner = match[1] if (match := _OWNER.match(self.address)) else None
        if owner in ("pytorch", "nvidia") or _PYTORCHS_LAYOUT.search(self.address):
            return _VENDORS
        if owner in ("pypi", "python"):
            return _PYPI
        return _MIRROR_OR_PRIVATE if self.is_main else _PRIVATE


class Indexes:
    """The indexes that the option lines of a requirements file name."""

    def __init__(self, options: Sequence[str]) -> None:
        def named(option: str) -> list[str]:
            return [line.partition(" ")[2] for line in options if line.startswith(option)]

        self._extras = [Index(address) for address in named(_EXTRA)]
        self._main = [Index(address, is_main=True) for address in named(_MAIN)[-1:]]
        self._all = sorted([*self._extras, *self._main], key=lambda index: index.kind)
        # Vendors go first: for `==2.0`, uv would take an earlier index's `2.0`, not `2.0+cu118`.
        if not self.guards_names:
            self._all.sort(key=lambda index: index.kind != _VENDORS)
        self._other_options = [line for line in options if not line.startswith((_MAIN, _EXTRA))]

    @property
    def has_login(self) -> bool:
        return any(index.has_login for index in self._all)

    @property
    def guards_names(self) -> bool:
        """Whether a name could come from two indexes that are not the vendors'."""
        implied = 0 if self._main else 1  # the host's usual index
        return implied + sum(index.kind != _VENDORS for index in self._all) > 1

    @property
    def strategy(self) -> str | None:
        """The value for uv's `--index-strategy`, or None where there is only one index."""
        if not self.guards_names:
            return "unsafe-best-match" if self._extras else None
        has_old_copies = any(index.kind == _VENDORS for index in self._all)
        return "unsafe-first-match" if has_old_copies else "first-index"

    @property
    def bucket_addresses(self) -> list[str]:
        """The addresses at which a 403 means a missing name, as it does in a storage bucket."""
        if self.strategy != "first-index":  # the other strategies skip an index on any error
            return []
        return [i.address for i in self._all if i.kind == _PRIVATE and not i.has_login]

    @property
    def last(self) -> Index | None:
        """The index that replaces the host's usual index, if the file has an `--index-url`."""
        asked = [index for index in self._all if index.address not in self.bucket_addresses]
        return asked[-1] if self._main and asked else None

    def as_lines(self) -> list[str]:
        """Return the option lines in uv's order, which is to ask the main index last."""
        addresses = [
            index.address for index in self._all if index.address not in self.bucket_addresses
        ]
        last = [f"{_MAIN} {addresses.pop()}"] if self.last else []
        return [*(f"{_EXTRA} {address}" for address in addresses), *last, *self._other_options]
