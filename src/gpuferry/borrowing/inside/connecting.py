"""Connects to the host's server as late as possible, so a script can first configure itself."""

from __future__ import annotations

import functools
import gc
import os
import tempfile
import threading
from contextlib import suppress
from typing import Any

from gpuferry.borrowing.inside import gpus, kernels, placement
from gpuferry.borrowing.inside.lender import LOCAL_CPU, Lender
from gpuferry.borrowing.inside.patches import Patches, internal
from gpuferry.runtime.services import listening, privacy, relay

_FOR_THE_HOST = (
    *("TF_DETERMINISTIC_OPS", "TF_CUDNN_DETERMINISTIC", "TF_CUDNN_USE_AUTOTUNE", "TF_XLA_FLAGS"),
    *("TF_FORCE_GPU_ALLOW_GROWTH", "TF_GPU_ALLOCATOR", "TF_GPU_THREAD_MODE"),
)

# The address of this process's own server. It cannot be stopped, so every loan reuses it.
_own_address: list[str] = []
_own_folder = functools.lru_cache(None)(listening.socket_folder)


def install(tf: Any, lender: Lender, patches: Patches) -> None:
    context = internal("eager.context").context()
    gpus.install(tf, lender, patches)
    placement.install(tf, lender, patches)
    if context._initialized:
        _connect(tf, lender, patches)
        return
    connecting, has_begun, is_done = threading.RLock(), threading.Event(), threading.Event()

    @patches.around(context, "ensure_initialized")
    def ensure_initialized(original: Any) -> None:
        if not is_done.is_set():
            with connecting:  # reentrant, since `_connect` calls this too; other threads wait
                if not has_begun.is_set():
                    has_begun.set()
                    try:
                        _connect(tf, lender, patches)
                        is_done.set()
                    except BaseException as error:
                        lender.default_device, lender.failure = "", repr(error)
                # Raise SystemExit, since a script might catch and ignore an Exception.
                if lender.failure:
                    raise SystemExit(f"error: could not use the borrowed GPU: {lender.failure}")
        original()


def _connect(tf: Any, lender: Lender, patches: Patches) -> None:
    context = internal("eager.context").context()
    variables = {name: os.environ[name] for name in _FOR_THE_HOST if name in os.environ}
    worker = lender.ask("start", gpus.settings(tf), variables)
    gpus.pass_on_switches(tf, lender)
    if not lender.lends_cpu:
        kernels.register_host_kernels(tf, lender)
    # `placement` waits for results instead.
    os.environ["TF_REMOTE_HANDLE_SKIP_WAIT_FOR_READY"] = "true"
    privacy.use_relay(lender.relay_url)
    patches.on_undo(os.environ.pop, "grpc_proxy", None)
    own_socket = os.path.join(_own_folder().name, relay.CLIENT)
    os.symlink(own_socket, os.path.join(lender.socket_folder, relay.CLIENT))
    if _own_address:  # from an earlier loan
        context.update_server_def(_cluster(tf, worker))
    else:
        with privacy.private_port(own_socket) as port:
            _own_address.append(f"{relay.CLIENT}:{port}")
            context.set_server_def(_cluster(tf, worker))
            context.ensure_initialized()
    patches.on_undo(_leave, tf)
    gpus.name_logical_devices(tf, lender)
    _prove_that_files_stay(tf)


def _leave(tf: Any) -> None:
    context = internal("eager.context").context()
    with suppress(tf.errors.OpError):
        context.update_server_def(_cluster(tf, None))
    context._clear_caches()
    internal("eager.context")._device_parsing_cache.clear()


def _cluster(tf: Any, worker: str | None) -> Any:
    jobs = {"localhost": _own_address, **({"worker": [worker]} if worker else {})}
    return tf.train.ServerDef(
        cluster=tf.train.ClusterSpec(jobs).as_cluster_def(),
        job_name="localhost",
        protocol="grpc",
        default_session_config=internal("eager.context").context().config,
    )


def would_spoil_variables() -> bool:
    """Say whether variables exist that the first loan would break.

    The first loan replaces the local devices, and TensorFlow then silently ignores whatever is
    assigned to a variable that was made on them.
    """
    if _own_address or not internal("eager.context").context()._initialized:
        return False
    gc.collect()
    variable = internal("ops.resource_variable_ops").BaseResourceVariable
    return any(issubclass(type(each), variable) for each in gc.get_objects())


def _prove_that_files_stay(tf: Any) -> None:
    """Check that file ops run on this machine.

    If a TensorFlow release moved what `placement` patches, files would be written on the host and
    lost.
    """
    with tempfile.NamedTemporaryFile() as file, tf.init_scope():
        eager = tf.io.read_file(file.name)
        traced = tf.function(lambda: tf.io.read_file(file.name), autograph=False)
        name = traced.get_concrete_function().name
        nodes = internal("eager.context").context().get_function_def(name).node_def
    if {eager.device, *(node.device for node in nodes if node.op == "ReadFile")} != {LOCAL_CPU}:
        raise RuntimeError(f"TensorFlow {tf.__version__} would put files on the host")
