"""What Slurm's programs print, and what people write for them."""

import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpuferry.agent.schedulers.slurm import commands, endings, queue, site
from gpuferry.agent.schedulers.slurm.queue import Queue
from gpuferry.agent.store.root import Root
from gpuferry.backends.slurm import directives
from gpuferry.backends.slurm.fitting import NodeRequest
from gpuferry.core.model import slurm
from gpuferry.core.model.slurm import MAX_HOSTLIST_NAMES, expand_hostlist
from gpuferry.core.system.errors import FerryError, UsageError
from tests.fuzz import damage

SQUEUE = (
    "7|RUNNING|1798213281|0|gpu|None|/home/me/a|\n",
    "8_[3-9:2,15%4]|PENDING|4798213281|0:0|gpu,old|Resources|/home/me/b|\n",
    "9+0|FAILED|N/A|256|gpu|NonZeroExitCode|/home/me/c|\n",
)
SACCT = ("7|CANCELLED by 1000|0:15|/home/me/a\n", "7_[1-5:2]|FAILED|2:0|/home/me/b\n")
CONFIGURATION = "ClusterName             = north\nMaxArraySize            = 1001\n"
NODES = "gpu*|n[1-2]|0/2/0/2|8+|8000|gpu:a100:2(S:0-1),shard:8|1-00:00:00|ib,big|\n"
GPUS = "n1|gpu|gpu:a100:4(S:0-1)|gpu:a100:2(IDX:0-1)|mixed|\n", "n3|old|gpu:2|gpu:1|idle|\n"


@contextmanager
def slurm_printing(**outputs):
    """Yields an empty folder."""
    with (
        mock.patch.object(commands, "_run", lambda command, _: outputs[command[0]]),
        mock.patch.object(commands, "_variables", dict),
        tempfile.TemporaryDirectory() as folder,
    ):
        yield Path(folder)


@given(damage.texts(*SQUEUE))
@example(SQUEUE[1].replace("3-9:2", "3-9:0"))
@example(SQUEUE[1].replace("3-9:2", "3-999999999"))
def test_an_odd_line_of_squeue_hides_no_other_job(line):
    with slurm_printing(squeue=f"{line}\n1234|RUNNING|1|0|gpu|None|/mine|\n") as cache:
        entries = Queue(cache, None).ask().entries
    assert entries["1234"].folder == "/mine"
    assert all(queue.waiting(entry) for entry in set(entries.values()))


@given(damage.texts(*SACCT))
def test_an_odd_line_of_sacct_hides_no_other_job(line):
    with slurm_printing(sacct=f"{line}\n1234|FAILED|3:0|/mine\n") as cache:
        assert Queue(cache, None).sacct_entry("1234", list).exit_code == 3


@given(st.text(st.characters(exclude_characters="\n")))
@example("/a|b\x1c\u2028c ")
def test_any_working_folder_is_read_back(folder):
    outputs = {"squeue": f"7|RUNNING|1|0|gpu|None|{folder}|\n", "sacct": f"7|FAILED|1:0|{folder}\n"}
    with slurm_printing(**outputs) as cache:
        queue = Queue(cache, None)
        assert queue.ask().entries["7"].folder == queue.sacct_entry("7", list).folder == folder


@given(
    st.tuples(damage.texts(CONFIGURATION), st.just(NODES))
    | st.tuples(st.just(CONFIGURATION), damage.texts(NODES))
)
def test_a_cluster_is_described_or_the_program_is_named(outputs):
    with slurm_printing(scontrol=outputs[0], sinfo=outputs[1]) as folder:
        try:
            slurm.offers(site.Site(Root(folder)).describe().nodes)
        except commands.Unreachable as error:
            assert error.message.startswith(("sinfo", "scontrol"))


@given(damage.texts(*GPUS))
@example(GPUS[0].replace(":4", ":999999999"))
@example(GPUS[0].replace("IDX:0-1", "IDX:0-999999999"))
def test_the_gpus_of_nodes(output):
    with slurm_printing(sinfo=output), suppress(FerryError):
        assert {gpu["state"] for gpu in site.gpu_overview()} <= {"free", "busy", "broken"}


@given(damage.texts("12;north\n", "Welcome!\nSubmitted batch job 12 on cluster north\n"))
def test_the_answer_of_sbatch(output):
    with slurm_printing(sbatch=output), suppress(commands.Unreachable):
        number, _ = commands.submit([], ())
        assert number.isascii() and number.isdigit()


@given(damage.binaries(b"slurmstepd: *** JOB 7 ON n1 CANCELLED AT 12:00 DUE TO TIME LIMIT ***\n"))
def test_the_batch_log(content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "slurm.log").write_bytes(content)
        state = endings.state_in_log(SimpleNamespace(path=Path(folder), sweep=None))
    assert state in (None, "TIMEOUT", "CANCELLED")


@given(damage.texts("gpu[01-03,07],big1", "r[1-2]n[9-10]"))
def test_a_host_list(text):
    with suppress(FerryError):
        assert len(expand_hostlist(text)) <= MAX_HOSTLIST_NAMES


@pytest.mark.parametrize("text", ["n[0-99999999999]", "[0-99]" * 9, "n[0-60000]," * 999])
def test_a_host_list_without_end_is_refused(text):
    with pytest.raises(FerryError, match="more than"):
        expand_hostlist(text)


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 5)), min_size=1), st.integers(1, 4))
def test_a_host_list_names_each_node_of_its_ranges(ranges, width):
    packed = ",".join(f"{first:0{width}}-{first + more:0{width}}" for first, more in ranges)
    names = [f"n{first + n:0{width}}" for first, more in ranges for n in range(more + 1)]
    assert expand_hostlist(f"n[{packed}]") == names


@given(
    damage.texts(
        "--gres=gpu:a100:2 --mem 20G # it's big", "-N 2 -c4 -t 1-02:30:00", "--gpus=2 -C 'a&b'"
    )
)
def test_a_directive(line):
    with suppress(UsageError):
        assert str(NodeRequest.of(directives.read([line], "job.sh")))


@given(st.text(st.characters(exclude_characters="\n"), min_size=1))
@example("a #b")
def test_a_directive_that_ferry_writes_is_read_back(value):
    line = directives.as_line(f"--comment={value}").removeprefix("#SBATCH")
    assert directives.read([line], "job.sh") == {"comment": value}
