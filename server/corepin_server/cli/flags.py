"""The flags of `corepin serve`. Each of `tritonserver`'s is mapped to one of ours, ignored aloud, or refused."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from corepin.errors import ConfigError, quote
from corepin_server.telemetry.logs import set_up_logging

_WITHOUT_VALUE = "disable-auto-complete-config"
_TUNING = """
    id exit-timeout-secs strict-model-config disable-auto-complete-config model-load-thread-count
    model-load-retry-count model-namespacing backend-directory backend-config repoagent-directory host-policy
    log-verbose log-info log-warning log-error log-format log-file
    http-thread-count http-header-forward-pattern reuse-http-port
    grpc-infer-thread-count grpc-header-forward-pattern reuse-grpc-port grpc-infer-allocation-pool-size
    grpc-max-response-pool-size grpc-infer-response-compression-level grpc-max-connection-age-grace
    grpc-keepalive-time grpc-keepalive-timeout grpc-keepalive-permit-without-calls grpc-http2-max-ping-strikes
    grpc-http2-max-pings-without-data grpc-http2-min-recv-ping-interval-without-data
    allow-gpu-metrics allow-cpu-metrics metrics-interval-ms metrics-config
    trace-config trace-file trace-level trace-rate trace-count trace-log-frequency
    cache-config cache-directory response-cache-byte-size rate-limit rate-limit-resource
    pinned-memory-pool-byte-size cuda-memory-pool-byte-size cuda-virtual-address-size buffer-manager-thread-count
    min-supported-compute-capability model-load-gpu-limit enable-peer-access
    sagemaker-port sagemaker-safe-port-range sagemaker-thread-count
    vertex-ai-port vertex-ai-thread-count vertex-ai-default-model
"""
IGNORED = tuple(_TUNING.split())
_USE_KEYS = "protect inference with --api-key-file, and load and unload with --admin-key-file"
_REFUSED = {
    "http-restricted-api": _USE_KEYS,
    "grpc-restricted-protocol": _USE_KEYS,
    "model-config-name": "copy each model's configs/NAME.pbtxt over its config.pbtxt",
}
_CLOSE_PORT = "corepin always serves both REST and gRPC, so leave the port unpublished or use --api-key-file"
_FIXED = {
    "allow-http": (True, _CLOSE_PORT),
    "allow-grpc": (True, _CLOSE_PORT),
    "allow-sagemaker": (False, "corepin has no SageMaker routes"),
    "allow-vertex-ai": (False, "corepin has no Vertex AI routes"),
}
_ADDRESSES = ("http-address", "grpc-address", "metrics-address")
_EVERY_ADDRESS = ("0.0.0.0", "::")
_TLS_FILES = {"grpc-server-cert": "tls_cert", "grpc-server-key": "tls_key", "grpc-root-cert": "tls_client_ca"}
_OTHERS = ("allow-metrics", "grpc-use-ssl", "grpc-use-ssl-mutual", "http-max-input-size", "grpc-max-connection-age")
FLAGS = (*IGNORED, *_REFUSED, *_FIXED, *_ADDRESSES, *_TLS_FILES, *_OTHERS)

log = logging.getLogger("corepin")


def parse_value(flag: str, kind: Any, text: str) -> Any:
    """For what typer does not parse: sizes, enums in any letter case, and `true` or `false`."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    # Kubernetes writes 4Gi for 4GiB.
    spelled = f"{text}B" if kind is ByteSize and text.endswith("i") else text
    try:
        return TypeAdapter(kind).validate_python(spelled)
    except ValidationError:
        described = {ByteSize: "a size such as 512MiB", bool: "true or false", int: "a whole number"}
        raise ConfigError(f"--{flag} is {quote(text)}; expected {described.get(kind) or ', '.join(kind)}") from None


@dataclass
class Translation:
    arguments: dict[str, Any] = field(default_factory=dict)
    """For `serve`, by the names of its parameters."""
    warnings: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)


