"""`Needs`: the Python and the packages that a project asks for, before any host is considered."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuferry.core.model.native import CondaPackages, Toolchain
from gpuferry.core.model.package_names import canonical
from gpuferry.core.model.plan import LocalPackage, Stack
from gpuferry.core.system.records import Json, from_json

HAS_VERSION = re.compile("[<>=@]")  # in a requirement


class Needs(NamedTuple):
    source: str = "none"
    python: str | None = None  # a version or a specifier
    requirements: Sequence[str] = ()
    constraints: Sequence[str] = ()
    index_options: Sequence[str] = ()
    local_packages: Sequence[LocalPackage] = ()
    warnings: Sequence[str] = ()
    keras_backend: str | None = None  # the backend that the project's code sets
    default_keras_backend: str | None = None  # the code's fallback if KERAS_BACKEND is unset
    uv_settings: Mapping[str, Any] = {}
    files_read: Sequence[str] = ()
    files_unread: Sequence[str] = ()  # other lists of requirements that the project has
    conda_packages: CondaPackages | None = None
    toolchain: Toolchain = Toolchain()
    activates: str | None = None  # as in `Stack`
    runners: Sequence[str] = ()  # the requirements that ferry adds to start the program
    tensorflow_1: str | None = None  # where the code uses what only TensorFlow 1 has

    @property
    def unread_warning(self) -> str:
        may_choose = any(name.endswith((".txt", ".yml", ".yaml")) for name in self.files_unread)
        way = "; --requirements FILE chooses another" if may_choose else ""
        return f"the packages come from {self.source}, not from {', '.join(self.files_unread)}{way}"

    def local_path_of(self, name: str) -> str | None:
        wanted = canonical(name.strip())
        by_name = {canonical(p.name or ""): p for p in self.local_packages}
        return by_name[wanted].path if wanted and wanted in by_name else None

    def is_local(self, requirement: str) -> bool:
        return requirement.startswith(".") or bool(
            self.local_path_of(requirement.partition("[")[0])
        )

    @classmethod
    def from_json(cls, record: Json) -> "Needs":
        stack = Stack.from_json(record)  # `Stack` has these fields under the same names
        return from_json(cls, record)._replace(
            local_packages=stack.local_packages,
            conda_packages=stack.conda_packages,
            toolchain=stack.toolchain,
        )
