"""The entry point, and the commands too small for a file."""

from __future__ import annotations

import json
import os
import sys
from typing import Annotated

import typer

import corepin
from corepin.errors import CorepinError

# Nothing in these processes multiplies matrices with NumPy, and OpenBLAS would start a thread per core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from corepin_server.cli.infer import infer
from corepin_server.cli.inspect import inspect
from corepin_server.cli.serve import serve
from corepin_server.cli.tune import tune


def backends(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List each backend, available or why not, with the CPU budget and core tiers."""
    from corepin.cpu import detect_machine
    from corepin.engines import get_engine
    from corepin.planning.devices import all_backends, why_unavailable

    machine = detect_machine()
    rows = [
        {"backend": str(each), "version": get_engine(each.engine).version(), "available": not reason, "reason": reason}
        for each, reason in why_unavailable(all_backends()).items()
    ]
    if as_json:
        cpu = {"budget": machine.budget, "tiers": machine.tiers, "default_bind_mode": str(machine.default_bind_mode)}
        print(json.dumps({"backends": rows, "cpu": cpu}, indent=2))
        return
    for row in sorted(rows, key=lambda row: not row["available"]):
        state = f"available ({row['version']})" if row["available"] else f"unavailable: {row['reason']}"
        print(f"{row['backend']:<22} {state}")
    print(f"\nCPU budget: {machine.budget} core(s) ({machine.budget_reason})")
    for rank, tier in enumerate(machine.tiers, 1):
        print(f"Tier {rank}: cores {','.join(map(str, tier))}")
    print(f"Default cpu_bind_mode: {machine.default_bind_mode}")


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve, infer, inspect, backends, tune):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"corepin {corepin.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Serve neural-network models over REST and gRPC, on the fastest backend that gives the right answer."""


def main() -> None:
    try:
        app(prog_name="corepin")
    except CorepinError as error:
        print(f"corepin: {error}", file=sys.stderr)
        sys.exit(1)
