"""Deciding node by node."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence

import onnx_ir as ir

from corepin.graph.eligibility.entries import entry_of, variants_of
from corepin.graph.eligibility.facts import (
    ABSENT,
    MOVES,
    NORMALISE,
    PRODUCTS,
    SMALLEST_DIVISOR,
    Fact,
    Sign,
    clip_limits,
    fact_of_constant,
    fact_of_result,
    growth_within,
    is_data,
    scalar,
    words,
)
from corepin.graph.eligibility.masks import Masks, hiding_branch, hiding_condition
from corepin.graph.eligibility.quantised import why_not_when_quantised
from corepin.graph.eligibility.shapes import Shapes
from corepin.graph.load import constant, constant_tensor, describe, opset_of, read_by
from corepin.guard import EXACT_INTEGER

_FLOAT, _BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
_BYTE_TYPES = (ir.DataType.INT8, ir.DataType.UINT8)
_FIRST_OPSET = 7
_MOST_GROWTH = 4
"""The guard's largest float, to this power, still fits float32."""
_DAMPING_EPSILON = 9e-6
"""With the usual 1e-5, a normalisation magnifies nothing more than about 300 times."""
_ON_SIZES = MOVES | words("Cast ConstantOfShape Add Sub Mul Div Equal Where")
_ON_BOOLEANS = MOVES | words("Cast Not Where IsNaN Attention")
_SEVERAL_OUTPUTS = words("Split LSTM GRU SkipLayerNormalization")
_APPROXIMATED = words("Sigmoid Tanh Erf Softmax LogSoftmax Elu Mish Gelu FastGelu BiasGelu QuickGelu LSTM GRU")
"""Engines agree on these only to about 1e-7, however small the result."""
_KEEP_ERRORS_SMALL = (
    _APPROXIMATED
    | PRODUCTS
    | _ON_BOOLEANS
    | words(
        """Abs Add AveragePool BatchNormalization Clip DepthToSpace DequantizeLinear Dropout GlobalAveragePool
    GlobalMaxPool HardSigmoid HardSwish LeakyRelu Max MaxPool Min Mul Neg Pad PRelu QuantizeLinear ReduceMax ReduceMean
    ReduceMin ReduceSum Relu Resize Sub Sum"""
    )
)


class _RefusalError(Exception):
    """The text continues a sentence whose subject is the node."""


