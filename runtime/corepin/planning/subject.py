"""A model under a probe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from corepin.engines import Runner
from corepin.planning.measure import Clock, difference
from corepin.planning.samples import Recipe
from corepin.running.batch import Inputs, Padding, run_together
from corepin.signature import Signature

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Subject:
    """A model on its reference, with one input that it is known to answer."""

    runner: Runner
    signature: Signature
    clock: Clock
    typical: Inputs
    recipe: Recipe
    generate: Callable[[Recipe], Inputs]
    others: Sequence[Inputs]
    """Inputs that it answers, shaped like `typical` but for the number of rows."""

    def together_equals_alone(self, parts: Sequence[Inputs], padding: Padding | None) -> bool:
        names = self.signature.output_names
        together = run_together(self.runner, [(inputs, names) for inputs in parts], padding)
        return all(
            difference(self.runner(inputs, names), answer) <= TOLERANCE
            for inputs, answer in zip(parts, together, strict=True)
        )
