import http.client
import socket
import ssl
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
import trustme
from tritonclient.utils import InferenceServerException

from tests.support.daemon import Daemon, triton_inputs, wait_until
from tests.support.faults import out_of_descriptors
from tests.support.graphs import save
from tests.support.models import Gate

DESCRIPTORS = 256
REST_CONNECTIONS = 96
LOW_LIMIT = ["prlimit", f"--nofile=128:{DESCRIPTORS}"]
FILL = "g (float[1] x, int64[1] n) => (float[M] y) { y = Expand(x, n) }"


def serve(folder, *flags, **settings):
    save(folder / "fill.onnx", FILL)
    return Daemon(folder, "--engine", "onnxruntime", *flags, prefix=LOW_LIMIT, **settings)


def fill(client, module, value, count):
    inputs = triton_inputs(module, {"x": np.float32([value]), "n": np.array([count])})
    y = client.infer("fill", inputs).as_numpy("y")
    return len(y), y.min(), y.max()


@contextmanager
def crowd(address, count, saying=b""):
    with ExitStack() as stack:
        port = urlsplit(address if "//" in address else f"//{address}").port
        sockets = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 60)) for _ in range(count)]
        for each in sockets if saying else ():
            with suppress(ConnectionError):
                each.sendall(saying)
        yield sockets


def is_live(url, **settings):
    try:
        return httpx.get(httpx.URL(url).join("/v2/health/live"), trust_env=False, **settings).status_code == 200
    except httpx.TransportError:
        return False


@pytest.mark.parametrize("frontends", [1, 2])
def test_silent_connections_on_every_port_change_no_answer_and_lock_no_one_out(tmp_path, frontends):
    with serve(tmp_path, "--frontends", frontends) as daemon, daemon.http_client() as working:
        assert fill(working, tritonclient.http, 7, 10_000) == (10_000, 7, 7)
        count = (DESCRIPTORS + 50) * frontends
        with crowd(daemon.url, count), crowd(daemon.metrics_url, 300), crowd(daemon.grpc_address, 250):
            assert is_live(daemon.metrics_url)
            assert is_live(daemon.url)
            assert fill(working, tritonclient.http, 9, 9_000_000) == (9_000_000, 9, 9)
            daemon.signal_worker("fill")
            with daemon.http_client() as new:
                assert fill(new, tritonclient.http, 8, 9_000_000) == (9_000_000, 8, 8)
        assert "is full" in daemon.log


@pytest.mark.slow
def test_grpc_refuses_past_its_limit_until_silent_connections_time_out(tmp_path):
    def answer():
        with daemon.grpc_client(channel_args=[("grpc.use_local_subchannel_pool", 1)]) as client:
            try:
                return fill(client, tritonclient.grpc, 7, 3)
            except InferenceServerException as error:
                return error.status()

    with serve(tmp_path) as daemon, crowd(daemon.grpc_address, DESCRIPTORS):
        assert answer() == "StatusCode.UNAVAILABLE"
        wait_until(lambda: answer() == (3, 7, 7))


@pytest.mark.parametrize(
    "saying", [b"GET /v2/health/live HTTP/1.1\r\n\r\n", b"GET /v2/hea"], ids=["used", "half a request"]
)
def test_connections_that_have_gone_quiet_make_way(tmp_path, saying):
    with serve(tmp_path) as daemon:
        for url in (daemon.url, daemon.metrics_url):
            with ExitStack() as stack:
                for _ in range(DESCRIPTORS):
                    stack.enter_context(crowd(url, 1, saying))
                wait_until(lambda url=url: is_live(url))


def test_a_port_full_of_requests_refuses_clearly_and_finishes_them_all(tmp_path):
    gate = Gate(tmp_path / "gate")
    body = b'{"inputs": [{"name": "x", "shape": [1], "datatype": "INT64", "data": [1]}]}'
    with serve(tmp_path) as daemon, ExitStack() as stack:
        callers = [http.client.HTTPConnection(daemon.http_address, timeout=60) for _ in range(REST_CONNECTIONS)]
        with gate.closed():
            for caller in callers:
                stack.enter_context(closing(caller)).request("POST", "/v2/models/gate/infer", body)
            refused = daemon.http.get("/v2")
            assert (refused.status_code, refused.headers["connection"]) == (503, "close")
            assert f"{REST_CONNECTIONS} connections open, its limit" in refused.json()["error"]
            assert is_live(daemon.metrics_url)
        assert [caller.getresponse().status for caller in callers] == [200] * REST_CONNECTIONS


@pytest.mark.parametrize("handshakes", [False, True], ids=["before the handshake", "after it"])
def test_silent_tls_connections_count_too(tmp_path, handshakes):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    with serve(tmp_path / "models", "--tls-cert", pem, "--tls-key", pem) as daemon, ExitStack() as stack:
        for _ in range(DESCRIPTORS):
            (each,) = stack.enter_context(crowd(daemon.url, 1))
            if handshakes:
                stack.enter_context(trusting.wrap_socket(each, server_hostname="127.0.0.1"))
        assert is_live(daemon.url, verify=trusting)
        assert psutil.Process(daemon.process.pid).num_fds() < REST_CONNECTIONS + 64


def test_a_connection_that_finds_no_descriptor_is_served_once_there_is_one(tmp_path):
    with serve(tmp_path) as daemon, ExitStack() as stack:
        with out_of_descriptors(daemon.process.pid):
            (caller,) = stack.enter_context(crowd(daemon.url, 1, b"GET /v2/health/live HTTP/1.1\r\n\r\n"))
            wait_until(lambda: "is full" in daemon.log)
        assert caller.recv(12) == b"HTTP/1.1 200"
