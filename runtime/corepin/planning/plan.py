"""A plan: the backends that serve a model under a schedule, and the evidence for them."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from corepin.delegates.network import PartitionInfo
from corepin.planning.samples import Recipe
from corepin.planning.trial import Trial
from corepin.running.batch import BatchPlan
from corepin.running.target import Target
from corepin.signature import Signature

_SECONDS_PER_THREAD = 0.5e-3
"""With less work than this, a thread costs more to wake for each operator than it saves."""
_MOST_THREADS = 8


@dataclass(frozen=True)
class Plan:
    signature: Signature
    reference: Target
    primaries: tuple[Target, ...]
    """Fastest first; several only under `all`."""
    backup: Target | None
    why: str
    """Why the primary was chosen."""
    fallback_reason: str | None
    """Set where the backend that was asked for cannot serve, and the backup stands in as the primary."""
    trials: tuple[Trial, ...]
    index_bounds: dict[str, tuple[int, int]]
    """What the reference accepts for each input that indexes a table directly."""
    batching: BatchPlan
    run_seconds: float | None
    """One typical request on one core of the reference."""
    recipe: Recipe | None
    """Generates an input that the model is known to answer."""
    retry_safe: bool
    settled: bool = True
    """False while a race is still to come."""

    def seconds_on(self, target: Target) -> float:
        return next((trial.seconds for trial in self.trials if trial.target == target and trial.seconds), 1.0)

    def partitions(self, target: Target) -> tuple[PartitionInfo, ...]:
        """In execution order. A model that is not split has one."""
        found = (trial.partitions for trial in self.trials if trial.target == target and trial.partitions)
        return next(found, (PartitionInfo(str(target), 0),))

    def describe(self, target: Target) -> dict[str, Any]:
        """For people: what serves, and the evidence for it."""
        return {
            "backend": str(target),
            "why": self.why,
            "settled": self.settled,
            "backup": self.backup and str(self.backup),
            "fallback_reason": self.fallback_reason,
            "devices": [str(each) for each in self.primaries],
            "batching": str(self.batching),
            "max_batch_size": self.batching.max_rows,
            "pads_lengths": self.batching.padding is not None,
            "partitions": [asdict(each) for each in self.partitions(target)],
            "race": [
                {
                    "backend": str(each.target.backend),
                    "seconds": each.seconds,
                    "error": each.error,
                    "problem": each.problem,
                }
                for each in self.trials
            ],
        }

    def useful_threads(self, cores: int) -> int:
        """How many threads make one typical request faster."""
        return max(1, min(int((self.run_seconds or 0.0) / _SECONDS_PER_THREAD), cores, _MOST_THREADS))
