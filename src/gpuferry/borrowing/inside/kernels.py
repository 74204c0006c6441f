"""Tells the script's TensorFlow which kernels the host's GPUs have.

When part of a function runs here, this process places all of its ops, by the kernels that it knows.
`tensorflow-cpu` knows almost none for GPUs, so it would leave the work to the host's CPU.
"""

from __future__ import annotations

import base64
import ctypes
import os
from importlib import import_module
from typing import Any

from gpuferry.borrowing.inside.lender import Lender
from gpuferry.borrowing.inside.patches import internal


def register_host_kernels(tf: Any, lender: Lender) -> None:
    """Register the host's GPU kernels that this process lacks. They only serve for placement."""
    kernel_list = import_module("tensorflow.core.framework.kernel_def_pb2").KernelList
    host_kernels = kernel_list.FromString(base64.b64decode(lender.ask("gpu_kernels"))).kernel
    api = _c_api(tf)
    status = api.TF_NewStatus()
    for definition, kernel in _unknown_here(host_kernels).items():
        op, device_type = kernel.op.encode(), kernel.device_type.encode()
        builder = api.TF_NewKernelBuilder(op, device_type, None, None, None)
        api.TF_RegisterKernelBuilderWithKernelDef(definition, op, builder, status)
    api.TF_DeleteStatus(status)
    if _unknown_here(host_kernels):
        raise RuntimeError(f"TensorFlow {tf.__version__} would compute on the host's CPU")


def _unknown_here(kernels: Any) -> dict[bytes, Any]:
    """Return the kernels that are not registered in this process, by their serialized form."""
    own = internal("framework.kernels").get_all_registered_kernels().kernel
    known = set(map(_as_c_string, own))
    return {text: kernel for kernel in kernels if (text := _as_c_string(kernel)) not in known}


def _as_c_string(kernel: Any) -> bytes:
    """Serialize a kernel without the rare constraints whose zero bytes would end a C string."""
    for constraint in list(kernel.constraint):
        if 0 in constraint.SerializeToString():
            kernel.constraint.remove(constraint)
    return bytes(kernel.SerializeToString())


def _c_api(tf: Any) -> ctypes.CDLL:
    """Return the functions with which TensorFlow's plug-ins register kernels."""
    api = ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"))
    pointer, text = ctypes.c_void_p, ctypes.c_char_p
    api.TF_NewStatus.restype = api.TF_NewKernelBuilder.restype = pointer
    api.TF_DeleteStatus.argtypes = [pointer]
    api.TF_RegisterKernelBuilderWithKernelDef.argtypes = [text, text, pointer, pointer]
    return api
