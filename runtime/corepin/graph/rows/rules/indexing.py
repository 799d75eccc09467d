"""Operators that pick, cut, join or pad by position."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from corepin.graph.rows.flow import USES_ROW_COUNT, Flow, MixingError, as_dim, holding, position, varies
from corepin.graph.rows.sizes import Dim, Size, broadcast_length, quotient, smaller, times, total, unknown
from corepin.graph.rows.step import EVERY, MICROSOFT, Step, rule

_TO_THE_END = 2**31 - 1
_PICKS = "picks"


@rule("Gather", rows=(0, 1))
def _gather(step: Step) -> Flow:
    data, indices = step[0], step[1]
    axis = data.index(step.attribute("axis", 0))
    data.keep_off([axis], _PICKS)
    if data.content is not None and indices.content is not None and _all_integers(*indices.content.flat):
        return holding(np.take(data.content, indices.content.astype(np.int64), axis))
    return Flow((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


@rule("GatherBlockQuantized", domain=MICROSOFT, rows=(1,))
def _quantized_gather(step: Step) -> Flow:
    data, table = step[0], step.node.inputs[0]
    axis = data.index(step.attribute("gather_axis", 0))
    if table is None or table.dtype is None:
        raise MixingError("reads a table whose type the analysis cannot tell")
    shape = [*data.shape[:axis], *step[1].shape, *data.shape[axis + 1 :]]
    if table.dtype == ir.DataType.UINT8 and (packed := 8 // step.attribute("bits", 4)) > 1:
        if axis == data.rank - 1:
            raise MixingError("picks among packed values")
        shape[-1] = times(shape[-1], packed)
    return Flow(tuple(shape))


@rule("GatherElements", rows=(0, 1))
def _gather_elements(step: Step) -> Flow:
    data, indices = step[0], step[1]
    axis = data.index(step.attribute("axis", 0))
    data.keep_off([axis], _PICKS)
    # On every axis but the chosen one, an element is read from its own position.
    if indices.axis != data.axis and (data.has_rows or indices.axis != axis):
        raise MixingError("picks by a row's place in the batch")
    return Flow(indices.shape)


@rule("GatherND", rows=(0, 1))
def _gather_nd(step: Step) -> Flow:
    data, indices = step[0], step[1]
    paired, depth = step.attribute("batch_dims", 0), indices.shape[-1]
    if not isinstance(depth, int):
        raise MixingError("has indices whose depth the analysis cannot tell")
    data.keep_off(range(paired, paired + depth), _PICKS)
    for axis in range(paired):
        if axis in (data.axis, indices.axis):
            step.require_rows(axis, 0, 1)
    return Flow((*indices.shape[:-1], *data.shape[paired + depth :]))


@rule("ScatterElements", rows=(0, 1, 2))
def _scatter_elements(step: Step) -> Flow:
    data = step[0]
    data.keep_off([step.attribute("axis", 0)], "writes")
    step.require_rows(data.axis or 0, 0, 1, 2)
    return Flow(data.shape)


@rule("OneHot")
def _one_hot(step: Step) -> Flow:
    shape = step[0].shape
    axis = position(step.attribute("axis", -1), len(shape) + 1)
    return Flow((*shape[:axis], as_dim(step.scalar(1)), *shape[axis:]))


@rule("Slice", sizes=(1, 2))
def _slice(step: Step) -> Flow:
    data, starts, ends = step[0], step.listed(1, "starts") or [], step.listed(2, "ends") or []
    axes = step.integers(3, "axes") or range(len(starts))
    strides = step.listed(4) or [1] * len(starts)
    content, lengths = data.content, {}
    for axis, start, end, stride in zip(map(data.index, axes), starts, ends, strides, strict=True):
        dim = data.shape[axis]
        if (start, stride) == (0, 1) and (end == dim or (isinstance(end, int) and end >= _TO_THE_END)):
            continue
        data.keep_off([axis], "slices")
        if varies(start) or varies(end):
            raise MixingError(USES_ROW_COUNT)
        kept = _kept(dim, start, end, stride)
        lengths[axis] = unknown() if kept is None else len(kept)
        if (start, stride) == (0, 1) and (isinstance(end, Size) or (isinstance(end, int) and end > 0)):
            lengths[axis] = smaller(end, dim) or lengths[axis]
        content = None if content is None or kept is None else np.take(content, np.array(kept, np.int64), axis)
    return Flow(data.resized(lengths).shape, content)


@rule("Split")
def _split(step: Step) -> list[Flow]:
    data, count = step[0], len(step.node.outputs)
    axis = data.index(step.attribute("axis", 0))
    data.keep_off([axis], "splits")
    lengths = step.listed(1, "split") or [quotient(data.shape[axis], count)] * count
    if data.content is not None and _all_integers(*lengths):
        return [holding(part) for part in np.split(data.content, np.cumsum(np.array(lengths))[:-1], axis)]
    return [data.resized({axis: as_dim(length)}) for length in lengths]


@rule("Concat", rows=EVERY)
def _concat(step: Step) -> Flow:
    parts = [flow for flow in step.inputs if flow]
    result = _joined(parts, step.attribute("axis"))
    contents = [flow.elements for flow in parts if flow.elements is not None]
    return holding(np.concatenate(contents, step.attribute("axis"))) if len(contents) == len(parts) else result


@rule("QLinearConcat", domain=MICROSOFT, rows=EVERY[2::3])
def _quantized_concat(step: Step) -> Flow:
    return _joined([flow for flow in step.inputs[2::3] if flow], step.attribute("axis"))


@rule("Pad")
def _pad(step: Step) -> Flow:
    data, pads = step[0], step.listed(1, "pads") or []
    axes = [data.index(axis) for axis in step.integers(3) or range(data.rank)]
    sides = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    padded = {axis: (before, after) for axis, before, after in sides if (before, after) != (0, 0)}
    data.keep_off(padded, "pads")
    return data.resized({axis: total([data.shape[axis], *map(as_dim, both)]) for axis, both in padded.items()})


def _joined(parts: list[Flow], axis: int) -> Flow:
    first = parts[0]
    for part in parts:
        part.keep_off([axis], "joins")
        if part.axis != first.axis:
            raise MixingError("joins rows to a tensor that does not have them on the same axis")
    columns = zip(*(part.shape for part in parts), strict=True)
    merge = {first.index(axis): total}
    return Flow(tuple(merge.get(index, broadcast_length)(column) for index, column in enumerate(columns)))


def _kept(dim: Dim, start: Any, end: Any, stride: Any) -> range | None:
    if not isinstance(dim, int) or not _all_integers(start, end, stride):
        return None
    # Going backwards, engines and Python disagree about bounds beyond the far end.
    if stride < 0 and (start < -dim or end >= _TO_THE_END):
        return None
    return range(dim)[start:end:stride]


def _all_integers(*elements: object) -> bool:
    return all(isinstance(element, int) for element in elements)
