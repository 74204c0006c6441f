"""The choice of Python, framework, CUDA and cuDNN."""

import re
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from gpuferry.core.system.errors import FerryError
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.options import Options
from gpuferry.plan.stack.builds import Machine, table
from gpuferry.plan.stack.choice import choose


def plan(
    requirements, driver, capability=None, *, host="3.11.2", glibc="2.36", arm=False, **options
):
    capabilities, processor = [capability] if capability else [], "aarch64" if arm else "x86_64"
    machine = Machine("gpu6", True, driver, capabilities, glibc, processor, host)
    return choose(Needs(requirements=requirements.split()), Options(**options), machine)


@pytest.mark.parametrize(
    ("requirements", "driver", "capability", "expected"),
    [
        ("tensorflow==2.12.0", "520", None, ("2.12.0", "11.8", "8.6")),
        ("tensorflow", "550.54.14", "8.0", ("2.22.0", "12.5", "9.10")),
        ("tensorflow", "470.82.01", "7.0", ("2.14.1", "11.8", "8.7")),
        ("tensorflow", "550.54.14", "5.2", ("2.16.2", "12.3", "8.9")),
        ("tensorflow", "535.54.03", "9.0", ("2.16.2", "12.3", "8.9")),
        ("tensorflow", "550.54.14", "9.0", ("2.18.1", "12.5", "9.3")),
        ("tensorflow", "570.26", "12.0", ("2.22.0", "12.8", "9")),
        ("tensorflow", "580.65.06", "12.1", ("2.22.0", "12.9", "9")),
        ("tensorflow==2.4.4", "550.54.14", "8.6", ("2.4.4", "11.0", "8.0")),
        ("tensorflow", "418.67", "6.1", ("2.3.4", "10.1", "7.6")),
        ("tensorflow keras==2.13.1", "550.54.14", "8.0", ("2.13.1", "11.8", "8.6")),
        ("tensorflow-gpu==1.15.5", "550.54.14", "7.5", ("1.15.5", "10.0", "7.6")),
        ("torch", "590.44.01", "6.1", ("2.7.1", "12.6", "9.5")),
        ("torchvision", "590.44.01", "7.0", ("2.10.0", "12.8", "9.10")),
        ("torch", "570.26", "8.6", ("2.10.0", "12.8", "9.10")),
        ("torch==2.14.1", "550.54.14", "6.1", ("2.14.1", "12.6", "9")),
        ("torchvision==0.15.2", "550.54.14", "8.0", ("2.0.1", "11.7", "8.5")),
        ("torchvision==0.15.0", "550.54.14", "8.0", ("2.0.0", "11.7", "8.5")),
        ("torchvision==0.10.0", "550.54.14", "7.5", ("1.9.0", "10.2", "7.6")),
        ("torch torchcodec==0.7.0", "590.44.01", "8.0", ("2.8.0", "12.8", "9.10")),
        ("torch==1.9.1", "550.54.14", "8.6", ("1.9.1", "11.1", None)),
        ("torch==1.12.1+cu113 torchvision==0.13.1+cu113", "550", "7.5", ("1.12.1", "11.3", None)),
        ("tensorflow-cpu jax", "550.54.14", "8.0", ("0.12.1", "12", "9")),
        ("tensorflow tensorflow-text==2.15.0", "550.54.14", "8.0", ("2.15.1", "12.2", "8.9")),
        ("tensorflow protobuf==3.20.3", "550.54.14", "8.0", ("2.19.1", "12.5", "9.3")),
        ("jax jaxlib==0.4.30", "550.54.14", "8.0", ("0.4.30", "12", "9")),
        ("torch==2.7.1 jax[cuda12]==0.5.3", "550.54.14", "7.0", ("2.7.1", "12.6", "9.5")),
        ("jax[cuda11_cudnn86]>=0.4.2", "550.54.14", "7.5", ("0.12.1", "12", "9")),
        ("jax", "590.44.01", "8.6", ("0.12.1", "13", "9")),
        ("jax", "590.44.01", "6.1", ("0.12.1", "12", "9.10")),
        ("tensorflow torch", "590.44.01", "8.6", ("2.22.0", "12.8", "9.10")),
    ],
)
def test_known_answers(requirements, driver, capability, expected):
    chosen = plan(requirements, driver, capability)
    assert (chosen.version, chosen.cuda, chosen.cudnn) == expected


