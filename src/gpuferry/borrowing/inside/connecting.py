"""Joining the host's server, as late as can be: until then a script may configure its runtime."""

from __future__ import annotations

import os
import tempfile
import threading
from typing import Any

from gpuferry.borrowing.inside import gpus, placement
from gpuferry.borrowing.inside.lender import HERE, Lender
from gpuferry.borrowing.inside.patches import Patches, internal
from gpuferry.runtime.services import privacy, relay

_FOR_THE_HOST = (
    *("TF_DETERMINISTIC_OPS", "TF_CUDNN_DETERMINISTIC", "TF_CUDNN_USE_AUTOTUNE", "TF_XLA_FLAGS"),
    *("TF_FORCE_GPU_ALLOW_GROWTH", "TF_GPU_ALLOCATOR", "TF_GPU_THREAD_MODE"),
)


def install(tf: Any, lender: Lender, patches: Patches) -> None:
    context = internal("eager.context").context()
    gpus.install(tf, lender, patches)
    placement.install(tf, lender, patches)
    if context._initialized:
        _connect(tf, lender)
        return
    connecting, has_begun, is_done = threading.RLock(), threading.Event(), threading.Event()

    @patches.around(context, "ensure_initialized")
    def ensure_initialized(original: Any) -> None:
        if not is_done.is_set():
            with connecting:  # connecting comes by here itself, and other threads are to wait
                if not has_begun.is_set():
                    has_begun.set()
                    _connect_or_exit(tf, lender)
                    is_done.set()
        original()


def _connect_or_exit(tf: Any, lender: Lender) -> None:
    try:
        _connect(tf, lender)
    except Exception as error:  # which a script could catch, and go on without the GPU
        raise SystemExit(f"error: could not use the borrowed GPU: {error}") from None


def _connect(tf: Any, lender: Lender) -> None:
    context = internal("eager.context").context()
    variables = {name: os.environ[name] for name in _FOR_THE_HOST if name in os.environ}
    worker = lender.ask("start", gpus.settings(tf), variables)
    gpus.pass_on_switches(tf, lender)
    os.environ["TF_REMOTE_HANDLE_SKIP_WAIT_FOR_READY"] = "true"  # `placement` waits instead
    privacy.use_relay(lender.relay_url)
    with privacy.private_port(os.path.join(lender.socket_folder, relay.CLIENT)) as port:
        cluster = tf.train.ClusterSpec(
            {"worker": [worker], "localhost": [f"{relay.CLIENT}:{port}"]}
        )
        server = tf.train.ServerDef(
            cluster=cluster.as_cluster_def(),
            job_name="localhost",
            protocol="grpc",
            default_session_config=context.config,
        )
        context.set_server_def(server)
        context.ensure_initialized()
    gpus.name_logical_devices(tf, lender)
    _prove_that_files_stay(tf)


def _prove_that_files_stay(tf: Any) -> None:
    """With a release that has moved what `placement` patches, they would be lost in silence."""
    with tempfile.NamedTemporaryFile() as file, tf.init_scope():
        eager = tf.io.read_file(file.name)
        traced = tf.function(lambda: tf.io.read_file(file.name), autograph=False)
        name = traced.get_concrete_function().name
        nodes = internal("eager.context").context().get_function_def(name).node_def
    if {eager.device, *(node.device for node in nodes if node.op == "ReadFile")} != {HERE}:
        raise RuntimeError(f"TensorFlow {tf.__version__} would put files on the host")
