"""`corepin serve`."""

import os
import resource
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from corepin.errors import ConfigError, CorepinError
from corepin_server.cli.flag_values import parse_value
from corepin_server.cli.triton_flags import accepting_triton_flags


def _flag(name: str, help: str, panel: str, *aliases: str, **details: Any) -> Any:
    variable = "COREPIN_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", *aliases, help=help, envvar=variable, rich_help_panel=panel, **details)


def _port(name: str, serves: str) -> Any:
    return _flag(f"{name}-port", f"The port for {serves}; 0 picks a free one.", "Network", min=0, max=65535)


def _switch(name: str, help: str) -> Any:
    """Takes a value, as Triton's flags do."""
    return _flag(name, help, "Models", metavar="true|false")


@accepting_triton_flags
def serve(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE | NAME=SOURCE]...",
            help="A model file, a model's folder, a repository, hf://ORG/NAME or s3://BUCKET/PREFIX.",
            envvar="COREPIN_SOURCES",
        ),
    ] = None,
    demo: Annotated[bool, _flag("demo", "Serve the built-in digit classifier.", "Models")] = False,
    model_repository: Annotated[
        list[str] | None, _flag("model-repository", "A repository; may be repeated.", "Models", "--model-store")
    ] = None,
    model_control_mode: Annotated[str, _flag("model-control-mode", "none, explicit or poll.", "Models")] = "none",
    load_model: Annotated[
        list[str] | None, _flag("load-model", "In explicit mode, a model to load at start, or *.", "Models")
    ] = None,
    repository_poll_secs: Annotated[
        float, _flag("repository-poll-secs", "In poll mode, the time between looks.", "Models", min=0.01)
    ] = 15.0,
    exit_on_error: Annotated[str, _switch("exit-on-error", "Exit if a model fails to load at start.")] = "false",
    strict_readiness: Annotated[str, _switch("strict-readiness", "Be ready only if all of those loaded.")] = "true",
    allow_remote_code: Annotated[
        bool, _flag("allow-remote-code", "Run Python code that comes from hf:// or s3://.", "Models")
    ] = False,
    engine: Annotated[str, _flag("engine", "The default engine; naming one skips the race.", "Models")] = "auto",
    no_request_overrides: Annotated[
        bool, _flag("no-request-overrides", "Let requests choose only among named schedules.", "Models")
    ] = False,
    override_idle_secs: Annotated[
        float, _flag("override-idle-secs", "Close a session made by overrides after this long unused.", "Models", min=0)
    ] = 300.0,
    host: Annotated[str, _flag("host", "The address to listen on; 0.0.0.0 for all.", "Network")] = "127.0.0.1",
    http_port: Annotated[int, _port("http", "REST")] = 8000,
    grpc_port: Annotated[int, _port("grpc", "gRPC")] = 8001,
    metrics_port: Annotated[int, _port("metrics", "Prometheus")] = 8002,
    shutdown_delay: Annotated[
        float, _flag("shutdown-delay", "Seconds to keep accepting requests after SIGTERM.", "Network", min=0)
    ] = 0.0,
    max_connection_age: Annotated[
        float, _flag("max-connection-age", "Seconds until a gRPC client reconnects; 0 for never.", "Network", min=0)
    ] = 300.0,
    frontends: Annotated[
        int | None, _flag("frontends", "Front-end processes; one per 4 cores by default.", "Resources", min=1, max=64)
    ] = None,
    cpus: Annotated[int | None, _flag("cpus", "The CPU budget; detected by default.", "Resources", min=1)] = None,
    memory_budget: Annotated[
        str | None,
        _flag("memory-budget", "Load models on first use and evict to stay under this, e.g. 4GiB.", "Resources"),
    ] = None,
    max_request_bytes: Annotated[str, _flag("max-request-bytes", "The largest request.", "Resources")] = "64MiB",
    max_queue_size: Annotated[
        int | None, _flag("max-queue-size", "Requests per session; about 2 s of work by default.", "Resources", min=1)
    ] = None,
    max_queue_bytes: Annotated[str, _flag("max-queue-bytes", "Queued bytes per session.", "Resources")] = "256MiB",
    run_timeout: Annotated[
        float, _flag("run-timeout", "Seconds after which a run counts as hung.", "Resources", min=1)
    ] = 60.0,
    cache_dir: Annotated[
        Path | None, _flag("cache-dir", "For conversions, verdicts and downloads.", "Resources")
    ] = None,
    api_key_file: Annotated[Path | None, _flag("api-key-file", "Keys that clients need, one a line.", "Access")] = None,
    admin_key_file: Annotated[Path | None, _flag("admin-key-file", "Keys for load and unload.", "Access")] = None,
    tls_cert: Annotated[Path | None, _flag("tls-cert", "PEM certificate chain.", "Access")] = None,
    tls_key: Annotated[Path | None, _flag("tls-key", "PEM private key.", "Access")] = None,
    tls_client_ca: Annotated[
        Path | None, _flag("tls-client-ca", "Require certificates from this CA.", "Access")
    ] = None,
) -> None:
    """Serve models over REST and gRPC."""
    if sys.platform != "linux":
        raise ConfigError("the daemon needs Linux; elsewhere, run its container image or use corepin.Session")
    if not (sources or model_repository or demo):
        raise ConfigError("nothing to serve: name a model file or a folder, or try `corepin serve --demo`")
    if cache_dir:
        # Sessions that Python models open inside the workers share it too.
        os.environ["COREPIN_CACHE_DIR"] = str(cache_dir.absolute())
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    from corepin_server.ipc.forks import Forks

    forks = Forks()
    forks.start()

    from pydantic import ByteSize

    from corepin.schedule import EngineName
    from corepin_server.options import ControlMode, ServeOptions

    options = ServeOptions(
        sources=tuple(sources or ()),
        repositories=tuple(model_repository or ()),
        demo=demo,
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        metrics_port=metrics_port,
        frontends=frontends,
        cpus=cpus,
        engine=parse_value("engine", EngineName, engine),
        request_overrides=not no_request_overrides,
        override_idle_seconds=override_idle_secs,
        shutdown_delay=shutdown_delay,
        control_mode=parse_value("model-control-mode", ControlMode, model_control_mode),
        load_models=tuple(load_model or ()),
        poll_seconds=repository_poll_secs,
        exit_on_error=parse_value("exit-on-error", bool, exit_on_error),
        strict_readiness=parse_value("strict-readiness", bool, strict_readiness),
        allow_remote_code=allow_remote_code,
        max_request_bytes=int(parse_value("max-request-bytes", ByteSize, max_request_bytes)),
        max_queue_size=max_queue_size,
        max_queue_bytes=int(parse_value("max-queue-bytes", ByteSize, max_queue_bytes)),
        memory_budget=int(parse_value("memory-budget", ByteSize, memory_budget)) if memory_budget else None,
        run_timeout=run_timeout,
        max_connection_age=max_connection_age,
        api_key_file=api_key_file,
        admin_key_file=admin_key_file,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_client_ca=tls_client_ca,
    )
    if options.load_models and options.control_mode is not ControlMode.EXPLICIT:
        raise ConfigError("--load-model needs --model-control-mode explicit")
    _run(options, forks)


def _run(options: Any, forks: Any) -> None:
    import uvloop

    from corepin_server.daemon.run import Daemon
    from corepin_server.telemetry.logs import set_up_logging

    async def run_then_exit() -> None:
        status = 0
        try:
            await Daemon(options, forks).run()
        except CorepinError as error:
            print(f"corepin: {error}", file=sys.stderr)
            status = 1
        forks.close()
        sys.stdout.flush()
        # A download on its thread, or a gRPC stream left open, would otherwise hold up the exit.
        os._exit(status)

    set_up_logging()
    uvloop.run(run_then_exit())
