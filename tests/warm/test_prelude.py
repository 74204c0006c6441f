import pytest

from gpuferry.agent.run.warm import ColdStart
from gpuferry.agent.run.warm.prelude import imports_ahead


@pytest.fixture
def ahead(project):
    def read(text, others=(), command=None, **variables):
        folder = project({"train.py": text, **dict(others)})
        return imports_ahead(command or [str(folder / "train.py")], [folder], folder, variables)

    return read


@pytest.mark.parametrize(
    ("text", "modules"),
    [
        ('"""Doc."""\nimport os, json\nimport tensorflow as tf\ntf.ones(1)', ["tensorflow"]),
        ("import numpy\nfrom torch import nn\nimport torchvision", "numpy torch torchvision"),
        ("RATE: float = 0.1\ndef f(x=RATE): print(x)\nimport jax.numpy as jnp", ["jax.numpy"]),
        ("@dataclass\nclass C:\n x: int = 1\n def f(self): g()\nimport keras", ["keras"]),
        ("ROOT = Path(__file__).resolve().parent\nimport keras", ["keras"]),
        ("if TYPE_CHECKING:\n import wandb\nimport keras", ["keras"]),
        ("import tensorflow\nimport wandb\nimport keras", ["tensorflow"]),
        ("import tensorflow, os\nos.environ['KERAS_BACKEND'] = 'jax'\nimport keras", "tensorflow"),
        ("import torch\nif x:\n syntax of a later Python\nimport keras", ["torch"]),
    ],
)
def test_imports_are_done_ahead_up_to_the_first_line_that_acts(ahead, text, modules):
    assert ahead(text) == (modules.split() if isinstance(modules, str) else modules)


@pytest.mark.parametrize(
    "line",
    [
        "os.environ.update(A='1')",
        "os.environ['A'] = str(1)",
        "sys.path.insert(0, 'vendor')",
        "sys.path += ['vendor']",
        "sys.modules['keras'] = None",
        "del os.environ['A']",
        "x = load_dotenv()",
        "def f(x=configure()): pass",
        "@configure\ndef f(): pass",
        "class C: configure()",
        "if True: pass",
    ],
)
def test_a_line_that_may_act_before_the_import_is_named(ahead, line):
    with pytest.raises(ColdStart, match=r"train.py:[23] runs before"):
        ahead(f"import os, sys\n{line}\nimport tensorflow")


def test_a_variable_that_the_job_has_anyway_is_no_obstacle(ahead):
    text = "import os\nos.environ['TF_CPP_MIN_LOG_LEVEL'] = '3'\nimport tensorflow"

    with pytest.raises(ColdStart, match=r"train.py:2 sets .* --env TF_CPP_MIN_LOG_LEVEL=3"):
        ahead(text, TF_CPP_MIN_LOG_LEVEL="2")
    assert ahead(text, TF_CPP_MIN_LOG_LEVEL="3") == ["tensorflow"]


def test_an_unknown_package_is_not_taken_for_a_folder_of_the_same_name(ahead):
    with pytest.raises(ColdStart, match=r"train.py:1 imports wandb"):
        ahead("import wandb\nimport tensorflow", {"wandb/run.log": ""})


def test_the_projects_own_modules_are_followed(ahead):
    package = {"net/__init__.py": "from . import layers", "net/layers.py": "import train, torch"}

    assert ahead("from net import model", package) == ["torch"]
    assert ahead("", {"net/__main__.py": ""}, command=["-m", "net"]) == ["torch"]
    with pytest.raises(ColdStart, match=r"net/layers.py:1 runs"):
        ahead("import net, torch", {"net/layers.py": "print()"})


def test_a_script_without_a_framework_is_cold(ahead):
    with pytest.raises(ColdStart, match="does not begin by importing"):
        ahead("import numpy")
