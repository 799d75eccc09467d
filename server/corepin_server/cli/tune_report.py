"""What `corepin tune` prints."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table

from corepin.planning.race import AUTO_TOLERANCE
from corepin.schedule import ForwardType
from corepin.settings import DEFAULT_SCHEDULE
from corepin.tuning.choice import Limits, Result, Weights, best_per_variant, faster_outside
from corepin.tuning.search import REFERENCE, Search, Task
from corepin_server.cli.tune_folder import Served

_HEADINGS = ("lanes x threads", "batch", "samples/s", "gain", "p99 ms", "error", "worst", "top-1", "cosine")
_UNWRAPPED = 200


def show_table(task: Task, found: Search, chosen: Result | None) -> None:
    limits = task.limits
    rows = best_per_variant(found.results, limits)
    if chosen:
        rows = [chosen if each.variant == chosen.variant else each for each in rows]
    baseline = next(each for each in rows if each.variant == REFERENCE)
    table = Table("engine", "precision", box=None, pad_edge=False)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right")
    table.add_column("")
    for each in rows:
        flags = limits.flags_to_admit(each)
        verdict = "chosen" if each is chosen else flags and f"needs {flags}"
        table.add_row(*_cells(each, baseline), verdict, style="bold" if each is chosen else None)
    Console(width=_UNWRAPPED).print(table)
    budget = f"worst <= {AUTO_TOLERANCE:g}" if limits.max_error is None else f"error <= {limits.max_error:g}"
    print(
        "\nA sample's error is its largest difference from the original's answer, as a share of that answer's range."
        f"\n`error` is the mean over {found.checked_on} held-out samples and `worst` the largest. Budget: {budget}."
        f"\nSpeeds are of the engine alone on {task.machine.budget} core(s); p99 is of running one batch."
    )
    for what, why in found.left_out.items():
        print(f"Left out {what}: {''.join(c if c.isprintable() else '?' for c in why)}")


def _cells(result: Result, baseline: Result) -> list[str]:
    speed, accuracy = result.speed, result.accuracy
    return [
        result.variant.engine,
        result.variant.precision,
        f"{speed.lanes} x {speed.threads}",
        str(speed.batch),
        f"{speed.rate:,.1f}",
        f"{speed.rate / baseline.speed.rate:.2f}x",
        f"{speed.p99_ms:,.2f}",
        f"{accuracy.error:.2g}",
        f"{accuracy.worst:.2g}",
        "-" if accuracy.top1 is None else f"{accuracy.top1:.1%}",
        "-" if accuracy.cosine is None else f"{accuracy.cosine:.4f}",
    ]


def why_none(found: Search, limits: Limits) -> str:
    """The original on onnxruntime has no error, so only the latency limit can rule everything out."""
    nearest = min((each for each in found.results if limits.is_accurate(each.accuracy)), key=lambda r: r.speed.p99_ms)
    return (
        f"nothing within the error budget meets --p99-ms {limits.p99_ms:g}, so nothing was written; "
        f"the nearest is {nearest.variant}, which needs {limits.flags_to_admit(nearest)}"
    )


def conclusion(task: Task, found: Search, chosen: Result, served: Served, name: str, output: Path) -> Iterator[str]:
    for each in faster_outside(found.results, task.limits, chosen):
        gain = each.speed.rate / chosen.speed.rate
        yield f"{each.variant} is {gain:.2f} times as fast as the choice; {task.limits.flags_to_admit(each)} admits it."
    if task.schedule.type not in (ForwardType.AUTO, ForwardType.CPU):
        yield f"Only the CPU is tuned, so the default schedule's type is now cpu, not {task.schedule.type}."
    others = ", ".join(name for name in task.settings.schedules if name != DEFAULT_SCHEDULE)
    if others and chosen.variant.weights is not Weights.ORIGINAL:
        yield f"The other schedules ({others}) also run the {chosen.variant.weights} file."
    if (tolerance := served.settings.verification.tolerance) != task.settings.verification.tolerance:
        yield f"verification.tolerance is now {tolerance:g}, for every schedule: the engines round differently."
    if found.files[Weights.ORIGINAL][1].padding and not served.plan.batching.padding:
        yield "Padding changes this file's answers, so only requests of one length will share a batch."
    yield f"Wrote {output}: {chosen.variant}, batching {served.plan.batching}."
    yield f"Serve it with: corepin serve {shlex.quote(f'{name}={output}')}"
