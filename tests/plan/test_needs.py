"""Reading what a project needs, from files as people save them."""

import codecs
import json

import pytest
from packaging.requirements import Requirement

from gpuferry.core.system.errors import UsageError
from gpuferry.plan import program, spec, sweeps
from gpuferry.plan.needs.discovery import for_spec
from gpuferry.plan.options import Options

SOURCES = {
    "train.py": '# /// script\n# dependencies = [\n#   "numpy>=2",  # why\n#   "tqdm"]\n# ///\n',
    "pyproject.toml": '[project]\nname = "p"\ndependencies = ["numpy>=2", "tqdm"]\n',
    "requirements.txt": "# café\n\n  numpy >= 2  # why\ntqdm",
    "environment.yml": "dependencies:\n  - numpy>=2\n  - pip\n  - pip:\n    - tqdm\n",
    "Pipfile": '[packages]\nnumpy = ">=2"  # café\ntqdm = "*"\n',
}
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "Notepad": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "Latin-1": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_however_it_was_saved(needs, name, saved_as):
    found = needs({name: SAVED_AS[saved_as](SOURCES[name])})
    assert (found.source, found.requirements) == (name, ["numpy>=2", "tqdm"])


@pytest.mark.parametrize("name", ["pyproject.toml", "environment.yml", "Pipfile"])
def test_a_file_pasted_from_a_web_page(needs, name):
    pasted = "```text\n" + SOURCES[name].replace(" ", "\xa0") + "```\n"
    assert needs({name: pasted}).requirements == ["numpy>=2", "tqdm"]


def test_precedence(needs):
    tools_only = {"pyproject.toml": "[tool.ruff]"}
    for name in reversed(SOURCES):
        assert needs({**tools_only, name: SOURCES[name]}).source == name
    nearer = {"a/train.py": "", "a/requirements.txt": "six"}
    assert needs(nearer, ["a/train.py"]).requirements == ["six"]


def test_includes_and_the_project_itself(needs):
    found = needs(
        {
            "pyproject.toml": '[project]\nname = "p"\noptional-dependencies.plot = ["seaborn"]',
            "requirements.txt": "-r req/base.txt\n-e .[plot]\n--extra-index-url=https://a.example",
            "req/base.txt": "six\n-c limits.txt\n-r ../requirements.txt",
            "req/limits.txt": "six<2",
        }
    )
    assert (found.requirements, found.constraints) == (["six", "seaborn"], ["six<2"])
    assert found.index_options == ["--extra-index-url https://a.example"]
    assert [package.name for package in found.local_packages] == ["p"]


def test_a_list_frozen_on_a_mac(needs):
    frozen = """appnope==0.1.4
        numpy @ file:///Users/runner/miniforge3/conda-bld/numpy_1707225421156/work
        six @ file:///tmp/build/80754af9/six_1644875935023/work
        pyobjc-core==10.1
        tensorflow==2.15.0
        tensorflow-macos==2.15.0
        tensorflow-metal==1.1.0
        -e git+https://example.org/tool.git@abc#egg=tool"""
    assert needs({"requirements.txt": frozen}).requirements == [
        *("numpy", "six", "tensorflow==2.15.0"),
        "tool @ git+https://example.org/tool.git@abc#egg=tool",
    ]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("requirements.txt", "six\n\nnumpy=1.26", "requirements.txt, line 3"),
        ("requirements.txt", "a \\\n  ==1\n-r gone.txt", "line 3: there is no file gone.txt"),
        ("requirements.txt", "-e /somewhere/else", "line 1: /somewhere/else is not in the project"),
        ("requirements.txt", "--frobnicate", "line 1"),
        ("pyproject.toml", "[project]\nname = p", "line 2"),
        ("pyproject.toml", '[project]\ndependencies = [\n"a b c"]', "pyproject.toml, line 3"),
        ("pyproject.toml", '[project]\ndependencies = "six"', "line 2"),
        ("environment.yml", "dependencies:\n- `six`", "environment.yml, line 2"),
        ("train.py", "\n# /// script\n# dependencies = [six]\n# ///", "line 3"),
        ("train.py", "# /// script\n# dependencies = []\nimport os", "train.py, line 1"),
    ],
)
def test_mistakes_name_file_and_line(needs, name, text, words):
    with pytest.raises(UsageError, match=words):
        needs({name: text})


def test_a_scripts_block_counts_however_the_script_is_started(needs):
    files = {"train.py": SOURCES["train.py"], "go.sh": "python train.py"}
    assert needs(files, ["go.sh"]).source == "train.py"


