"""Neither side writes outside its folder, whatever paths and links the other one names."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from gpuferry.agent.store import working_copy
from gpuferry.agent.store.blobs import BlobStore
from gpuferry.agent.store.root import Root
from gpuferry.core.model import tree
from gpuferry.core.model.tree import FILE, FOLDER, LINK, Entry
from gpuferry.core.system.errors import FerryError
from gpuferry.jobs.outputs.output_dir import OutputDir
from gpuferry.link.transfer import Download

names = st.sampled_from(["a", "b", "..", "."])
paths = st.lists(names, min_size=1, max_size=3).map("/".join)
entries = st.lists(st.tuples(paths, st.sampled_from([FILE, FOLDER, LINK]), paths), max_size=6)
through_a_link = example([("a", LINK, ".."), ("a/b", FILE, "a")])
many = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)


def sandbox(tmp_path):
    top = Path(tempfile.mkdtemp(dir=tmp_path))
    (top / "1" / "2").mkdir(parents=True)
    return top, top / "1" / "2" / "inside"


def strays(top, inside):
    return [p for p in top.rglob("*") if not (p.is_relative_to(inside) or inside.is_relative_to(p))]


@many
@given(entries)
@through_a_link
@example([("a", LINK, "."), ("b", LINK, "a/..")])
def test_the_client(tmp_path, project, listed):
    top, inside = sandbox(tmp_path)
    landing = OutputDir(inside, top / "record.json")
    for path, kind, leads_to in listed:
        (staged := tmp_path / "staged").touch()
        with suppress(FerryError):
            if kind == FILE:
                landing.put_file(path, Entry(FILE), 0, staged)
            elif kind == FOLDER:
                (inner := Path(tempfile.mkdtemp(dir=tmp_path), "file")).touch()
                download = Download(f"{path}/file", str(inner), Entry(FILE), 0, False)
                landing.put_new_folder([download])
                landing.put_folder(path)
            else:
                landing.put_link(path, leads_to)
    assert strays(top, inside) == []
    assert all(Path(os.path.realpath(p)).is_relative_to(inside) for p in inside.rglob("*"))


@many
@given(entries)
@through_a_link
def test_the_host(tmp_path, listed):
    top, inside = sandbox(tmp_path)
    sent = tree.encode({path: Entry(kind, content=to) for path, kind, to in listed})
    with suppress(FerryError, FileExistsError):
        working_copy.check_out(
            tree.decode(sent).items(), inside, lambda _, path: Path(path).touch()
        )
        tree.place_in(inside, "a/b/mount").touch()
    assert strays(top, inside) == []


def test_absolute_paths_and_hashes_that_are_paths(tmp_path):
    with pytest.raises(FerryError, match="unsafe"):
        tree.place_in(tmp_path, f"{tmp_path}/absolute")
    with pytest.raises(FerryError, match="malformed"):
        BlobStore(Root(tmp_path)).receive("../escape", [b""])
