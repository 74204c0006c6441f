"""The manual's links lead somewhere, and its reference names every command and option."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import pytest

from gpuferry.cli.app import ferry

TOP = Path(__file__).parents[1]
PAGES = [
    *(TOP / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")),
    *sorted((TOP / "docs").rglob("*.md")),
]
REFERENCE = TOP / "docs" / "reference.md"


def prose_of(page):
    """Return the page without its code blocks, in which `#` starts no heading."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors_in(page):
    """Return the anchors that GitHub gives the page's headings."""
    anchors = set()
    for heading in re.findall(r"(?m)^#+ +(.+?) *$", prose_of(page)):
        text = re.sub(r"\]\([^)]*\)", "", heading)
        anchor = first = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{first}-{repeats}"
        anchors.add(anchor)
    return anchors


def links_in(page):
    """Return the destinations of the page's inline links, images and link definitions."""
    prose = re.sub(r"`[^`]*`", "code", prose_of(page))
    return re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r"(?m)^\[[^]]+\]: +(\S+)", prose)


def is_broken(link, page):
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return False
    target = page.parent / unquote(url.path) if url.path else page
    if not target.exists():
        return True
    has_anchor = url.fragment and target.suffix == ".md"
    return bool(has_anchor) and unquote(url.fragment) not in anchors_in(target)


def commands():
    context = click.Context(ferry)
    return {name: ferry.get_command(context, name) for name in ferry.list_commands(context)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(TOP)))
def test_every_link_leads_somewhere(page):
    assert [link for link in links_in(page) if is_broken(link, page)] == []


def test_the_reference_has_a_row_for_every_command():
    rows = re.findall(r"(?m)^\| `([a-z-]+)[^`]*` \|", prose_of(REFERENCE).split("## Common")[0])
    assert sorted(rows) == sorted(commands())


def test_the_reference_explains_every_option():
    """An option counts only in a table's first column, where its row says what it means."""
    first_cells = " ".join(re.findall(r"(?m)^\| (`-.*?) \| ", prose_of(REFERENCE)))
    explained = set(re.findall(r"`(--?[\w-]+)", first_cells))
    known = {
        spelling
        for command in (ferry, *commands().values())
        for option in command.get_params(click.Context(command, **ferry.context_settings))
        if isinstance(option, click.Option) and not option.hidden
        for spelling in (*option.opts, *option.secondary_opts)
    }
    assert explained == known


def test_the_architecture_names_only_source_files_that_exist():
    top = Path(__file__).parents[1]
    named = set(re.findall(r"`([a-z_/]+\.py)`", (top / "docs/architecture.md").read_text()))
    assert len(named) > 20
    assert {name for name in named if not (top / "src/gpuferry" / name).exists()} == set()