def test_files_that_are_passed_over_are_named(needs):
    others = ["Pipfile", "requirements-dev.txt", "requirements/gpu.txt"]
    files = {**dict.fromkeys(others, ""), "env_config.yaml": "gravity: 9.8"}
    found = needs({**files, "requirements.txt": "-r requirements.in", "requirements.in": "six"})
    assert found.files_unread == others
    both = {name: SOURCES[name] for name in ("pyproject.toml", "environment.yml")}
    assert {"requirements.txt", "environment.yml"} < set(needs(both).files_unread)


def test_a_file_that_is_passed_over_is_named_once(lab):
    lab.write("requirements-gpu.txt", "six")
    said = [lab.ferry("run", "--", "true").stderr for _ in range(2)]
    assert ["not from requirements-gpu.txt" in each for each in said] == [True, False]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("setup.py", "setup(install_requires=['numpy<2', 'opencv-python'])"),
        ("setup.py", "NEEDS = ['numpy<2', 'opencv-python']\nsetup(install_requires=NEEDS)"),
        ("setup.cfg", "[options]\ninstall_requires =\n  numpy<2  # why\n  opencv-python"),
    ],
)
def test_install_requires_counts_beside_the_imports(needs, name, text):
    found = needs({name: text, "train.py": "import numpy, cv2, tqdm"})
    assert (found.requirements, found.files_unread) == (["numpy<2", "opencv-python", "tqdm"], [])


def test_a_notebooks_pip_lines_count(needs):
    lines = [
        "%pip install -qU natsort 'six==1.15.0' tqdm > /dev/null",
        "!pip install --target lib other",
        "if on_colab:\n    !pip install colab-only",
    ]
    cells = [{"cell_type": "code", "source": line} for line in lines]
    files = {"n.ipynb": json.dumps({"cells": cells}), "requirements.txt": "six==1.16\ntqdm==4.0"}
    found = needs(files, ["n.ipynb"])
    assert found.requirements == ["natsort", "six==1.15.0", "tqdm", "tqdm==4.0"]
    assert "cannot follow `pip install --target lib other`" in found.warnings[0]


def test_a_script_that_leaves_the_jobs_copy_is_named_before_it_runs(lab):
    lab.write("go.sh", 'cd "$SLURM_SUBMIT_DIR"\n# cd /old\ncd ~/project\n')
    assert "go.sh, line 3: `cd ~/project` leaves" in lab.ferry("run", "--dry-run", "go.sh").stderr
    assert "try: --env LR=1" in lab.ferry("run", "LR=1", "go.sh", status=2).stderr


def test_a_module_has_the_requirements_beside_its_file(needs):
    files = {"pkg/main.py": "", "pkg/requirements.txt": "six"}
    assert needs(files, ["pkg.main"], program.MODULE).requirements == ["six"]


def test_poetry(needs):
    table = """[tool.poetry.dependencies]
        python = "^3.10"
        a = "^0.3.1"
        b = { version = "~1.2", extras = ["x"] }"""
    lock = '[[package]]\nname = "a"\nversion = "0.3.4"'
    found = needs({"pyproject.toml": table, "poetry.lock": lock})
    assert found.constraints == ["a==0.3.4"]
    assert (found.python, found.requirements) == ("<4,>=3.10", ["a<0.4,>=0.3.1", "b[x]<1.3,>=1.2"])


@pytest.mark.parametrize(
    ("constraint", "specifier"),
    [
        ("^1.24 || ^2.0", "<3,>=1.24"),
        ("~3.11 | ~3.9 | ~3.10", "<3.12,>=3.9"),
        ("~2.7 || ^3.5", "<4,>=3.5"),
        (">=1.2,<2 || >=2", ">=1.2"),
        ("1.10 || 1.9", "==1.10"),
        ("<1.5 || >1.5", "!=1.5"),
    ],
)
def test_poetrys_alternatives_never_admit_a_version_between_them(needs, constraint, specifier):
    found = needs({"pyproject.toml": f'[tool.poetry.dependencies]\na = "{constraint}"'})
    assert found.requirements == [f"a{specifier}"]


def test_a_poetry_project_without_a_name_can_depend_on_a_folder(needs):
    files = {
        "pyproject.toml": '[tool.poetry]\npackage-mode = false\ndependencies.lib.path = "lib"',
        "lib/pyproject.toml": '[project]\nname = "lib"\nversion = "1"\ndependencies = ["six"]',
    }
    assert needs(files).requirements == ["six"]


