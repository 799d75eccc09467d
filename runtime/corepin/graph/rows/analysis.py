"""Follows the batch axis from a graph's inputs to its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import onnx
import onnx_ir as ir

from corepin.errors import quote, summarize
from corepin.graph.load import constant, constant_tensor, describe, opset_of
from corepin.graph.rows import rules  # noqa: F401  (importing fills RULES)
from corepin.graph.rows.flow import MAX_CONTENT, Flow, MixingError, UnknownError, holding
from corepin.graph.rows.numbering import apply_numbered
from corepin.graph.rows.sizes import ROWS, Shape, Size, unknown
from corepin.graph.rows.step import RULES, Step

_FIRST_OPSET = 7
"""Earlier operator sets broadcast by other rules."""
_FOLLOWED_TYPES = {ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL, ir.DataType.FLOAT}


@dataclass(frozen=True)
class RowVerdict:
    apart: bool
    reason: str


class _OffError(Exception):
    """Carries a complete reason."""


def analyze_rows(graph: ir.Model, saved: Sequence[str] = (), one_length: bool = False) -> RowVerdict:
    """Whether joining callers along axis 0 of every input, and splitting every output and saved tensor along axis 0,
    gives each caller what it would get alone.

    `graph` comes from `load_graph`. The verdict holds for inputs that are not empty and that have the declared rank
    and fixed dimensions. Initializers count as constants, even those that are listed as inputs. With `one_length`,
    it holds only for a request whose inputs are equally long on axis 1, where that is free.
    """
    try:
        _analyze(graph, saved, unknown() if one_length else None)
    except _OffError as error:
        return RowVerdict(False, str(error))
    except Exception as error:
        return RowVerdict(False, f"the graph could not be analysed: {summarize(error, 120)}")
    return RowVerdict(True, "every operator keeps rows apart, from axis 0 of the inputs to axis 0 of the outputs")


def follow_shapes(model: ir.Model, inputs: Mapping[ir.Value, Shape]) -> dict[ir.Value, Flow]:
    """The symbolic shape, and for a small tensor the content, of all that the top level makes or reads.

    `inputs` holds no `ROWS`, so nothing counts as mixing. Where no rule gives a node's result, its shape is what ONNX
    infers or the file declares, with a new symbol for each free axis. The shapes hold for any run that succeeds on
    inputs that are not empty.
    """
    walk = _Walk({value: Flow(shape) for value, shape in inputs.items()}, opset_of(model))
    walk.flows |= {value: _declared_flow(value) for value in model.graph.inputs if value not in inputs}
    walk.flows |= {value: _constant_flow(value) for value in model.graph.initializers.values()}
    for node in model.graph:
        walk.visit(node)
        for value in node.outputs:
            if isinstance(flow := walk.flows[value], str) or flow.known_shape is None:
                walk.flows[value] = _declared_flow(value)
    return {value: flow for value, flow in walk.flows.items() if isinstance(flow, Flow)}


def _declared_flow(value: ir.Value) -> Flow:
    if value.shape is None:
        return Flow(None, declared=True)
    return Flow(tuple(dim if isinstance(dim, int) and dim >= 0 else unknown() for dim in value.shape), declared=True)


def _analyze(model: ir.Model, saved: Sequence[str], length: Size | None) -> None:
    graph, opset = model.graph, opset_of(model)
    if opset < _FIRST_OPSET:
        raise _OffError(f"operator set {opset} is too old to analyse; export the model with {_FIRST_OPSET} or later")
    inputs = {value: _input_flow(value, length) for value in graph.inputs if not value.is_initializer()}
    if not inputs:
        raise _OffError("the model has no inputs")
    walk = _Walk(inputs, opset)
    for value, flow in zip(graph.outputs, walk.follow(graph), strict=True):
        _require_rows_first(flow, f"output {quote(value.name)}")
    named = {value.name: value for value in (*graph.initializers.values(), *walk.flows) if value.graph is graph}
    for name in saved:
        if name not in named:
            raise _OffError(f"saved tensor {quote(name)} is not in the graph")
        _require_rows_first(walk.flow_of(named[name]), f"saved tensor {quote(name)}")


def _input_flow(value: ir.Value, length: Size | None) -> Flow:
    subject = f"input {quote(value.name)}"
    if not isinstance(value.type, ir.TensorType):
        raise _OffError(f"{subject} is not a tensor")
    if value.shape is None:
        raise _OffError(f"{subject} declares no shape")
    # Names of dimensions are not enforced, so two with one name may differ.
    dims = [dim if isinstance(dim, int) and dim >= 0 else unknown() for dim in value.shape]
    if not dims:
        raise _OffError(f"{subject} is a scalar, so it has no batch axis")
    if isinstance(dims[0], int):
        raise _OffError(f"{subject} has its first dimension fixed at {dims[0]}; export the model with a dynamic one")
    if length and dims[1:] and isinstance(dims[1], Size):
        dims[1] = length
    return Flow((ROWS, *dims[1:]), outer=1)


def _require_rows_first(flow: Flow, subject: str) -> None:
    if flow.numbered_by:
        raise _OffError(f"{describe(flow.numbered_by)} makes {subject} depend on a row's place in the batch")
    if flow.axis is None:
        raise _OffError(f"{subject} has no batch axis")
    if flow.axis != 0:
        raise _OffError(f"{subject} has the batch on axis {flow.axis}, not on axis 0")
    if flow.shape[0] != ROWS:
        raise _OffError(f"{subject} does not have one row for each row of input")


class _Walk:
    """A tensor that mixes rows is kept as the reason why, which matters only if it reaches an output."""

    def __init__(self, inputs: dict[ir.Value, Flow], opset: int) -> None:
        self.flows: dict[ir.Value, Flow | str] = {**inputs}
        self._opset = opset

    def follow(self, graph: ir.Graph) -> list[Flow]:
        for node in graph:
            self.visit(node)
        return [self.flow_of(value) for value in graph.outputs]

    def flow_of(self, value: ir.Value) -> Flow:
        if value not in self.flows:
            if not value.is_initializer():
                raise _OffError(f"tensor {quote(value.name)} has no source that the analysis can read")
            self.flows[value] = _constant_flow(value)
        flow = self.flows[value]
        if isinstance(flow, str):
            raise _OffError(flow)
        return flow

    def visit(self, node: ir.Node) -> None:
        if (node.domain, node.op_type) == ("", "Constant"):
            self.flows[node.outputs[0]] = _constant_flow(node.outputs[0])
            return
        flows: Sequence[Flow | None] = ()
        reason = ""
        try:
            inputs = [None if value is None else self.flow_of(value) for value in node.inputs]
            flows = _transfer(Step(node, inputs, self._opset, self.follow))
        except _OffError as error:
            reason = str(error)
        except MixingError as error:
            reason = f"{describe(node)} {error}"
        except (ArithmeticError, LookupError, TypeError, ValueError):
            reason = f"{describe(node)} is malformed, or has a form that the analysis does not understand"
        for value, flow in zip_longest(node.outputs, flows[: len(node.outputs)]):
            self.flows[value] = flow or reason or f"{describe(node)} may mix rows in its output {quote(value.name)}"


def _transfer(step: Step) -> Sequence[Flow | None]:
    node = step.node
    found = RULES.get((node.domain, node.op_type))
    try:
        if found is None:
            raise UnknownError("is not an operator known to keep rows apart")
        return apply_numbered(found, step)
    except UnknownError:
        # Random operators have rules that refuse them, so what is left gives the same result every time.
        understood = found is not None or (node.domain == "" and onnx.defs.has(node.op_type))
        shared = not any(flow.has_rows or flow.counts_rows for flow in step.inputs if flow)
        nested = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if understood and shared and not nested:
            return [Flow(None)] * len(node.outputs)
        raise


def _constant_flow(value: ir.Value) -> Flow:
    tensor = constant_tensor(value)
    if tensor is None:
        return Flow(None)
    content = constant(value) if tensor.dtype in _FOLLOWED_TYPES and tensor.size <= MAX_CONTENT else None
    return Flow(tuple(tensor.shape.numpy())) if content is None else holding(content.astype(object))
