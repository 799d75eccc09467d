"""A large body as the chunks that it arrived in. The copy into a mailbox joins them, so no other copy has to."""

from __future__ import annotations

import pickle
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any


class Pieces:
    """Reads like bytes, as far as `len`, slices and `bytes` go."""

    def __init__(self, chunks: Sequence[bytes], starts: Sequence[int] = (), span: range | None = None) -> None:
        self._chunks, self._starts = chunks, starts or [0, *accumulate(map(len, chunks))]
        self._span = range(self._starts[-1]) if span is None else span

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, part: slice) -> Pieces:
        return Pieces(self._chunks, self._starts, self._span[part])

    def __bytes__(self) -> bytes:
        return b"".join(self.views())

    def __reduce__(self) -> tuple[Any, ...]:
        carrier = _Carrier()
        carrier.pieces = self
        return memoryview, (pickle.PickleBuffer(carrier),)

    def views(self) -> list[memoryview]:
        start, stop, starts = self._span.start, self._span.stop, self._starts
        touched = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        return [memoryview(self._chunks[i])[max(start - starts[i], 0) : stop - starts[i]] for i in touched]


class _Carrier(bytes):
    """Pickle passes only a true buffer out of band, so this empty one stands in."""

    pieces: Pieces


def views_of(buffer: pickle.PickleBuffer) -> list[memoryview]:
    view = buffer.raw()
    return view.obj.pieces.views() if isinstance(view.obj, _Carrier) else [view]
