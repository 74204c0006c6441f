"""Places each op on the borrowed GPU, unless it belongs on the script's machine.

No device scope is entered, so constants stay local until they are used, and all threads behave
alike.
"""

from __future__ import annotations

import functools
from typing import Any

from gpuferry.borrowing.inside.lender import LOCAL_CPU, REMOTE_TASK, Lender, is_remote
from gpuferry.borrowing.inside.outcomes import Outcomes
from gpuferry.borrowing.inside.patches import Patches, internal

# Files, input pipelines and the tables that those use, Python callbacks, prints and summaries.
_MODULES_OF_LOCAL_OPS = (
    *("io", "checkpoint", "dataset", "experimental_dataset", "lookup"),
    *("script", "logging", "summary"),
)
_COMPILE = "_XlaMustCompile"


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
    """Chooses devices by patching the two paths by which eager ops and calls reach the runtime."""

    def __init__(self, tf: Any, lender: Lender, patches: Patches) -> None:
        self._tf = tf
        self._lender = lender
        self._context = internal("eager.context").context()
        self._tensor = internal("framework.ops").EagerTensor
        self._functions = Functions(tf, _local_ops(), patches)
        self._spec_of = functools.lru_cache(None)(tf.DeviceSpec.from_string)
        self._outcomes = Outcomes(tf, patches)
        lender.raise_pending_error = self._outcomes.look
        runtime = internal("pywrap_tfe")
        patches.around(runtime, "TFE_Py_FastPathExecute")(self._execute_fast)
        patches.around(runtime, "TFE_Py_Execute")(self._execute)
        patches.around(runtime, "TFE_Py_ExecuteCancelable")(self._execute)

    def _place(self, op: str, scope: str, inputs: Any) -> str:
        if not self._lender.default_device:
            self._context.ensure_initialized()
        self._outcomes.before_op()
        if op in _local_ops():
            return LOCAL_CPU
        for x in () if op in self._functions else inputs:
            if type(x) is self._tensor and x.dtype is self._tf.resource:
                return str(x.device)  # as TensorFlow would decide anyway
            is_opaque = type(x) is self._tensor and x.dtype in (self._tf.string, self._tf.variant)
            if is_opaque and not scope and not is_remote(x):
                return LOCAL_CPU
        return scope or self._lender.default_device

    def _execute_fast(self, original: Any, *arguments: Any) -> Any:
        """Place a fast-path op, whose inputs and attributes may come in any convertible form."""
        state = self._context._thread_local_data
        scope = state.device_name, state.device_spec
        device = self._place(arguments[1], scope[0], arguments)
        if not device.startswith(REMOTE_TASK) and self._may_be_remote(arguments):
            # TensorFlow then calls `_execute` with plain tensors.
            raise internal("eager.core")._FallbackException
        state.device_name, state.device_spec = device, self._spec_of(device)
        try:
            results = original(*arguments)
        finally:
            state.device_name, state.device_spec = scope
        if device.startswith(REMOTE_TASK):
            self._outcomes.after_op(arguments[1], results)
        return results

    def _execute(
        self, original: Any, handle: Any, scope: str, op: Any, inputs: Any, *rest: Any
    ) -> Any:
        op = self._tf.compat.as_str(op)
        device = self._place(op, scope, inputs)
        if op in self._functions:
            device, op = self._functions.way_to_call(op, device, inputs)
        if not device.startswith(REMOTE_TASK) and self._may_be_remote(inputs):
            # Remote ops run in order on the host, but a local op could overtake them, so wait.
            self._outcomes.wait()
        results = original(handle, device, op, inputs, *rest)
        if device.startswith(REMOTE_TASK):
            self._outcomes.after_op(op, results)
        return results

    def _may_be_remote(self, values: Any) -> bool:
        for value in values:
            if type(value) is self._tensor:
                may_be = is_remote(value)
            elif isinstance(value, (list, tuple)):
                may_be = self._may_be_remote(value)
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
                name = lender.default_device or LOCAL_CPU
            else:
                name = spec.replace(job="localhost", replica=0, task=0).to_string()
        return original(context, name)


def _keep_callbacks_here(patches: Patches) -> None:
    eager = internal("eager.context")

    @patches.around(internal("ops.script_ops").FuncRegistry, "__call__")
    def call_python(original: Any, *arguments: Any) -> Any:
        """Run a callback unqueued, so that it is not behind a function that waits for it."""
        unqueued = internal("eager.executor").new_executor(False, enable_streaming_enqueue=False)
        with eager.executor_scope(unqueued), eager.device(LOCAL_CPU):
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
def _local_ops() -> frozenset[str]:
    modules = (internal(f"ops.gen_{name}_ops") for name in _MODULES_OF_LOCAL_OPS)
    registry = internal("framework.op_def_registry")
    return frozenset(name for module in modules for name in vars(module) if registry.get(name))


