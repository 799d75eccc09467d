"""One front end's running totals. Plain numbers: cheap to update, and easy to add across processes."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

K = TypeVar("K")
ModelLabels = tuple[str, str]
"""Model and version."""
UNKNOWN_MODEL: ModelLabels = ("", "")

SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
ROWS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0)
PROTOCOLS = ("http", "grpc")
FALLBACK_REASONS = ("unavailable", "failed", "inexact")
_LARGEST_TRACKED_BATCH = 1024


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...] = SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def add(self, other: Histogram) -> None:
        self.counts = [mine + theirs for mine, theirs in zip(self.counts, other.counts, strict=True)]
        self.total += other.total


@dataclass(slots=True)
class ModelStats:
    requests: defaultdict[tuple[str, str], int] = field(default_factory=lambda: defaultdict(int))
    """By protocol and code."""
    fallbacks: defaultdict[str, int] = field(
        default_factory=lambda: defaultdict(int, dict.fromkeys(FALLBACK_REASONS, 0))
    )
    request_seconds: Histogram = field(default_factory=Histogram)
    queue_seconds: Histogram = field(default_factory=Histogram)
    compute_seconds: Histogram = field(default_factory=Histogram)
    """One observation per batch."""
    batch_rows: Histogram = field(default_factory=lambda: Histogram(ROWS))
    batch_counts: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    batch_seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    failed_seconds: float = 0.0
    compute_seconds_by_request: float = 0.0
    last_inference: float = 0.0
    """On the monotonic clock."""

    def record_batch(self, rows: int, requests: int, started: float, ended: float) -> None:
        seconds = ended - started
        self.compute_seconds.observe(seconds)
        self.batch_rows.observe(rows)
        self.compute_seconds_by_request += seconds * requests
        self.last_inference = ended
        size = min(rows, _LARGEST_TRACKED_BATCH)
        self.batch_counts[size] += 1
        self.batch_seconds[size] += seconds

    def add(self, other: ModelStats) -> None:
        _add_counts(self.requests, other.requests)
        _add_counts(self.fallbacks, other.fallbacks)
        _add_counts(self.batch_counts, other.batch_counts)
        for size, seconds in other.batch_seconds.items():
            self.batch_seconds[size] += seconds
        self.request_seconds.add(other.request_seconds)
        self.queue_seconds.add(other.queue_seconds)
        self.compute_seconds.add(other.compute_seconds)
        self.batch_rows.add(other.batch_rows)
        self.failed_seconds += other.failed_seconds
        self.compute_seconds_by_request += other.compute_seconds_by_request
        self.last_inference = max(self.last_inference, other.last_inference)


def combined(parts: Iterable[Mapping[ModelLabels, ModelStats]]) -> dict[ModelLabels, ModelStats]:
    totals: defaultdict[ModelLabels, ModelStats] = defaultdict(ModelStats)
    for part in parts:
        for labels, stats in part.items():
            totals[labels].add(stats)
    return dict(totals)


def _add_counts(mine: defaultdict[K, int], theirs: Mapping[K, int]) -> None:
    for key, count in theirs.items():
        mine[key] += count


def triton_statistics(labels: ModelLabels, stats: ModelStats, unbatched: bool) -> dict[str, Any]:
    """As Triton's statistics extension has them. Without a batch dimension a request is one inference."""
    succeeded = sum(count for (_, code), count in stats.requests.items() if code == "OK")
    ran = sum(stats.queue_seconds.counts)
    last = stats.last_inference and time.time() - time.monotonic() + stats.last_inference
    return {
        "name": labels[0],
        "version": labels[1],
        "last_inference": int(last * 1000),
        "inference_count": ran if unbatched else int(stats.batch_rows.total),
        "execution_count": sum(stats.batch_rows.counts),
        "inference_stats": {
            "success": _duration(succeeded, stats.request_seconds.total - stats.failed_seconds),
            "fail": _duration(sum(stats.requests.values()) - succeeded, stats.failed_seconds),
            "queue": _duration(ran, stats.queue_seconds.total),
            **_compute(ran, stats.compute_seconds_by_request),
            "cache_hit": _duration(0, 0),
            "cache_miss": _duration(0, 0),
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": size, **_compute(count, stats.batch_seconds[size])}
            for size, count in sorted(stats.batch_counts.items())
        ],
        "memory_usage": [],
    }


def _compute(count: int, seconds: float) -> dict[str, Any]:
    # A lane's time is not split into phases, so all of it counts as inference.
    return {
        "compute_input": _duration(count, 0),
        "compute_infer": _duration(count, seconds),
        "compute_output": _duration(count, 0),
    }


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": max(0, int(seconds * 1e9))}
