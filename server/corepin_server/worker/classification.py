"""Triton's classification extension: an output's top values as "score:index:label" strings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from corepin.datatype import Array, DataType


def top_classes(scores: Array, count: int, labels: Sequence[str], batched: bool) -> Array:
    rows = len(scores) if batched else 1
    is_float = DataType.of(scores.dtype).is_float
    table: Array = (scores.astype(np.float64) if is_float else scores).reshape(rows, scores.size // max(rows, 1))
    # Inverting an integer reverses its order without overflow, and a stable sort keeps ties by index.
    order = np.argsort(-table if is_float else ~table, axis=1, kind="stable")[:, :count]
    texts = [
        (f"{score:f}" if is_float else f"{score:d}")
        + f":{index}"
        + (f":{labels[index]}" if index < len(labels) else "")
        for index, score in zip(
            order.ravel().tolist(), np.take_along_axis(table, order, 1).ravel().tolist(), strict=True
        )
    ]
    return np.array([text.encode() for text in texts], dtype=object).reshape(order.shape if batched else -1)
