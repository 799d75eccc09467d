"""A request's names, types and shapes, checked against the model. Requests of one form share the result."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from corepin.datatype import DataType
from corepin.errors import InvalidInputError
from corepin.running.batch import BatchPlan
from corepin.signature import Shape, TensorSpec
from corepin_server.ipc.contract import JobForm, SessionInfo
from corepin_server.protocol.request import Head


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    job: JobForm
    outputs: tuple[tuple[str, DataType], ...]
    order: tuple[int, ...] | None
    """Where in the request each of the model's inputs is; None if they are in order."""
    rows: int
    batch_key: Hashable | None
    """Requests with equal keys may share a batch; None runs by itself."""
    length: int = 0
    """Set where the request may be padded to a greater length."""
    position_bytes: int = 0
    """What one row grows by for each position of padding."""


def check_form(
    model: str, session: SessionInfo, max_rows: int, heads: Sequence[Head], outputs: Sequence[tuple[str, int]]
) -> Form:
    """`max_rows` is config.pbtxt's max_batch_size, or 0."""
    signature, inputs = session.signature, session.plan.signature.inputs
    signature.check_inputs(model, heads)
    if max_rows:
        _check_rows(model, heads, max_rows)
    names = signature.select_outputs(model, [name for name, _ in outputs])
    counts, datatypes = dict(outputs), {spec.name: spec.datatype for spec in signature.outputs}
    for name in names:
        if counts.get(name):
            if datatypes[name] in (DataType.BYTES, DataType.BOOL):
                raise InvalidInputError(f'output "{name}" is {datatypes[name]}; classification needs numbers')
            datatypes[name] = DataType.BYTES
    places = {head[0]: place for place, head in enumerate(heads)}
    order = tuple(places[spec.name] for spec in inputs)
    shapes = tuple(heads[place][2] for place in order)
    if view := session.view:
        shapes = tuple(tuple(view.engine_shape(spec.name, shape)) for spec, shape in zip(inputs, shapes, strict=True))
    classes = tuple(counts.get(name, 0) for name in names) if any(counts.values()) else ()
    return Form(
        (shapes, names, classes),
        tuple((name, datatypes[name]) for name in names),
        None if order == tuple(range(len(order))) else order,
        *_batching(session.plan.batching, inputs, shapes),
    )


def _check_rows(model: str, heads: Sequence[Head], max_rows: int) -> None:
    rows = {shape[0] for _, _, shape in heads}
    if len(rows) > 1:
        raise InvalidInputError(f'the inputs have {sorted(rows)} rows; model "{model}" needs the same number in each')
    if max(rows, default=0) > max_rows:
        raise InvalidInputError(f'the batch has {max(rows)} rows; the max_batch_size of model "{model}" is {max_rows}')


def _batching(
    plan: BatchPlan, inputs: Sequence[TensorSpec], shapes: Sequence[Shape]
) -> tuple[int, Hashable | None, int, int]:
    leading = {shape[0] if shape else 0 for shape in shapes}
    if not plan.enabled or len(leading) != 1 or any(0 in shape or not shape for shape in shapes):
        return 1, None, 0, 0
    rows = leading.pop()
    padded = [plan.padding is not None and spec.name in plan.padding.values for spec in inputs]
    lengths = {shape[1] for shape, pads in zip(shapes, padded, strict=True) if pads}
    if len(lengths) > 1:
        return rows, None, 0, 0
    if plan.padding is None or not plan.padding.shortest <= max(lengths) <= plan.padding.longest:
        return rows, ("unpadded", *(shape[1:] for shape in shapes)), 0, 0
    rest = tuple(shape[2:] if pads else shape[1:] for shape, pads in zip(shapes, padded, strict=True))
    sizes = (math.prod(tail) * spec.datatype.dtype.itemsize for spec, tail in zip(inputs, rest, strict=True))
    return rows, rest, lengths.pop(), sum(size for size, pads in zip(sizes, padded, strict=True) if pads)