@pytest.mark.parametrize(
    ("requirements", "capability", "among"),
    [
        ("tensorflow==2.21.0", "6.1", "nvidia-cudnn-cu12==9.10.2.21"),
        ("tensorflow jax", "7.0", "nvidia-cudnn-cu12<=9.10.2.21"),
        ("tensorflow==2.15.0", "8.0", "nvidia-cudnn-cu12==8.9.4.25"),
        ("tensorflow==2.4.4", "7.5", "cudatoolkit=11.0"),
        ("tensorflow==2.10.1", "7.5", "numpy<2"),
        ("tensorflow==2.22.0", "7.5", "numpy>=1.26.0,<2.6"),
        ("tensorflow==2.8.0", "7.5", "protobuf<3.21"),
        ("tensorflow==2.12.0 tensorrt", "7.5", "tensorrt==8.5.3.1"),
        ("tensorflow==2.22.0", "7.5", "tensorboard"),
        ("tensorflow-gpu==2.9.3", "7.5", "tensorflow==2.9.3"),
        ("torch torchaudio", "8.0", "torchaudio<2.11"),
        ("torch==2.8.0 datasets[audio]", "8.0", "torchcodec<0.8"),
        ("torch==1.13.1+cu117 torchvision==0.14.1+cu117", "8.0", "torch==1.13.1"),
        ("torch==1.13.1+cu117 torchvision==0.14.1+cu117", "8.0", "torchvision==0.14.1"),
        ("torch==1.9.1", "7.5", "numpy<2"),
        ("torch==2.0.1 sentence-transformers", "7.5", "transformers<4.52"),
        ("tensorflow==2.30.0", "7.5", "tensorflow[and-cuda]==2.30.0"),
    ],
)
def test_traps_are_prevented(requirements, capability, among):
    stack = plan(requirements, "560.28.03", capability).stack
    assert among in [*stack.requirements, *stack.constraints, *stack.conda]


@pytest.mark.parametrize(
    ("arguments", "options", "words", "hint"),
    [
        (("tensorflow==2.18.1", "470.82.01"), {}, "needs NVIDIA driver 525", "tensorflow==2.14.1"),
        (("tensorflow==2.19.1", "590.44.01", "12.0"), {}, "compute capability", "==2.22.0"),
        (("tensorflow==2.12.0", "520"), {"python": "3.12"}, "Python 3.8 to 3.11", "--python 3.11"),
        (("tensorflow==2.17.1", "535.54.03", "9.0"), {}, "driver 545", "==2.16.2"),
        (("tensorflow==2.3.4", "550", "5.0"), {}, "another GPU", "==2.16.2"),
        (("torch==1.7.1", "550", "9.0"), {}, "compute capability", "torch==2.10.0"),
        (("jax", "470.82.01", "8.0"), {}, "driver 525", "another host"),
        (("tensorflow==2.17.1 torch==2.5.1", "570.26", "8.0"), {}, "cannot share", "looser"),
        (("jax==0.99", "520"), {}, "needs NVIDIA driver 525", "another host"),
        (("torch==2.9.1", "590.44.01"), {"glibc": "2.17"}, "glibc 2.28", "torch==2.6.0"),
        (("tensorflow==2.12.0 torch==2.9.1", "590.44.01"), {}, "cannot share", "tensorflow-cpu"),
    ],
)
def test_refusals_name_the_need_and_a_way_out(arguments, options, words, hint):
    with pytest.raises(FerryError, match=words) as caught:
        plan(*arguments, **options)
    assert hint in caught.value.hint


def test_old_pytorch_gets_its_python_and_a_build_for_the_gpu():
    stack = plan("torch==1.9.1", "550.54.14", "8.6").stack
    assert (stack.python, stack.torch_backend) == ("3.9", "cu111")


def test_the_python_is_one_that_pytorchs_libraries_have_wheels_for():
    assert plan("torch==1.13.1", "550", host="3.11.2").stack.python is None
    assert plan("torch==1.13.1 torchvision", "550", host="3.11.2").stack.python == "3.10"


def test_pypi_has_cuda_for_arm_from_pytorch_2_11():
    newest, older = (plan(pin, "580.65.06", "9.0", arm=True) for pin in ("torch", "torch==2.10.0"))
    assert (newest.version, newest.stack.torch_backend) == ("2.16.0", None)
    assert older.stack.torch_backend == "cu130"


def test_a_companions_own_pin_is_never_constrained_away():
    assert plan("torch==2.10.0 torchaudio==2.11.0", "550").stack.constraints == ["torchcodec<0.11"]


def test_a_hint_replaces_the_pins_on_companions_too():
    pins = "torch==1.7.1 torchvision==0.8.2 torchaudio==0.7.2"
    with pytest.raises(FerryError) as caught:
        plan(pins, "550", "9.0")
    chosen = plan(pins, "550", "9.0", with_=re.findall("--with '(.*?)'", caught.value.hint))
    assert {"torch==2.10.0", "torchvision==0.25.0"} < set(chosen.stack.requirements)
    assert not set(pins.split()) & set(chosen.stack.requirements)


def test_the_hint_to_take_tensorflow_cpu_leads_to_a_plan():
    chosen = plan("tensorflow[and-cuda]==2.12.0 torch==2.9.1", "590", with_=["tensorflow-cpu"])
    assert (chosen.frameworks, chosen.warnings) == (["torch"], [])
    assert "tensorflow-cpu==2.12.0" in chosen.stack.requirements


def test_a_site_module_replaces_the_wheels():
    assert plan("tensorflow==2.12.0", "520", module=["auto"]).stack.requirements == [
        "tensorflow==2.12.0"
    ]


def test_a_site_needs_only_what_the_framework_was_built_with():
    chosen = plan("tensorflow==2.10.1", "520", module=["auto"])
    assert (chosen.site_cuda, chosen.site_cudnn) == ("11.2", "8.1")
    assert plan("torch", "590.44.01", module=["auto"]).site_cuda is None


