"""GPUs as the driver reports them, and requests for them. Any measurement can be unknown."""

from __future__ import annotations

import re
from typing import Container, NamedTuple, Sequence

from gpuferry.core.system.records import Json, from_json

_DESKTOP_MIB = 1280  # the most that a desktop or an idle server is taken to hold
_WORKING_PERCENT = 50  # more load than a desktop makes
_MPS_SERVER = "nvidia-cuda-mps"

# GPUs report up to 8% less than the size that they are sold as.
_NOMINAL_GIB = (
    *(1, 2, 3, 4, 5, 6, 8, 10, 11, 12, 16, 20, 24),
    *(32, 40, 48, 64, 72, 80, 94, 96, 128, 141, 180, 192),
)

LEAST_SHARE_MIB = 512  # about what CUDA itself takes
UNLISTED_MIG = "MIG instance"
NO_INSTANCES = "it is in MIG mode, and no instance of it can be found"
PROHIBITED = "its compute mode is Prohibited"
PROCESS_NAME_BYTES = 15  # Linux truncates a process's name to this length
DRIVER_TIME_LIMIT_S = 60  # without persistence mode, each GPU takes seconds to wake


class GpuProcess(NamedTuple):
    pid: int
    computes: bool  # it has a CUDA context
    memory_mib: int | None = None
    draws: bool = False
    name: str = ""  # empty if the process is not visible to the agent
    is_ignored: bool = False  # by the user's `ignore-processes`

    @property
    def is_desktop(self) -> bool:
        """Whether the process looks like a browser or a remote desktop, not like a simulator."""
        is_small = (self.memory_mib or 0) <= _DESKTOP_MIB
        return self.draws and is_small and not self.name.startswith("python")

    @property
    def is_obscure(self) -> bool:
        """Whether the name or memory is hidden, so only the GPU's load shows if it is working."""
        return not self.name or self.memory_mib is None

    @property
    def is_idle_server(self) -> bool:
        """Whether this is an idle MPS server. Before Volta, a busy one holds clients' memory."""
        return self.name == _MPS_SERVER and (self.memory_mib or 0) <= _DESKTOP_MIB


class Gpu(NamedTuple):
    id: int  # nvidia-smi's index; a MIG instance has the index of its GPU
    uuid: str
    name: str
    memory_total_mib: int | None = None
    memory_used_mib: int | None = None
    processes: Sequence[GpuProcess] = ()
    fault: str | None = None
    hidden: bool = False  # by the CUDA_VISIBLE_DEVICES that the host gives this user
    capability: str | None = None
    load_percent: int | None = None
    bus: str | None = None  # its PCI address
    is_numbered: bool = False  # CUDA's index in PCI bus order also equals `id`
    is_exclusive: bool = False  # its compute mode admits one process at a time
    # The operating system uses the GPU's memory too, but is not listed as a process.
    shares_memory: bool = False

    @property
    def device(self) -> str:
        """The GPU's entry in CUDA_VISIBLE_DEVICES. Many libraries read only numbers there."""
        return str(self.id) if self.is_numbered else self.uuid

    @property
    def computing_pids(self) -> list[int]:
        return [process.pid for process in self.processes if process.computes]

    @property
    def nominal_mib(self) -> int:
        """The memory size that the GPU is sold as, or 0 if it is unknown."""
        total = self.memory_total_mib or 0
        return next((g * 1024 for g in _NOMINAL_GIB if 0.92 * g <= total / 1024 <= g), total)

    @property
    def work(self) -> list[GpuProcess]:
        """The listed processes that keep a job off the GPU."""
        computing = [p for p in self.processes if p.computes and not p.is_idle_server]
        if self.is_exclusive:  # any other context would lock the job out
            return computing
        is_loaded = (self.load_percent or 0) > _WORKING_PERCENT
        desktop = [p for p in computing if p.is_desktop and not (is_loaded and p.is_obscure)]
        return [process for process in computing if not (process in desktop or process.is_ignored)]

    @property
    def unlisted_mib(self) -> int:
        """The memory in use that no listed process holds, or 0 if a desktop might explain it."""
        unlisted = (self.memory_used_mib or 0) - sum(p.memory_mib or 0 for p in self.processes)
        return unlisted if unlisted > _DESKTOP_MIB else 0

    @property
    def has_unlisted_work(self) -> bool:
        """Whether the GPU runs work that the driver does not list, as happens in a container."""
        if not self.shares_memory:
            return bool(self.unlisted_mib)
        return not self.computing_pids and (self.load_percent or 0) > _WORKING_PERCENT

    @property
    def is_busy(self) -> bool:
        return bool(self.work) or self.has_unlisted_work

    def ignoring(self, names: Container[str]) -> Gpu:
        marked = [process._replace(is_ignored=process.name in names) for process in self.processes]
        return self._replace(processes=marked)

    def in_brief(self) -> Json:
        """Return the fields that are stored in a job's status."""
        return {
            "index": self.id,
            "uuid": self.uuid,
            "name": self.name,
            "memory_mib": self.nominal_mib,
            "device": self.device,
        }

    @classmethod
    def from_json(cls, record: Json) -> Gpu:
        processes = [from_json(GpuProcess, process) for process in record["processes"]]
        return from_json(cls, record)._replace(processes=processes)


