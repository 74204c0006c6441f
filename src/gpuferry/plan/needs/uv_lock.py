"""Reads `uv.lock` by running `uv export`."""

import subprocess
import tempfile
from pathlib import Path

from packaging.requirements import Requirement
from uv import find_uv_bin

from gpuferry.core.model.package_names import name_of
from gpuferry.core.model.plan import DATE_SETTINGS
from gpuferry.core.system.errors import UsageError
from gpuferry.plan import textfiles
from gpuferry.plan.needs import pyproject, requirements, uv_project
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.needs.requirements import Collector

_EXPORT = ("export", "--frozen", "--offline", "--no-hashes", "--no-header", "--no-annotate")


def read(project: Path, root: Path, folder: Path) -> Needs:
    """Read `root`'s lock for the package in `folder`, which is `root` or a workspace member."""
    lock, collector = root / "uv.lock", Collector(project)
    requirements.add_uv_settings(collector, pyproject.content_of(root), root)
    for key in DATE_SETTINGS:  # the lock already reflects the dates, and a mirror may have none
        collector.uv_settings.pop(key, None)
    name = pyproject.project_table(pyproject.content_of(folder)).get("name")
    for line in _export(root, [f"--package={name}"] if folder != root else []).splitlines():
        if line.strip() and root / line.split()[-1] != folder:
            collector.add_line(line, textfiles.shown(lock), root)
    pins = list(collector.requirements)
    locked = {name_of(line) for line in pins}
    # Also read pyproject.toml, so that an edit made since locking is not lost.
    requirements.add_package(collector, folder, ())
    _require_agreement(pins, collector.requirements[len(pins) :], lock)
    if (
        unlocked := {name_of(line) or line for line in collector.requirements if ";" not in line}
        - locked
    ):
        names = ", ".join(sorted(unlocked))
        collector.warnings.append(f"{textfiles.shown(lock)} lacks {names}; `uv lock` updates it")
    return collector.needs(lock, pyproject.required_python(folder))


def _require_agreement(pins: list[str], declared: list[str], lock: Path) -> None:
    versions = {
        name_of(pin): pin.partition("==")[2] for pin in pins if "==" in pin and ";" not in pin
    }
    for line in declared:
        version = versions.get(name_of(line))
        if version and ";" not in line and not Requirement(line).specifier.contains(version, True):
            where = textfiles.where(lock.with_name("pyproject.toml"), name_of(line) or line)
            raise UsageError(f"{where}: {line} rules out the {version} in {lock.name}", "uv lock")


def _export(folder: Path, options: list[str]) -> str:
    # Export from copies, since uv reads only UTF-8 and must not change the project.
    with tempfile.TemporaryDirectory() as scratch:
        packages = {folder, *uv_project.members(folder).values()}
        for path in (folder / "uv.lock", *(package / "pyproject.toml" for package in packages)):
            textfiles.read_toml(path)  # for errors that name the line
            copy = Path(scratch, path.relative_to(folder))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(textfiles.read_text(path), encoding="utf-8")
        done = subprocess.run(
            [find_uv_bin(), *_EXPORT, *options], cwd=scratch, capture_output=True, encoding="utf-8"
        )
    if done.returncode:
        problem = done.stderr.strip().removeprefix("error: ")
        raise UsageError(f"cannot read {textfiles.shown(folder / 'uv.lock')}: {problem}", "uv lock")
    return done.stdout