def test_a_framework_that_may_not_reach_the_gpu_is_said():
    assert "tensorflow-cpu" in plan("tensorflow-cpu", "550").warnings[0]
    assert "brings no CUDA" in plan("jax==0.4.23", "550").warnings[0]
    assert "brings no CUDA" in plan("jax jaxlib==0.4.23", "550").warnings[0]
    assert "Blackwell" in plan("tensorflow", "590.44.01", "12.0").warnings[0]


COMPANIONS = {
    **dict.fromkeys(["torchvision", "torchaudio", "torchcodec"], "torch"),
    **dict.fromkeys(["tf-keras", "tensorflow-text"], "tensorflow"),
    "jaxlib": "jax",
}


def check_companion(name, operator, version, driver):
    pin = f"{name}{operator}{version}"
    try:
        stack = plan(f"{COMPANIONS[name]} {pin}", driver, "8.0").stack
    except FerryError as refusal:
        assert " needs " in refusal.message and refusal.hint
        return
    assert pin in stack.requirements
    for limit in map(Requirement, stack.constraints if operator == "==" else ()):
        assert limit.name != name or limit.specifier.contains(version, prereleases=True)


@settings(max_examples=100)
@given(
    st.sampled_from(list(COMPANIONS)),
    st.sampled_from(["==", "<", ">=", "~="]),
    st.from_regex(r"[02]\.[12]?[0-9]\.[0-2](\.post2|rc1)?", fullmatch=True),
    st.sampled_from(["470.82.01", "550.54.14", "590.44.01"]),
)
def test_no_pin_on_a_companion_crashes_or_is_overridden(name, operator, version, driver):
    check_companion(name, operator, version, driver)


@pytest.mark.stacks
@pytest.mark.parametrize("name", COMPANIONS)
def test_that_holds_for_every_release_number_of_a_companion(name):
    numbers = (range(1), range(15), range(80)) if name == "jaxlib" else map(range, (3, 35, 5))
    for release in product(*numbers):
        check_companion(name, "==", "{}.{}.{}".format(*release), "550.54.14")


RELEASES = {
    "tensorflow": {r["version"]: r for s in table("tensorflow")["series"] for r in s["releases"]},
    "torch": {r["version"]: r for s in table("pytorch")["series"] for r in s["releases"]},
    "jax": {r["version"]: r for r in table("jax")["releases"]},
}
LEAST_DRIVER = {10: "410.48", 11: "450.80.02", 12: "525", 13: "580"}
LEAST_CAPABILITY = {10: "3.0", 11: "3.5", 12: "5.0", 13: "7.5"}


@st.composite
def pins(draw):
    name = draw(st.sampled_from(list(RELEASES)))
    operator = draw(st.sampled_from(["==", "<=", ">=", "~=", "!=", None]))
    return name + (operator + draw(st.sampled_from(list(RELEASES[name]))) if operator else "")


@settings(max_examples=300)
@given(
    pins(),
    st.sampled_from(list(table("cuda")["drivers"].values())),
    st.sampled_from([None, "3.5", "5.2", "6.1", "7.0", "7.5", "8.6", "8.9", "9.0", "12.0"]),
    st.sampled_from(["3.8.10", "3.10.12", "3.13.1"]),
    st.sampled_from(["2.17", "2.31"]),
    st.sampled_from([None, "3.9", "3.12"]),
)
def test_no_plan_breaks_a_rule_or_a_pin(pin, driver, capability, host, glibc, python):
    wanted = Requirement(pin)
    try:
        chosen = plan(pin, driver, capability, host=host, glibc=glibc, python=python)
    except FerryError as refusal:
        assert " needs " in refusal.message and refusal.hint
        return
    release, major = RELEASES[wanted.name][chosen.version], Version(chosen.cuda).major
    assert wanted.specifier.contains(chosen.version)
    for lines in filter(None, (chosen.stack.requirements, chosen.stack.looser)):
        [line] = [Requirement(line) for line in lines if line.startswith(wanted.name)]
        assert line.specifier.contains(chosen.version)
        assert all(map(wanted.specifier.contains, line.specifier.filter(RELEASES[wanted.name])))
    planned_python = Version(chosen.stack.python or host)
    assert release["python"][0] <= planned_python.minor <= release["python"][1]
    assert python is None or SpecifierSet(f"=={python}.*").contains(planned_python)
    assert Version(glibc) >= Version(release["glibc"])
    assert Version(driver) >= Version(LEAST_DRIVER[major])
    assert capability is None or Version(capability) >= Version(LEAST_CAPABILITY[major])
    assert capability != "12.0" or Version(chosen.cuda) >= Version("12.8") or wanted.name == "jax"


@pytest.mark.parametrize(("python", "version"), [("3.8", "2.13.1"), (None, "2.17.0")])
def test_markers_are_read_for_the_python_that_the_job_will_have(python, version):
    lines = 'tensorflow==2.13.1;python_version<"3.9" tensorflow==2.17.0;python_version=="3.11"'
    assert plan(lines, "550.54.14", "8.0", python=python).version == version
