"""Which nodes of a graph an inexact backend may run. All others stay on the reference.

A node is eligible if its entry is on the engine's list, and its operands are of the kind on which that entry is tested:
finite float32 tensors that are not empty, Booleans, and sizes. The guard ensures that for what enters a partition, and
`analysis` shows, with `facts`, that every eligible node keeps it so. `shapes` makes the checks that engines skip, and
`masks` knows the one place where values may be huge or infinite. `entries` gives a node its names on a list.
"""

from corepin.graph.eligibility.analysis import Eligibility
from corepin.graph.eligibility.masks import Masks
from corepin.graph.eligibility.shapes import Shapes

__all__ = ["Eligibility", "Masks", "Shapes"]