@pytest.mark.parametrize(
    "table",
    [
        """project.dependencies = ["a[x]>=1; sys_platform == 'darwin'"]
        tool.uv.sources.a.git = 'https://example.org/a'""",
        """[tool.poetry.dependencies]
        a = { git = 'https://example.org/a', extras = ['x'], platform = 'darwin' }""",
    ],
)
def test_a_package_from_git_keeps_its_extras_and_marker(needs, table):
    [line] = needs({"pyproject.toml": table}).requirements
    expected = 'a[x] @ git+https://example.org/a ; sys_platform == "darwin"'
    assert Requirement(line) == Requirement(expected)


def test_a_git_source_with_its_own_marker_is_not_used_everywhere(needs):
    table = """project.dependencies = ["a>=1"]
    tool.uv.sources.a = { git = 'https://example.org/a', marker = "sys_platform == 'darwin'" }"""
    assert needs({"pyproject.toml": table}).requirements == ["a>=1"]


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        (["train.py"], None),
        (["train"], program.MODULE),
        (["go.sh"], None),
        (["python", "train.py"], program.COMMAND),
    ],
)
def test_imports_are_followed_through_the_project(needs, words, kind):
    files = {
        "train.py": "import os, mystery, wandb\nfrom lib import net\ntry: import apex\nexcept: 0",
        "lib/__init__.py": "",
        "lib/net.py": "from . import data\ndef f():\n  from sklearn.svm import SVC",
        "lib/data.py": "import keras\nif TYPE_CHECKING:\n  import pandas",
        "unrelated.py": "import torch",
        "wandb/debug.log": "",
        "go.sh": "python -u train.py",
    }
    found = needs(files, words, kind)
    assert found.requirements == ["keras", "scikit-learn", "wandb"]
    assert found.warnings[0].startswith("not installing mystery:")


@pytest.mark.parametrize("listed", [{}, {"requirements.txt": "Keras"}])
@pytest.mark.parametrize(
    ("first_line", "typed", "frameworks"),
    [
        ("", {}, {"tensorflow"}),
        ("# os.environ['KERAS_BACKEND'] = 'jax'", {}, {"tensorflow"}),
        ("", {"env": ["KERAS_BACKEND=jax"]}, {"jax"}),
        ("", {"env": ["KERAS_BACKEND=numpy"]}, set()),
        ("", {"env-file": [".env"]}, {"torch"}),
        ("", {"setup": ["export KERAS_BACKEND=jax"]}, {"jax"}),
        ("os.environ['KERAS_BACKEND'] = 'torch'", {"env": ["KERAS_BACKEND=jax"]}, {"torch"}),
        (
            "os.environ.setdefault('KERAS_BACKEND', 'torch')",
            {"env": ["KERAS_BACKEND=jax"]},
            {"jax"},
        ),
        ("os.environ.setdefault('KERAS_BACKEND', 'torch')", {}, {"torch"}),
        ("os.environ['KERAS_BACKEND'] == 'torch'", {"env": ["KERAS_BACKEND=jax"]}, {"jax"}),
        ("os.environ.get('KERAS_BACKEND', 'torch')", {"env": ["KERAS_BACKEND=jax"]}, {"jax"}),
        ("os.environ.update({'KERAS_BACKEND': 'jax'})", {}, {"jax"}),
        ("", {"with": ["tensorflow-cpu"]}, set()),
        ("", {"with": ["tensorflow-cpu"], "env": ["KERAS_BACKEND=jax"]}, {"jax"}),
    ],
)
def test_keras_gets_the_backend_that_it_will_import(project, listed, first_line, typed, frameworks):
    project({"train.py": f"{first_line}\nimport keras", ".env": "KERAS_BACKEND=torch", **listed})
    found = for_spec(spec.build(["train.py"], None, typed))
    assert {line.lower() for line in found.requirements} == {"keras", *frameworks}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_a_table_of_trials_however_it_was_saved(tmp_path, saved_as):
    (path := tmp_path / "trials.csv").write_bytes(SAVED_AS[saved_as]("city,step\nZürich,½\n"))
    assert sweeps.read_table(path, 10) == (["city", "step"], [["Zürich", "½"]])


def test_a_secret_that_is_not_utf8_is_refused(tmp_path):
    (path := tmp_path / ".env").write_bytes("# café\nPASSWORD=café\n".encode("cp1252"))
    with pytest.raises(UsageError, match="line 2 has a character that is not UTF-8"):
        spec.read_secrets(Options(env_file=[str(path)]))
