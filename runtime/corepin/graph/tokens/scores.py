"""How large attention scores get, and so whether a masking value outweighs them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from corepin.graph.load import constant_tensor
from corepin.graph.rows.flow import Flow
from corepin.graph.tokens.spans import ANY, WILD, Span, span_of

WEAKEST_MASK = -1e4
"""What BERT's first exports and onnxruntime's fused attention add. A weaker value needs strict bounds on the scores."""
_OVERWHELMING_MASK = -1e30
_ANY_SCORE = 1e15
"""Stands for the scores under such a mask, which would have to come close to overflow to matter."""
_MARGIN = 4
"""For a size that is only estimated."""
_POWER_STEPS = 12
_KEEP_SIZE = {
    *("Cast", "Dropout", "Expand", "Flatten", "Gather", "GatherElements", "Gelu", "Identity", "Neg", "Relu"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_READ_ALL_WEIGHTS = {"Attention", "Conv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits"}
_SCALE_INPUT = {
    "LayerNormalization": 1,
    "RMSNormalization": 1,
    "SimplifiedLayerNormalization": 1,
    "SkipLayerNormalization": 2,
    "SkipSimplifiedLayerNormalization": 2,
    "EmbedLayerNormalization": 5,
}


@dataclass(frozen=True)
class Reach:
    """The magnitude that a tensor's elements reach."""

    size: float
    normalised: bool = False
    """If so, `size` is an estimate. If not, it is a bound."""

    def __add__(self, other: Reach) -> Reach:
        return Reach(self.size + other.size, self.normalised or other.normalised)

    def __mul__(self, other: Reach) -> Reach:
        return Reach(self.size * other.size, self.normalised or other.normalised)


_BOUNDLESS = Reach(math.inf)


def assumed_scores(mask: float, reach: Reach | None) -> Span:
    """`reach` is None where the mask is too strong to need one."""
    size = _ANY_SCORE if reach is None else reach.size * (_MARGIN if reach.normalised else 1)
    return Span(-size, size, assumed=True) if mask <= WEAKEST_MASK and size <= _ANY_SCORE else ANY


def needs_reach(mask: float) -> bool:
    return mask > _OVERWHELMING_MASK


