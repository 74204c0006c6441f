"""Patches that put a gate before each server that a framework starts in a distributed job.

A task only builds its gates, and records each in a file. The task's node admits the connections.
"""

import errno
import functools
import os
import sys
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Callable, Dict, Iterator, NoReturn, Set

gates: Any = import_module("_ferry_services.gates")

_WAY_OUT = "--trust-network runs the job with open ports"
_GRPC_FAILURE = "Could not start gRPC server"  # TensorFlow's text, which scripts compare
_TCP_STORE_ARGUMENTS = ("host_name", "port", "world_size", "is_master")

_Failure = Callable[[], Exception]

_guarded: Set[int] = set()
_listeners: Dict[int, Any] = {}


def listener(port: int) -> Any:
    """Return a socket that listens behind a gate, for a server that can be handed one."""
    port = _guard(port)
    if port not in _listeners:
        _listeners[port] = gates.listen(port)
    return _listeners[port]


def guard_tensorflow(tf: Any) -> None:
    """Guard the servers of clusters and of tf.data's service, and the profiler's."""
    if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 3):  # older servers cannot share a port
        _refuse(f"TensorFlow {tf.__version__} cannot keep its ports private")

    def internal(name: str) -> Any:
        return import_module(f"tensorflow.{name}")

    eager, definition = internal("python.pywrap_tfe"), tf.train.ServerDef
    variants = [name for name in dir(eager) if name.startswith("TFE_ContextSetServerDefWith")]
    failure = functools.partial(tf.errors.UnknownError, None, None, _GRPC_FAILURE)
    for name in ("TFE_ContextSetServerDef", "TFE_EnableCollectiveOps", *variants):
        _guard_configured(eager, name, definition, _port_in_cluster, failure)
    sessions = internal("python.client.pywrap_tf_session")
    _guard_configured(sessions, "TF_NewServer", definition, _port_in_cluster, failure)

    data = internal("python.data.experimental.service.server_lib")
    data_failure = functools.partial(RuntimeError, _GRPC_FAILURE)
    for kind, config in (("Dispatch", "DispatcherConfig"), ("Worker", "WorkerConfig")):
        native, name = data._pywrap_server_lib, f"TF_DATA_New{kind}Server"
        if hasattr(data, "service_config_pb2"):
            message = getattr(data.service_config_pb2, config)
            _guard_configured(native, name, message, lambda _: 0, data_failure)
        else:
            setattr(native, name, lambda *_: _refuse("this tf.data service cannot be kept private"))
    _guard_profiler(internal("python.profiler.profiler_v2")._pywrap_profiler)


def guard_jax(_: Any) -> None:
    """Guard the coordinator and the profiler's server."""
    distributed = import_module("jax._src.distributed")
    core = getattr(distributed, "_jax", None) or distributed.xla_extension
    start = core.get_distributed_runtime_service

    def start_behind_gate(address: str, *arguments: Any, **keywords: Any) -> Any:
        # Listen on every address: a socket on one address would take precedence over the gate.
        wanted = os.environ["JAX_COORDINATOR_ADDRESS"] if address.startswith("unix:") else address
        with _starting_grpc(int(wanted.rpartition(":")[2])) as port:
            return start(f"[::]:{port}", *arguments, **keywords)

    core.get_distributed_runtime_service = start_behind_gate
    profiler = import_module("jax._src.profiler")
    _guard_profiler(getattr(profiler, "_profiler", None) or profiler.xla_client.profiler)


def guard_torch(distributed: Any) -> None:
    """Guard every TCPStore, which is what torchrun's rendezvous and a process group both use."""
    if not distributed.is_available():
        return
    initialize = distributed.TCPStore.__init__
    network_error = getattr(distributed, "DistNetworkError", RuntimeError)

    def initialize_behind_gate(self: Any, *arguments: Any, **keywords: Any) -> None:
        given = dict(zip(_TCP_STORE_ARGUMENTS, arguments), **keywords)
        if not given.get("is_master") or given.get("master_listen_fd") is not None:
            initialize(self, *arguments, **keywords)
            return
        if "master_listen_fd" not in initialize.__doc__:
            _refuse("PyTorch before 2.1 cannot keep its store private")
        text = f"port {given['port']}: EADDRINUSE, address already in use"
        with _taken_port_raises(lambda: network_error(text)):
            own = listener(given["port"])
        given.update(port=own.getsockname()[1], master_listen_fd=os.dup(own.fileno()))
        leading = [given.pop(name) for name in _TCP_STORE_ARGUMENTS[: len(arguments)]]
        initialize(self, *leading, *arguments[len(leading) :], **given)

    distributed.TCPStore.__init__ = initialize_behind_gate


def _guard_configured(
    module: Any, name: str, message: Any, port_of: Callable[[Any], int], failure: _Failure
) -> None:
    """Patch a function that starts a server from a serialized message which has a `port`."""
    start = getattr(module, name)

    def start_behind_gate(*arguments: Any) -> Any:
        [serialized] = [each for each in arguments if isinstance(each, bytes)]
        config = message.FromString(serialized)
        wanted = config.port or port_of(config)
        with _taken_port_raises(failure), _starting_grpc(wanted) as port:
            config.port = config.port if wanted else port
            return start(*(config.SerializeToString() if a is serialized else a for a in arguments))

    setattr(module, name, start_behind_gate)


def _port_in_cluster(definition: Any) -> int:
    [tasks] = [job.tasks for job in definition.cluster.job if job.name == definition.job_name]
    return int(tasks[definition.task_index].rpartition(":")[2])


def _guard_profiler(module: Any) -> None:
    start = module.start_server

    @functools.wraps(start)
    def start_behind_gate(wanted: int) -> Any:
        try:
            guarded = _guard(wanted)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            # Workers of one host want the same port, which the frameworks tolerate.
            guarded = _guard(0)
            print(f"ferry: port {wanted} is taken; the profiler uses {guarded}", file=sys.stderr)
        with _starting_grpc(guarded) as port:
            return start(port)

    module.start_server = start_behind_gate


@contextmanager
def _taken_port_raises(failure: _Failure) -> Iterator[None]:
    """Raise the framework's own error, which scripts and torchrun catch to try another port."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise failure() from error


@contextmanager
def _starting_grpc(wanted: int) -> Iterator[int]:
    """Yield a guarded port, and exit if the server then listens where it bypasses the gate."""
    port = _guard(wanted)
    os.environ["TF_GRPC_REUSE_PORT"] = "true"
    try:
        yield port
    finally:
        # With this left set, a child process without these hooks could listen on the port.
        os.environ.pop("TF_GRPC_REUSE_PORT", None)
    if len({each.local for each in gates.listeners_on(port)}) > 1:
        print(f"ferry: the server on port {port} is not private; {_WAY_OUT}", file=sys.stderr)
        os._exit(1)


def _guard(port: int) -> int:
    if "FERRY_EXPOSED" in os.environ:
        _refuse(os.environ["FERRY_EXPOSED"])
    if port not in _guarded:
        gate = gates.build(port)
        port = gate.getsockname()[1]
        _guarded.add(port)
        # Detach the gate, or Python would close it at exit while a native server still listens.
        name = f"gate-{os.fstat(gate.detach()).st_ino}"
        open(os.path.join(os.environ["FERRY_GATES"], name), "w").close()
    return port


def _refuse(why: str) -> NoReturn:
    sys.exit(f"ferry: {why}; {_WAY_OUT}")
