"""Where each op runs: on the borrowed GPU, unless it is one that belongs to the script's machine.

No device scope is entered, so constants stay here until they are used, and every thread is alike.
"""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

from gpuferry.borrowing.inside.functions import Functions
from gpuferry.borrowing.inside.lender import HERE, Lender
from gpuferry.borrowing.inside.patches import Patches, internal

# Files, input pipelines and the tables that those use, Python callbacks, prints and summaries.
_MODULES_OF_HOST_OPS = (
    *("io", "checkpoint", "dataset", "experimental_dataset", "lookup"),
    *("script", "logging", "summary"),
)


def install(tf: Any, lender: Lender, patches: Patches) -> None:
    _place_ops(tf, lender, patches)
    _rename_devices(tf, lender, patches)
    _keep_callbacks_here(patches)
    _read_batches_without_waiting(patches)

    @patches.around(internal("training.saving.saveable_object_util"), "set_cpu0")
    def set_cpu0(original: Any, device: str) -> Any:
        """Or a checkpoint would have a file for each machine."""
        return original(device.replace("/job:worker", "/job:localhost"))


def _place_ops(tf: Any, lender: Lender, patches: Patches) -> None:
    runtime, context = internal("pywrap_tfe"), internal("eager.context").context()
    host_ops, tensor = _host_ops(), internal("framework.ops").EagerTensor
    functions = Functions(tf, host_ops, patches)
    spec_of = functools.lru_cache(None)(tf.DeviceSpec.from_string)
    execute_fast = runtime.TFE_Py_FastPathExecute
    failures: list[Any] = []

    def place(op: str, scope: str, inputs: Any) -> str:
        if op in host_ops:
            return HERE
        if not lender.default_device:
            context.ensure_initialized()
        if failures:
            failures.clear()
            _wait_for_a_new_stream(tf)
            failures.clear()
        if scope or op in functions:
            return scope or lender.default_device
        for x in inputs:
            if type(x) is tensor and x.dtype in (tf.string, tf.variant) and x.device == HERE:
                return HERE
        return lender.default_device

    def execute_fast_in_place(*arguments: Any) -> Any:
        state = context._thread_local_data
        scope = state.device_name, state.device_spec
        device = place(arguments[1], scope[0], arguments)
        state.device_name, state.device_spec = device, spec_of(device)
        try:
            return execute_fast(*arguments)
        finally:
            state.device_name, state.device_spec = scope

    def execute(original: Any, handle: Any, scope: str, op: Any, inputs: Any, *rest: Any) -> Any:
        op = tf.compat.as_str(op)
        device = place(op, scope, inputs)
        if op in functions:
            device, op = functions.way_to_call(op, device, inputs)
        return original(handle, device, op, inputs, *rest)

    patches.set(runtime, "TFE_Py_FastPathExecute", execute_fast_in_place)
    for name in ("TFE_Py_Execute", "TFE_Py_ExecuteCancelable"):
        patches.around(runtime, name)(execute)

    @patches.around(internal("eager.core"), "_status_to_exception")
    def note_failure(original: Any, status: Any) -> Any:
        failures.extend([status] * (status.code != tf.errors.OUT_OF_RANGE))
        return original(status)


def _wait_for_a_new_stream(tf: Any) -> None:
    """After an op fails there, so does what follows it, until gRPC has begun anew."""
    for _ in range(3):
        with suppress(tf.errors.OpError):
            tf.raw_ops.Neg(x=1.0).numpy()
            return


def _rename_devices(tf: Any, lender: Lender, patches: Patches) -> None:
    @patches.around(internal("eager.context").Context, "device")
    def device(original: Any, context: Any, name: Any) -> Any:
        name = getattr(name, "name", name)
        spec = tf.DeviceSpec.from_string(name) if isinstance(name, str) else name
        if getattr(spec, "device_type", None) and spec.job in (None, "localhost"):
            context.ensure_initialized()
            number = spec.device_index or 0
            if spec.device_type == "GPU" and number < context.num_gpus():
                name = lender.device(number)
            elif spec.device_type == "GPU" and context.soft_device_placement:
                name = lender.default_device or HERE
            else:
                name = spec.replace(job="localhost", replica=0, task=0).to_string()
        return original(context, name)


def _keep_callbacks_here(patches: Patches) -> None:
    eager = internal("eager.context")

    @patches.around(internal("ops.script_ops").FuncRegistry, "__call__")
    def call_python(original: Any, *arguments: Any) -> Any:
        """Its requests must not queue behind a function that is waiting for it."""
        unqueued = internal("eager.executor").new_executor(False, enable_streaming_enqueue=False)
        with eager.executor_scope(unqueued), eager.device(HERE):
            return original(*arguments)


def _read_batches_without_waiting(patches: Patches) -> None:
    """An iterator switches to the mode that is already on, and for that waits for the host."""
    eager, runtime = internal("eager.context"), internal("pywrap_tfe")

    @patches.around(eager, "execution_mode")
    def execution_mode(original: Any, mode: Any) -> Any:
        eager.ensure_initialized()
        executor = runtime.TFE_ContextGetExecutorForThread(eager.context()._handle)
        is_async = runtime.TFE_ExecutorIsAsync(executor)
        runtime.TFE_DeleteExecutor(executor)
        return original(None if mode == eager.SYNC and not is_async else mode)


@functools.lru_cache(None)
def _host_ops() -> frozenset[str]:
    modules = (internal(f"ops.gen_{name}_ops") for name in _MODULES_OF_HOST_OPS)
    registry = internal("framework.op_def_registry")
    return frozenset(name for module in modules for name in vars(module) if registry.get(name))
