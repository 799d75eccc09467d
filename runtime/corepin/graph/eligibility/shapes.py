"""Showing that shapes fit. Engines answer with made-up numbers where a window or a matrix does not."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from corepin.graph.load import constant, fed_inputs
from corepin.graph.rows import follow_shapes
from corepin.graph.rows.sizes import Dim, Shape, Size, broadcast_from, product, quotient, times, total, unknown
from corepin.guard import Axis, Length

_WINDOWED = {"Conv", "MaxPool", "AveragePool"}
_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_TYPICAL_LENGTH = 16
_TO_THE_END = 2**31 - 1


class Shapes:
    """Symbolic shapes, and the limits on the inputs' lengths that questions about them have led to."""

    def __init__(self, model: ir.Model) -> None:
        inputs = {value: _declared(value) for value in fed_inputs(model.graph) if value.shape is not None}
        self._lengths = {
            dim: Length((Axis(str(value.name), index),))
            for value, shape in inputs.items()
            for index, dim in enumerate(shape)
            if isinstance(dim, Size)
        }
        while True:
            symbols = {axis: symbol for symbol, length in self._lengths.items() for axis in length.axes}
            given = {
                value: tuple(symbols.get(Axis(str(value.name), index), dim) for index, dim in enumerate(shape))
                for value, shape in inputs.items()
            }
            self._flows = follow_shapes(model, given)
            if not self._tie(model.graph):
                break
        self._counts = {product(flow.known_shape or ()) for flow in self._flows.values()}
        self._sources = {made: source for node in model.graph for made, source in self._resized_by(node)}

    @property
    def lengths(self) -> tuple[Length, ...]:
        return tuple(self._lengths.values())

    def of(self, value: ir.Value | None) -> Shape | None:
        return self._flows[value].known_shape if value in self._flows else None

    def elements(self, value: ir.Value | None) -> list[object] | None:
        content = self._flows[value].content if value in self._flows else None
        return None if content is None else list(content.flat)

    def typical_count(self, shape: Shape | None) -> int:
        size = product(shape or ())
        return size if isinstance(size, int) else size.factor * _TYPICAL_LENGTH ** sum(dict(size.powers).values())

    def counts_elements(self, size: object) -> bool:
        """Whether it is at most the size of some tensor, and so fits 32 bits."""
        return isinstance(size, Size) and any(quotient(count, size) is not None for count in self._counts)

    def fit(self, node: ir.Node) -> bool:
        """Whether the node's tensors surely fit each other and are not empty, wherever engines do not check that."""
        shapes = [() if value is None else self.of(value) for value in (*node.inputs, node.outputs[0])]
        given = [shape for shape in shapes if shape is not None]
        operands = given[:1] if node.op_type == "Resize" else given[:-1]
        dims = (dim for shape in (*operands, given[-1]) for dim in shape)
        if len(given) < len(shapes) or any(isinstance(dim, int) and dim < 1 for dim in dims):
            return False
        first, attributes = given[0], node.attributes
        match node.op_type:
            case "Conv" | "ConvTranspose":
                return self._convolution_fits(node, first, given[1])
            case "MaxPool" | "AveragePool":
                return self._pool_fits(node)
            case "BatchNormalization" | "InstanceNormalization" | "GroupNormalization":
                divides = quotient(given[1][0], attributes.get_int("num_groups", 1)) is not None
                return divides and self._one_each(first[1], node.inputs[1:])
            case "LayerNormalization" | "RMSNormalization" | "BiasGelu" | "FastGelu":
                last_only = attributes.get_int("axis", -1) in (-1, len(first) - 1)
                return last_only and self._one_each(first[-1], node.inputs[1:])
            case "SkipLayerNormalization":
                return len(first) in (2, 3) and first == given[1] and self._one_each(first[-1], node.inputs[2:])
            case "QuantizeLinear" | "DequantizeLinear":
                single = all(product(shape) == 1 for shape in operands[1:])
                return single or self._one_each(first[attributes.get_int("axis", 1)], node.inputs[1:])
            case "MatMul":
                return self._require_equal(first[-1], given[1][-2:][0])
            case "Gemm":
                inner = first[1 - attributes.get_int("transA", 0)], given[1][attributes.get_int("transB", 0)]
                biases_fit = all(self._spreads_over(bias, given[-1]) for bias in operands[2:])
                return len(first) == len(given[1]) == 2 and biases_fit and self._require_equal(*inner)
            case "PRelu":
                return self._spreads_over(given[1], first)
            case "LSTM" | "GRU":
                state = (given[2][0], first[1], given[2][2])
                return set(operands[5:]) <= {(), state} and self._require_equal(first[2], given[1][2])
            case "Attention":
                (batch, heads, queries, width), keys = first, given[1][2]
                alike = given[1] == (batch, heads, keys, width) and given[2][:-1] == given[1][:-1]
                scores, masks = (batch, heads, queries, keys), operands[3:4]
                return alike and all(mask[-1:] == (keys,) and self._spreads_over(mask, scores) for mask in masks)
            case "DepthToSpace":
                return len(first) == 4 and quotient(first[1], attributes.get_int("blocksize", 1) ** 2) is not None
            case "Expand" | "Tile" | "ConstantOfShape":
                # A size that is worked out by a sum or a difference may be zero, or negative.
                sizes = self.elements(node.inputs[-1]) or [None]
                return all(isinstance(size, Size) or (isinstance(size, int) and size > 0) for size in sizes)
            case "Reshape":
                return self._reshape_fits(node, first, given[-1])
            case "Squeeze":
                axes = self.axes(node) or [axis for axis, dim in enumerate(first) if dim == 1 or isinstance(dim, Size)]
                return len(first) - len(axes) == len(given[-1]) and all(self._require_equal(first[a], 1) for a in axes)
            case name if name == "Unsqueeze" or name.startswith("Reduce"):
                axes, rank = self.axes(node), max(len(first), len(given[-1]))
                return len({range(rank)[axis] for axis in axes}) == len(axes) and bool(axes or len(operands) == 1)
            case "Gather" if (indices := constant(node.inputs[1])) is not None:
                needed = max(int(indices.max()) + 1, -int(indices.min()))
                return self._require_least(first[attributes.get_int("axis", 0)], needed)
            case "Slice":
                return self._slice_keeps_something(node, first, given[-1])
            case "Split":
                axis = attributes.get_int("axis", 0)
                lengths = [(self.of(value) or ())[axis] for value in node.outputs]
                return isinstance(first[axis], int) and 0 not in lengths and total(lengths) == first[axis]
            case "Pad":
                pads = self._numbers(node.inputs[1])
                if len(pads) != 2 * len(first) or min(pads) < 0:
                    return False
                mirrored = zip(first * 2, pads, strict=True) if attributes.get_string("mode") == "reflect" else ()
                return all(self._require_least(dim, pad + 1) for dim, pad in mirrored)
            case "Resize":
                # At other scales, rounding decides which pixel is nearest.
                scales = [quotient(after, before) for before, after in zip(first, given[-1], strict=True)]
                whole = all(isinstance(each, int) for each in scales) and len(scales) == 4 and scales[:2] == [1, 1]
                return whole and (self.elements(node.inputs[2]) or scales) == scales
        return True

    def _numbers(self, value: ir.Value | None) -> list[int]:
        """Empty unless every element is known."""
        elements = self.elements(value) or []
        numbers = [each for each in elements if isinstance(each, int)]
        return numbers if numbers == elements else []

    def axes(self, node: ir.Node) -> list[int]:
        return self._numbers(node.inputs[1]) if node.inputs[1:] else list(node.attributes.get_ints("axes", ()))

    def _one_each(self, dim: Dim, parameters: Sequence[ir.Value | None]) -> bool:
        """Whether each parameter is a vector with a number for each position along that axis."""
        shapes = (self.of(value) or () for value in parameters if value is not None)
        return all(len(shape) == 1 and self._require_equal(dim, shape[0]) for shape in shapes)

    def _spreads_over(self, shape: Shape, target: Shape) -> bool:
        pairs = zip(reversed(shape), reversed(target), strict=False)
        return len(shape) <= len(target) and all(dim == 1 or self._require_equal(dim, wanted) for dim, wanted in pairs)

    def _reshape_fits(self, node: ir.Node, before: Shape, after: Shape) -> bool:
        """Engines check a Reshape, unless they have merged it with the next."""
        if product(before) == product(after):
            return True
        merged = any(reader.op_type in _RESHAPES for reader in node.outputs[0].consumers())
        return not merged and isinstance(product(before), Size)

    def _convolution_fits(self, node: ir.Node, data: Shape, weights: Shape) -> bool:
        group, kernel = node.attributes.get_int("group", 1), weights[2:]
        channels = (times(weights[1], group), weights[0])
        taken, made = channels if node.op_type == "Conv" else channels[::-1]
        if quotient(weights[0], group) is None or tuple(node.attributes.get_ints("kernel_shape", kernel)) != kernel:
            return False
        if not (self._require_equal(data[1], taken) and self._one_each(made, node.inputs[2:])):
            return False
        if node.op_type == "Conv":
            return self._windows_fit(node)
        windows = self._windows(node)
        return windows is not None and all(reach > 0 for _, _, reach in windows)

    def _pool_fits(self, node: ir.Node) -> bool:
        """With `ceil_mode`, engines disagree on a last window that would start beyond the data."""
        kernel, attributes = node.attributes.get_ints("kernel_shape", ()), node.attributes
        strides = attributes.get_ints("strides", ())
        ends = attributes.get_ints("pads", [0] * 2 * len(kernel))[len(kernel) :]
        overhangs = any(stride + end > width for stride, end, width in zip(strides, ends, kernel, strict=False))
        return not (overhangs and attributes.get_int("ceil_mode", 0) == 1) and self._windows_fit(node)

    def _windows_fit(self, node: ir.Node) -> bool:
        windows = self._windows(node)
        return windows is not None and all(self._require_least(dim, reach) for dim, _, reach in windows)

    def _slice_keeps_something(self, node: ir.Node, before: Shape, after: Shape) -> bool:
        starts, ends = self._numbers(node.inputs[1]), self.elements(node.inputs[2]) or []
        axes, steps = (*node.inputs, None, None)[3:5]
        for start, end, axis, step in zip(
            starts,
            ends,
            self._numbers(axes) if axes else range(len(ends)),
            self._numbers(steps) if steps else [1] * len(ends),
            strict=True,
        ):
            to_the_end = isinstance(end, int) and end >= _TO_THE_END
            past_start = (isinstance(end, Size) and start == 0) or (isinstance(end, int) and end > start >= 0)
            dropped = -end if isinstance(end, int) and end < 0 <= start else 0
            keeps, least = step > 0 and (to_the_end or past_start or dropped), start + dropped + 1
            if not isinstance(after[axis], int) and not (keeps and self._require_least(before[axis], least)):
                return False
        return bool(starts)

    def _require_equal(self, first: Dim, second: Dim) -> bool:
        """Whether that is certain, or can be checked on the inputs, as it then is."""
        for symbol, number in ((first, second), (second, first)):
            if isinstance(symbol, Size) and symbol in self._lengths and isinstance(number, int):
                length = self._lengths[symbol]
                self._lengths[symbol] = replace(length, least=max(length.least, number), most=min(length.most, number))
                return True
        return first == second

    def _require_least(self, dim: Dim, least: int) -> bool:
        """Whether that is certain for a tensor that is not empty, or can be checked on the inputs, as it then is."""
        if isinstance(dim, int) or least <= 1:
            return not isinstance(dim, int) or dim >= least
        if dim in self._lengths:
            self._lengths[dim] = replace(self._lengths[dim], least=max(self._lengths[dim].least, least))
            return True
        if dim in self._sources:
            source, stride, reach = self._sources[dim]
            return self._require_least(source, (least - 1) * stride + reach)
        if dim.factor > 1:
            return self._require_least(replace(dim, factor=1), math.ceil(least / dim.factor))
        # A set has no order, and the limits must be the same in every process.
        members = [each for each in (*self._lengths, *self._sources) if each in broadcast_from(dim) - {dim}]
        return any(self._require_least(member, least) for member in members)

    def _windows(self, node: ir.Node) -> list[tuple[Dim, int, int]] | None:
        """For each spatial axis: its length, the stride, and the length that the first window needs."""
        attributes, shape = node.attributes, self.of(node.inputs[0])
        kernel = attributes.get_ints("kernel_shape") or (self.of(node.inputs[1]) or ())[2:]
        if shape is None or len(kernel) != len(shape) - 2:
            return None
        rank, padding = len(kernel), attributes.get_string("auto_pad", "NOTSET")
        strides, dilations = (attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
        pads = attributes.get_ints("pads", [0] * 2 * rank) if padding == "NOTSET" else [0] * 2 * rank
        windows = []
        for axis, width in enumerate(kernel):
            if not isinstance(width, int):
                return None
            reach = 1 if padding.startswith("SAME") else dilations[axis] * (width - 1) + 1 - sum(pads[axis::rank])
            windows.append((shape[2 + axis], strides[axis], reach))
        return windows

    def _resized_by(self, node: ir.Node) -> Iterator[tuple[Size, tuple[Dim, int, int]]]:
        """Each new length that the node makes, with the window that it comes from."""
        made = (self.of(node.outputs[0]) or ()) if node.outputs and not node.domain else ()
        windows: list[tuple[Dim, int, int]] = []
        if made and node.op_type in _WINDOWED:
            windows = self._windows(node) or []
        elif made and node.op_type == "ConvTranspose":
            windows = [(dim, 1, 1) for dim, _, reach in self._windows(node) or () if reach > 0]
        elif made and node.op_type == "Pad" and len(node.inputs) in (2, 3):
            pads = self._numbers(node.inputs[1])
            shape = self.of(node.inputs[0]) or ()
            if len(pads) == 2 * len(shape):
                windows = [(dim, 1, 1 - sum(pads[axis :: len(shape)])) for axis, dim in enumerate(shape)]
        if len(windows) >= len(made) - 2:
            for dim, window in zip(reversed(made), reversed(windows), strict=False):
                if isinstance(dim, Size) and dim != window[0]:
                    yield dim, window

    def _tie(self, graph: ir.Graph) -> bool:
        """Gives one symbol to input axes that meet, since their names prove nothing. Says whether any did."""
        meetings = {broadcast_from(dim) for flow in self._flows.values() for dim in flow.known_shape or ()}
        for node in graph:
            first, second = map(self.of, node.inputs) if node.op_type == "MatMul" else (None, None)
            if first and second:
                meetings.add(broadcast_from(first[-1]) | broadcast_from(second[-2:][0]))
            if (node.domain, node.op_type) == ("", "Attention") and len(node.inputs) > 3:
                query, key, _, mask = (self.of(value) or () for value in node.inputs[:4])
                pairs = zip(reversed(mask), reversed((*query[:3], *key[2:3])), strict=False)
                meetings |= {broadcast_from(dim) | broadcast_from(other) for dim, other in pairs}
        before = len(self._lengths)
        for meeting in meetings:
            if symbols := [symbol for symbol in self._lengths if symbol in meeting]:
                axes = tuple(axis for symbol in symbols for axis in self._lengths[symbol].axes)
                self._lengths = {symbol: each for symbol, each in self._lengths.items() if symbol not in symbols[1:]}
                self._lengths[symbols[0]] = Length(axes)
        return len(self._lengths) < before


def _declared(value: ir.Value) -> Shape:
    return tuple(dim if isinstance(dim, int) and dim >= 0 else unknown() for dim in value.shape or ())
