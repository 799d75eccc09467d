"""What a `.mnn` file says of itself. Slots and codes are those of MNN's FlatBuffers schema."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from corepin.datatype import DataType
from corepin.engines.native_graph import Node, Table, index_bounds, root_table, shapes_depend_on_values
from corepin.errors import LoadError, quote
from corepin.signature import Bounds, TensorSpec
from corepin.tensor import Layout

_NET_OPS, _NET_OUTPUTS, _NET_TENSORS, _NET_SUBGRAPHS = 3, 4, 7, 10
_OP_INPUTS, _OP_PARAMETERS, _OP_OUTPUTS, _OP_TYPE = 0, 2, 4, 5
_INPUT_DIMS, _INPUT_DATATYPE, _INPUT_LAYOUT = 0, 1, 2
_BLOB_DIMS, _BLOB_INTS = 0, 5
_CONVOLUTION_QUANTISATION = 3
_ADD, _MOD = 0, 19

_BINARY, _CAST, _CONST, _INPUT = 7, 9, 11, 34
_CONVOLUTIONS = {12, 13, 17, 18}
_GATHERS = {30, 31}
_READ_ONLY_SHAPES = {66, 80, 82}  # Rank, Shape, Size
# ExpandDims, Flatten, Permute, Reshape, Squeeze, Transpose, Unsqueeze, ConvertTensor, Identity
_MOVES = {26, 28, 46, 73, 90, 100, 107, 129, 262}
_SHAPE_FROM_VALUES: dict[Hashable, slice] = {
    # Unique, Fill, NonMaxSuppressionV2, Range, Segment, Where, LinSpace, RandomUniform, RandomNormal, SetDiff1D
    **dict.fromkeys((24, 27, 42, 65, 89, 103, 131, 132, 144, 260), slice(0, None)),
    # BatchToSpaceND, ExpandDims, Interp, Padding, Reduction, Reshape, Slice, SliceTf, SpaceToBatchND, Squeeze,
    # StridedSlice, Tile, TopKV2, Transpose, Unsqueeze, OneHot, BroadcastTo, Interp3D
    **dict.fromkeys((5, 26, 35, 45, 68, 73, 83, 84, 86, 90, 91, 98, 99, 100, 107, 119, 120, 122), slice(1, None)),
    118: slice(2, 3),  # ScatterNd
    15: slice(3, None),  # CropAndResize
}
_DATATYPES = {
    1: DataType.FP32,
    2: DataType.FP64,
    3: DataType.INT32,
    4: DataType.UINT8,
    5: DataType.INT16,
    6: DataType.INT8,
    7: DataType.BYTES,
    9: DataType.INT64,
    10: DataType.BOOL,
    19: DataType.FP16,
}
_LAYOUTS = {0: Layout.NCHW, 1: Layout.NHWC, 2: Layout.NC4HW4}


@dataclass(frozen=True)
class MnnGraph:
    inputs: tuple[TensorSpec, ...]
    """As written: the converter writes a free batch axis as 1."""
    layouts: dict[str, Layout]
    outputs: tuple[str, ...]
    tensors: tuple[str, ...]
    index_bounds: Bounds
    shapes_depend_on_values: bool
    has_quantised_weights: bool
    computes_on_bytes: bool
    """Whether a UINT8 input reaches an operator before it is cast. Some of those crash."""


@dataclass(frozen=True)
class _Op(Node):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parameters: Table | None


def read_graph(path: Path) -> MnnGraph:
    with root_table(path, "an MNN model") as net:
        names = net.texts(_NET_TENSORS)
        ops = [
            _Op(op.number(_OP_TYPE), op.numbers(_OP_INPUTS), op.numbers(_OP_OUTPUTS), op.table(_OP_PARAMETERS))
            for op in net.tables(_NET_OPS)
        ]
        inputs = {op.outputs[0]: op.parameters for op in ops if op.operator == _INPUT and op.parameters}
        specs = {index: _input_spec(names[index], parameters) for index, parameters in inputs.items()}
        made = [index for op in ops for index in op.outputs]
        used = {index for op in ops for index in op.inputs}
        outputs = net.texts(_NET_OUTPUTS) or [names[index] for index in made if index not in used]
        if not outputs:
            raise LoadError(f"{path} is not an MNN model: it has no outputs")
        return MnnGraph(
            inputs=tuple(specs.values()),
            layouts={names[index]: _LAYOUTS[each.number(_INPUT_LAYOUT, "b", 2)] for index, each in inputs.items()},
            outputs=tuple(outputs),
            tensors=tuple(names[index] for index in made),
            index_bounds=index_bounds(ops, {i: names[i] for i in inputs}, _lookups(ops), {*_MOVES, _CAST}),
            shapes_depend_on_values=net.length(_NET_SUBGRAPHS) > 0
            or shapes_depend_on_values(ops, inputs, _SHAPE_FROM_VALUES, _READ_ONLY_SHAPES),
            has_quantised_weights=any(
                op.operator in _CONVOLUTIONS and op.parameters and op.parameters.table(_CONVOLUTION_QUANTISATION)
                for op in ops
            ),
            computes_on_bytes=_computed_on(ops, {i for i, spec in specs.items() if spec.datatype is DataType.UINT8}),
        )


def _input_spec(name: str, parameters: Table) -> TensorSpec:
    code = parameters.number(_INPUT_DATATYPE, default=1)
    if code not in _DATATYPES:
        raise LoadError(f"input {quote(name)} has MNN's datatype {code}, which cannot be served")
    return TensorSpec(
        name, _DATATYPES[code], tuple(size if size > 0 else -1 for size in parameters.numbers(_INPUT_DIMS))
    )


def _computed_on(ops: list[_Op], tensors: set[int]) -> bool:
    for op in ops:
        if tensors.intersection(op.inputs):
            if op.operator in _MOVES:
                tensors.update(op.outputs)
            elif op.operator != _CAST and op.operator not in _READ_ONLY_SHAPES:
                return True
    return False


def _lookups(ops: list[_Op]) -> Iterator[tuple[int, range]]:
    makers = {index: op for op in ops for index in op.outputs}
    constants = {op.outputs[0]: op.parameters for op in ops if op.operator == _CONST and op.parameters}

    def constant(index: int) -> int | None:
        return constants[index].leading_int(_BLOB_INTS) if index in constants else None

    def operand(index: int | None, operation: int, other: int) -> int | None:
        """x, where the tensor at `index` is `x operation other`."""
        op = None if index is None else makers.get(index)
        if op and op.operator == _BINARY and op.parameters and op.parameters.number(0) == operation:
            return op.inputs[0] if constant(op.inputs[1]) == other else None
        return None

    for op in ops:
        if op.operator in _GATHERS and op.inputs[0] in constants:
            axis = constant(op.inputs[2]) if len(op.inputs) > 2 else op.parameters.number(0) if op.parameters else 0
            if axis is not None:
                rows = constants[op.inputs[0]].numbers(_BLOB_DIMS)[axis]
                # ONNX allows negative indices, so its converter writes (index + rows) % rows, which hides any error.
                wrapped = operand(operand(op.inputs[1], _MOD, rows), _ADD, rows)
                yield (op.inputs[1], range(rows)) if wrapped is None else (wrapped, range(-rows, rows))
