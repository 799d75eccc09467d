"""`corepin tune`."""

from __future__ import annotations

import math
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from corepin.errors import ConfigError
from corepin_server.cli.inspect import find_versions

if TYPE_CHECKING:
    from corepin_server.repository import ModelVersion

_MAX_ERROR_HELP = (
    "The error budget. A sample's error is its largest difference from the original model's answer, as a share of "
    "that answer's range; this limits the mean over the held-out samples. int8 often needs 0.01 to 0.1. "
    "Without it, no sample may differ by more than 0.0001."
)
_SAMPLES_HELP = "An .npz file of real inputs, one array per input. The first half calibrates int8, the second checks."


def tune(
    model: Annotated[str, typer.Argument(help="An ONNX file, its folder, hf://... or s3://...")],
    samples: Annotated[Path, typer.Option(help=_SAMPLES_HELP)],
    max_error: Annotated[float | None, typer.Option(min=0, help=_MAX_ERROR_HELP)] = None,
    p99_ms: Annotated[
        float | None, typer.Option(min=0, help="Limit the p99 of running one batch. Queueing comes on top.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="A new folder; by default ./NAME-tuned.")] = None,
    cpus: Annotated[int | None, typer.Option(min=1, help="How many cores to use; by default the CPU budget.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=60, help="How long to time each setting.")] = 1.0,
) -> None:
    """Find the fastest engine, precision, threads and batch size within an error budget; write a folder to serve."""
    from corepin.cpu import detect_machine
    from corepin.model import open_model
    from corepin.tuning.choice import Limits, winner
    from corepin.tuning.search import Task, search
    from corepin_server.cli import tune_folder, tune_report

    if not all(math.isfinite(each or 0) for each in (max_error, p99_ms, seconds)):
        raise ConfigError("--max-error, --p99-ms and --seconds must be finite numbers")
    version = _only_version(model)
    output = output or tune_folder.default_output(version)
    tune_folder.check_free(output)
    limits = Limits(max_error, p99_ms)
    task = Task(open_model(version.path), version.settings, samples, limits, detect_machine(cpus), seconds)
    start = time.monotonic()
    # Unwinding is what removes the half-made files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def progress(step: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {step}", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory(prefix="corepin-tune-") as scratch:
        found = search(task, Path(scratch), progress)
        chosen = winner(found.results, limits)
        tune_report.show_table(task, found, chosen)
        if chosen is None:
            raise ConfigError(tune_report.why_none(found, limits))
        progress("verifying the new folder as `corepin serve` will")
        served = tune_folder.write_folder(output, version, found, chosen)
    print("\n".join(tune_report.conclusion(task, found, chosen, served, version.name, output)))


def _only_version(source: str) -> ModelVersion:
    versions = find_versions(source, allow_remote_code=False)
    if len(versions) > 1:
        raise ConfigError(f"{source} holds {len(versions)} models or versions; give one, such as {versions[0].path}")
    return versions[0]
