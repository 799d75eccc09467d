"""Static per-channel int8. Dynamic quantisation is never used: it takes its scales from the batch, which mixes rows."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import version_converter

from corepin.engines import LoadOptions
from corepin.errors import LoadError
from corepin.model import ModelFile, open_model
from corepin.running.batch import Inputs
from corepin.running.target import load_target, reference_target
from corepin.schedule import ScheduleConfig

_PER_CHANNEL_OPSET = 13
_DENSE = ["MatMul", "Gemm"]
_CONVOLUTIONAL = [*_DENSE, "Conv", "Add", "Concat", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool"]
_QUANTISED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits"}
_SPARED_SHARE = 1 / 3
_RANKING_SAMPLES = 8
_LARGEST_BYTES = 2**31


def quantize(
    model: ModelFile, samples: Sequence[Inputs], destination: Path, partly: bool, keep_tensors: bool
) -> ModelFile:
    """`partly` spares the layers that int8 suits least. `keep_tensors` keeps intermediate tensors what they were."""
    from onnxruntime.quantization import QuantType, quantize_static

    if model.size >= _LARGEST_BYTES:
        raise LoadError("the model is larger than 2 GB")
    options = LoadOptions()
    proto = onnx.load(model.without_links(options.cache).path)
    if any(node.op_type in _QUANTISED for node in proto.graph.node):
        raise LoadError("the model is already quantised")
    if next(each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")) < _PER_CHANNEL_OPSET:
        proto = version_converter.convert_version(proto, _PER_CHANNEL_OPSET)
    # The quantiser picks nodes by name, and names are optional.
    for index, node in enumerate(proto.graph.node):
        node.name = f"{node.name or node.op_type}_{index}"
    weights = {each.name for each in proto.graph.initializer if each.data_type == onnx.TensorProto.FLOAT}
    products = [node for node in proto.graph.node if node.op_type in ("Conv", *_DENSE)]
    layers = [node for node in products if node.input[1] in weights and node.input[0] not in weights]
    if partly:
        layers = _most_suited(model, layers, samples[:_RANKING_SAMPLES])
    if not layers:
        raise LoadError("the model has no float32 convolution or dense layer to quantise")
    remaining = iter(samples)
    quantize_static(
        proto,
        destination,
        SimpleNamespace(get_next=lambda: next(remaining, None)),
        # Between convolutions, staying in int8 saves conversions. A transformer's sums have outliers that it ruins.
        op_types_to_quantize=_CONVOLUTIONAL if any(node.op_type == "Conv" for node in layers) else _DENSE,
        nodes_to_exclude=list({node.name for node in products} - {node.name for node in layers}),
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights overflow without a word.
        # Weights get 7 bits on every machine, since the file may be served on another.
        reduce_range=True,
        extra_options={"OpTypesToExcludeOutputQuantization": _DENSE, "QDQKeepRemovableActivations": keep_tensors},
    )
    return open_model(destination)


def _most_suited(model: ModelFile, layers: list[onnx.NodeProto], samples: Sequence[Inputs]) -> list[onnx.NodeProto]:
    """One scale covers a layer's whole input, so a few large values leave few steps for the usual ones."""
    fed = samples[0].keys()
    inner = tuple({node.input[0] for node in layers} - fed)
    network = load_target(model, reference_target(model, ScheduleConfig()), LoadOptions(save_tensors=inner))
    runner = network.open_lane()
    spread = dict.fromkeys((*inner, *fed), 0.0)
    for sample in samples if inner else ():
        for name, values in zip(inner, runner(sample, inner), strict=True):
            spread[name] += float(np.ptp(values) / (np.abs(values).mean() or 1))
    ranked = sorted(layers, key=lambda node: spread[node.input[0]])
    return ranked[: int(len(ranked) * (1 - _SPARED_SHARE))]
