"""Makes `tf.config` list the borrowed GPUs, and passes on what a script sets for them."""

from __future__ import annotations

from typing import Any

from gpuferry.borrowing.inside.lender import REMOTE_TASK, Lender
from gpuferry.borrowing.inside.patches import Patches, internal


def install(tf: Any, lender: Lender, patches: Patches) -> None:
    context = internal("eager.context").context()
    borrowed = [
        tf.config.PhysicalDevice(f"/physical_device:GPU:{number}", "GPU")
        for number in range(len(lender.gpus))
    ]
    # Put the GPUs in the context's own tables, so that its setters validate and store settings.
    for table in ("_physical_devices", "_visible_device_list"):
        context.list_physical_devices()
        own = [device for device in getattr(context, table) if device.device_type != "GPU"]
        patches.set(context, table, own + borrowed)
    patches.set(context, "_memory_growth_map", dict.fromkeys(borrowed))
    patches.set(context, "_virtual_device_map", dict(context._virtual_device_map))
    patches.on_undo(_forget_logical_devices, context)
    config = type(context).config

    def config_without_gpus(self: Any) -> Any:
        settings = config.fget(self)
        settings.device_count["GPU"] = 0
        settings.ClearField("gpu_options")
        return settings

    patches.set(type(context), "config", property(config_without_gpus))

    @patches.around(context, "get_device_details")
    def get_device_details(original: Any, device: Any) -> Any:
        if device not in borrowed:
            return original(device)
        details = lender.gpus[borrowed.index(device)].items()
        return {key: tuple(value) if isinstance(value, list) else value for key, value in details}

    @patches.around(internal("client.device_lib"), "list_local_devices")
    def list_local_devices(original: Any, *_: Any) -> Any:
        cpu = original(tf.compat.v1.ConfigProto(device_count={"GPU": 0}))[0]
        gpus = tf.config.list_logical_devices("GPU")
        return [cpu, *(type(cpu)(name=gpu.name, device_type="GPU") for gpu in gpus)]

    def on_the_host(original: Any, device: str) -> Any:
        if "GPU" not in device.upper():
            return original(device)
        context.ensure_initialized()
        there = "CPU:0" if lender.lends_cpu else device.rpartition("device:")[2]
        return lender.ask("call", f"config.experimental.{original.__name__}", there)

    for name in ("get_memory_info", "reset_memory_stats"):
        patches.around(context, name)(on_the_host)

    def switch(original: Any, is_on: bool) -> None:
        original(is_on)
        pass_on_switches(tf, lender)

    for module in ("_pywrap_determinism", "_pywrap_tensor_float_32_execution"):
        patches.around(internal(f"util.{module}"), "enable")(switch)


def settings(tf: Any) -> list[Any]:
    """Return each GPU's settings, in the form that `runtime.services.device` takes."""
    config = tf.config
    return [
        (
            gpu in config.get_visible_devices(),
            config.experimental.get_memory_growth(gpu),
            config.get_logical_device_configuration(gpu),
        )
        for gpu in config.list_physical_devices("GPU")
    ]


def pass_on_switches(tf: Any, lender: Lender) -> None:
    """Send the host the settings that TensorFlow keeps for a whole process."""
    is_deterministic = internal("util._pywrap_determinism").is_enabled()
    lender.ask(
        "switch", is_deterministic, tf.config.experimental.tensor_float_32_execution_enabled()
    )


def name_logical_devices(tf: Any, lender: Lender) -> None:
    """Give the host's GPUs the names that local ones would have. Call this once connected."""
    context = internal("eager.context").context()
    count = sum(name.startswith(f"{REMOTE_TASK}/device:GPU") for name in context._context_devices)
    if lender.lends_cpu:
        count = len(tf.config.get_visible_devices("GPU"))
    own = [d for d in context._logical_devices if "job:" not in d.name and d.device_type != "GPU"]
    borrowed = [tf.config.LogicalDevice(f"/device:GPU:{n}", "GPU") for n in range(count)]
    context._logical_devices, context._num_gpus = own + borrowed, count
    lender.default_device = lender.device(0) if count else ""


def _forget_logical_devices(context: Any) -> None:
    if context._initialized:
        context._initialize_logical_devices()
        context._logical_devices = [d for d in context._logical_devices if "job:" not in d.name]