class Eligibility:
    """Of each top-level node of a graph from `load_graph`, for an engine whose list is `entries`."""

    def __init__(
        self,
        model: ir.Model,
        shapes: Shapes,
        entries: Collection[str],
        served: Container[ir.Value],
        replaced: Container[ir.Node],
    ) -> None:
        self._graph, self._opset, self._shapes, self._masks = model.graph, opset_of(model), shapes, Masks(shapes)
        self._entries, self._served = entries, served
        self._all_nodes = set(model.graph.all_nodes())
        self._present = {node.op_type for node in model.graph}
        self._constants: dict[ir.Value, Fact] = {}
        barred = {node: "is replaced by a kernel" for node in model.graph if node in replaced}
        self._decide(barred)
        if magnified := self._magnified():
            self._decide(magnified | barred)

    def _decide(self, barred: dict[ir.Node, str]) -> None:
        self.refused: dict[ir.Node, str] = {}
        """Why each of these stays on the reference."""
        self.steady: set[ir.Node] = set()
        """Eligible nodes that read only constants and shapes, so that any partition can have a copy."""
        self._facts: dict[ir.Value, Fact] = {}
        for node in self._graph:
            if node.outputs and constant_tensor(node.outputs[0]) is not None:
                continue
            try:
                _require(node not in barred, barred.get(node, ""))
                fact = self._result(node)
            except _RefusalError as error:
                self.refused[node] = f"{describe(node)} {error}"
            except (ArithmeticError, LookupError, TypeError, ValueError):
                self.refused[node] = f"{describe(node)} has a form that the analysis does not understand"
            else:
                self._facts |= dict.fromkeys(node.outputs, fact)
                if fact.steady:
                    self.steady.add(node)

    def _magnified(self) -> dict[ir.Node, str]:
        """The approximated functions whose tiny errors would come to matter, as in the logarithm of a Sigmoid."""
        magnifiers: dict[ir.Value, ir.Node] = {}
        barred = {}
        for node in reversed(self._graph):
            later = next((magnifiers[value] for value in node.outputs if value in magnifiers), None)
            if later is not None and node.op_type in _APPROXIMATED:
                barred[node] = f"is only approximated, and {describe(later)} can magnify the difference"
            # Terms of both signs cancel, so such a sum is no more exact on the reference.
            cancels = node.op_type in PRODUCTS and not all(self._fact(value).sign for value in node.inputs)
            for position, value in enumerate(() if cancels or node.op_type == "Shape" else read_by(node)):
                if (culprit := later if _keeps_errors_small(node, position) else node) is not None:
                    magnifiers[value] = culprit
        return barred

    def _fact(self, value: ir.Value | None) -> Fact:
        if value is None:
            return ABSENT
        if (tensor := constant_tensor(value)) is None:
            return self._facts.get(value, Fact())
        if value not in self._constants:
            self._constants[value] = fact_of_constant(tensor)
        return self._constants[value]

    def _result(self, node: ir.Node) -> Fact:
        _require(self._opset >= _FIRST_OPSET, f"is of operator set {self._opset}, which is too old")
        entry = entry_of(node, self._opset)
        _require(entry in self._entries, "is not on the engine's list" + f" as {entry}" * (":" in entry))
        self._check_types(node)
        facts = list(map(self._fact, node.inputs))
        self._check_parameters(node, facts)
        self._check_values(node, facts)
        if reason := why_not_when_quantised(node, facts, self._shapes, self._present):
            raise _RefusalError(reason)
        _require(self._shapes.fit(node), "has shapes that cannot be shown to fit")
        for variant in variants_of(node, facts, self._shapes):
            _require(variant in self._entries, f"is not on the engine's list as {variant}")
        return fact_of_result(node, facts)

    def _check_types(self, node: ir.Node) -> None:
        name, made = node.op_type, node.outputs[0]
        given = [value for value in node.inputs if value is not None]
        further = [value for value in node.outputs[1:] if value.uses() or value in self._served]
        _require(not further or name in _SEVERAL_OUTPUTS, "has a further output")
        _require(all(value.dtype is not None for value in (*given, made, *further)), "has a tensor of unknown type")
        if name == "Shape":
            _require(given[0].dtype in (_FLOAT, _BOOL, *_SIZE_TYPES), f"measures a tensor of {given[0].dtype}")
        elif name in ("QuantizeLinear", "DequantizeLinear"):
            _require(self._is_quantised_pair(node, given[0]), "is not part of a plain quantised pair")
        elif made.dtype in _SIZE_TYPES or name == "Equal":
            are_sizes = all(value.dtype in (*_SIZE_TYPES, _BOOL) and self._fact(value).steady for value in given)
            plain = name in _ON_SIZES and self._shapes.elements(made) is not None
            _require(are_sizes and plain, "works on integers that are not sizes")
        else:
            for value in (*given, made):
                is_size = value.dtype in _SIZE_TYPES and self._fact(value).steady
                is_weight = value.dtype == ir.DataType.FLOAT16 and name == "Cast" and constant_tensor(value) is not None
                is_flag = value.dtype == _BOOL and name in _ON_BOOLEANS
                _require(value.dtype == _FLOAT or is_size or is_weight or is_flag, f"works on {value.dtype}")
            if made.dtype == _BOOL and name in ("Cast", "Where"):
                _require(name == "Cast" and given[0].dtype == _BOOL, "makes Booleans")

    def _is_quantised_pair(self, node: ir.Node, given: ir.Value) -> bool:
        """Bytes never cross an edge: each is a weight, or is read only by DequantizeLinear."""
        made = node.outputs[0]
        if node.op_type == "DequantizeLinear":
            is_weight = constant_tensor(given) is not None and given.dtype in (*_BYTE_TYPES, ir.DataType.INT32)
            return made.dtype == _FLOAT and (is_weight or (given in self._facts and given.dtype in _BYTE_TYPES))
        plain = {reader.op_type for reader in made.consumers()} == {"DequantizeLinear"} and made not in self._served
        divides = self._fact(node.inputs[1]).sign >= Sign.POSITIVE
        return plain and divides and given.dtype == _FLOAT and made.dtype in _BYTE_TYPES

    def _check_parameters(self, node: ir.Node, facts: Sequence[Fact]) -> None:
        name, hiding = node.op_type, hiding_branch(node)
        for position, fact in enumerate(facts):
            _require(fact.steady or is_data(node, position), f"takes input {position} from the request")
            # Engines clamp the ends of a slice, and scale a quantised bias as a float.
            harmless = (name, position) in (("Slice", 1), ("Slice", 2), ("DequantizeLinear", 0), ("Where", hiding))
            passes = name in MOVES and is_data(node, position) and node.outputs[0].dtype in _SIZE_TYPES
            _require(not fact.extreme or harmless or passes, "has a constant that is huge or is not a number")
        if (condition := hiding_condition(node)) is not None:
            origin = self._masks.condition_origin(condition)
            _require(origin not in self._facts and constant_tensor(origin) is None, "has a mask that cannot be checked")
        if hiding:
            only = self._masks.feeds_only_softmax(node.outputs[0], self._all_nodes, self._served)
            _require(only, "gives huge numbers to more than a Softmax")
        match name:
            case "Gather":
                _require(constant(node.inputs[1]) is not None, "has indices that are not constant")
            case "Clip":
                low, high = clip_limits(node)
                _require(low <= high, "has limits that cross")
            case "ConstantOfShape":
                fill = node.attributes.get_tensor("value")
                _require(fill is None or not fact_of_constant(fill).extreme, "fills with a huge number")
            case "HardSigmoid":
                _require(node.attributes.get_float("alpha", 1.0), "has no slope")
            case "Dropout":
                _require(not any(node.inputs[2:]), "may be in training mode")
            case "Attention":
                _require(not any(node.inputs[4:]), "keeps a cache")
            case "LSTM" | "GRU":
                _require(not any((*node.inputs[4:5], *node.inputs[7:])), "has lengths or peepholes")
            case "Softmax" | "LogSoftmax" if self._opset < 13:
                rank = len(self._shapes.of(node.inputs[0]) or ())
                _require(node.attributes.get_int("axis", 1) in (-1, rank - 1), "flattens its input")

    def _check_values(self, node: ir.Node, facts: Sequence[Fact]) -> None:
        first, on_sizes = facts[0], node.outputs[0].dtype in _SIZE_TYPES
        match node.op_type:
            case "Sqrt":
                _require(first.sign, "may be given a negative number")
            case "Pow":
                exponent = scalar(node.inputs[1])
                _require(exponent in (2, 3) or (exponent == 0.5 and first.sign), "has an untested exponent")
            case "Reciprocal" | "Div":
                _require(facts[-1].sign >= Sign.POSITIVE, "may divide by zero")
                _require(not on_sizes or (first.growth <= 1 and first.sign), "divides a size that may be rounded")
            case "Mul" if on_sizes:
                for size in self._shapes.elements(node.outputs[0]) or ():
                    small = abs(size) <= EXACT_INTEGER if isinstance(size, int) else self._shapes.counts_elements(size)
                    _require(small, "makes a size that may overflow 32 bits")
            case "BatchNormalization":
                _require(facts[4].sign, "has a negative variance")
        _require(node.attributes.get_float("epsilon", 1.0) >= SMALLEST_DIVISOR, "may divide by zero")
        _require(growth_within(node, facts) <= _MOST_GROWTH, "can overflow")


def _keeps_errors_small(node: ir.Node, position: int) -> bool:
    if node.op_type in NORMALISE:
        return node.attributes.get_float("epsilon", 0.0) >= _DAMPING_EPSILON
    if node.op_type == "Cast":
        return node.outputs[0].dtype == _FLOAT
    return node.op_type in _KEEP_ERRORS_SMALL or (node.op_type, position) == ("Div", 0)


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise _RefusalError(reason)
