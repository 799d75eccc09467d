"""Runs MindSpore Lite for corepin, in the interpreter that has its wheel.

That may be Python 3.7 with nothing but NumPy, so this file imports nothing of corepin and keeps to that syntax.
On the socket, a message is a JSON object, then the bytes of each array that its "arrays" lists.
"""

from __future__ import annotations

import importlib.util
import json
import os
import runpy
import sys
from multiprocessing.connection import Connection
from typing import Any


def send(connection: Connection, message: dict[str, Any], arrays: list[Any]) -> None:
    described = [[array.dtype.name, array.shape] for array in arrays]
    connection.send_bytes(json.dumps({**message, "arrays": described}).encode())
    for array in arrays:
        connection.send_bytes(array.reshape(-1).view("uint8"))


def receive(connection: Connection) -> tuple[dict[str, Any], list[Any]]:
    import numpy

    message = json.loads(connection.recv_bytes())
    arrays = [numpy.empty(shape, dtype) for dtype, shape in message.pop("arrays")]
    for array in arrays:
        connection.recv_bytes_into(array.reshape(-1).view("uint8"))
    return message, arrays


class Model:
    def __init__(self, path: str, threads: int, cores: list[int], float16: bool) -> None:
        import mindspore_lite as lite

        context = lite.Context()
        context.cpu.thread_num = threads
        context.cpu.precision_mode = "preferred_fp16" if float16 else "enforce_fp32"
        # The engine's own bind modes choose among all the machine's cores; a list keeps to ours.
        context.cpu.thread_affinity_mode = 0
        if cores:
            context.cpu.thread_affinity_core_list = cores
        context.target = ["cpu"]
        self._model = lite.Model()
        kind = lite.ModelType.MINDIR if path.lower().endswith(".mindir") else lite.ModelType.MINDIR_LITE
        self._model.build_from_file(path, kind, context)
        self._shapes = [tensor.shape for tensor in self._model.get_inputs()]

    def describe(self) -> dict[str, Any]:
        return {
            "inputs": [[tensor.name, tensor.dtype.name.lower(), tensor.shape] for tensor in self._model.get_inputs()],
            # The public class names its outputs only in the result of a run.
            "outputs": [tensor.get_tensor_name() for tensor in self._model._model.get_outputs()],
        }

    def run(self, arrays: list[Any], wanted: list[int]) -> list[Any]:
        shapes = [list(array.shape) for array in arrays]
        if shapes != self._shapes:
            self._model.resize(self._model.get_inputs(), shapes)
            self._shapes = shapes
        inputs = self._model.get_inputs()
        for index, tensor in enumerate(inputs):
            tensor.set_data_from_numpy(arrays[index])
        outputs = self._model.predict(inputs)
        return [outputs[index].get_data_to_numpy().copy() for index in wanted]


def serve(descriptor: str) -> None:
    """The first message loads the model, and each later one runs it."""
    connection = Connection(int(descriptor))
    settings, _ = receive(connection)
    message: dict[str, Any] = {}
    arrays: list[Any] = []
    model = None
    while True:
        try:
            if model is None or message.get("afresh"):
                model = Model(**settings)
            reply, arrays = ({}, model.run(arrays, message["outputs"])) if message else (model.describe(), [])
        except Exception as error:
            # Given the same bad shapes again, a model that has failed skips its checks and answers with garbage.
            model = None
            reply, arrays = {"error": str(error)}, []
        send(connection, reply, arrays)
        message, arrays = receive(connection)


def convert(source: str, target: str, optimize: str = "general") -> None:
    import mindspore_lite as lite

    converter = lite.Converter()
    converter.save_type = lite.ModelType.MINDIR if target.endswith(".mindir") else lite.ModelType.MINDIR_LITE
    # Every 4-D input becomes channels-last, as the CPU kernels want, although the model goes on reporting NCHW.
    converter.input_format = lite.Format.NHWC
    converter.optimize = optimize
    converter.convert(lite.FmkType.ONNX, source, os.path.splitext(target)[0])


def version() -> None:
    """Prints the version without loading the engine's libraries."""
    spec = importlib.util.find_spec("mindspore_lite")
    if spec is None or spec.origin is None:
        sys.exit("it has no mindspore_lite package")
    print(runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))["__version__"])


def check() -> None:
    importlib.import_module("mindspore_lite")


if __name__ == "__main__":
    commands: dict[str, Any] = {"serve": serve, "convert": convert, "version": version, "check": check}
    commands[sys.argv[1]](*sys.argv[2:])
