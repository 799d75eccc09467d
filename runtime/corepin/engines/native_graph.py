"""The graph of a `.mnn` or `.ms` file: reading single fields without touching the weights, and questions to ask."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from corepin.errors import LoadError
from corepin.signature import Bounds


class Table:
    """A field is named by its slot: its place in the schema, where a union takes two, its kind and its value."""

    def __init__(self, data: mmap.mmap, pointer: int) -> None:
        self._data = data
        self._start = self._follow(pointer)
        self._slots = self._start - self._read("i", self._start)

    def number(self, slot: int, code: str = "i", default: int = 0) -> int:
        field = self._field(slot)
        return self._read(code, field) if field else default

    def numbers(self, slot: int) -> tuple[int, ...]:
        start, count = self._vector(slot)
        return struct.unpack_from(f"<{count}i", self._data, start)

    def length(self, slot: int) -> int:
        return self._vector(slot)[1]

    def leading_int(self, slot: int) -> int | None:
        """The 32-bit integer that a vector, of bytes or of integers, starts with."""
        start, count = self._vector(slot)
        return self._read("i", start) if count else None

    def text(self, slot: int) -> str:
        field = self._field(slot)
        return self._text(field) if field else ""

    def texts(self, slot: int) -> list[str]:
        return [self._text(pointer) for pointer in self._pointers(slot)]

    def table(self, slot: int) -> Table | None:
        field = self._field(slot)
        return Table(self._data, field) if field else None

    def tables(self, slot: int) -> list[Table]:
        return [Table(self._data, pointer) for pointer in self._pointers(slot)]

    def _read(self, code: str, position: int) -> int:
        value: int = struct.unpack_from(f"<{code}", self._data, position)[0]
        return value

    def _follow(self, pointer: int) -> int:
        return pointer + self._read("I", pointer)

    def _field(self, slot: int) -> int:
        entry = 4 + 2 * slot
        offset = self._read("H", self._slots + entry) if entry < self._read("H", self._slots) else 0
        return self._start + offset if offset else 0

    def _vector(self, slot: int) -> tuple[int, int]:
        field = self._field(slot)
        return (self._follow(field) + 4, self._read("I", self._follow(field))) if field else (0, 0)

    def _pointers(self, slot: int) -> range:
        start, count = self._vector(slot)
        return range(start, start + 4 * count, 4)

    def _text(self, pointer: int) -> str:
        start = self._follow(pointer) + 4
        return self._data[start : start + self._read("I", start - 4)].decode()


@contextmanager
def root_table(path: Path, kind: str) -> Iterator[Table]:
    """Within the block, an offset or an index that leads nowhere becomes a LoadError."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield Table(data, 0)
    except (struct.error, ValueError, LookupError):
        raise LoadError(f"{path} is not {kind}, or is damaged") from None


@dataclass(frozen=True)
class Node:
    operator: Hashable
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]


def index_bounds(
    nodes: Iterable[Node],
    inputs: Mapping[Hashable, str],
    lookups: Iterable[tuple[Hashable, range]],
    keep_values: Collection[Hashable],
) -> Bounds:
    """The values that each input may hold, where it reaches a lookup through operators that keep its values."""
    origins = dict(inputs)
    for node in nodes:
        if node.operator in keep_values and node.inputs and node.inputs[0] in origins:
            origins |= dict.fromkeys(node.outputs, origins[node.inputs[0]])
    ranges: dict[str, range] = {}
    for indices, rows in lookups:
        if (name := origins.get(indices)) is not None:
            before = ranges.get(name, rows)
            ranges[name] = range(max(before.start, rows.start), min(before.stop, rows.stop))
    return {name: (rows.start, rows.stop - 1) for name, rows in ranges.items()}


def shapes_depend_on_values(
    nodes: Iterable[Node],
    inputs: Iterable[Hashable],
    deciding: Mapping[Hashable, slice],
    read_only_shapes: Collection[Hashable],
) -> bool:
    """`deciding` gives, for each operator, the inputs whose values decide the shape of its output."""
    from_values = set(inputs)
    for node in nodes:
        if from_values.intersection(node.inputs[deciding.get(node.operator, slice(0))]):
            return True
        if node.operator not in read_only_shapes and from_values.intersection(node.inputs):
            from_values.update(node.outputs)
    return False
