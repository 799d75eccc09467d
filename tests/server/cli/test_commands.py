import json
import socket
import subprocess

import numpy as np
import pytest

from corepin_server.options import DEMO
from tests.support.daemon import FREE_PORTS, Daemon, run_cli
from tests.support.graphs import save, save_mlp
from tests.support.models import save_lookup, write

SEVEN = json.loads((DEMO / "request.json").read_text())["inputs"][0]["data"]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon("--demo", f"table={save_lookup(tmp_path_factory.mktemp('models') / 'lookup.onnx')}") as started:
        yield started


def digit(text):
    return int(np.argmax(json.loads(text)["outputs"][0]["data"]))


def curl_line(daemon):
    return subprocess.run(daemon.banner.splitlines()[-1], shell=True, capture_output=True, text=True).stdout


def assert_one_line(result, words):
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert words in result.stderr


def test_serve_prints_what_it_serves_and_a_curl_line_that_works(daemon):
    assert "digits v1: onnxruntime/cpu, cores " in daemon.banner
    assert digit(curl_line(daemon)) == 7


def test_the_curl_line_works_for_a_model_with_large_inputs(tmp_path):
    with Daemon(save_mlp(tmp_path / "wide one.onnx", (900, 4, 2))) as daemon:
        assert json.loads(curl_line(daemon))["outputs"][0]["shape"] == [1, 2]


def test_infer_takes_a_request_an_array_or_a_numpy_file(daemon, tmp_path):
    np.save(tmp_path / "seven.npy", np.array(SEVEN, np.float64))
    (tmp_path / "seven.json").write_text(json.dumps({"x": [SEVEN]}), encoding="utf-8-sig")
    for value in (DEMO / "request.json", json.dumps(SEVEN), f"x={tmp_path / 'seven.npy'}", tmp_path / "seven.json"):
        assert digit(run_cli("infer", "digits", value, "--url", daemon.url).stdout) == 7


def test_infer_saves_outputs(daemon, tmp_path):
    run_cli("infer", "table", "-", "--url", daemon.http_address, "--save", tmp_path / "out.npz", input="[2]")
    assert np.load(tmp_path / "out.npz")["y"].tolist() == [[8, 9, 10, 11]]


def test_infer_reports_a_mistake_in_one_line(daemon, tmp_path):
    np.save(tmp_path / "half.npy", np.array([0.5]))
    for arguments, words in [
        (("digits", "[1, 2]"), "takes [-1, 64]"),
        (("absent", "[1]"), "404"),
        (("digits", "missing.npy"), "cannot read missing.npy"),
        (("table", tmp_path / "half.npy"), "whole numbers"),
    ]:
        assert_one_line(run_cli("infer", *arguments, "--url", daemon.url), words)


def test_inspect_shows_the_signature_and_why_a_model_can_be_batched_or_not(tmp_path):
    save_mlp(tmp_path / "mlp.onnx")
    save(tmp_path / "total.onnx", "g (float[N] x) => (float[N] y) { y = Softmax<axis=0>(x) }")
    mlp, total = run_cli("inspect", tmp_path).stdout.split("\n\n")
    assert "x  FP32  [-1, 8]" in mlp
    assert "batching on: " in mlp
    assert "batching off: Softmax" in total


def test_backends_says_what_is_available_and_why_not():
    listing = run_cli("backends").stdout
    rows = dict(line.split(None, 1) for line in listing.split("\n\n")[0].splitlines())
    assert rows["onnxruntime/cpu"].startswith("available")
    assert rows["mnn/metal"].startswith("unavailable: ")
    assert "CPU budget: " in listing
    assert "Tier 1: " in listing


@pytest.mark.slow
def test_a_mistake_in_serve_gets_one_clear_line(tmp_path):
    save_mlp(tmp_path / "mixed/good.onnx")
    junk = write(tmp_path / "mixed/junk.onnx", "not a model")
    (tmp_path / "empty").mkdir()
    for arguments, words in [
        ((), "nothing to serve"),
        ((tmp_path / "absent.onnx",), "does not exist"),
        ((write(tmp_path / "notes.txt", "hello"),), "is not a model"),
        ((junk,), "is not an ONNX model"),
        ((tmp_path / "empty",), "no model found"),
        ((tmp_path / "mixed", "--exit-on-error=true"), 'model "junk"'),
        (("--demo", "--engine", "torch"), "onnxruntime, openvino"),
        (("--demo", "--memory-budget", "lots"), "512MiB"),
    ]:
        assert_one_line(run_cli("serve", *arguments, *FREE_PORTS), words)


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port", "--metrics-port"])
def test_a_busy_port_gets_one_clear_line(flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        result = run_cli("serve", "--demo", "--frontends", 2, *FREE_PORTS, flag, taken.getsockname()[1])
    assert_one_line(result, f"already in use; choose another {flag}")
