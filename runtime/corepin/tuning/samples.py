"""Dividing the user's samples between calibrating and checking."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from corepin.datatype import DataType
from corepin.errors import ConfigError
from corepin.running.batch import Inputs
from corepin.signature import Signature

FEWEST = 16
_MOST_CALIBRATING = 128
_MOST_CHECKING = 512


def split_samples(path: Path, samples: Sequence[Inputs]) -> tuple[list[Inputs], list[Inputs]]:
    """The first half calibrates and the second checks. Nothing is shuffled, so the user decides what is held out."""
    if len(samples) < FEWEST:
        raise ConfigError(
            f"{path} holds {len(samples)} sample(s); tuning needs at least {FEWEST} along each array's first axis, "
            "half to calibrate and half to check"
        )
    half = len(samples) // 2
    calibrating = spread(samples[:half], _MOST_CALIBRATING)
    seen = set(map(_content, calibrating))
    unseen = {key: each for each in spread(samples[half:], _MOST_CHECKING) if (key := _content(each)) not in seen}
    if len(unseen) < FEWEST // 2:
        raise ConfigError(
            f"the second half of {path} holds {len(unseen)} sample(s) that are not repeats; "
            f"checking needs at least {FEWEST // 2}, of real data"
        )
    return calibrating, list(unseen.values())


def _content(sample: Inputs) -> int:
    return hash(tuple(tuple(array.flat) if array.dtype == object else array.tobytes() for array in sample.values()))


def spread(samples: Sequence[Inputs], most: int) -> list[Inputs]:
    count = min(most, len(samples))
    return [samples[index * len(samples) // count] for index in range(count)]


def save_samples(path: Path, samples: Sequence[Inputs], signature: Signature) -> None:
    """The inverse of `load_samples`."""
    # numpy.savez cannot take an input that is called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for spec in signature.inputs:
            parts = [np.asarray(sample[spec.name]) for sample in samples]
            array = np.concatenate(parts) if parts[0].shape[:1] == (1,) else np.stack(parts)
            stored = {DataType.BYTES: np.bytes_, DataType.BF16: np.float32}.get(spec.datatype, array.dtype)
            with archive.open(f"{spec.name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(stored), allow_pickle=False)
