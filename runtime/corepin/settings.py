"""What `corepin.yaml` can say about a model."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from corepin.schedule import CLOSED, Count, ScheduleConfig

DEFAULT_SCHEDULE = "default"
SAMPLES_FILE = "samples.npz"


@dataclass(frozen=True, config=CLOSED)
class Batching:
    enabled: bool | Literal["auto"] = "auto"
    """True overrules the check that rows stay apart."""
    max_batch_size: Count | None = None
    """Rows per batch; chosen from measured costs when unset."""
    padding: dict[str, float] | Literal[False] | None = None
    """The value to pad each input with on axis 1. Unset, zeros where analysis proves them harmless."""


@dataclass(frozen=True, config=CLOSED)
class Verification:
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """The largest difference from the reference, as a share of the output's range."""
    samples: Path | None = None
    """An .npz file with one array per input."""


@dataclass(frozen=True, config=CLOSED)
class ModelSettings:
    schedules: dict[str, ScheduleConfig] = Field(default_factory=dict)
    batching: Batching = Batching()
    verification: Verification = Verification()
