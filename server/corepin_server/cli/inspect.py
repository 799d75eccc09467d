"""`corepin inspect`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corepin.errors import ConfigError, CorepinError, LoadError, printable, quote

if TYPE_CHECKING:
    from corepin_server.repository import ModelVersion

_TIMEOUT = 3600.0


def inspect(
    source: Annotated[str, typer.Argument(help="A model file, a model's folder, a repository, hf://... or s3://...")],
    schedule: Annotated[
        str | None, typer.Option(help="Also choose a backend as this schedule of corepin.yaml would; try `default`.")
    ] = None,
    allow_remote_code: Annotated[bool, typer.Option("--allow-remote-code", help="Run remote Python code.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a model's inputs and outputs, and whether it can be batched, and why."""
    reports = [_report(version, schedule) for version in find_versions(source, allow_remote_code)]
    print(json.dumps(reports, indent=2) if as_json else "\n\n".join(map(_as_text, reports)))


def find_versions(source: str, allow_remote_code: bool) -> list[ModelVersion]:
    from corepin.cache import default_cache_dir
    from corepin_server.repository import parse_source, scan

    found = scan([parse_source(source).fetch(default_cache_dir())])
    versions = [version for entry in found.models.values() for version in entry.versions]
    problems = [*found.unreachable.values(), *(each.problem for each in found.models.values())]
    problems += [each.problem for each in versions]
    if problem := next(filter(None, problems), None if versions else f"no model found in {source}"):
        raise LoadError(problem)
    for version in versions:
        version.check_code_allowed(allow_remote_code)
    return versions


def _report(version: ModelVersion, name: str | None) -> dict[str, Any]:
    from corepin.errors import RunError
    from corepin.process import call_isolated

    schedules = version.settings.schedules
    if name is not None and name not in schedules:
        raise ConfigError(f'model "{version.name}" has no schedule {quote(name)}; it has {", ".join(schedules)}')
    try:
        return call_isolated(_examine, version, name, timeout=_TIMEOUT)
    except RunError as error:
        raise CorepinError(f"cannot load {version.path}: {error}") from None


def _examine(version: ModelVersion, name: str | None) -> dict[str, Any]:
    from corepin.cache import Cache
    from corepin.model import open_model
    from corepin.planning.planner import make_plan, settle_plan

    model, schedules = open_model(version.path), version.settings.schedules
    schedule = schedules[name or "default"]
    plan = make_plan(model, schedule, version.settings, Cache())
    # Racing the engines takes seconds, so it is done only on request.
    if name:
        plan = settle_plan(plan, model, schedule, version.settings, Cache())
    signature = (
        version.triton.view(plan.signature, schedule.save_tensors).signature if version.triton else plan.signature
    )
    report = {
        "model": version.name,
        "version": version.version,
        "path": str(version.path),
        "schedules": list(schedules),
        **{
            kind: [{"name": each.name, "datatype": str(each.datatype), "shape": each.shape} for each in specs]
            for kind, specs in (("inputs", signature.inputs), ("outputs", signature.outputs))
        },
        **plan.describe(plan.primaries[0]),
    }
    if name is None and not schedule.delegates:
        return {
            key: value
            for key, value in report.items()
            if key not in ("backend", "why", "settled", "race", "partitions")
        }
    return report


def _as_text(report: dict[str, Any]) -> str:
    lines = [f"{report['model']}, version {report['version']}: {report['path']}"]
    for kind in ("inputs", "outputs"):
        lines.append(f"{kind}:")
        for each in report[kind]:
            shape = "any shape" if each["shape"] is None else list(each["shape"])
            lines.append(f"  {each['name']}  {each['datatype']}  {shape}")
    lines.append(f"batching {report['batching']}")
    if report["batching"].startswith("on"):
        padded = "; rows of different lengths are padded" * report["pads_lengths"]
        lines.append(f"  up to {report['max_batch_size']} row(s) a batch pay on this machine{padded}")
    lines.append(f"schedules: {', '.join(report['schedules'])}")
    if "backend" in report:
        lines.append(f"backend {report['backend']}: {report['why']}")
        for trial in report["race"]:
            timing = (
                f"{trial['seconds'] * 1e3:.3f} ms a row, error {trial['error']:.1e}"
                if trial["seconds"]
                else "not timed"
            )
            lines.append(f"  {trial['backend']:<20} {trial['problem'] or timing}")
        lines.append("partitions:")
        for part in report["partitions"]:
            spent = f", {part['seconds'] * 1e3:.3f} ms" if part["seconds"] else ""
            reason = f": {part['reason']}" if part["reason"] else ""
            lines.append(f"  {part['backend']:<20} {part['nodes']} node(s){spent}{reason}")
    return "\n".join(map(printable, lines))
