"""Queries GPUs as deviceQuery does, through libcuda alone: no toolkit and no compiler."""

from __future__ import annotations

import ctypes
import json

from gpuferry.core.system.records import Json

# CUdevice_attribute, from cuda.h
_ATTRIBUTES = {
    "clock_khz": 13,
    "multiprocessors": 16,
    "ecc": 32,
    "memory_clock_khz": 36,
    "major": 75,
    "minor": 76,
}


def print_devices() -> None:
    """Print the devices as JSON. Like every call into the driver, this runs in a child process."""
    try:
        print(json.dumps({"devices": _Driver().devices()}))
    except OSError as error:
        print(json.dumps({"fault": str(error)}))


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

    def devices(self) -> list[Json]:
        return [self._describe(n) for n in range(self._number("cuDeviceGetCount"))]

    def _describe(self, ordinal: int) -> Json:
        device = self._number("cuDeviceGet", ordinal)
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        self._call("cuDeviceGetName", name, len(name), device)
        self._call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
        attributes = {
            k: self._number("cuDeviceGetAttribute", a, device) for k, a in _ATTRIBUTES.items()
        }
        return {"name": name.value.decode(), "memory_mib": memory.value >> 20, **attributes}

    def _number(self, function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        self._call(function, ctypes.byref(result), *arguments)
        return result.value

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(name))
            raise OSError(f"{function} gave {(name.value or b'error').decode()} ({code})")
