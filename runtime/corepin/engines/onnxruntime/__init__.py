"""ONNX Runtime: on the CPU, the reference for every ONNX model."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from corepin.datatype import Array
from corepin.engines import operators
from corepin.engines.base import LoadOptions, Network
from corepin.engines.onnxruntime import devices
from corepin.engines.onnxruntime.values import converting, with_readable_outputs
from corepin.engines.onnxruntime.weights import Sessions
from corepin.errors import (
    BackendUnavailableError,
    CorepinError,
    InvalidInputError,
    LoadError,
    OutOfMemoryError,
    RunError,
    quote,
    summarize,
    without_values,
)
from corepin.graph.onnx_file import declared_signature, engine_ready, operators_reached
from corepin.heap import trim_heap
from corepin.model import ONNX, ModelFile
from corepin.schedule import ForwardType, Level
from corepin.signature import Runner

_FATAL_ONLY = 4
_DIE_ON_EMPTY = {"LSTM": 0, "GRU": 0, "DynamicQuantizeLSTM": 0, "ConvTranspose": 1, "InstanceNormalization": 1}
"""These abort the process for a tensor that is empty on this axis or a later one."""
FAULTY_OPTIMIZERS = ["MatmulTransposeFusion"]
"""It ignores a Transpose before a product with a vector. Encoders are as fast without it."""
_FAULTY_ON_DEVICES = ["LayerNormFusionL1", "LayerNormFusionL2"]
"""Vulkan's LayerNormalization takes the variance in one pass, and loses it under a large common offset."""
_NO_MEMORY = re.compile(r"Failed to allocate memory|bad_alloc|bad allocation|out of memory|SafeIntOnOverflow")
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned while running |Load model from .*? failed:"
    # A source line, the C++ signature that follows it, and the condition that failed there.
    r"|\S+\.(?:cc|cpp|h|cu|mm):\d+ (?:[^\n]*?\)(?: const)?(?: \[with [^\n]*?\])?(?= |$)(?<!operator\(\))|\w+)"
    r"(?:[^\n]*? was false\.)?"
)


class OnnxRuntimeEngine:
    forward_types = tuple(devices.PROVIDERS)
    formats = (ONNX,)
    exact = True
    operators = operators.ONNXRUNTIME_DEVICES
    computes_in_thread = True
    runs_user_code = False
    half_float_flags: frozenset[str] = frozenset()

    def version(self) -> str | None:
        for name in ("onnxruntime-gpu", "onnxruntime"):
            for distribution in metadata.distributions(name=name):
                return distribution.version
        return None

    def why_unavailable(self, forward_type: ForwardType) -> str | None:
        if find_spec("onnxruntime") is None:
            return "ONNX Runtime is not installed; pip install onnxruntime"
        return devices.why_unavailable(forward_type)

    def load(self, model: ModelFile, options: LoadOptions) -> Network:
        if reason := self.why_unavailable(options.type):
            raise BackendUnavailableError(reason)
        return _Network(model, options)


class _Network:
    def __init__(self, model: ModelFile, options: LoadOptions) -> None:
        self.signature = declared_signature(model, options.save_tensors)
        ready = engine_ready(model, options.save_tensors, options.cache)
        self._fragile = [
            (name, operator, axis)
            for name, reached in operators_reached(model, options.save_tensors).items()
            for operator, axis in _DIE_ON_EMPTY.items()
            if operator in reached
        ]
        on_cpu = options.type is ForwardType.CPU
        self._sessions = Sessions(
            with_readable_outputs(ready, self.signature, options.cache),
            (options.lanes if on_cpu else 1) + bool(options.wide_threads),
            options.cache,
            partial(_settings, options),
            partial(_open_session, options),
        )
        # Lanes that share a session queue for its allocator, and its thread pool stays on the cores where it was made.
        self._one_each = on_cpu and (options.num_threads > 1 or self._sessions.are_cheap)
        self._options = options
        self._session = self._sessions.open(options.num_threads)
        self._taken = False
        self.ran_on = devices.device_used(self._session, options.type)

    def open_lane(self) -> Runner:
        session = self._sessions.open(self._options.num_threads) if self._taken and self._one_each else self._session
        self._taken = True
        return self._lane(session)

    def open_wide_lane(self) -> Runner:
        return self._lane(self._sessions.open(self._options.wide_threads))

    def _lane(self, session: Any) -> Runner:
        runner, fragile = converting(_runner(session), self.signature), self._fragile

        def run(inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
            for name, operator, axis in fragile:
                if 0 in inputs[name].shape[axis:]:
                    raise InvalidInputError(f"input {quote(name)} is empty, which the model's {operator} cannot take")
            return runner(inputs, names)

        return run if fragile else runner


def _settings(options: LoadOptions, threads: int) -> Any:
    import onnxruntime

    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    settings.intra_op_num_threads = threads
    settings.inter_op_num_threads = 1
    spin = options.spin and options.backend_config.power is not Level.LOW
    settings.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    settings.add_session_config_entry("session.force_spinning_stop", str(int(spin)))
    memory = options.backend_config.memory
    settings.enable_cpu_mem_arena = memory is not Level.LOW
    # A pattern is kept for every distinct input shape, for ever.
    settings.enable_mem_pattern = memory is Level.HIGH
    # In the arena, weights that prepacking has replaced could never go back to the system.
    settings.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    return settings


def _open_session(options: LoadOptions, path: Path, settings: Any) -> Any:
    import onnxruntime

    try:
        providers = devices.attach(settings, options)
        faulty = FAULTY_OPTIMIZERS + ([] if options.type is ForwardType.CPU else _FAULTY_ON_DEVICES)
        return onnxruntime.InferenceSession(
            str(path), settings, providers, enable_fallback=False, disabled_optimizers=faulty
        )
    except CorepinError:
        raise
    except Exception as error:
        raise LoadError(f"ONNX Runtime cannot load {path.name}: {_plain(error)}") from None
    finally:
        trim_heap()


def _runner(session: Any) -> Runner:
    # The Python wrapper's checks, which the signature has already made, take as long as a small model does.
    run_native = session._sess.run

    def run(inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        try:
            outputs: list[Array] = run_native(names, inputs if type(inputs) is dict else dict(inputs), None)
        except Exception as error:
            raise _run_failure(error) from None
        return outputs

    return run


def _run_failure(error: Exception) -> CorepinError:
    text = without_values(_plain(error))
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return OutOfMemoryError(f"the run needs more memory than it can get: {text}")
    if " : INVALID_ARGUMENT : " in str(error):
        return InvalidInputError(text)
    return RunError(text)


def _plain(error: Exception) -> str:
    text = _NOISE.sub("", str(error))
    text = re.sub(r" node\. Name:'(.*?)' Status Message:", lambda at: f' node "{at[1]}":' if at[1] else " node:", text)
    return summarize(Exception(text))


ENGINE = OnnxRuntimeEngine()
