"""GPUs through NVIDIA's management library. Any call here can hang or crash the process."""

from __future__ import annotations

from typing import Any, Callable

import pynvml

from gpuferry.agent.gpus.model import Gpu, GpuProcess, Report

_MIB = 1024 * 1024


def read() -> Report | None:
    """None where the library cannot give a trustworthy answer."""
    try:
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
        if _garbles_processes(driver):
            return None
        return Report([_read_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())], driver)
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_FunctionNotFound):
        return None
    except pynvml.NVMLError as error:
        return Report(fault=str(error))


def _garbles_processes(driver: str) -> bool:
    """These drivers changed the layout of a process record without changing the call's name."""
    return (535, 43) <= tuple(int(part) for part in driver.split(".")[:2]) <= (535, 86)


def _read_gpu(index: int) -> Gpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
        return Gpu(
            id=index,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            name=pynvml.nvmlDeviceGetName(handle),
            memory_total_mib=memory.total // _MIB if memory else None,
            memory_used_mib=memory.used // _MIB if memory else None,
            processes=_read_processes(handle),
        )
    except pynvml.NVMLError_FunctionNotFound:
        raise
    except pynvml.NVMLError as error:
        return Gpu(index, f"unknown-{index}", "unknown", fault=str(error))


def _read_processes(handle: Any) -> list[GpuProcess]:
    by_pid = {}
    for computes, query in (
        (False, pynvml.nvmlDeviceGetGraphicsRunningProcesses),
        (True, pynvml.nvmlDeviceGetComputeRunningProcesses),
    ):
        for process in _if_supported(query, handle) or ():
            memory_mib = process.usedGpuMemory // _MIB if process.usedGpuMemory else None
            by_pid[process.pid] = GpuProcess(process.pid, computes, memory_mib)
    return list(by_pid.values())


def _if_supported(query: Callable[[Any], Any], handle: Any) -> Any:
    try:
        return query(handle)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
        return None
