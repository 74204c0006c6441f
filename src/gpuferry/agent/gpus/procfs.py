"""Reads from /proc and /sys what the driver does not say: process names, memory, PCI devices."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from gpuferry.core.model.gpu import Gpu
from gpuferry.core.system.processes import name_of

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO, a constant of the kernel
_GRACE = re.compile(r"\bG[HB]\d")  # Linux keeps cached files in the memory of a GH200 or GB200


def supplement(gpu: Gpu) -> Gpu:
    """Add the names of the GPU's processes, and the system's memory if the GPU has no other."""
    named = [process._replace(name=name_of(process.pid)) for process in gpu.processes]
    # On WSL, Windows draws its desktop on the GPU without showing as a process.
    is_wsl = "microsoft" in os.uname().release.lower()
    gpu = gpu._replace(processes=named, shares_memory=is_wsl or bool(_GRACE.search(gpu.name)))
    if gpu.memory_total_mib is not None or gpu.fault or gpu.uuid.startswith("MIG-"):
        return gpu
    kib = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text()))
    total, available = (int(kib[key]) // 1024 for key in ("MemTotal", "MemAvailable"))
    used = total - available
    return gpu._replace(memory_total_mib=total, memory_used_mib=used, shares_memory=True)


def sees_drivers_pids() -> bool:
    """Say whether the driver's process ids are valid here. In a container they may not be."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE
    return False


def has_nvidia_device() -> bool:
    """Say whether the PCI bus has an NVIDIA GPU, which it shows with or without a driver."""
    return any(
        (device / "vendor").read_text().startswith(_NVIDIA_VENDOR)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