class Report(NamedTuple):
    """The result of one query of a host's driver."""

    gpus: Sequence[Gpu] = ()
    driver: str | None = None
    fault: str | None = None  # why nothing could be read


class GpuRequest(NamedTuple):
    number: int = 0
    model: str | None = None
    ids: Sequence[int] | None = None  # the only GPUs that the job may take
    memory_mib: int | None = None  # the least memory that each GPU must have
    shares: bool = False  # the job takes only `memory_mib` of each GPU
    ignored: Sequence[str] = ()  # names of processes that do not make a GPU count as busy

    @property
    def share_mib(self) -> int | None:
        return max(self.memory_mib or 0, LEAST_SHARE_MIB) if self.shares else None

    def candidates(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Return the GPUs that would satisfy the request, whether or not they are free."""
        return [
            gpu
            for gpu in gpus
            if not (gpu.fault or gpu.hidden)
            and not (self.number > 1 and gpu.uuid.startswith("MIG-"))  # CUDA shows only one MIG
            and not (self.shares and gpu.is_exclusive)
            and (self.ids is None or gpu.id in self.ids)
            and gpu.nominal_mib >= (self.memory_mib or 0)
            and (self.model is None or is_model(gpu.name, self.model))
        ]


def number_for_cuda(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Mark the GPUs whose number means the same to CUDA as to NVML.

    CUDA may leave a GPU that is lost or in MIG mode out of its count, which shifts all later ones.
    """
    buses = [gpu.bus for gpu in gpus if gpu.bus]
    agree, marked = buses == sorted(buses), []
    for gpu in gpus:
        agree = agree and gpu.uuid.startswith("GPU-") and gpu.fault in (None, PROHIBITED)
        marked.append(gpu._replace(is_numbered=agree))
    return marked


def cuda_variables(gpus: Sequence[Json]) -> dict[str, str]:
    """Return the variables that show CUDA only these GPUs, given as `Gpu.in_brief` gives them."""
    devices = [gpu.get("device") or gpu["uuid"] for gpu in gpus]
    if not all(map(str.isdigit, devices)):  # PyTorch cannot read indexes mixed with UUIDs
        devices = [gpu["uuid"] or gpu["device"] for gpu in gpus]
    # By default CUDA counts the fastest GPU first, while NVML goes by bus.
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(devices)}


def restrict(gpus: Sequence[Gpu], visible_devices: str | None) -> list[Gpu]:
    """Apply a CUDA_VISIBLE_DEVICES. A MIG instance named there counts even if it was not listed."""
    if visible_devices is None or not gpus:
        return list(gpus)
    shown: set[str] = set()
    others: list[Gpu] = []
    for device in filter(None, map(str.strip, visible_devices.split(","))):
        named = [g for g in gpus if device == str(g.id) or g.uuid.startswith(device)]
        shown.update(gpu.uuid for gpu in named)
        if not named and device.startswith("MIG-"):
            others.append(Gpu(gpus[-1].id + 1 + len(others), device, UNLISTED_MIG))
    return [gpu._replace(hidden=gpu.uuid not in shown) for gpu in gpus] + others


def remedy_for(fault: str) -> str:
    if "mismatch" in fault.lower():
        return "ask an administrator to reboot it, as its driver was upgraded"
    if fault == PROHIBITED:
        return "ask an administrator for `nvidia-smi --compute-mode=DEFAULT`"
    return "ask an administrator to look at the driver, and at `dmesg`"


def is_model(name: str, model: str) -> bool:
    """Say whether a GPU's name has this model in it, however that is spaced.

    A digit or a single letter next to it makes another model: an A100 is no `A10`, an L40S no `L40`
    and a GH200 no `H200`. More letters are a word, as in Slurm's `rtxa6000` and `h100pcie`.
    """
    letters = re.findall(r"[a-z0-9]", model.lower())
    before = r"(?<![0-9])" + (r"(?<!(?<![a-z])[a-z])" if model[:1].isalpha() else "")
    after = r"(?![0-9])" + (r"(?![a-z](?![a-z]))" if model[-1:].isdigit() else "")
    return bool(re.search(before + r"[\W_]*".join(letters) + after, name.lower()))
