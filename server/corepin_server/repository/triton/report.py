"""What the model-config endpoint says."""

from __future__ import annotations

from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from corepin.signature import Signature
from corepin_server.proto import pb
from corepin_server.repository.triton.config import TritonConfig
from corepin_server.repository.triton.view import config_type


def model_config(
    name: str, platform: str, signature: Signature, triton: TritonConfig | None, batch_rows: int, lanes: int
) -> pb.ModelConfig:
    """The file, if any, completed from what is being served.

    `signature` is the one in the model's metadata. `batch_rows` is the most rows in a batch, or 0 with batching off.
    """
    config = triton.message() if triton else pb.ModelConfig()
    config.name, config.platform = name, platform
    config.backend = config.backend or platform.partition("_")[0]
    if config.version_policy.WhichOneof("policy_choice") is None:
        config.version_policy.latest.num_versions = 1
    if not (triton and triton.unbatched):
        config.max_batch_size = config.max_batch_size or batch_rows
    if not all(spec.shape is None or spec.shape[:1] == (-1,) for spec in (*signature.inputs, *signature.outputs)):
        config.max_batch_size = 0
    if config.max_batch_size and batch_rows > 1:
        config.dynamic_batching.SetInParent()
    else:
        config.ClearField("dynamic_batching")
    _complete_tensors(config, signature)
    kind = next((group.kind for group in config.instance_group if group.kind), pb.ModelInstanceGroup.KIND_CPU)
    config.ClearField("instance_group")
    config.instance_group.add(name=f"{name}_0", kind=kind, count=lanes)
    return config


def config_json(config: Message) -> dict[str, Any]:
    """Triton's form. Protobuf's own JSON writes 64-bit integers as strings, which perf_analyzer cannot read."""
    plain: dict[str, Any] = {}
    for field in config.DESCRIPTOR.fields:
        value = getattr(config, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            entry = field.message_type.fields_by_name["value"]
            plain[field.name] = {str(key): _plain(entry, value[key]) for key in sorted(value)}
        elif field.has_presence:
            if config.HasField(field.name):
                plain[field.name] = _plain(field, value)
        elif isinstance(value, str | int | float):
            plain[field.name] = _plain(field, value)
        else:
            plain[field.name] = [_plain(field, item) for item in value]
    return plain


def _plain(field: Any, value: Any) -> Any:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        return config_json(value)
    if field.type == FieldDescriptor.TYPE_ENUM and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value


def _complete_tensors(config: pb.ModelConfig, signature: Signature) -> None:
    written = pb.ModelConfig(input=config.input, output=config.output)
    for kind, specs in (("input", signature.inputs), ("output", signature.outputs)):
        declared = {tensor.name: tensor for tensor in getattr(written, kind)}
        config.ClearField(kind)  # type: ignore[arg-type]
        for spec in specs:
            tensor = getattr(config, kind).add()
            if spec.name in declared:
                tensor.CopyFrom(declared[spec.name])
            tensor.name, tensor.data_type = spec.name, config_type(spec.datatype)
            tensor.dims[:] = (-1,) if spec.shape is None else spec.shape[bool(config.max_batch_size) :]
    for tensor in config.input:
        tensor.optional = False
