"""Whether a graph keeps the rows of a batch apart, so that several callers may share a run.

The analysis runs the graph on symbolic shapes. `flow` says what is known of a tensor, `step` what a rule may ask and
what holds for every rule, and `rules/` has one module for each family of operators.
"""

from corepin.graph.rows.analysis import RowVerdict, analyze_rows, follow_shapes

__all__ = ["RowVerdict", "analyze_rows", "follow_shapes"]
