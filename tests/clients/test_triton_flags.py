"""A `tritonserver` command line, given to `corepin serve`."""

import re
from pathlib import Path

import numpy as np
import psutil
import pytest
import typer.main

from corepin.errors import ConfigError
from corepin_server.cli.flags import FLAGS, translate
from corepin_server.cli.main import app
from tests.support.daemon import Daemon, run_cli
from tests.support.models import save_adder

DOCS = Path(__file__).parents[2] / "docs"
TLS = {"grpc-server-cert": "cert.pem", "grpc-server-key": "key.pem", "grpc-root-cert": "ca.pem"}
PAIR = {"tls_cert": Path("cert.pem"), "tls_key": Path("key.pem")}


def test_a_triton_command_line_serves_and_says_once_what_it_ignored(tmp_path):
    save_adder(tmp_path / "m/1/model.onnx", 1)
    flags = """--log-verbose 1 --strict-model-config=false --disable-auto-complete-config --allow-grpc=true
        --backend-config=onnxruntime,a=1 --backend-config=python,b=2 --cache-config=redis,password=hunter2
        --allow-metrics=0 --exit-on-error=true --http-address=127.0.0.2 --http-max-input-size=2000"""
    with Daemon(f"--model-store={tmp_path}", "--engine=onnxruntime", *flags.split()) as daemon:
        assert daemon.infer("m", {"x": np.zeros(1, "f")})["y"] == 1
        assert daemon.post("m", {"x": np.zeros(2000, "f")}).status_code == 413
        listeners = [each for each in psutil.Process(daemon.process.pid).net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in listeners} == {"127.0.0.2"}
        assert re.findall(r'only tunes Triton: (.*)"', daemon.log) == [
            "--strict-model-config, --disable-auto-complete-config, --backend-config, --log-verbose, --cache-config"
        ]
        assert "the metrics port stays open" in daemon.log and "hunter2" not in daemon.log


def test_a_restriction_stops_the_start_and_its_secret_is_not_shown():
    done = run_cli("serve", "--demo", "--http-restricted-api=model-repository:admin-key=hunter2")
    assert done.returncode == 1 and "--admin-key-file" in done.stderr and "hunter2" not in done.stderr


@pytest.mark.parametrize(
    ("given", "chosen", "arguments", "warning"),
    [
        ({"http-address": "::1", "grpc-address": "::1"}, {"host": "0.0.0.0"}, {"host": "::1"}, None),
        ({"grpc-address": "127.0.0.1"}, {"host": "0.0.0.0"}, {"host": "127.0.0.1"}, "REST, gRPC and metrics"),
        ({"grpc-use-ssl": "1", **TLS}, {}, PAIR, "for REST too"),
        ({"grpc-use-ssl-mutual": "True", **TLS}, {}, {**PAIR, "tls_client_ca": Path("ca.pem")}, "for REST too"),
        ({"grpc-use-ssl": "true"}, PAIR, {}, "for REST too"),
        (TLS, {}, {}, "no effect without --grpc-use-ssl=true"),
        ({"grpc-max-connection-age": "1500", "allow-sagemaker": "off"}, {}, {"max_connection_age": 1.5}, None),
    ],
)
def test_flags_that_are_mapped(given, chosen, arguments, warning):
    translation = translate(given, chosen)
    assert translation.arguments == arguments
    assert warning in "".join(translation.warnings) if warning else not translation.warnings


@pytest.mark.parametrize(
    ("given", "chosen", "message"),
    [
        ({"allow-http": "false"}, {}, "always serves both"),
        ({"allow-grpc": "nope"}, {}, "expected true or false"),
        ({"allow-vertex-ai": "true"}, {}, "no Vertex AI routes"),
        ({"grpc-restricted-protocol": "health:key=value"}, {}, "--api-key-file"),
        ({"model-config-name": "h100"}, {}, "configs/NAME.pbtxt"),
        ({"http-address": "127.0.0.1", "grpc-address": "0.0.0.0"}, {}, "share one address"),
        ({"metrics-address": "0.0.0.0"}, {"host": "127.0.0.1"}, "share one address"),
        ({"grpc-use-ssl": "true"}, {}, "needs --grpc-server-cert"),
        ({"grpc-use-ssl-mutual": "true"}, PAIR, "needs --grpc-root-cert"),
        ({"grpc-use-ssl": "true", **TLS}, PAIR, "keep one"),
        ({"http-max-input-size": "-1"}, {}, "0 or more"),
    ],
)
def test_flags_that_are_refused(given, chosen, message):
    with pytest.raises(ConfigError, match=message):
        translate(given, chosen)


def test_the_manual_lists_every_flag():
    options = [each for each in typer.main.get_command(app).commands["serve"].params if each.opts[0].startswith("--")]
    table = re.findall(r"^\| (`--.*?) \|", (DOCS / "configuration.md").read_text(), re.MULTILINE)
    listed = re.findall(r"`(--[\w-]+)", " ".join(table))
    assert sorted(listed) == sorted(each.opts[0] for each in options if not each.hidden)

    written = re.findall(r"`--([\w*-]+)", (DOCS / "migration.md").read_text())
    patterns = "|".join(name.replace("*", ".+") for name in written)
    assert [flag for flag in FLAGS if not re.fullmatch(patterns, flag)] == []
