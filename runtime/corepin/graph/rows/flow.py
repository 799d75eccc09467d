"""What the analysis knows of one tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from corepin.graph.rows.sizes import Dim, Shape, Size, broadcast_length, row_power, unknown

MAX_CONTENT = 64
"""Content is followed only for tensors small enough to be a shape or a list of axes."""
USES_ROW_COUNT = "makes a value depend on the number of rows"


class MixingError(Exception):
    """Rows are not shown to stay apart. The text continues a sentence whose subject is the node."""


class UnknownError(MixingError):
    """A shape or a parameter is not known, which is harmless where no row is involved."""


class Opaque(Enum):
    """An element of a tensor whose value is not known."""

    STEADY = "the same alone as in any batch"
    VARYING = "depends on the number of rows"


@dataclass(frozen=True)
class Numbering:
    """Every value is `stride` times the number of its row in the batch, plus something from 0 to below `span`."""

    origin: ir.Node | None
    """The node that numbered the rows. None where `stride` is 0."""
    stride: Dim | None = None
    """None where the values depend on row numbers in some other way."""
    span: Dim = 1
    leads_coordinates: bool = False
    """The last axis starts with the row number, and the rest of it does not depend on row numbers."""


@dataclass(frozen=True, eq=False)
class Flow:
    """A tensor is one of three things.

    With `ROWS` in one axis it holds rows: seen as [outer, ROWS, rest] along that axis, each caller's part is what the
    caller would get alone, unless it is `numbered_by` a node. With `ROWS` or `VARYING` in its content it counts rows,
    and is of use only as a shape. Otherwise it is shared: the same alone as in any batch.
    """

    known_shape: Shape | None
    """None only for a shared tensor."""
    content: NDArray[Any] | None = None
    """Objects: numbers, `Size` and `Opaque`."""
    outer: Dim | None = None
    """None in a rule's result means the same as in its inputs."""
    numbering: Numbering | None = None
    declared: bool = False
    """The shape is the file's word or ONNX's, which no engine enforces, so it proves nothing."""

    @property
    def numbered_by(self) -> ir.Node | None:
        return self.numbering.origin if self.numbering else None

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise UnknownError("reads a tensor whose shape the analysis cannot tell")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def axis(self) -> int | None:
        return next((axis for axis, dim in enumerate(self.known_shape or ()) if row_power(dim)), None)

    @property
    def has_rows(self) -> bool:
        return self.axis is not None

    @cached_property
    def counts_rows(self) -> bool:
        return self.content is not None and any(map(varies, self.content.flat))

    @property
    def is_single(self) -> bool:
        return all(dim == 1 for dim in self.shape)

    @property
    def elements(self) -> NDArray[Any] | None:
        """The content, or placeholders for that of a small shared tensor."""
        if self.content is not None:
            return self.content
        lengths = small(self.known_shape)
        return None if lengths is None else np.full(lengths, Opaque.STEADY, object)

    def index(self, axis: int) -> int:
        return position(axis, self.rank)

    def keep_off(self, axes: Iterable[int], action: str) -> None:
        if self.axis in [self.index(axis) for axis in axes]:
            raise MixingError(f"{action} across rows")

    def keep_first(self, min_rank: int = 1) -> None:
        if self.axis not in (0, None) or self.rank < min_rank:
            raise MixingError("does not get rows on its own batch axis")

    def resized(self, lengths: dict[int, Dim]) -> Flow:
        return Flow(tuple(lengths.get(axis, dim) for axis, dim in enumerate(self.shape)))

    def reshaped(self, shape: Sequence[Dim], outer: Dim | None = None) -> Flow:
        lengths = small(tuple(shape))
        content = None if self.content is None or lengths is None else self.content.reshape(lengths)
        return Flow(tuple(shape), content, outer)


def holding(content: object) -> Flow:
    array = np.asarray(content, object)
    return Flow(array.shape, array if array.size <= MAX_CONTENT else None)


def small(shape: Shape | None) -> tuple[int, ...] | None:
    lengths = tuple(dim for dim in shape or () if isinstance(dim, int))
    return lengths if lengths == shape and np.prod(lengths, dtype=float) <= MAX_CONTENT else None


def varies(element: object) -> bool:
    return element is Opaque.VARYING or row_power(element) > 0


def as_dim(element: object) -> Dim:
    if element is Opaque.VARYING:
        raise MixingError("makes a shape depend on the number of rows in a way that is not understood")
    return element if isinstance(element, int | Size) else unknown()


def position(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise MixingError(f"names axis {axis} of a tensor that has {rank}")
    return axis % rank


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    for column in columns:
        if any(map(row_power, column)) and len(set(column) - {1}) > 1:
            raise MixingError("pairs rows with the positions of another axis")
    return tuple(map(broadcast_length, columns))


def broadcast_onto(base: Shape, *others: Flow | None) -> Shape:
    """For operands that may not enlarge the result, such as a bias."""
    merged = broadcast(base, *(other.shape for other in others if other))
    if list(map(row_power, merged)) != list(map(row_power, base)):
        raise MixingError("pairs rows with the positions of another axis")
    return base
