"""MNN, for `.mnn` files and for ONNX."""

from __future__ import annotations

from dataclasses import replace
from importlib import metadata
from pathlib import Path

from corepin.datatype import Array, DataType
from corepin.engines import operators
from corepin.engines.base import ARM_HALF_FLOATS, LoadOptions
from corepin.engines.mnn.convert import converted
from corepin.engines.mnn.graph import MnnGraph, read_graph
from corepin.engines.mnn.lanes import ModuleLane, SessionLane, has_device
from corepin.engines.mnn.library import load_library
from corepin.engines.narrow import Narrowing, is_static, observed_outputs, require_datatypes, trial_runs
from corepin.errors import BackendUnavailableError, LoadError, quote, summarize
from corepin.graph.onnx_file import check_saved_names, declared_signature, engine_ready
from corepin.model import ONNX, ModelFile
from corepin.schedule import ForwardType, Level
from corepin.signature import Runner, Signature, TensorSpec

_DEVICE_CODES = {
    ForwardType.CPU: 0,
    ForwardType.METAL: 1,
    ForwardType.CUDA: 2,
    ForwardType.OPENCL: 3,
    ForwardType.COREML: 5,
    ForwardType.OPENGL: 6,
    ForwardType.VULKAN: 7,
    ForwardType.NPU: 8,
}
_DEVICES = {code: device for device, code in _DEVICE_CODES.items()} | {13: ForwardType.CPU}
_GPUS = (ForwardType.METAL, ForwardType.CUDA, ForwardType.OPENCL, ForwardType.OPENGL, ForwardType.VULKAN)
_DEFAULT_GPU_MODE = 4
_LEVELS = {Level.NORMAL: 0, Level.HIGH: 1, Level.LOW: 2}  # The binding ignores power and memory given by name.
_CARRIERS = {
    DataType.FP32: DataType.FP32,
    DataType.FP16: DataType.FP32,
    DataType.INT32: DataType.INT32,
    DataType.INT64: DataType.INT32,
    DataType.BOOL: DataType.INT32,
    DataType.UINT8: DataType.UINT8,
}


def session_config(options: LoadOptions, lane: int, quantised_weights: bool) -> dict[str, int]:
    """The ScheduleConfig of one lane, as MNN's binding takes it."""
    config = options.backend_config
    lossy = config.precision is Level.LOW
    # A process has one thread pool, whose threads stay on the first lane's cores.
    threads = options.num_threads if lane == 0 else 1
    # With quantised weights, low memory makes MNN quantise the activations as well.
    memory = Level.NORMAL if config.memory is Level.LOW and quantised_weights and not lossy else config.memory
    return {
        "backend": _DEVICE_CODES[options.type],
        # MNN keeps the thread count and the GPU mode in one union.
        "numThread": (options.mode or _DEFAULT_GPU_MODE) if options.type in _GPUS else threads,
        # On a GPU, normal precision already stores 16-bit floats.
        "precision": _LEVELS[Level.LOW if lossy else Level.HIGH],
        # On the CPU, power moves the calling thread to cores of MNN's choosing.
        "power": _LEVELS[Level.NORMAL if options.type is ForwardType.CPU else config.power],
        "memory": _LEVELS[memory],
    }


class MnnNetwork:
    def __init__(self, path: Path, declared: Signature | None, options: LoadOptions) -> None:
        """`declared` is the signature of the ONNX file that `path` was made from, if any."""
        self._path, self._options = path, options
        self._graph = graph = read_graph(path)
        require_datatypes("MNN", graph.inputs, list(_CARRIERS))
        if declared:
            _check_conversion(declared, graph)
            self._outputs = declared.output_names
        else:
            check_saved_names(options.save_tensors, dict.fromkeys(graph.tensors))
            self._outputs = tuple(dict.fromkeys((*graph.outputs, *options.save_tensors)))
        self._lanes = 0
        first = self._new_lane()
        self._first: Runner | None = first
        if first.device_code not in _DEVICES:
            raise LoadError(f"MNN chose its forward type {first.device_code}, which has no name here")
        self.ran_on = _DEVICES[first.device_code]
        self.signature = declared or _native_signature(graph, self._outputs, first)
        carriers = {spec.name: _CARRIERS[spec.datatype] for spec in graph.inputs}
        self._narrowing = Narrowing(self.signature, carriers, declared is None, graph.index_bounds)

    def open_lane(self) -> Runner:
        lane, self._first = self._first or self._new_lane(), None
        return self._narrowing.around(lane)

    def _new_lane(self) -> SessionLane | ModuleLane:
        config = session_config(self._options, self._lanes, self._graph.has_quantised_weights)
        self._lanes += 1
        if self._graph.shapes_depend_on_values:
            return ModuleLane(self._path, self._graph, self._outputs, config)
        return SessionLane(self._path, self._outputs, config)