class Weights:
    """Reads large constants, and only on demand."""

    def __init__(self, flows: Mapping[ir.Value, Flow]) -> None:
        self._flows = flows
        self._spans: dict[tuple[ir.Value, int, int], Span] = {}
        self._reaches: dict[ir.Value, Reach] = {}

    def start_over(self, binary_mask: ir.Value | None) -> None:
        self._reaches = {} if binary_mask is None else {binary_mask: Reach(1)}

    def whole(self, value: ir.Value) -> Span:
        """What a large constant holds. A matrix stays unread, since a NaN in it spoils own positions too."""
        if all(node.op_type in _READ_ALL_WEIGHTS for node in value.consumers()):
            return ANY
        span = self.rows(value, ANY) or WILD
        return ANY if span.nan and value.dtype is not None and value.dtype.is_integer() else span

    def rows(self, table: ir.Value, indices: Span) -> Span | None:
        """What a constant holds at these indices on axis 0. None if it is no constant."""
        tensor = constant_tensor(table)
        if tensor is None:
            return None
        count = tensor.shape.numpy()[0]
        inside = 0 <= indices.low < count
        key = (table, int(indices.low) if inside else 0, int(min(indices.high + 1, count)) if inside else count)
        if key not in self._spans:
            array = self._array(table)
            self._spans[key] = WILD if array is None else span_of(array[key[1] : key[2]])
        return self._spans[key]

    def reach(self, value: ir.Value | None) -> Reach:
        """Worked out backwards to the nearest lookups and normalisations. A caller's own numbers have no bound."""
        if value is None:
            return Reach(0)
        if value not in self._reaches:
            array, node = self._array(value), value.producer()
            found = Reach(span_of(array).size) if array is not None else self._made(node, value) if node else _BOUNDLESS
            self._reaches[value] = _BOUNDLESS if math.isnan(found.size) else found
        return self._reaches[value]

    def projected(self, source: ir.Value | None, weights: ir.Value | None) -> Reach:
        reach, matrix = self.reach(source), self._array(weights)
        if matrix is None or matrix.ndim != 2:
            inner = None if source is None else self._flows[source].shape[-1]
            return reach * self.reach(weights) * Reach(inner if isinstance(inner, int) else math.inf)
        return reach * Reach(_gain(matrix) if reach.normalised else float(np.linalg.norm(matrix, 1, axis=0).max()))

    def _made(self, node: ir.Node, value: ir.Value) -> Reach:
        name, inputs = node.op_type, [*node.inputs, None, None]
        if name in _SCALE_INPUT and value is node.outputs[0]:
            scale, shift = inputs[_SCALE_INPUT[name] :][:2]
            return Reach(1, normalised=True) * self.reach(scale) + self.reach(shift)
        if _normalises(node):
            return Reach(1, normalised=True)
        if name in ("Cos", "Erf", "Sigmoid", "Sin", "Softmax", "Tanh") or value.dtype == ir.DataType.BOOL:
            return Reach(1)
        if value.dtype and value.dtype.is_integer() and (name == "QuantizeLinear" or not value.dtype.is_signed()):
            # Levels say nothing of what was quantised, and an unsigned number wraps around below zero.
            return Reach(value.dtype.max + 1)
        if name == "DequantizeLinear":
            source = made_by(inputs[0], "QuantizeLinear")
            if source and tuple(source.inputs[1:]) == tuple(node.inputs[1:]):
                return self.reach(source.inputs[0]) + self.reach(inputs[1]) * Reach(0.5)
            return (self.reach(inputs[0]) + self.reach(inputs[2])) * self.reach(inputs[1])
        if name == "RotaryEmbedding":
            cos, sin = inputs[2:4] if node.domain else inputs[1:3]
            return self.reach(inputs[0]) * (self.reach(cos) + self.reach(sin))
        if name in _KEEP_SIZE:
            return self.reach(inputs[0])
        if name in ("Add", "BiasGelu", "Sub", "Sum"):
            return sum(map(self.reach, node.inputs), Reach(0))
        if name in ("Concat", "Where"):
            return max(map(self.reach, node.inputs[name == "Where" :]), key=lambda reach: reach.size)
        if name == "Mul":
            return self.reach(inputs[0]) * self.reach(inputs[1])
        if name == "Div" and (divisor := self._array(inputs[1])) is not None and divisor.all():
            return self.reach(inputs[0]) * Reach(1 / float(np.abs(divisor).min()))
        if name == "MatMul":
            averages = made_by(inputs[0], "Softmax")
            if averages and averages.attributes.get_int("axis", -1) in (-1, self._flows[value].rank - 1):
                return self.reach(inputs[1])
            return self.projected(inputs[0], inputs[1])
        if name == "MatMulNBits" and (scales := self._array(inputs[2])) is not None:
            return self._quantized_projection(node, scales)
        return _BOUNDLESS

    def _quantized_projection(self, node: ir.Node, scales: NDArray[Any]) -> Reach:
        reach, numbers = self.reach(node.inputs[0]), node.attributes
        depth, levels = numbers["K"].as_int(), 2 ** numbers.get_int("bits", 4)
        steps = np.abs(scales.reshape(numbers["N"].as_int(), -1)).mean(axis=1).max()
        # A block's largest weight takes half of the levels, and a usual one under half of that.
        gain = steps * levels * (math.sqrt(depth) / 4 if reach.normalised else depth + numbers["block_size"].as_int())
        return reach * Reach(float(gain)) + sum(map(self.reach, node.inputs[5:]), Reach(0))

    def _array(self, value: ir.Value | None) -> NDArray[Any] | None:
        if node := made_by(value, "DequantizeLinear"):
            return self._dequantized(node)
        tensor = None if value is None else constant_tensor(value)
        if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.dtype.bitwidth < 8:
            return None
        if isinstance(tensor, ir.ExternalTensor):
            # onnx-ir refuses links; `open_model` has kept the location inside the folder.
            array = np.memmap(tensor.path, tensor.dtype.numpy(), "r", tensor.offset or 0, tensor.shape.numpy())
            return np.asarray(array)
        return tensor.numpy()

    def _dequantized(self, node: ir.Node) -> NDArray[Any] | None:
        levels, scale, zero = map(self._array, [*node.inputs, None][:3])
        if levels is None or scale is None or scale.ndim > 1 or (zero is None and any(node.inputs[2:])):
            return None
        along = [1] * levels.ndim
        if scale.size > 1:
            along[node.attributes.get_int("axis", 1)] = -1
        centred = levels.astype(np.float32) - (0 if zero is None else zero.reshape(along))
        return np.asarray(centred * scale.reshape(along))


def _gain(matrix: NDArray[Any]) -> float:
    """How much a matrix enlarges a normalised vector's elements: in its longest column, or on average over all columns
    if the vector lines up with them. The second is a bound, so the margin that two factors share is taken off it.
    """
    matrix = matrix.astype(np.float32, copy=False)
    lengths = np.linalg.norm(matrix, axis=0)
    direction = matrix[:, lengths.argmax()]
    for _ in range(_POWER_STEPS):
        image = direction / (np.linalg.norm(direction) or 1) @ matrix
        direction = matrix @ image
    return float(max(lengths.max(), np.linalg.norm(image) * math.sqrt(matrix.shape[0] / matrix.shape[1] / _MARGIN)))


def made_by(value: ir.Value | None, *operators: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node and node.op_type in operators else None


def _normalises(node: ir.Node) -> bool:
    """`x / sqrt(mean(x ** 2) + epsilon)`, as exporters write a normalisation for older operator sets."""
    if node.op_type not in ("Div", "Mul"):
        return False
    source, divisor = node.inputs
    if node.op_type == "Mul":
        inverse = made_by(divisor, "Reciprocal", "Div")
        if not inverse or (inverse.op_type == "Div" and _scalar(inverse.inputs[0]) != 1):
            return False
        divisor = inverse.inputs[-1]
    root = made_by(divisor, "Sqrt")
    shifted = root and made_by(root.inputs[0], "Add")
    mean = shifted and _scalar(shifted.inputs[1]) > 0 and made_by(shifted.inputs[0], "ReduceMean")
    if not mean or mean.attributes.get_int("keepdims") == 0:
        return False
    square = made_by(mean.inputs[0], "Pow")
    return square is not None and square.inputs[0] is source and _scalar(square.inputs[1]) == 2


def _scalar(value: ir.Value | None) -> float:
    tensor = None if value is None else constant_tensor(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else math.nan
