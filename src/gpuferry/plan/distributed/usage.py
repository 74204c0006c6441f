"""What a script does with its framework, as far as its text and that of its own modules shows."""

import re
from typing import NamedTuple

from gpuferry.core.model.topology import HOROVOD, JAX, KERAS, TF, TF_KERAS, TORCHRUN
from gpuferry.plan.needs import imports
from gpuferry.plan.spec import Spec

# TensorFlow is last, since scripts of the others import it to read data.
_IMPORTS = {
    HOROVOD: {"horovod"},
    TORCHRUN: {"torch", "lightning", "pytorch_lightning", "accelerate", "deepspeed"},
    JAX: {"jax", "flax"},
    TF: {"tensorflow", "tf_keras", "keras"},
}
_STRATEGIES = {
    HOROVOD: r"\bhorovod\b",
    TF: r"MultiWorkerMirroredStrategy|ParameterServerStrategy|ClusterSpec|TF_CONFIG"
    r"|TFConfigClusterResolver|train_and_evaluate|\bdtensor\b",
    TORCHRUN: r"init_process_group|DistributedDataParallel|init_device_mesh|\btorchrun\b"
    r"|\b(Accelerator|Fabric)\(|\bdeepspeed\b"
    r"|\A(?=[\s\S]*\b(\w*lightning|transformers|trl)\b)[\s\S]*Trainer\(",
    JAX: r"distributed\.initialize\b|jax\.distributed import",
}


class Usage(NamedTuple):
    launcher: str | None = None
    strategies: tuple[str, ...] = ()  # the launchers whose framework it spreads its work with
    mirrors: bool = False
    coordinates: bool = False  # it has a ParameterServerStrategy
    serves: bool = False  # it starts its own servers
    evaluates: bool = False
    keras: str | None = None
    fits: bool = False
    calls_torchrun: bool = False
    calls_srun: bool = False
    own_rendezvous: str | None = None  # an option of torchrun's that would override ferry's


def of(spec: Spec) -> Usage:
    code, modules = imports.own_code(spec.project, spec.project / spec.folder, spec.program)
    shell = "" if spec.program.in_python else spec.program.text(spec.project)
    text = re.sub(r"(?m)^\s*#.*", "", f"{shell}\n{code}")

    def has(pattern: str, where: str = text) -> bool:
        return bool(re.search(pattern, where))

    strategies = tuple(name for name, pattern in _STRATEGIES.items() if has(pattern))
    imported = [name for name, tops in _IMPORTS.items() if tops & modules]
    likeliest = [*(name for name in strategies if name in imported), *imported, *strategies]
    tf_keras = has(r"\b(tf|tensorflow)\.keras\b|from tensorflow import [\w, ]*\bkeras\b")
    rendezvous = re.search(
        r"--(standalone|(nnodes|node[-_]rank|master[-_]addr|rdzv[-_]endpoint)(?=[= ]+[^$\"= ]))",
        re.sub(r"(?m)^\s*#.*", "", shell),
    )
    return Usage(
        launcher=next(iter(likeliest), None),
        strategies=strategies,
        mirrors=has("MultiWorkerMirroredStrategy"),
        coordinates=has("ParameterServerStrategy"),
        serves=has(r"\bServer\(|train_and_evaluate"),
        evaluates=has("(?i)evaluator|train_and_evaluate"),
        keras=KERAS if "keras" in modules else TF_KERAS if tf_keras else None,
        fits=has(r"\.fit\("),
        calls_torchrun=has(r"\btorchrun\b|torch\.distributed\.(run|launch)", shell),
        calls_srun=has(r"(?m)^[^#]*\bsrun\b", shell),
        own_rendezvous=rendezvous[0] if rendezvous else None,
    )
