"""Configuration files, and values as people type them."""

import pytest

from gpuferry.core.system.errors import UsageError
from gpuferry.plan import spec
from gpuferry.plan.config import UserConfig
from gpuferry.plan.units import parse_duration

USER = """
default = "lab"

[targets.lab]
on = ["gpu6"]
root = "/scratch/me"
time = "1h"
retries = 1
gpus = 2
partition = "gpu"
env = { A = "target", B = "target" }

[targets.gpu6]
allowed-gpu-ids = [4, 5]
ignore-processes = ["ollama", "/usr/libexec/gnome-remote-desktop-daemon"]
"""


@pytest.fixture
def build(project):
    def read(typed=(), user=USER, **files):
        named = {name.replace("_", "."): text for name, text in files.items()}
        project({"train.py": "", "../ferry/config.toml": user, **named})
        return spec.build(["train.py"], None, dict(typed))

    return read


@pytest.mark.parametrize(
    ("file", "header"), [("ferry_toml", ""), ("pyproject_toml", "[tool.ferry]\n")]
)
def test_precedence(build, file, header):
    own = header + 'time = "2h"\nretries = 2\nwith = "six"\nenv = { B = 3 }'
    found = build({"retries": "3", "gpu-ids": "4", "with": ("tqdm",)}, **{file: own})
    options = found.options
    assert (options.time, options.retries, options.gpus, options.gpu_ids) == (7200, 3, None, [4])
    assert (options.env, options.with_) == ({"A": "target", "B": "3"}, ["six", "tqdm"])
    assert found.target[:4] == ("lab", "gpu6", "/scratch/me", (4, 5))


def test_a_hosts_entry_applies_under_any_user_name(build):
    assert build({"on": "me@gpu6"}).target.allowed_gpu_ids == (4, 5)


def test_a_pools_ignored_processes_add_to_its_hosts_as_linux_names_them(build):
    pool = '[targets.both]\non = ["gpu4", "gpu6"]\nignore-processes = "obs"'
    target = build({"on": "both"}, user=USER + pool).target
    found = [host.ignore_processes for host in UserConfig().members(target)]
    assert found == [("obs",), ("ollama", "gnome-remote-de", "obs")]


@pytest.mark.parametrize(
    ("files", "words", "hint"),
    [
        ({"ferry_toml": "\ngpu_ids = [1]"}, "ferry.toml, line 2: unknown key", "`gpu-ids`"),
        ({"user": "[targets.a]\nroots = 'x'"}, "config.toml, line 2: unknown key", "`root`"),
        ({"user": "[target.a]"}, "line 1: unknown key", "`targets`"),
        ({"user": "[targets.local]\nignore-processes = 'a, b'"}, "line 2: .* one program", "["),
        ({"user": "[targets.local]\nignore-processes = [4711]"}, "4711 is not the name", "["),
        ({"user": "[targets.local]\nwhole-nodes = 'yes'"}, "line 2: .* true or false", "= true"),
        ({"user": "[targets.local]\nholder-resources.cpu = 'x'"}, "with its quantity", "250m"),
        ({"ferry_toml": "time = 30"}, "line 1: time", "30s or 30m"),
        ({"ferry_toml": "python = 3.10"}, "the number 3.1", '"3.10"'),
        ({"ferry_toml": "on = 'far.example.org'"}, "only your configured", "[targets."),
        ({"ferry_toml": "env-file = '~/keys'"}, "outside the project", "command line"),
        ({"ferry_toml": "to = '..'"}, "outside the project", "command line"),
        ({"ferry_toml": "root = '/tmp'"}, "belongs to a target", "[targets."),
    ],
)
def test_mistakes(build, files, words, hint):
    with pytest.raises(UsageError, match=words) as caught:
        build(**files)
    assert hint in caught.value.hint


def test_a_projects_link_cannot_bring_in_other_data(build, project, tmp_path):
    (project({}) / "data").symlink_to(tmp_path)
    with pytest.raises(UsageError, match="outside the project"):
        build(ferry_toml="data = ['data']")


def test_a_bad_env_file_is_placed_but_not_quoted(build):
    options = build({"env-file": ("keys",)}, keys="A=1\n\nhunter2 oops\n").options
    with pytest.raises(UsageError, match=r"^keys, line 3: this is not NAME=VALUE$"):
        spec.read_secrets(options)


@pytest.mark.parametrize(
    "text", ["90m", "1h30m", "1.5h", "1 h 30 min", "01:30:00", "0-1:30", "5400 S"]
)
def test_durations(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize(
    ("text", "hint"), [("30", "30s or 30m"), ("1:30", "1h30m or 1m30s"), ("1h30", "90m")]
)
def test_unclear_durations(text, hint):
    with pytest.raises(UsageError) as caught:
        parse_duration(text)
    assert hint in caught.value.hint
