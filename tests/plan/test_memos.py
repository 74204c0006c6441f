import os
import sys

import platformdirs
import pytest

from gpuferry.plan import homes
from gpuferry.plan.memos import remembered


def test_an_answer_is_kept_until_the_library_changes(project, monkeypatch):
    library = project({"slow.py": ""}) / "slow.py"
    monkeypatch.syspath_prepend(library.parent)
    asked = []

    def in_a_new_process(text):
        return remembered("slow")(lambda text: asked.append(text) or text.upper())(text)

    assert [in_a_new_process(text) for text in "aab"] == ["A", "A", "B"]
    with open(homes.cache_folder() / "memos" / "slow.jsonl", "a") as memo:
        memo.write('["cut sho')
    assert in_a_new_process("b") == "B" and asked == ["a", "b"]

    before = library.stat().st_ctime_ns
    while library.stat().st_ctime_ns == before:
        os.utime(library)
    assert in_a_new_process("a") == "A" and asked == ["a", "b", "a"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, platformdirs itself is asked")
@pytest.mark.parametrize("chosen", ["", "/elsewhere"])
def test_the_folders_are_those_of_platformdirs(monkeypatch, chosen):
    monkeypatch.delenv("FERRY_HOME", raising=False)
    for kind in ("CONFIG", "STATE", "CACHE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", chosen and f"{chosen}/{kind}")

    assert homes.config_file().parent == platformdirs.user_config_path("gpuferry")
    assert homes.state_folder() == platformdirs.user_state_path("gpuferry")
    assert homes.cache_folder() == platformdirs.user_cache_path("gpuferry")
