"""Places each op on the borrowed GPU, unless it belongs on the script's machine.

No device scope is entered, so constants stay here until they are used, and every thread is alike.
"""

from __future__ import annotations

import functools
from typing import Any

from gpuferry.borrowing.inside.functions import Functions
from gpuferry.borrowing.inside.lender import HERE, THERE, Lender, is_there
from gpuferry.borrowing.inside.outcomes import Outcomes
from gpuferry.borrowing.inside.patches import Patches, internal

# Files, input pipelines and the tables that those use, Python callbacks, prints and summaries.
_MODULES_OF_HOST_OPS = (
    *("io", "checkpoint", "dataset", "experimental_dataset", "lookup"),
    *("script", "logging", "summary"),
)


def install(tf: Any, lender: Lender, patches: Patches) -> None:
    _Placer(tf, lender, patches)
    _rename_devices(tf, lender, patches)
    _keep_callbacks_here(patches)
    _read_batches_without_waiting(patches)

    @patches.around(internal("training.saving.saveable_object_util"), "set_cpu0")
    def set_cpu0(original: Any, device: str) -> Any:
        """Save everything locally, or a checkpoint would have a file for each machine."""
        return original(device.replace("/job:worker", "/job:localhost"))


class _Placer:
    """Every eager op and function call passes one of two functions on its way to the runtime."""

    def __init__(self, tf: Any, lender: Lender, patches: Patches) -> None:
        self._tf = tf
        self._lender = lender
        self._context = internal("eager.context").context()
        self._tensor = internal("framework.ops").EagerTensor
        self._functions = Functions(tf, _host_ops(), patches)
        self._spec_of = functools.lru_cache(None)(tf.DeviceSpec.from_string)
        self._outcomes = Outcomes(tf, patches)
        lender.settle = self._outcomes.look
        runtime = internal("pywrap_tfe")
        patches.around(runtime, "TFE_Py_FastPathExecute")(self._execute_fast)
        patches.around(runtime, "TFE_Py_Execute")(self._execute)
        patches.around(runtime, "TFE_Py_ExecuteCancelable")(self._execute)

    def _place(self, op: str, scope: str, inputs: Any) -> str:
        if not self._lender.default_device:
            self._context.ensure_initialized()
        self._outcomes.before_op()
        if op in _host_ops():
            return HERE
        for x in () if op in self._functions else inputs:
            if type(x) is self._tensor and x.dtype is self._tf.resource:
                return str(x.device)  # as TensorFlow would decide anyway
            is_opaque = type(x) is self._tensor and x.dtype in (self._tf.string, self._tf.variant)
            if is_opaque and not scope and not is_there(x):
                return HERE
        return scope or self._lender.default_device

    def _execute_fast(self, original: Any, *arguments: Any) -> Any:
        """Its arguments are inputs and attributes, in any form that converts to them."""
        state = self._context._thread_local_data
        scope = state.device_name, state.device_spec
        device = self._place(arguments[1], scope[0], arguments)
        if not device.startswith(THERE) and self._may_be_there(arguments):
            raise internal("eager.core")._FallbackException  # to `_execute`, with plain tensors
        state.device_name, state.device_spec = device, self._spec_of(device)
        try:
            results = original(*arguments)
        finally:
            state.device_name, state.device_spec = scope
        if device.startswith(THERE):
            self._outcomes.after_op(arguments[1], results)
        return results

    def _execute(
        self, original: Any, handle: Any, scope: str, op: Any, inputs: Any, *rest: Any
    ) -> Any:
        op = self._tf.compat.as_str(op)
        device = self._place(op, scope, inputs)
        if op in self._functions:
            device, op = self._functions.way_to_call(op, device, inputs)
        if not device.startswith(THERE) and self._may_be_there(inputs):
            # What the host starts takes its turn there. What starts here could overtake that.
            self._outcomes.wait()
        results = original(handle, device, op, inputs, *rest)
        if device.startswith(THERE):
            self._outcomes.after_op(op, results)
        return results

    def _may_be_there(self, values: Any) -> bool:
        for value in values:
            if type(value) is self._tensor:
                may_be = is_there(value)
            elif isinstance(value, (list, tuple)):
                may_be = self._may_be_there(value)
            else:
                may_be = hasattr(value, "__tf_tensor__")  # such as a variable
            if may_be:
                return True
        return False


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
        """Run a callback unqueued, so that it is not behind a function that waits for it."""
        unqueued = internal("eager.executor").new_executor(False, enable_streaming_enqueue=False)
        with eager.executor_scope(unqueued), eager.device(HERE):
            return original(*arguments)


def _read_batches_without_waiting(patches: Patches) -> None:
    """Skip an iterator's switch to the mode that is already on, which would wait for the host."""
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
