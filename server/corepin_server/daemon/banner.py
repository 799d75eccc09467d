"""What `corepin serve` prints once it is up."""

from __future__ import annotations

import json
import shlex
from typing import Any
from urllib.parse import quote

from corepin.cpu import Machine
from corepin.errors import printable
from corepin_server.options import ServeOptions

_LONGEST_INLINE_REQUEST = 600
_MOST_ROWS = 40


def banner(
    options: ServeOptions,
    machine: Machine,
    addresses: dict[str, str],
    sessions: list[dict[str, Any]],
    example: tuple[str, dict[str, Any]] | None,
    ready: bool,
) -> str:
    base = ("https" if options.tls_cert else "http") + "://" + _reachable(addresses["http"])
    lines = [
        f"corepin is {'ready' if ready else 'up, but not ready,'} on {machine.budget} core(s): {machine.budget_reason}",
        f"  REST     {base}  (status at /, API at /docs)",
        f"  gRPC     {_reachable(addresses['grpc'])}",
        f"  metrics  http://{_reachable(addresses['metrics'])}/metrics",
        "",
    ]
    serving = [row for row in sessions if row["state"] == "ready"]
    lines += [_session_line(row) for row in serving[:_MOST_ROWS]]
    if len(serving) > _MOST_ROWS:
        lines.append(f"  and {len(serving) - _MOST_ROWS} more; see {base}/v2/corepin/sessions")
    if not serving:
        lines.append("  Models load on first use." if options.memory_budget else "  No model is loaded.")
    if example:
        lines += ["", "Try it:", "  " + _curl_line(options, base, *example)]
    return "\n".join(map(printable, lines))


def _session_line(row: dict[str, Any]) -> str:
    schedule = "" if row["schedule"] == "default" else f" [{row['schedule']}]"
    cores = ",".join(map(str, row["cores"])) + (" (not pinned)" if row["cpu_bind_mode"] == "no_bind" else "")
    lanes = f"{len(row['lanes'])} lane(s) of {row['num_threads']} thread(s)"
    batching = row["batching"].partition(":")[0]
    return (
        f"  {row['model']} v{row['version']}{schedule}: {row['backend']}, cores {cores}, {lanes}, batching {batching}"
    )


def _reachable(address: str) -> str:
    return address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")


def _curl_line(options: ServeOptions, base: str, model: str, request: dict[str, Any]) -> str:
    curl = "curl -s" + ' -H "Authorization: Bearer $KEY"' * bool(options.api_key_file)
    curl += f" --cacert {shlex.quote(str(options.tls_cert))}" if options.tls_cert else ""
    curl += " --cert client.pem --key client.key" * bool(options.tls_client_ca)
    name, body = quote(model, safe=""), json.dumps(request, separators=(",", ":"))
    infer = shlex.quote(f"{base}/v2/models/{name}/infer")
    if len(body) <= _LONGEST_INLINE_REQUEST:
        return f"{curl} {infer} -d {shlex.quote(body)}"
    return f"{curl} {shlex.quote(f'{base}/v2/corepin/models/{name}/example')} | {curl} {infer} -d @-"
