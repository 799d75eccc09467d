"""OpenVINO, for its own .xml format and for ONNX."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

from corepin.datatype import Array, DataType
from corepin.engines import operators
from corepin.engines.base import ARM_HALF_FLOATS, LoadOptions, Network
from corepin.engines.openvino.model import DATATYPES, core, read_graph
from corepin.engines.openvino.native import input_check
from corepin.errors import (
    BackendUnavailableError,
    CorepinError,
    LoadError,
    OutOfMemoryError,
    RunError,
    summarize,
    without_values,
)
from corepin.heap import trim_heap
from corepin.model import ONNX, ModelFile
from corepin.schedule import ForwardType, Level
from corepin.signature import Runner

_DEVICES = {ForwardType.CPU: "CPU", ForwardType.OPENCL: "GPU", ForwardType.NPU: "NPU"}
_CURES = {
    ForwardType.OPENCL: "; it needs an Intel GPU and its OpenCL driver (intel-opencl-icd)",
    ForwardType.NPU: "; it needs an Intel NPU and its driver",
}
# Compiled kernels kept for the shapes last seen, in each lane.
_KERNEL_CACHE = {Level.LOW: 256, Level.NORMAL: 2048, Level.HIGH: 5000}
_NO_MEMORY = re.compile(r"bad_alloc|bad allocation|Failed to allocate|Cannot allocate memory|CL_OUT_OF_\w+")
_NOISE = re.compile(r"(?:Exception from|Check '.*' failed at) \S+:\d+:")


class OpenVinoEngine:
    forward_types = tuple(_DEVICES)
    formats = (".xml", ONNX)
    exact = False
    operators = operators.OPENVINO
    computes_in_thread = True
    runs_user_code = False
    half_float_flags = ARM_HALF_FLOATS | {"avx512_bf16", "avx512_fp16", "amx_bf16", "amx_fp16"}

    def version(self) -> str | None:
        return next((distribution.version for distribution in metadata.distributions(name="openvino")), None)

    def why_unavailable(self, forward_type: ForwardType) -> str | None:
        if forward_type not in _DEVICES:
            return f"OpenVINO has no {forward_type} device"
        if self.version() is None:
            return "OpenVINO is not installed; pip install openvino"
        try:
            core()
        except (ImportError, OSError, RuntimeError) as error:
            return f"OpenVINO does not load: {_plain(error)}"
        if _device_ids(forward_type):
            return None
        return f"OpenVINO finds no {_DEVICES[forward_type]}{_CURES.get(forward_type, '')}"

    def load(self, model: ModelFile, options: LoadOptions) -> Network:
        if reason := self.why_unavailable(options.type):
            raise BackendUnavailableError(reason)
        try:
            return _Network(model, options)
        except RuntimeError as error:
            raise LoadError(f"OpenVINO cannot load {model.path.name}: {_plain(error)}") from None
        finally:
            trim_heap()


def compile_properties(options: LoadOptions) -> dict[str, Any]:
    config = options.backend_config
    properties: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    if config.precision is not Level.LOW and options.type is not ForwardType.NPU:
        # Left alone, it picks 16-bit floats and quantises activations wherever the device can.
        properties |= {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"}
    if options.type is ForwardType.CPU:
        properties |= {
            # One stream of one thread swallows a run's errors and hands back the previous run's outputs.
            # No stream at all also means the calling thread alone, and does report them.
            "NUM_STREAMS": int(options.num_threads > 1),
            "INFERENCE_NUM_THREADS": options.num_threads,
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
            "CPU_RUNTIME_CACHE_CAPACITY": str(_KERNEL_CACHE[config.memory]),
        }
    elif options.type is ForwardType.OPENCL and config.power is not Level.NORMAL:
        properties["GPU_QUEUE_THROTTLE"] = config.power.name
    elif options.type is ForwardType.NPU and config.power is Level.HIGH:
        properties["NPU_TURBO"] = True
    return properties


class _Network:
    def __init__(self, model: ModelFile, options: LoadOptions) -> None:
        if options.type is ForwardType.NPU and options.backend_config.precision is not Level.LOW:
            raise LoadError("the NPU computes in 16 bits; set backend_config.precision to low to allow that")
        self._options = options
        self._graph = read_graph(model, options)
        self._check = None if model.is_onnx else input_check(self._graph)
        self._compiling = threading.Lock()
        self._compiled = self._compile(options)
        self.signature = self._graph.signature
        used = self._compiled.get_property("EXECUTION_DEVICES")
        on_device = _DEVICES[options.type] in str(used)
        self.ran_on = options.type if on_device else ForwardType.CPU

    def open_lane(self) -> Runner:
        compiled = self._compiled
        # A compiled model takes one run at a time, unless it has several streams, and those run on OpenVINO's
        # threads instead of the pinned ones. So each lane compiles its own, from the same weights.
        if self.ran_on is ForwardType.CPU:
            self._compiled = None
        return self._lane(self._options, compiled)

    def open_wide_lane(self) -> Runner:
        return self._lane(replace(self._options, num_threads=self._options.wide_threads))

    def _lane(self, options: LoadOptions, compiled: Any = None) -> Runner:
        return _recovering(self._open(options, compiled), partial(self._open, options))

    def _open(self, options: LoadOptions, compiled: Any = None) -> Runner:
        try:
            return self._runner(compiled or self._compile(options))
        except (RuntimeError, MemoryError) as error:
            raise LoadError(f"OpenVINO cannot open another lane: {_plain(error)}") from None
        finally:
            trim_heap()

    def _compile(self, options: LoadOptions) -> Any:
        with self._compiling:
            return core().compile_model(self._graph.model, _device_name(options), compile_properties(options))

    def _runner(self, compiled: Any) -> Runner:
        from openvino import Shape, Tensor, Type
        from openvino._pyopenvino import InferRequest

        # The Python wrapper's dispatch on input kinds takes longer than a small model does.
        request, infer = compiled.create_infer_request(), InferRequest.infer
        input_names, check = self.signature.input_names, self._check
        stateful = bool(self._graph.model.get_variables())
        outputs = {
            spec.name: (index, DATATYPES[port.get_element_type().to_string()].dtype, spec.datatype.dtype)
            for index, (spec, port) in enumerate(zip(self.signature.outputs, compiled.outputs, strict=True))
        }
        bfloat16 = DataType.BF16.dtype

        def feed(array: Array) -> Any:
            """A copy: OpenVINO shares only writable memory, and holds on to it after the run."""
            if array.dtype != bfloat16:
                return Tensor(array)
            tensor = Tensor(Type.bf16, Shape(array.shape))
            tensor.data.view(bfloat16)[...] = array
            return tensor

        def read(name: str) -> Array:
            index, computed, declared = outputs[name]
            values: Array = request.get_output_tensor(index).data.view(computed).astype(declared)
            return values

        def run(inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
            if check:
                check(inputs)
            try:
                if stateful:
                    # One caller's data must not reach the next caller's answer.
                    request.reset_state()
                infer(request, {index: feed(inputs[name]) for index, name in enumerate(input_names)}, True, False)
                return [read(name) for name in names]
            except (RuntimeError, MemoryError, ValueError) as error:
                raise _run_failure(error) from None

        return run


def _device_ids(forward_type: ForwardType) -> list[str]:
    # Asked of one plug-in: listing all devices would load the GPU and NPU plug-ins into every CPU worker.
    try:
        return list(core().get_property(_DEVICES[forward_type], "AVAILABLE_DEVICES"))
    except RuntimeError:
        return []


def _device_name(options: LoadOptions) -> str:
    if options.type is ForwardType.CPU:
        return "CPU"
    kind, ids, wanted = _DEVICES[options.type], _device_ids(options.type), options.backend_config.device_id
    if wanted >= len(ids):
        raise BackendUnavailableError(f"device_id is {wanted}, but OpenVINO's last {kind} is {len(ids) - 1}")
    return f"{kind}.{ids[wanted]}" if len(ids) > 1 else kind


def _run_failure(error: Exception) -> CorepinError:
    text = without_values(_plain(error))
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return OutOfMemoryError(f"the run needs more memory than it can get: {text}")
    return RunError(text)


def _plain(error: Exception) -> str:
    return summarize(Exception(_NOISE.sub("", str(error))))


def _recovering(runner: Runner | None, reopen: Callable[[], Runner]) -> Runner:
    """A compiled model that has failed once is never run again.

    Its nodes keep the failed run's shapes, yet skip shape inference if the next input is like the last good one. That
    caller would get an error, or an answer of the wrong shape that holds stale memory.
    """

    def run(inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        nonlocal runner
        try:
            runner = runner or reopen()
            return runner(inputs, outputs)
        except LoadError as error:
            raise RunError(str(error)) from None
        except (RunError, OutOfMemoryError):
            runner = None
            raise

    return run


ENGINE = OpenVinoEngine()
