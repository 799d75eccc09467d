"""Importing a family registers its rules."""

from corepin.graph.rows.rules import (
    axiswise,
    classical,
    elementwise,
    indexing,
    linear,
    sequence,
    shaping,
    spatial,
)

__all__ = ["axiswise", "classical", "elementwise", "indexing", "linear", "sequence", "shaping", "spatial"]
