"""What is concluded from a reading of the driver: free or busy, which model, and which number."""

import pytest

from gpuferry.agent.gpus.procfs import supplement
from gpuferry.agent.queue import occupancy
from gpuferry.agent.queue.snapshot import LedgerSnapshot, Request
from gpuferry.core.model.gpu import Gpu, GpuProcess, cuda_variables, is_model, number_for_cuda

GPU = Gpu(0, "GPU-a", "NVIDIA GeForce RTX 4090", 24564, 20)
NO_PID = 1 << 23  # above any that Linux gives out
BROWSER = GpuProcess(NO_PID, True, 400, draws=True, name="chrome")
MPS = GpuProcess(NO_PID + 1, True, 30, name="nvidia-cuda-mps")
OLLAMA = GpuProcess(NO_PID + 2, True, 9000, name="ollama")


@pytest.mark.parametrize(
    ("process", "is_busy", "is_busy_if_exclusive"),
    [
        (BROWSER, False, True),
        (BROWSER._replace(memory_mib=None), False, True),
        (BROWSER._replace(computes=False), False, False),
        (BROWSER._replace(name="python3.12"), True, True),
        (BROWSER._replace(name="blender", memory_mib=6000), True, True),
        (MPS, False, False),
        (MPS._replace(memory_mib=6000), True, True),
        (OLLAMA, False, True),
        (OLLAMA._replace(name="train", memory_mib=300), True, True),
    ],
)
def test_which_processes_make_a_gpu_busy(process, is_busy, is_busy_if_exclusive):
    for is_exclusive, expected in ((False, is_busy), (True, is_busy_if_exclusive)):
        gpu = GPU._replace(processes=[process], is_exclusive=is_exclusive)
        [state] = occupancy.gpu_states([gpu], LedgerSnapshot())
        assert gpu.ignoring(["ollama"]).is_busy == expected
        assert bool(state.outsiders - {"ollama"}) == expected


@pytest.mark.parametrize(
    ("hidden", "is_busy"), [({}, False), ({"name": ""}, True), ({"memory_mib": None}, True)]
)
def test_under_load_only_a_desktop_that_can_be_made_out_leaves_a_gpu_free(hidden, is_busy):
    assert GPU._replace(processes=[BROWSER._replace(**hidden)], load_percent=99).is_busy == is_busy


@pytest.mark.parametrize(
    ("name", "kernel", "shares_memory"),
    [
        ("NVIDIA H200", "6.8.0-45-generic", False),
        ("NVIDIA GH200 480GB", "6.8.0-1013-nvidia-64k", True),
        ("NVIDIA GeForce RTX 4090", "5.15.167.4-microsoft-standard-WSL2", True),
    ],
)
def test_memory_that_the_system_uses_is_no_work(monkeypatch, name, kernel, shares_memory):
    monkeypatch.setattr("os.uname", lambda: type("Uname", (), {"release": kernel}))
    gpu = supplement(GPU._replace(name=name, memory_used_mib=9000))
    assert gpu.is_busy != shares_memory
    assert gpu._replace(load_percent=95).is_busy


def test_a_waiting_job_is_told_what_is_in_the_way():
    training = OLLAMA._replace(pid=NO_PID + 3, name="train")
    gpus = [
        GPU._replace(processes=[BROWSER, MPS, OLLAMA, training]),
        GPU._replace(id=1, uuid="GPU-b", memory_used_mib=9300),
    ]
    request = Request("job", 0, ["GPU-a", "GPU-b"], 1)
    assert occupancy.why_waiting(request, gpus, LedgerSnapshot()) == (
        "waiting for 1 GPU: GPU 0 is used by someone outside ferry "
        f"(process {OLLAMA.pid}, ollama; process {training.pid}, train), "
        "GPU 1 has 9G taken by a process that the driver does not list, such as a container's"
    )
    ignoring = request._replace(ignored=["ollama"])
    assert "ollama" not in occupancy.why_waiting(ignoring, gpus, LedgerSnapshot())


@pytest.mark.parametrize(
    ("model", "matching", "other"),
    [
        ("L40", "NVIDIA L40", "NVIDIA L40S"),
        ("l40s", "NVIDIA-L40S", "NVIDIA L40"),
        ("H200", "NVIDIA H200 NVL", "NVIDIA GH200 480GB"),
        ("GH200", "nvidia_gh200_480gb", "NVIDIA H200"),
        ("A10", "NVIDIA A10", "NVIDIA A10G"),
        ("A10", "nvidia_a10", "NVIDIA A100-PCIE-40GB"),
        ("H100", "h100pcie", "NVIDIA H1000"),
        ("A6000", "rtxa6000", "NVIDIA RTX 6000 Ada Generation"),
        ("rtx3090", "NVIDIA GeForce RTX 3090", "NVIDIA GeForce RTX 3080"),
        ("3g.20gb", "NVIDIA A100-PCIE-40GB MIG 3g.20gb", "NVIDIA A100-PCIE-40GB MIG 4g.20gb"),
    ],
)
def test_models(model, matching, other):
    assert is_model(matching, model) and not is_model(other, model)


@pytest.mark.parametrize(
    ("middle", "devices", "both"),
    [
        ({}, ["0", "1", "2"], "0,2"),
        ({"fault": "GPU is lost"}, ["0", "GPU-1", "GPU-2"], "GPU-0,GPU-2"),
        ({"uuid": "MIG-1"}, ["0", "MIG-1", "GPU-2"], "GPU-0,GPU-2"),
        ({"bus": "0:9"}, ["GPU-0", "GPU-1", "GPU-2"], "GPU-0,GPU-2"),
    ],
)
def test_a_number_is_used_only_where_cuda_and_nvml_agree_on_it(middle, devices, both):
    gpus = [GPU._replace(id=n, uuid=f"GPU-{n}", bus=f"0:{n}") for n in range(3)]
    gpus = number_for_cuda([gpus[0], gpus[1]._replace(**middle), gpus[2]])
    assert [gpu.device for gpu in gpus] == devices
    assert cuda_variables([gpu.in_brief() for gpu in gpus[::2]])["CUDA_VISIBLE_DEVICES"] == both


def test_a_job_that_an_earlier_release_placed_keeps_its_uuids():
    stored = {"index": 1, "uuid": "GPU-a", "name": "NVIDIA L40"}
    assert cuda_variables([stored])["CUDA_VISIBLE_DEVICES"] == "GPU-a"