class MnnEngine:
    forward_types = tuple(_DEVICE_CODES)
    formats = (".mnn", ONNX)
    exact = False
    operators = operators.MNN
    computes_in_thread = True
    runs_user_code = False
    half_float_flags = ARM_HALF_FLOATS

    def version(self) -> str | None:
        try:
            return metadata.version("MNN")
        except metadata.PackageNotFoundError:
            return None

    def why_unavailable(self, forward_type: ForwardType) -> str | None:
        if forward_type not in _DEVICE_CODES:
            return f"MNN has no forward type {forward_type}"
        if self.version() is None:
            return "MNN is not installed; run `pip install MNN`"
        try:
            load_library()
        except (ImportError, OSError) as error:
            return (
                f"MNN cannot be loaded: {summarize(error)}. If it was refused an executable stack, "
                "start with GLIBC_TUNABLES=glibc.rtld.execstack=2; otherwise reinstall it"
            )
        if forward_type is not ForwardType.CPU and not has_device(_DEVICE_CODES[forward_type]):
            return f"MNN finds no {forward_type} device; its wheel on PyPI has none, so build MNN with that backend"
        return None

    def load(self, model: ModelFile, options: LoadOptions) -> MnnNetwork:
        if reason := self.why_unavailable(options.type):
            raise BackendUnavailableError(reason)
        if options.type is not ForwardType.CPU and options.backend_config.device_id:
            raise BackendUnavailableError("MNN's Python binding reaches only the first device; set device_id to 0")
        if not model.is_onnx:
            return MnnNetwork(model.path, None, options)
        declared = declared_signature(model, options.save_tensors)
        require_datatypes("MNN", (*declared.inputs, *declared.outputs), list(_CARRIERS))
        ready = engine_ready(model, options.save_tensors, options.cache)
        return MnnNetwork(converted(ready, self.version(), options.cache), declared, options)


def _check_conversion(declared: Signature, graph: MnnGraph) -> None:
    if graph.computes_on_bytes:
        raise LoadError("MNN cannot compute on UINT8; it takes such an input only where the model first casts it")
    for name in declared.output_names:
        if name not in graph.tensors:
            raise LoadError(f"MNN's converter lost the output {quote(name)}")
    for spec in graph.inputs:
        if spec.name not in declared.input_names:
            raise LoadError(f"MNN's converter made an input of {quote(spec.name)}, which the model does not take")


def _native_signature(graph: MnnGraph, outputs: tuple[str, ...], lane: Runner) -> Signature:
    """The file gives no output's type, and writes a free batch axis as 1: only running it tells."""

    def batched(spec: TensorSpec) -> TensorSpec:
        return replace(spec, shape=(-1, *spec.shape[1:])) if spec.shape and spec.shape[0] == 1 else spec

    def trials_of(inputs: tuple[TensorSpec, ...]) -> list[list[Array]]:
        return trial_runs(lane, [replace(spec, datatype=_CARRIERS[spec.datatype]) for spec in inputs], outputs)

    inputs = tuple(map(batched, graph.inputs))
    trials = trials_of(inputs)
    if len(trials) < 2 and inputs != graph.inputs:
        inputs = graph.inputs
        trials = trials_of(inputs)
    settled = not graph.shapes_depend_on_values and (len(trials) == 2 or is_static(inputs))
    return Signature(inputs, observed_outputs(outputs, trials, settled))


ENGINE = MnnEngine()