def translate(given: Mapping[str, str], chosen: Mapping[str, Any]) -> Translation:
    """`chosen` has those of our own arguments that the operator set. Only an address is quoted: others hold secrets."""
    for flag, advice in _REFUSED.items():
        if flag in given:
            raise ConfigError(f"Triton's --{flag} is not supported; {advice}, then remove the flag")
    for flag, (only, advice) in _FIXED.items():
        if _is_on(given, flag, only) != only:
            raise ConfigError(f"Triton's --{flag}={str(not only).lower()} is not supported: {advice}; remove the flag")
    result = Translation(ignored=[flag for flag in IGNORED if flag in given])
    if not _is_on(given, "allow-metrics", True):
        result.warnings.append("--allow-metrics=false has no effect: the metrics port stays open")
    if "http-max-input-size" in given:
        result.arguments["max_request_bytes"] = str(_count(given, "http-max-input-size"))
    if "grpc-max-connection-age" in given:
        result.arguments["max_connection_age"] = _count(given, "grpc-max-connection-age") / 1000
    _translate_addresses(given, chosen.get("host"), result)
    _translate_tls(given, chosen, result)
    return result


def _translate_addresses(given: Mapping[str, str], host: str | None, result: Translation) -> None:
    addresses = {flag: given[flag] for flag in _ADDRESSES if flag in given}
    if not addresses:
        return
    # The image sets the host to every address, which Triton's flags may narrow.
    if host is not None and host not in _EVERY_ADDRESS:
        addresses["host"] = host
    address, *others = set(addresses.values())
    if others:
        listed = ", ".join(f"--{flag} {quote(value)}" for flag, value in addresses.items())
        raise ConfigError(f"corepin's three ports share one address, but it was given {listed}; use one --host")
    result.arguments["host"] = address
    if address != host and not addresses.keys() >= {"http-address", "grpc-address"}:
        result.warnings.append(f"--{next(iter(addresses))} sets the address of REST, gRPC and metrics to {address}")


def _translate_tls(given: Mapping[str, str], chosen: Mapping[str, Any], result: Translation) -> None:
    switch = next((flag for flag in ("grpc-use-ssl-mutual", "grpc-use-ssl") if _is_on(given, flag, False)), None)
    needed = [flag for flag in _TLS_FILES if switch and (flag != "grpc-root-cert" or switch.endswith("mutual"))]
    for flag, ours in _TLS_FILES.items():
        if flag in needed and flag in given and ours in chosen:
            raise ConfigError(f"--{flag} and --{ours.replace('_', '-')} set the same thing; keep one")
        if flag in needed and flag in given:
            result.arguments[ours] = Path(given[flag])
        elif flag in needed and ours not in chosen:
            raise ConfigError(f"--{switch} needs --{flag}")
        elif flag in given:
            lacking = "--grpc-use-ssl-mutual" if flag == "grpc-root-cert" else "--grpc-use-ssl"
            result.warnings.append(f"--{flag} has no effect without {lacking}=true, as in Triton")
    if switch:
        result.warnings.append(f"--{switch} turns TLS on for REST too, so its clients need https://")


def _is_on(given: Mapping[str, str], flag: str, default: bool) -> bool:
    return bool(parse_value(flag, bool, given[flag])) if flag in given else default


def _count(given: Mapping[str, str], flag: str) -> int:
    if (number := int(parse_value(flag, int, given[flag]))) < 0:
        raise ConfigError(f"--{flag} is {number}; expected 0 or more")
    return number


def accepting_triton_flags(serve: Callable[..., None]) -> Callable[..., None]:
    """The command with these flags added as hidden options."""
    flags = {"triton_" + flag.replace("-", "_"): flag for flag in FLAGS}

    @functools.wraps(serve)
    def command(context: typer.Context, **arguments: Any) -> None:
        given = {flag: value for name, flag in flags.items() if (value := arguments.pop(name)) is not None}
        sources = {name: context.get_parameter_source(name) for name in arguments}
        chosen = {name: arguments[name] for name, source in sources.items() if source and source.name != "DEFAULT"}
        translation = translate(given, chosen)
        set_up_logging()
        for warning in translation.warnings:
            log.warning("%s", warning)
        if translation.ignored:
            log.info("ignoring what only tunes Triton: %s", ", ".join(f"--{flag}" for flag in translation.ignored))
        serve(**arguments | translation.arguments)

    # typer reads a command's options from its signature and its annotations.
    added: dict[str, Any] = {"context": typer.Context}
    for name, flag in flags.items():
        kind = bool if flag == _WITHOUT_VALUE else str
        added[name] = Annotated[kind | None, typer.Option(f"--{flag}", hidden=True)]
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(name, keyword, default=None, annotation=hint) for name, hint in added.items()]
    command.__signature__ = inspect.Signature([*inspect.signature(serve).parameters.values(), *parameters])  # type: ignore[attr-defined]
    command.__annotations__ = serve.__annotations__ | added
    return command
