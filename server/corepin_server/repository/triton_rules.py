"""What each field of a `config.pbtxt` means here: honoured, ignored or refused."""

from __future__ import annotations

from collections.abc import Iterator

from corepin.errors import ConfigError, quote
from corepin.model import ONNX, REFERENCE_ENGINES
from corepin.schedule import MAX_THREADS
from corepin.settings import DEFAULT_SCHEDULE
from corepin_server.proto import pb

_SUFFIXES = {
    "onnxruntime": (ONNX,),
    "onnxruntime_onnx": (ONNX,),
    "openvino": (".xml", ONNX),
    "python": (".py",),
}
_THREAD_PARAMETERS = ("intra_op_thread_count", "INFERENCE_NUM_THREADS", "CPU_THREADS_NUM")
_TUNING = ("optimization", "cc_model_filenames", "metric_tags", "response_cache", "model_metrics", "runtime")
_GROUP_TUNING = ("profile", "rate_limiter", "secondary_devices", "host_policy", "passive")
_REFUSED = {
    "sequence_batching": "keep the state in the client and pass it as inputs",
    "ensemble_scheduling": "chain the steps in a Python model",
    "batch_input": "make it an ordinary input",
    "batch_output": "make it an ordinary output",
    "allow_ragged_batch": "export the model with a batch dimension",
    "is_shape_tensor": "export the model to ONNX, where shapes are ordinary tensors",
    "is_non_linear_format_io": "export the model to ONNX, where tensors are row-major",
    "model_operations": "export the model with standard operators",
    "model_repository_agents": "run the agent's step before corepin starts, and remove the section",
    "decoupled": "give exactly one response to each request",
}
_LISTS = ("model_operations", "model_repository_agents")
"""Empty, these sections ask for nothing."""


def check_supported(config: pb.ModelConfig) -> None:
    """Refuse what would change answers if it were ignored."""
    for message in (config, config.model_transaction_policy, *config.input, *config.output):
        for field, value in message.ListFields():
            if field.name in _REFUSED and not (field.name in _LISTS and not value.ListFields()):
                raise ConfigError(f"corepin does not support {field.name}; {_REFUSED[field.name]}")
    if config.max_batch_size < 0:
        raise ConfigError(f"max_batch_size is {config.max_batch_size}; expected 0 or more")


def model_suffixes(config: pb.ModelConfig) -> tuple[str, ...]:
    """The formats that the model file may have."""
    field, name = ("backend", config.backend) if config.backend else ("platform", config.platform)
    if not name:
        return tuple(REFERENCE_ENGINES)
    if name.lower() not in _SUFFIXES:
        raise ConfigError(
            f"corepin has no {field} {quote(name)}, only {', '.join(_SUFFIXES)}; "
            'export the model to ONNX and write backend: "onnxruntime"'
        )
    return _SUFFIXES[name.lower()]


def implied_settings(config: pb.ModelConfig) -> Iterator[tuple[str, object]]:
    """Keys of corepin.yaml with their values. Never `batching.enabled`: only the row check turns batching on."""
    schedule = f"schedules.{DEFAULT_SCHEDULE}"
    groups = [group for group in config.instance_group if not group.passive]
    on_gpu = [group for group in groups if group.kind == pb.ModelInstanceGroup.KIND_GPU or group.gpus]
    if any(group.count < 0 or min(group.gpus, default=0) < 0 for group in groups):
        raise ConfigError("instance_group has a negative count or GPU number; expected 0 or more")
    if on_gpu:
        yield f"{schedule}.type", "cuda"
        yield f"{schedule}.backup_type", "cpu"
        if on_gpu[0].gpus:
            yield f"{schedule}.backend_config.device_id", on_gpu[0].gpus[0]
    elif groups and all(group.kind == pb.ModelInstanceGroup.KIND_CPU for group in groups):
        yield f"{schedule}.type", "cpu"
    if any(group.count for group in on_gpu or groups):
        yield f"{schedule}.lanes", min(sum(group.count or 1 for group in on_gpu or groups), MAX_THREADS)
    for name in _THREAD_PARAMETERS:
        if name in config.parameters and (threads := _thread_count(name, config.parameters[name].string_value)):
            yield f"{schedule}.num_threads", threads
    if config.max_batch_size:
        yield "batching.max_batch_size", min(config.max_batch_size, MAX_THREADS)


def ignored_settings(config: pb.ModelConfig) -> Iterator[str]:
    yield from (field.name for field, _ in config.ListFields() if field.name in _TUNING)
    yield from (f"dynamic_batching.{field.name}" for field, _ in config.dynamic_batching.ListFields())
    for group in config.instance_group:
        yield from (f"instance_group.{field.name}" for field, _ in group.ListFields() if field.name in _GROUP_TUNING)
        if len(group.gpus) > 1:
            yield "instance_group.gpus after the first"
    yield from (f"parameters.{quote(key)[1:-1]}" for key in sorted(config.parameters) if key not in _THREAD_PARAMETERS)
    yield from ("input.optional" for tensor in config.input if tensor.optional)


def _thread_count(name: str, text: str) -> int:
    digits = text.strip().removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 10 and int(digits) <= MAX_THREADS):
        raise ConfigError(f"parameter {name} is {quote(text)}; expected a whole number from 0 to {MAX_THREADS}")
    return int(digits)
