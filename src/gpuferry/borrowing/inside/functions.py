"""Pins the local ops of traced functions, and wraps the functions that a server cannot start.

A server cannot start a function that XLA compiles, nor one with a part on the client. So each of
those is called by a function of one step, which names the device for whatever is not pinned.
"""

from __future__ import annotations

from typing import Any

from gpuferry.borrowing.inside.lender import HERE, THERE, is_there
from gpuferry.borrowing.inside.patches import Patches, internal

_COMPILE = "_XlaMustCompile"


class Functions:
    def __init__(self, tf: Any, host_ops: frozenset[str], patches: Patches) -> None:
        self._tf = tf
        self._host_ops = host_ops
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
        if not device.startswith(THERE):
            return device, name
        if name not in self._callers:  # it was traced before the loan
            self._examine(self._context.get_function_def(name))
        handles = (self._tf.resource, self._tf.variant)
        is_partly_here = name in self._partly_here or any(
            x.dtype in handles and not is_there(x) for x in inputs
        )
        if not (is_partly_here or name in self._compiled):
            return device, name
        callers = self._callers[name]
        if device not in callers:
            caller = _caller_of(self._context.get_function_def(name), device)
            caller.signature.name += f"_caller_{len(callers)}"
            self._context.add_function_def(caller)
            callers[device] = caller.signature.name
        return HERE if is_partly_here else device, callers[device]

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
        if node.op in self._host_ops:
            return HERE
        _, gpu, number = node.device.rpartition("/device:GPU:")
        return str(gpu + number if gpu else "" if node.device.startswith(THERE) else node.device)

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
