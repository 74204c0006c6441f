"""From options and `#SBATCH` lines to a request, for clusters of every shape."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuferry.backends.slurm import directives, request
from gpuferry.core.model.facts import HostFacts
from gpuferry.core.model.gpu import Gpu
from gpuferry.core.model.slurm import (
    Cluster,
    Nodes,
    SbatchAnswer,
    expand_hostlist,
    gpus_in,
    seconds_in,
)
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError
from gpuferry.plan import spec
from gpuferry.plan.units import parse_size

LOGIN = HostFacts("x86_64", "2.36", "3.11.2")


def nodes(partition, gpus, features=(), *, is_default=False):
    names = f"{partition}{len(features)}[1-4]"
    return Nodes(partition, names, 4, 64, 512000, gpus, features, 86400, is_default, True)


def place(project, groups, typed, script=None, seen=()):
    project({"job.sh": script or "true"})
    cluster = Cluster("c", groups, dict(seen), "gres", 1001, "/root", ["python3", "agent"])
    facts = LOGIN._replace(cluster=records.to_json(cluster))
    return request.place(
        spec.build(["job.sh"], None, typed), "abc", facts, lambda _: SbatchAnswer()
    )


def lines(placement):
    return set(re.findall(r"^#SBATCH (.*)", placement.batch.script, re.MULTILINE))


def test_a_node_list():
    assert expand_hostlist("gpu[01-03,07],big1") == ["gpu01", "gpu02", "gpu03", "gpu07", "big1"]
    assert expand_hostlist("r[1-2]n[9-10]") == ["r1n9", "r1n10", "r2n9", "r2n10"]


@pytest.mark.heavy
def test_node_lists_are_read_as_slurm_reads_them(slurm):
    name = st.builds(
        "{}{:0{}}".format, st.sampled_from(["gpu", "a-1b"]), st.integers(0, 120), st.integers(1, 3)
    )

    @given(st.lists(name, min_size=1, max_size=12))
    def check(names):
        packed = slurm.run("scontrol", "show", "hostlistsorted", ",".join(names)).strip()
        assert expand_hostlist(packed) == slurm.run("scontrol", "show", "hostnames", packed).split()

    check()


def test_slurms_notations():
    assert gpus_in("gpu:a100:4(S:0,1),gpu:a100_1g.5gb:7(S:0-1),shard:8") == {
        "a100": 4,
        "a100_1g.5gb": 7,
    }
    assert (gpus_in("gpu:2"), gpus_in("gpu"), gpus_in("(null)")) == ({"": 2}, {"": 1}, {})
    times = ("30", "1:30", "2:00:00", "1-2", "1-2:30", "infinite", "0")
    assert list(map(seconds_in, times)) == [1800, 90, 7200, 93600, 95400, None, None]


def test_sizes_are_read_as_people_type_them():
    assert {parse_size(text) for text in ("20G", "20GB", "20 GiB", "20g", "20480M")} == {20480}
    with pytest.raises(FerryError, match="megabytes or gigabytes"):
        parse_size("30")


@given(st.dictionaries(st.sampled_from(["comment", "job-name"]), st.text(" a#'\"\\=-&")))
def test_a_line_that_ferry_writes_reads_back_the_same(wanted):
    written = [directives.as_line(word) for word in directives.as_words(wanted)]
    assert directives.read([line.removeprefix("#SBATCH") for line in written], "") == wanted


@pytest.mark.parametrize(
    ("groups", "model", "expected"),
    [
        ([nodes("p", {"nvidia_a100": 4, "a100_1g.5gb": 7})], "A100", {"--gres=gpu:nvidia_a100:1"}),
        ([nodes("p", {"a100": 4, "a100_80gb": 4})], "A100", {"--gres=gpu:a100:1"}),
        ([nodes("p", {"a10": 4, "a100": 4})], "A10", {"--gres=gpu:a10:1"}),
        ([nodes("p", {"": 4}, ["ib", "v100"])], "V100", {"--gres=gpu:1", "--constraint=v100"}),
    ],
)
def test_a_model_is_asked_for_as_the_site_spells_it(project, groups, model, expected):
    assert expected < lines(place(project, groups, {"gpus": f"{model}:1"}))


def test_ferry_does_not_choose_among_types_or_partitions(project):
    with pytest.raises(FerryError, match="any of a100_40gb, a100_80gb"):
        place(project, [nodes("p", {"a100_40gb": 4, "a100_80gb": 4})], {"gpus": "a100:1"})
    groups = [nodes("cpu", {}, is_default=True), nodes("a", {"t4": 1}), nodes("b", {"t4": 1})]
    with pytest.raises(FerryError) as refusal:
        place(project, groups, {})
    assert refusal.value.hint == "--partition a or --partition b"
    on_cpu = place(project, groups, {"partition": "cpu"})
    assert not on_cpu.gpus.number and "on the CPU" in on_cpu.notes[0]


def test_options_win_over_a_scripts_other_way_to_say_the_same(project):
    script = "#SBATCH --gpus-per-node=2 --gres=scratch:5\n#SBATCH --mem-per-gpu 9G --no-requeue\n"
    typed = {"gpus": "1", "memory": "2G", "retries": "1", "sbatch": ["exclusive"]}
    found = lines(place(project, [nodes("p", {"t4": 4})], typed, script))
    assert {"--gres=scratch:5,gpu:1", "--mem=2048M", "--requeue", "--exclusive"} < found
    assert not [line for line in found if re.match("--(gpus|mem-per|no-requeue)", line)]


def test_a_script_that_asks_for_no_gpu_gets_none(project):
    assert not place(project, [nodes("p", {"t4": 4})], {}, "#SBATCH -t 5\n").gpus.number


@pytest.mark.parametrize("line", ["\N{EN DASH}time=5", "--time = 5", "--comment='x", "hetjob"])
def test_a_line_that_makes_no_sense_is_named(project, line):
    with pytest.raises(FerryError, match=re.escape(f"job.sh: #SBATCH {line}")):
        place(project, [nodes("p", {})], {}, f"#SBATCH {line}\n")


def test_a_mixed_partition_is_planned_for_the_least_of_what_the_job_may_get(project):
    def seen(driver, capability):
        gpus = [Gpu(0, "", "GPU", capability=capability)]
        return records.to_json(LOGIN._replace(driver=driver, gpus=gpus))

    groups = [nodes("p", {"k80": 2}), nodes("p", {"a100": 2}, ["new"]), nodes("p", {"t4": 2})]
    known = {"p/k80": seen("470.82", "3.7"), "p/a100": seen("550.54", "8.0")}
    anywhere = place(project, groups, {}, seen=known)
    assert (anywhere.machine.driver, anywhere.machine.capabilities) == ("470.82", ["3.7", "8.0"])
    assert not anywhere.probes  # a job that lands on a T4 finds out
    assert [probe.gpus for probe in place(project, groups, {}).probes.values()] == [(None, 1)]
    by_size = place(project, groups, {"gpu-memory": "8G"}, seen=known)
    assert [probe.gpus for probe in by_size.probes.values()] == [("t4", 1)]
    narrowed = place(project, groups, {"sbatch": ["-C new"]}, seen=known)
    assert (narrowed.machine.driver, narrowed.probes) == ("550.54", {})
