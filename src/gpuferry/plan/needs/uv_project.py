"""Reads a project's `[tool.uv]`: its workspace, its groups, and the settings that go on to uv."""

import json
from collections.abc import Iterator
from pathlib import Path

from gpuferry.core.model.package_names import canonical
from gpuferry.core.system.records import Json
from gpuferry.plan.needs.pyproject import content_of, project_table

# The settings that decide what is installed. The others concern the user's machine or folders.
_PASSED_ON = (
    *("index-url", "extra-index-url", "index-strategy", "no-index", "allow-insecure-host"),
    *("override-dependencies", "exclude-dependencies", "dependency-metadata"),
    *("prerelease", "prerelease-package", "resolution", "exclude-newer", "exclude-newer-package"),
    *("build-constraint-dependencies", "extra-build-dependencies", "extra-build-variables"),
    *("no-build-isolation", "no-build-isolation-package"),
    *("config-settings", "config-settings-package"),
    *("no-binary", "no-binary-package", "no-build", "no-build-package"),
)


def table_of(content: Json) -> Json:
    table: Json = content.get("tool", {}).get("uv", {})
    return table


def settings_in(table: Json) -> Json:
    chosen = {key: table[key] for key in _PASSED_ON if key in table}
    if pages := [link for link in table.get("find-links", ()) if "://" in link]:
        chosen["find-links"] = pages
    plain: Json = json.loads(json.dumps(chosen, default=str))  # TOML has dates, and JSON has none
    return plain


def workspace_root(project: Path, folder: Path) -> Path:
    """Return the root of the workspace that has `folder` as a member, or else `folder`."""
    above = (parent for parent in folder.parents if parent.is_relative_to(project))
    return next((root for root in above if folder in members(root).values()), folder)


def members(root: Path) -> dict[str, Path]:
    """Return the folder of each package in the workspace at `root`, by name."""
    workspace = table_of(content_of(root)).get("workspace")
    if workspace is None:
        return {}
    listed, excluded = (
        [
            path
            for pattern in workspace.get(key, ())
            if pattern != "."
            for path in root.glob(pattern)
        ]
        for key in ("members", "exclude")
    )
    folders = [folder for folder in (root, *listed) if folder not in excluded]
    # `..` in a pattern leads out of what is sent.
    folders = [f for f in folders if ".." not in f.parts and (f / "pyproject.toml").is_file()]
    return {canonical(project_table(content_of(f)).get("name", "")): f for f in folders}


def sources_for(name: str, table: Json, section: str | None) -> list[Json]:
    """Return a package's sources that hold in `section`, which is an extra, a group or None."""
    found = {canonical(key): value for key, value in table.get("sources", {}).items()}.get(name, [])
    return [
        {key: value for key, value in source.items() if key not in ("extra", "group")}
        for source in (found if isinstance(found, list) else [found])
        if canonical(source.get("extra") or source.get("group") or "") in ("", section)
    ]


def default_groups(content: Json) -> dict[str, list[str]]:
    """Return the dependency groups that `uv run` installs, by name."""
    table = table_of(content)
    groups = {
        canonical(name): items for name, items in content.get("dependency-groups", {}).items()
    }
    groups["dev"] = [*groups.get("dev", ()), *table.get("dev-dependencies", ())]

    def lines(name: str, within: tuple[str, ...]) -> Iterator[str]:
        for item in groups.get(name, ()) if name not in within else ():
            if isinstance(item, dict):
                yield from lines(canonical(item.get("include-group", "")), (*within, name))
            else:
                yield item

    wanted = table.get("default-groups", ["dev"])
    names = groups if wanted == "all" else map(canonical, wanted)
    return {name: list(lines(name, ())) for name in names}
