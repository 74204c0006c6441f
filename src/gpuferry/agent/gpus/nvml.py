"""Reads GPUs through NVIDIA's management library. Any call can hang or crash the process."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, Callable

import pynvml

from gpuferry.core.model.gpu import NO_INSTANCES, PROHIBITED, Gpu, GpuProcess, Report

_MIB = 1024 * 1024


def read() -> Report | None:
    """Read all GPUs. Return None if the library cannot give a trustworthy answer."""
    try:
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
        if _garbles_processes(driver):
            return None
        return Report(
            [gpu for index in range(pynvml.nvmlDeviceGetCount()) for gpu in _read_gpu(index)],
            driver,
        )
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_FunctionNotFound):
        return None
    except pynvml.NVMLError as error:
        return Report(fault=str(error))


def _garbles_processes(driver: str) -> bool:
    """Say whether the driver changed a process record's layout without renaming the call."""
    return (535, 43) <= tuple(int(part) for part in driver.split(".")[:2]) <= (535, 86)


def _read_gpu(index: int) -> list[Gpu]:
    """Return the GPU or, in MIG mode, its instances."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        capability = _if_available(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        in_mig_mode = (_if_available(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]
        devices = _instances(handle) if in_mig_mode else [handle]
        pci = _if_available(pynvml.nvmlDeviceGetPciInfo, handle)
        gpus = [_read_device(index, device, capability) for device in devices]
        gpus = [gpu._replace(bus=pci and pci.busId) for gpu in gpus]
        return gpus or [_read_device(index, handle, capability)._replace(fault=NO_INSTANCES)]
    except pynvml.NVMLError_FunctionNotFound:
        raise
    except pynvml.NVMLError as error:
        return [Gpu(index, f"unknown-{index}", "unknown", fault=str(error))]


def _instances(handle: Any) -> list[Any]:
    found = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError_NotFound):
            found.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
    return found


def _read_device(index: int, handle: Any, capability: tuple[int, int] | None) -> Gpu:
    # The query's version 1, all that old drivers have, counts the driver's reserve as used.
    query = pynvml.nvmlDeviceGetMemoryInfo
    memory = _if_available(partial(query, version=pynvml.nvmlMemory_v2), handle)
    memory = memory or _if_supported(query, handle)
    mode = _if_available(pynvml.nvmlDeviceGetComputeMode, handle)
    load = _if_available(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return Gpu(
        id=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        memory_total_mib=memory.total // _MIB if memory else None,
        memory_used_mib=memory.used // _MIB if memory else None,
        processes=_read_processes(handle),
        capability="{}.{}".format(*capability) if capability else None,
        load_percent=load.gpu if load else None,
        fault=PROHIBITED if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED else None,
        is_exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )


def _read_processes(handle: Any) -> list[GpuProcess]:
    def by_pid(listed: Any) -> dict[int, int | None]:
        return {p.pid: p.usedGpuMemory // _MIB if p.usedGpuMemory else None for p in listed or ()}

    drawing = by_pid(_if_supported(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle))
    computing = by_pid(_if_available(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle))
    computing.update(by_pid(_if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)))
    return [
        GpuProcess(pid, pid in computing, memory_mib, draws=pid in drawing)
        for pid, memory_mib in {**drawing, **computing}.items()
    ]


def _if_supported(query: Callable[[Any], Any], handle: Any) -> Any:
    try:
        return query(handle)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
        return None


def _if_available(query: Callable[[Any], Any], handle: Any) -> Any:
    """Query a value that ferry can do without, and return None on any error."""
    try:
        return query(handle)
    except pynvml.NVMLError:
        return None
