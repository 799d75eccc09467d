"""A real `corepin serve` on loopback, and ways to talk to it."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families

from corepin.datatype import DataType

COREPIN = [sys.executable, "-m", "corepin_server"]
FREE_PORTS = ["--http-port", "0", "--grpc-port", "0", "--metrics-port", "0"]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return result


def run_cli(*arguments, **settings):
    return subprocess.run([*COREPIN, *map(str, arguments)], capture_output=True, text=True, timeout=200, **settings)


def json_request(inputs, outputs=(), **parameters):
    def tensor(name, array):
        array = np.asarray(array)
        return {
            "name": name,
            "shape": array.shape,
            "datatype": DataType.of(array.dtype),
            "data": array.ravel().tolist(),
        }

    request = {"inputs": [tensor(*item) for item in inputs.items()], "parameters": parameters}
    return request | ({"outputs": [{"name": name} for name in outputs]} if outputs else {})


def outputs_of(response):
    assert response.status_code == 200, response.text
    return {
        each["name"]: np.array(each["data"], DataType[each["datatype"]].dtype).reshape(each["shape"])
        for each in response.json()["outputs"]
    }


def triton_inputs(module, inputs):
    tensors = []
    for name, array in inputs.items():
        tensors.append(module.InferInput(name, list(array.shape), str(DataType.of(array.dtype))))
        tensors[-1].set_data_from_numpy(array)
    return tensors


class Daemon:
    """Use it in a `with` block. It is up, though not always ready, once constructed."""

    def __init__(self, *arguments, env=None, prefix=(), client=None, corepin=COREPIN):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        with self._out.open("w") as out, self._err.open("w") as err:
            command = [*prefix, *corepin, "serve", *FREE_PORTS, *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=out, stderr=err, env={**os.environ, **(env or {})})
        try:
            wait_until(lambda: "/metrics" in self.banner or self.process.poll() is not None, timeout=200)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url, self.grpc_address, self.metrics_url = re.findall(r"(?:REST|gRPC|metrics) +(\S+)", self.banner)[:3]
        self.http_address = self.url.partition("://")[2]
        self.port = int(self.url.rpartition(":")[2])
        settings = {"timeout": 120, "limits": httpx.Limits(max_connections=None), **(client or {})}
        self.http = httpx.Client(base_url=self.url, trust_env=False, **settings)
        self.http.headers.pop("accept-encoding")

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.http.close()
        if failure:
            print(self.log[-8000:])
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5 if failure else 10)
        self.process.kill()
        self.process.wait()
        log = self.log
        self._folder.cleanup()
        assert failure or not re.search("failed unexpectedly|background task failed|Exception in", log), log[-8000:]

    @property
    def banner(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text()

    def post(self, model, inputs, outputs=(), version=None, **parameters):
        path = f"/v2/models/{model}" + (f"/versions/{version}" if version else "")
        return self.http.post(f"{path}/infer", content=json.dumps(json_request(inputs, outputs, **parameters)))

    def infer(self, model, inputs, outputs=(), **parameters):
        return outputs_of(self.post(model, inputs, outputs, **parameters))

    def grpc_client(self, **settings):
        return tritonclient.grpc.InferenceServerClient(self.grpc_address, **settings)

    def http_client(self, **settings):
        return tritonclient.http.InferenceServerClient(self.http_address, **settings)

    def sessions(self, model=None):
        return [row for row in self.http.get("/v2/corepin/sessions").json() if model in (None, row["model"])]

    def session(self, model, schedule="default"):
        return next(row for row in self.sessions(model) if row["schedule"] == schedule and row["state"] != "draining")

    def index(self):
        return self.http.post("/v2/repository/index").json()

    def samples(self):
        text = httpx.get(self.metrics_url, trust_env=False, timeout=60).text
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, **labels):
        found = [each.value for each in self.samples() if each.name == name and labels.items() <= each.labels.items()]
        assert found, f"no sample of {name} has {labels}"
        return sum(found)

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def front_ends(self, count):
        """Waits until `count` front ends have processes of their own, and are serving."""

        def serving():
            port = int(self.grpc_address.rpartition(":")[2])
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(self.process.pid).children()
                found = [each for each in children if port in (c.laddr.port for c in each.net_connections("tcp"))]
                return len(found) == count and found

        return wait_until(serving)

    def signal_worker(self, model, number=signal.SIGKILL, schedule="default"):
        pid = wait_until(lambda: self.session(model, schedule)["pid"])
        assert pid in [each.pid for each in self.processes()]
        os.kill(pid, number)
        return pid