class Functions:
    """Pins the local ops of traced functions, and wraps the functions that a server cannot start.

    A server cannot start a function that XLA compiles, nor one that runs partly on the client. So
    each of those gets a wrapper with a single call op, which sets the device for every op not
    pinned.
    """

    def __init__(self, tf: Any, host_ops: frozenset[str], patches: Patches) -> None:
        self._tf = tf
        self._local_ops = host_ops
        self._context = internal("eager.context").context()
        self._callers: dict[str, dict[str, str]] = {}  # by each function's name, and by device
        self._compiled: set[str] = set()
        self._partly_here: set[str] = set()
        patches.around(type(self._context), "add_c_function")(self._add)
        patches.around(type(self._context), "remove_function")(self._remove)

    def __contains__(self, name: str) -> bool:
        return name.startswith(("__inference", "__forward", "__backward"))

    def way_to_call(self, name: str, device: str, inputs: Any) -> tuple[str, str]:
        """Return the device that is to start a function, and the name of the function to start."""
        if not device.startswith(REMOTE_TASK):
            return device, name
        if name not in self._callers:  # it was traced before the loan
            self._examine(self._context.get_function_def(name))
        handles = (self._tf.resource, self._tf.variant)
        is_partly_local = name in self._partly_here or any(
            x.dtype in handles and not is_remote(x) for x in inputs
        )
        if not (is_partly_local or name in self._compiled):
            return device, name
        callers = self._callers[name]
        if device not in callers:
            caller = _caller_of(self._context.get_function_def(name), device)
            caller.signature.name += f"_caller_{len(callers)}"
            self._context.add_function_def(caller)
            callers[device] = caller.signature.name
        return LOCAL_CPU if is_partly_local else device, callers[device]

    def _add(self, original: Any, context: Any, function: Any) -> None:
        with internal("framework.c_api_util").tf_buffer() as buffer:
            session = internal("client.pywrap_tf_session")
            session.TF_FunctionToFunctionDef(function, buffer)
            content = session.TF_GetBuffer(buffer)
        definition = internal("eager.context").function_pb2.FunctionDef.FromString(content)
        is_changed = False
        for node in definition.node_def:
            if (device := self._device_for(node)) != node.device:
                node.device, is_changed = device, True
        self._examine(definition)
        if is_changed:
            context.add_function_def(definition)
        else:
            original(context, function)

    def _remove(self, original: Any, context: Any, name: Any) -> None:
        name = self._tf.compat.as_str(name)
        for each in (*self._callers.pop(name, {}).values(), name):
            original(context, each)

    def _device_for(self, node: Any) -> str:
        """Return a node's device without the host's name, which would end up in an export."""
        if node.op in self._local_ops:
            return LOCAL_CPU
        _, gpu, number = node.device.rpartition("/device:GPU:")
        if gpu:
            return str(gpu + number)
        return "" if node.device.startswith(REMOTE_TASK) else str(node.device)

    def _examine(self, definition: Any) -> None:
        name = definition.signature.name
        self._callers.setdefault(name, {})
        if _COMPILE in definition.attr and definition.attr[_COMPILE].b:
            self._compiled.add(name)
        for node in definition.node_def:
            values = node.attr.values()
            called = [
                node.op,
                *(f.name for value in values for f in (value.func, *value.list.func)),
            ]
            if "localhost" in node.device or self._partly_here.intersection(called):
                self._partly_here.add(name)
                return


def _caller_of(function: Any, device: str) -> Any:
    caller = type(function)(signature=function.signature)
    signature = caller.signature
    for number, attributes in function.arg_attr.items():
        caller.arg_attr[number].CopyFrom(attributes)
    call = caller.node_def.add(name="ferry_call", op="StatefulPartitionedCall", device=device)
    call.input.extend(argument.name for argument in signature.input_arg)
    call.attr["f"].func.name = signature.name
    if _COMPILE in function.attr:
        call.attr[_COMPILE].CopyFrom(function.attr[_COMPILE])
    for name, arguments in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
        call.attr[name].list.SetInParent()
        call.attr[name].list.type.extend(argument.type for argument in arguments)
    for number, result in enumerate(signature.output_arg):
        caller.ret[result.name] = f"{call.name}:output:{number}"
    signature.control_output[:] = [call.name]
    caller.control_ret[call.name] = call.name
    return caller
