"""`corepin backends`."""

import json
from typing import Annotated

import typer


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
