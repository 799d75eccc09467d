"""MindSpore Lite, for `.ms`, `.mindir` and ONNX. Each lane is a process of the interpreter that has its wheel."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from corepin.datatype import Array, DataType
from corepin.engines import operators
from corepin.engines.base import ARM_HALF_FLOATS, LoadOptions
from corepin.engines.mindspore.convert import converted
from corepin.engines.mindspore.graph import read_graph
from corepin.engines.mindspore.process import Bridge, run_command
from corepin.engines.narrow import Narrowing, is_static, observed_outputs, require_datatypes, trial_runs
from corepin.errors import BackendUnavailableError, ConfigError, LoadError, RunError, quote
from corepin.graph.onnx_file import declared_signature, engine_ready
from corepin.model import ONNX, ModelFile
from corepin.schedule import ForwardType
from corepin.signature import Runner, Signature
from corepin.tensor import Layout, Tensor

PYTHON_VARIABLE = "COREPIN_MINDSPORE_PYTHON"
_CURE = f"set {PYTHON_VARIABLE} to a Python that has the mindspore-lite package (2.0.0 needs Python 3.7)"
_ONNX_DATATYPES = (
    DataType.FP32,
    DataType.FP16,
    DataType.INT32,
    DataType.INT64,
    DataType.BOOL,
    DataType.UINT8,
    DataType.INT8,
)


class MindSporeNetwork:
    ran_on = ForwardType.CPU

    def __init__(self, python: str, path: Path, declared: Signature | None, options: LoadOptions) -> None:
        """`declared` is the signature of the ONNX file that `path` was made from, if any."""
        self._new_bridge = functools.partial(Bridge, python, path, options)
        first = self._new_bridge()
        self._first: Bridge | None = first
        inputs, outputs = first.description.inputs, first.description.outputs
        self._inputs = tuple(spec.name for spec in inputs)
        self._channels_last: Collection[str] = ()
        if declared:
            self._inputs = _as_declared(self._inputs, declared.input_names)
            outputs = _as_declared(outputs, declared.output_names)
            if lost := [name for name in declared.output_names if name not in outputs]:
                raise LoadError(f"MindSpore Lite's converter lost the output {quote(lost[0])}")
            self._channels_last = {spec.name for spec in declared.inputs if len(spec.shape or ()) == 4}
        elif hidden := [name for name in options.save_tensors if name not in outputs]:
            raise ConfigError(
                f"save_tensors names {quote(hidden[0])}, but MindSpore Lite gives only the outputs of a native file: "
                f"{', '.join(map(quote, outputs))}; serve the ONNX file instead"
            )
        self._outputs = outputs
        self._graph = read_graph(path, self._inputs)
        if declared is None:
            trials = trial_runs(self._runner(first), inputs, outputs)
            settled = not self._graph.shapes_depend_on_values and (len(trials) == 2 or is_static(inputs))
            self.signature = Signature(inputs, observed_outputs(outputs, trials, settled))
        else:
            self.signature = declared
        carriers = {name: spec.datatype for name, spec in zip(self._inputs, inputs, strict=True)}
        self._narrowing = Narrowing(self.signature, carriers, declared is None, self._graph.index_bounds)

    def open_lane(self) -> Runner:
        bridge, self._first = self._first or self._new_bridge(), None
        return self._narrowing.around(self._runner(bridge))

    def _runner(self, bridge: Bridge) -> Runner:
        def run(inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
            feed = [
                Tensor(inputs[name]).to_layout(Layout.NHWC).numpy() if name in self._channels_last else inputs[name]
                for name in self._inputs
            ]
            # The engine works shapes out again only when an input's shape changes, and would reuse the last ones.
            afresh = self._graph.shapes_depend_on_values
            return bridge.run(feed, [self._outputs.index(name) for name in names], afresh)

        return run


class MindSporeEngine:
    # The wheel's GPU and Ascend targets fall back to the CPU, and cannot be asked where a model ran.
    forward_types = (ForwardType.CPU,)
    formats = (".ms", ".mindir", ONNX)
    exact = False
    operators = operators.MINDSPORE_LITE
    computes_in_thread = False
    runs_user_code = False
    half_float_flags = ARM_HALF_FLOATS

    def version(self) -> str | None:
        python = _interpreter()
        try:
            return _ask_once(python, "version").strip() if python else None
        except RunError:
            return None

    def why_unavailable(self, forward_type: ForwardType) -> str | None:
        if forward_type not in self.forward_types:
            return f"MindSpore Lite is used only on the cpu, not on {forward_type}"
        python = _interpreter()
        if python is None:
            return f"MindSpore Lite is not installed; {_CURE}"
        try:
            _ask_once(python, "check")
        except RunError as error:
            return f"{quote(python, 200)} {error}; {_CURE}"
        return None

    def load(self, model: ModelFile, options: LoadOptions) -> MindSporeNetwork:
        python, reason = _interpreter(), self.why_unavailable(options.type)
        if reason or python is None:
            raise BackendUnavailableError(reason)
        if not model.is_onnx:
            return MindSporeNetwork(python, model.path, None, options)
        declared = declared_signature(model, options.save_tensors)
        require_datatypes("MindSpore Lite", (*declared.inputs, *declared.outputs), _ONNX_DATATYPES)
        if unranked := [spec.name for spec in declared.inputs if spec.shape is None]:
            raise LoadError(f"MindSpore Lite needs the rank of input {quote(unranked[0])}; the model gives none")
        ready = engine_ready(model, options.save_tensors, options.cache)
        return MindSporeNetwork(python, converted(ready, python, self.version(), options.cache), declared, options)


def _interpreter() -> str | None:
    return os.environ.get(PYTHON_VARIABLE) or (sys.executable if importlib.util.find_spec("mindspore_lite") else None)


_ask_once = functools.cache(run_command)


def _as_declared(names: tuple[str, ...], declared: tuple[str, ...]) -> tuple[str, ...]:
    """The converter keeps the order of inputs and outputs, but renames one when it drops an Identity."""
    if set(names) <= set(declared) and len(set(names)) == len(names):
        return names
    if len(names) != len(declared):
        raise LoadError(f"MindSpore Lite's converter turned {quote(declared)} into {quote(names)}")
    return declared


ENGINE = MindSporeEngine()
