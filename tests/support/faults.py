"""Models that real engines get wrong, an installation of OpenVINO that breaks on demand, and lack of descriptors."""

import inspect
import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tests.support.graphs import save
from tests.support.models import write

REFERENCE = "onnxruntime/cpu"
LONG = {"x": np.arange(9, dtype="f").reshape(1, 1, 9)}
SHORT = {"x": np.float32([[[1, 5, 2]]])}
ORDINARY = {"ids": np.array([0, 9]), "count": np.array([3, -4]), "x": np.float32([-1, 2])}
WIDE_INTEGERS = [
    ORDINARY | {"count": np.array([2**40, 1])},
    ORDINARY | {"count": np.array([2**31 - 1, 1])},
    ORDINARY | {"ids": np.array([-1, -10])},
]
NOT_FINITE = [ORDINARY | {"x": np.float32([np.nan, 2])}, ORDINARY | {"x": np.float32([np.inf, -np.inf])}]
BAD_IDS = [ORDINARY | {"ids": np.array([0, bad])} for bad in (10, -11, 2**32)]


def failing_on_short(infer):
    """Wraps OpenVINO's `InferRequest.infer`, since no input is known that passes the guard and then fails there."""

    def run(request, inputs, *options):
        if list(inputs[0].shape) == [1, 1, 3]:
            raise RuntimeError("injected fault")
        return infer(request, inputs, *options)

    return run


def save_pool(path):
    """Takes LONG and SHORT. The answer to SHORT is 5."""
    return save(path, "g (float[N, 1, L] x) => (float[N, 1, M] y) { y = MaxPool<kernel_shape=[3], strides=[2]>(x) }")


def save_determinant(path):
    """Det is on no engine's list."""
    return save(path, "g (float[N, 3, 3] x) => (float[N] y) { y = Det(x) }")


def save_ill_conditioned(path):
    """Magnifies the last bits of a Tanh, in which engines differ, until they are the answer."""
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        small = Mul(x, hundredth)
        bent = Tanh(small)
        square = Mul(small, small)
        cube = Mul(square, small)
        third = Div(cube, three)
        series = Sub(small, third)
        y = Sub(bent, series)
    }"""
    return save(path, text, hundredth=np.float32(0.01), three=np.float32(3))


def save_shortcuts(path):
    """Takes ORDINARY, and has a node for each shortcut of the inexact engines."""
    text = """g (int64[N] ids, int64[N] count, float[N] x) => (float[N, 4] row, int64[N] twice, float[N] y) {
        row = Gather(table, ids)
        twice = Add(count, count)
        y = Relu(x)
    }"""
    return save(path, text, table=np.arange(40, dtype="f").reshape(10, 4))


def save_doubles(path):
    return save(path, "g (double[N] x) => (double[N] y) { y = Add(x, x) }")


def save_chain(path, steps=100):
    """x [N, 32768] through many small operators. OpenVINO fuses them, and is several times faster than the others."""
    nodes = " ".join(f"a{i} = Add(v{i}, shift) v{i + 1} = Mul(a{i}, scale)" for i in range(steps))
    text = f"g (float[N, 32768] x) => (float[N, 32768] y) {{ v0 = Relu(x) {nodes} y = Relu(v{steps}) }}"
    return save(path, text, shift=np.float32(0.01), scale=np.float32(0.999))


@contextmanager
def out_of_descriptors(pid=0):
    """The process keeps the descriptors that it has, and can neither open nor receive another."""
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


class FaultyOpenVino:
    """A process that has `folder` first on its import path meets the fault when it imports OpenVINO.

    Its OpenVINO always fails on SHORT.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        write(
            self.folder / "openvino.py",
            """
            import os, pathlib, signal, sys, time

            here = pathlib.Path(__file__).parent
            while (here / "hang").exists():
                time.sleep(0.02)
            if (here / "crash").exists():
                os.kill(os.getpid(), signal.SIGSEGV)
            if (here / "refuse").exists():
                raise ImportError("libopenvino.so is damaged")
            sys.path.remove(str(here))
            del sys.modules["openvino"]
            import openvino
            """,
        )
        with (self.folder / "openvino.py").open("a") as module:
            module.write(inspect.getsource(failing_on_short))
            module.write(
                "Request = openvino._pyopenvino.InferRequest\nRequest.infer = failing_on_short(Request.infer)\n"
            )

    def start(self, fault):
        (self.folder / fault).touch()

    def stop(self, fault):
        (self.folder / fault).unlink()
