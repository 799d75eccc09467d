"""Median milliseconds for one client to have a tensor echoed by a model that does nothing, with the request already
encoded. What is left is the cost of the interface. An image is 150,528 numbers; strings have 20 bytes."""

import gzip
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import grpc
import numpy as np

from bench.alone import ready
from bench.models import Model
from bench.run import Options
from bench.tables import number
from bench.wire import HOST, JSON_LENGTH, BenchError
from corepin import Session
from corepin.datatype import Array, DataType
from corepin_server.proto import pb
from corepin_server.protocol.raw import to_raw
from tests.support.models import save_identity, write

TITLE = "Each interface"
Call = Callable[[], object]
ECHO = """
    from corepin import TensorSpec

    class Model:
        inputs = [TensorSpec("x", "FP32", [-1, -1])]
        outputs = [TensorSpec("y", "FP32", [-1, -1])]

        def run(self, inputs):
            return {"y": inputs["x"]}
"""


def run(_: Callable[[str], Model], options: Options) -> Iterator[list[str]]:
    yield ["Tensor and interface", "64 numbers, 1 string", "An image, 1,000 strings", "Ten times that"]
    random = np.random.default_rng(0)
    floats = [random.standard_normal(shape, np.float32) for shape in ((1, 64), (672, 224), (6720, 224))]
    integers = [(1000 * each).astype(np.int64) for each in floats]
    strings = [np.full((count, 1), b"twenty bytes of text", object) for count in (1, 1000, 10_000)]
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for datatype in ("FP32", "INT64", "BYTES"):
            save_identity(folder / f"{datatype}.onnx", datatype, "[N, M]")
        write(folder / "python/model.py", ECHO)
        with ready([folder]) as server:
            via = _Interfaces(server.place.http_port, server.place.grpc_port, folder)
            for title, prepare, arrays in [
                ("FP32, library", via.library, floats),
                ("FP32, binary REST", via.binary, floats),
                ("FP32, binary REST, Python model", partial(via.binary, model="python"), floats),
                ("FP32, binary REST, gzip both ways", partial(via.binary, compressed=True), floats),
                ("FP32, flat JSON", via.json, floats),
                ("FP32, nested JSON", partial(via.json, nested=True), floats),
                ("FP32, raw gRPC", via.grpc, floats),
                ("FP32, typed gRPC", partial(via.grpc, field="fp32_contents"), floats),
                ("FP32, `corepin infer` with .npy files", via.command, floats),
                ("INT64, flat JSON", via.json, integers),
                ("INT64, typed gRPC", partial(via.grpc, field="int64_contents"), integers),
                ("BYTES, binary REST", via.binary, strings),
                ("BYTES, JSON", via.json, strings),
                ("BYTES, typed gRPC", partial(via.grpc, field="bytes_contents"), strings),
            ]:
                yield [title, *(number(_milliseconds(prepare(each))) for each in arrays)]


def _milliseconds(call: Call) -> float:
    laps: list[float] = []
    while len(laps) < 4 or sum(laps[1:]) < 0.4:
        start = time.perf_counter()
        call()
        laps.append(time.perf_counter() - start)
    return 1e3 * median(laps[1:])


def _head(array: Array) -> dict[str, Any]:
    return {"name": "x", "datatype": str(DataType.of(array.dtype)), "shape": array.shape}


class _Interfaces:
    """Each method prepares a call that sends the array to the model named after its datatype."""

    def __init__(self, http_port: int, grpc_port: int, folder: Path) -> None:
        self._http, self._folder = HTTPConnection(HOST, http_port), folder
        channel = grpc.insecure_channel(f"{HOST}:{grpc_port}", [("grpc.max_receive_message_length", -1)])
        self._infer: Any = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

    def library(self, array: Array) -> Call:
        return partial(Session(self._folder / "FP32.onnx").run, {"x": array})

    def command(self, array: Array) -> Call:
        np.save(path := self._folder / "x.npy", array)
        url, saved = f"http://{HOST}:{self._http.port}", path.with_suffix(".npz")
        command = [Path(sys.executable).with_name("corepin"), "infer", "FP32", path, "--url", url, "--save", saved]
        return partial(subprocess.run, list(map(str, command)), check=True, capture_output=True)

    def json(self, array: Array, nested: bool = False) -> Call:
        tensor = _head(array) | {"data": (array if nested else array.ravel()).tolist()}
        return partial(self._post, tensor["datatype"], json.dumps({"inputs": [tensor]}, default=bytes.decode).encode())

    def binary(self, array: Array, model: str = "", compressed: bool = False) -> Call:
        raw = bytes(to_raw(array))
        tensor = _head(array) | {"parameters": {"binary_data_size": len(raw)}}
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        headers = {JSON_LENGTH: str(len(head))}
        headers |= {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"} if compressed else {}
        body = gzip.compress(head + raw) if compressed else head + raw
        return partial(self._post, model or tensor["datatype"], body, headers)

    def grpc(self, array: Array, field: str = "") -> Call:
        tensor = _head(array) | ({"contents": {field: array.ravel().tolist()}} if field else {})
        raw = [] if field else [bytes(to_raw(array))]
        message = pb.ModelInferRequest(model_name=tensor["datatype"], inputs=[tensor], raw_input_contents=raw)
        return partial(self._infer, message.SerializeToString())

    def _post(self, model: str, body: bytes, headers: dict[str, str] | None = None) -> None:
        self._http.request("POST", f"/v2/models/{model}/infer", body, headers or {})
        response = self._http.getresponse()
        if (reply := response.read()) and response.status != 200:
            raise BenchError(f"{model} answered {response.status}: {reply[:300]!r}")
