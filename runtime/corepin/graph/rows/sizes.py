"""Lengths of axes as products of a number and symbols, one of which is the number of rows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Size:
    """Never negative. No symbol but that of `ROWS` changes with the batch."""

    factor: int
    powers: frozenset[tuple[Hashable, int]]


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def _symbol(name: Hashable) -> Size:
    return Size(1, frozenset({(name, 1)}))


_ROWS_NAME = "rows"
ROWS = _symbol(_ROWS_NAME)


def unknown() -> Size:
    """A length that is the same alone as in any batch, and equals no other for certain."""
    return _symbol(object())


def unknowns(count: int) -> Shape:
    return tuple(unknown() for _ in range(count))


@dataclass(frozen=True)
class _Capped:
    length: Size
    most: int


def smaller(first: Dim, second: Dim) -> Dim | None:
    """As when a table of positions is cut to the length of an input. None for two unrelated symbols."""
    (length, most), (other, other_most) = _cap_of(first), _cap_of(second)
    if length and other and length != other:
        return None
    length, most = length or other, min(most, other_most)
    if length is None or most <= 1:
        return int(most)
    return length if most == math.inf else _symbol(_Capped(length, int(most)))


def _cap_of(dim: Dim) -> tuple[Size | None, float]:
    if isinstance(dim, int):
        return None, dim
    name = _name(dim)
    return (name.length, name.most) if isinstance(name, _Capped) else (dim, math.inf)


def counts_up_to(dim: object, length: Size) -> bool:
    """Whether this is `length` itself, or `length` with a cap."""
    if not isinstance(dim, Size):
        return False
    name = _name(dim)
    if isinstance(name, frozenset):
        return all(counts_up_to(each, length) for each in name)
    return counts_up_to(name.length, length) if isinstance(name, _Capped) else dim == length


def involves(dim: object, length: Size) -> bool:
    """Whether `length` is written anywhere in this. A symbol from `unknown` does not record where it came from."""
    if not isinstance(dim, Size):
        return False
    for name, _ in dim.powers:
        inner = name if isinstance(name, frozenset) else [name.length] if isinstance(name, _Capped) else []
        if _symbol(name) == length or any(involves(each, length) for each in inner):
            return True
    return False


def broadcast_from(dim: Dim) -> frozenset[Dim]:
    """The lengths that were broadcast against each other to give this one, or else itself alone."""
    name = _name(dim)
    return name if isinstance(name, frozenset) else frozenset({dim})


def row_power(dim: object) -> int:
    return dict(dim.powers).get(_ROWS_NAME, 0) if isinstance(dim, Size) else 0


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = times(result, dim)
    return result


def times(first: Dim, second: Dim) -> Dim:
    (a, a_powers), (b, b_powers) = _parts(first), _parts(second)
    return _joined(a * b, a_powers + b_powers)


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """None unless `part` divides `whole` whatever the symbols stand for."""
    (a, a_powers), (b, b_powers) = _parts(whole), _parts(part)
    if b == 0 or a % b or b_powers - a_powers:
        return None
    return _joined(a // b, a_powers - b_powers)


def total(dims: Iterable[Dim]) -> Dim:
    terms = [dim for dim in dims if dim != 0]
    if len(terms) == 1:
        return terms[0]
    numbers = [dim for dim in terms if isinstance(dim, int)]
    return sum(numbers) if len(numbers) == len(terms) else unknown()


def broadcast_length(dims: Iterable[Dim]) -> Dim:
    lengths = frozenset(length for dim in dims for length in broadcast_from(dim)) - {1}
    lengths -= {
        dim for dim in lengths if isinstance(name := _name(dim), _Capped) and broadcast_from(name.length) <= lengths
    }
    if len(lengths) <= 1:
        return next(iter(lengths), 1)
    # Any of the symbols may stand for 1, so the result is none of them.
    return next((dim for dim in lengths if isinstance(dim, int)), _symbol(lengths))


def _name(dim: Dim) -> Hashable | None:
    """Of a length that is one symbol and no more."""
    factor, powers = _parts(dim)
    return next(iter(powers)) if factor == 1 and powers.total() == 1 else None


def _parts(dim: Dim) -> tuple[int, Counter[Hashable]]:
    return (dim.factor, Counter(dict(dim.powers))) if isinstance(dim, Size) else (dim, Counter())


def _joined(factor: int, powers: Counter[Hashable]) -> Dim:
    return Size(factor, frozenset(powers.items())) if factor and powers else factor
