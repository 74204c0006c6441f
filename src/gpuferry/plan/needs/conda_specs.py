"""Divides conda's packages into those that come from PyPI and those that conda has to install."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpuferry.core.model.native import CONDA_FORGE, CondaPackages
from gpuferry.core.model.package_names import name_of
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.records import Json
from gpuferry.plan import textfiles
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.needs.requirements import Collector

_LIMIT = r"[<>=!~]*[0-9*][\w.*+!]*"
_MATCH_SPEC = re.compile(
    r"(?:(?P<channel>\S+)::)?(?P<name>\w[\w.+-]*) ?"
    rf"(?P<version>{_LIMIT}(?:[,|]{_LIMIT})*)?"
    r"(?:[= ](?P<build>[\w.*+]+))? ?(?:\[(?P<fields>.*)\])?"
)
_FRAMEWORK = re.compile(r"torch(vision|audio)?|tensorflow(-[cg]pu)?|jax(lib)?")
# Anaconda's channels, which need a licence at many sites, and whose packages conda-forge also has.
_ANACONDAS = re.compile(r"(no)?defaults|anaconda|(.*pkgs/)?(main|free|r)")
_OF_FRAMEWORKS = re.compile(r"pytorch(-nightly|-lts)?|nvidia(/label/.*)?")


class MatchSpec(NamedTuple):
    """One package as conda names it, and the file and line that name it."""

    name: str
    version: str  # as conda writes it after the name, such as `=1.2` or `>=1,<2`
    where: str
    build: str = ""
    channel: str = ""

    @classmethod
    def parse(cls, text: str, where: str) -> "MatchSpec":
        compact = re.sub(r" ?([,|<>=!~]) ?", r"\1", " ".join(text.split()))
        if not (match := _MATCH_SPEC.fullmatch(compact)):
            raise UsageError(f"{where}: {text!r} is not a conda requirement", "NAME=VERSION")
        fields = dict(re.findall(r"(\w+)=['\"]?([^'\"]*)", match["fields"] or ""))
        version = fields.get("version") or match["version"] or ""
        version = "" if version.lstrip("=") == "*" else re.sub(r"^(?=\d)", "=", version)
        build, channel = fields.get("build") or match["build"], match["channel"]
        return cls(match["name"].lower(), version, where, build or "", channel or "")

    @property
    def specifier(self) -> str:
        """The version as pip writes it. To conda, `=1.2` means any 1.2.x."""
        version = self.version.rpartition("|")[2]  # pip has no "or"
        if not re.match(r"=?\d", version):
            return version
        number = version.lstrip("=")
        return f"=={number.rstrip('.*')}.*" if re.fullmatch(r"[0-9.*]+", number) else f"=={number}"

    def for_conda(self, *, with_build: bool) -> str:
        channel = f"{self.channel}::" if self.channel and _is_special(self.channel) else ""
        build = f"[build={self.build}]" if self.build and with_build else ""
        return f"{channel}{self.name}{self.version}{build}"


def needs_of(
    specs: Sequence[MatchSpec],
    channels: Sequence[str],
    variables: Mapping[str, str],
    for_pip: Collector,
    source: Path,
) -> Needs:
    """Combine a file's conda packages with what `for_pip` has collected from it."""
    python, by_pip = None, list(for_pip.requirements)
    for_pip.requirements.clear()
    overridden = {name_of(line) for line in by_pip if "==" in line}
    from_pypi, others = [], []
    for spec in specs:
        if spec.name == "python":
            minor = re.match(r"==([0-9]+(\.[0-9]+)?)", spec.specifier)
            python = minor[1] if minor else spec.specifier or None
        elif not (name := _name_on_pypi(spec)):
            others.append(spec)
        elif name_of(name) not in overridden:  # conda runs pip last, so pip's version wins
            for_pip.add_line(name + spec.specifier, spec.where, source.parent)
            from_pypi.append(spec)
    for_pip.requirements += by_pip
    is_export = any(spec.name == "ca-certificates" for spec in specs) and len(specs) > 10
    is_export = is_export or all(spec.build and "*" not in spec.build for spec in specs)
    dropped = [*_names()["needless"], *(_names()["beneath-python"] if is_export else ())]
    if any(_FRAMEWORK.fullmatch(name_of(line)) for line in for_pip.requirements):
        dropped += _names()["beside-a-framework"]
    kept = [spec for spec in others if not re.fullmatch("|".join(dropped), spec.name)]
    if any("nightly" in channel for channel in (*channels, *(s.channel for s in from_pypi))):
        for_pip.warnings.append(f"{textfiles.shown(source)}: ferry installs no nightly framework")
    needs = for_pip.needs(source, python)
    if not (kept or variables):
        return needs
    conda = CondaPackages(
        packages=[spec.for_conda(with_build=not is_export) for spec in kept],
        pins=[spec.for_conda(with_build=False) for spec in from_pypi],
        channels=_channels([*channels, *(spec.channel for spec in kept if spec.channel)]),
        is_export=is_export,
        variables=variables,
    )
    return needs._replace(conda_packages=conda)


def _name_on_pypi(spec: MatchSpec) -> str | None:
    """Return the package's name on PyPI, unless it is unknown or the file wants conda's build."""
    name = spec.name.replace("_", "-")
    known = _names()["renamed"].get(name) or (name if name in _names()["same"] else None)
    if spec.channel and _is_special(spec.channel):
        return None
    # A list of addresses names every package's channel. A framework's build only chooses a CUDA.
    is_particular = "*" in spec.build or (spec.channel and not spec.build)
    return None if is_particular and not _FRAMEWORK.fullmatch(known or "") else known


def _channels(listed: Sequence[str]) -> list[str]:
    """Return the channels to ask. PyTorch's and NVIDIA's are kept only beside an unusual one."""
    if not any(map(_is_special, listed)):
        return [CONDA_FORGE]
    return list(dict.fromkeys(c for c in (*listed, CONDA_FORGE) if not _ANACONDAS.fullmatch(c)))


def _is_special(channel: str) -> bool:
    is_common = _ANACONDAS.fullmatch(channel) or _OF_FRAMEWORKS.fullmatch(channel)
    return not is_common and channel != CONDA_FORGE


@cache
def _names() -> Json:
    return textfiles.read_toml(Path(__file__).with_name("conda_names.toml"))
