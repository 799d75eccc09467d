"""Running forms through the cut and the guard, and judging each element of the answers."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import TensorProto, helper, numpy_helper, version_converter

from corepin.cache import Cache
from corepin.engines import Backend, LoadOptions, get_engine
from corepin.graph.eligibility import Eligibility, Shapes
from corepin.guard import LARGEST_FLOAT, DivertedError
from corepin.model import open_model
from corepin.running.target import Target, load_target
from corepin.schedule import EngineName, ForwardType
from tests.support.operators.forms import GROUPS
from tests.support.operators.terms import Graph

OPENVINO = Backend(EngineName.OPENVINO, ForwardType.CPU)
MNN = Backend(EngineName.MNN, ForwardType.CPU)
MINDSPORE_LITE = Backend(EngineName.MINDSPORE_LITE, ForwardType.CPU)
VULKAN = Backend(EngineName.ONNXRUNTIME, ForwardType.VULKAN)

USUAL = {"N": 2, "K": 5, "H": 9, "W": 12}
_LEAST = {"N": 1, "K": 1, "H": 7, "W": 8}
_LONG = {"N": 3, "K": 37, "H": 16, "W": 7}
LENGTHS = (USUAL, _LEAST, _LONG)
_VALUES = {
    **{
        f"scale {s:g}": lambda rng, shape, s=s: s * rng.standard_normal(shape) for s in (1e-6, 1e-3, 1, 6, 60, 1e3, 1e6)
    },
    "signed zeros": lambda rng, shape: rng.choice([-0.0, 0.0, -0.0, 1, -1], shape),
    "only zeros": lambda rng, shape: rng.choice([-0.0, 0.0], shape),
    "ties": lambda rng, shape: rng.integers(-6, 7, shape) / 2,
    "offset": lambda rng, shape: 1000 + rng.standard_normal(shape),
    "negative": lambda rng, shape: -1e6 * (1 + rng.random(shape)),
    "the guard's limit": lambda rng, shape: rng.uniform(-LARGEST_FLOAT, LARGEST_FLOAT, shape),
}
_RUNS = [*((USUAL, values) for values in _VALUES), (_LEAST, "scale 1"), (_LONG, "scale 1"), (_LONG, "offset")]
_RUNS += [(USUAL, "scale 1")]
_ORDINARY = ("scale 1e-06", "scale 0.001", "scale 1", "signed zeros", "only zeros", "ties")

_EXACT = """Abs Cast Clip Concat ConstantOfShape DepthToSpace Dropout Equal Expand Flatten Gather GlobalMaxPool Identity
    IsNaN Max MaxPool Min Neg Not Pad ReduceMax ReduceMin Relu Reshape Shape Slice SpaceToDepth Split Squeeze Tile
    Transpose Unsqueeze Where"""
_APPROXIMATED = """Attention BiasGelu DequantizeLinear Elu Erf FastGelu GRU Gelu LSTM LogSoftmax Mish QuickGelu Sigmoid
    Softmax Tanh"""
_ONLY_FIRST_IS_DATA = {"Pow", "Resize"}
_MARGIN = 4


def _draw(seed):
    noise = np.random.default_rng(seed).uniform(-1, 1, 2**19)
    # Draws come in pairs of opposite tilts, so every element is tilted both ways. The first pair tilts all alike.
    tilt = np.random.default_rng(seed // 2).choice([1e-3, -1e-3][: 1 + (seed > 1)], noise.size) * (-1) ** seed
    parts = {"relative": 1 + 2e-6 * noise, "absolute": 5e-7 * noise, "tilt": tilt}
    return {name: np.asarray(part, np.float32) for name, part in parts.items()}


_DRAWS = list(map(_draw, range(8)))


def feed(graph, lengths, values="scale 1", seed=0):
    rng, inputs = np.random.default_rng(seed), {}
    for name, term in graph.inputs.items():
        shape = [lengths.get(dim, dim) for dim in term.dims]
        flags = np.asarray(rng.random(shape) < 0.6)
        if term.kind == "float":
            inputs[name] = np.asarray(_VALUES[values](rng, shape), np.float32)
        elif term.kind == "flag":
            inputs[name] = flags
        elif term.kind == "index":
            inputs[name] = np.full(shape, lengths.get("index", 0))
        else:
            flags[..., -1:] = True
            masks = {"shown": flags, "hidden": ~flags}
            inputs[name] = masks[term.kind] if term.kind in masks else np.float32(np.where(flags, 0, term.kind))
    return inputs


def session(model, optimized=True):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    if not optimized:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])


class Reference:
    """The right answers, and how far from each element rounding could take an engine.

    That is measured on a twin of the graph, in which every operator that rounds has its operands and result shaken by
    a few units in the last place. So a move or a selection must be exact, a sum is judged by the size of its terms, a
    normalisation by its offset over its spread, and the tolerance follows the input's scale through any composition.
    """

    def __init__(self, graph, backend):
        twin = _shaken(graph.model, winograd=backend in (MNN, MINDSPORE_LITE))
        self._plain, self._twin = session(graph.model), session(twin, optimized=False)

    def answers(self, inputs):
        expected = self._plain.run(None, inputs)
        draws = [self._twin.run(None, inputs | draw) for draw in _DRAWS]
        for right, *shaken in zip(expected, *draws, strict=True):
            with np.errstate(invalid="ignore"):
                spread = np.abs(np.float64(shaken) - right).max(axis=0)
            # Some engines flush numbers below float32's normal range to zero.
            yield right, _MARGIN * np.nan_to_num(spread, nan=np.inf) + 1e-37


def _shaken(model, winograd):
    twin = onnx.ModelProto.FromString(model.SerializeToString())
    graph, nodes = twin.graph, []
    floats = {each.name for each in graph.initializer if each.data_type == TensorProto.FLOAT}
    typed = (*graph.input, *graph.value_info, *graph.output)
    floats |= {each.name for each in typed if each.type.tensor_type.elem_type == TensorProto.FLOAT}
    graph.input.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in _DRAWS[0])
    # The noise is cut to size by a Slice, whose bounds were attributes until then.
    twin = version_converter.convert_version(twin, 11) if twin.opset_import[0].version < 11 else twin
    graph, originals = twin.graph, list(twin.graph.node)

    def add(name, *operands, **attributes):
        nodes.append(helper.make_node(name, operands, [f"twin{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def noise(like, kind):
        start = add("Constant", value=numpy_helper.from_array(np.int64([len(nodes) * 7919 % 2**16])))
        return add("Reshape", add("Slice", kind, start, add("Add", start, add("Size", like))), add("Shape", like))

    def shake(name):
        return add("Mul", name, noise(name, "relative")) if name in floats else name

    def spilled(name, times):
        """An error that follows the largest element."""
        largest = add("ReduceMax", add("Abs", name), keepdims=0)
        return add("Mul", add("Sum", *[largest] * times), noise(name, "absolute"))

    for node in originals:
        node = onnx.NodeProto.FromString(node.SerializeToString())
        nearest = node.op_type == "Resize" and not any(each.s in (b"linear", b"cubic") for each in node.attribute)
        if node.op_type == "QuantizeLinear":
            # A value that is all but halfway between two steps may go to either.
            node.input[0] = add("Add", node.input[0], add("Mul", noise(node.input[0], "tilt"), node.input[1]))
        if node.op_type in (*_EXACT.split(), "QuantizeLinear") or nearest or node.output[0] not in floats:
            nodes.append(node)
            continue
        data = 1 if node.op_type in _ONLY_FIRST_IS_DATA else len(node.input)
        node.input[:data] = list(map(shake, node.input[:data]))
        results = {name: f"{name}/unshaken" for name in node.output}
        node.output[:] = results.values()
        nodes.append(node)
        for name, unshaken in results.items():
            result = add("Mul", unshaken, noise(unshaken, "relative"))
            if node.op_type in _APPROXIMATED.split():
                result = add("Add", result, noise(result, "absolute"))
            if node.op_type == "Resize":  # Its weights are rounded too, even those that should be zero.
                result = add("Add", result, spilled(result, 16))
            if node.op_type == "Conv" and winograd:
                result = add("Add", result, spilled(result, 40))
            nodes.append(helper.make_node("Identity", [result], [name]))
    del graph.node[:]
    graph.node.extend(nodes)
    return twin


def difference(actual, right, tolerance):
    """None if every element is within its tolerance."""
    if (actual.dtype, actual.shape) != (right.dtype, right.shape):
        return f"gave {actual.dtype}{list(actual.shape)} for {right.dtype}{list(right.shape)}"
    with np.errstate(invalid="ignore"):
        excess = np.nan_to_num(np.abs(np.float64(actual) - right) / tolerance, nan=np.inf)
    excess = np.where((actual == right) | (np.isnan(actual) & np.isnan(right)), 0, excess)
    worst = np.unravel_index(excess.argmax(), excess.shape) if excess.size else None
    if worst is not None and excess[worst] > 1:
        return f"gave {actual[worst]:.8g} for {right[worst]:.8g} ± {tolerance[worst]:.2g}"
    return None


@dataclass
class Loaded:
    """A graph on a backend, as a session would have it."""

    backend: Backend
    graph: Graph

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        try:
            model = open_model(self.graph.save(folder / "forms.onnx"))
            self._cache = Cache(folder / "cache")
            self._network = load_target(model, Target(self.backend), LoadOptions(cache=self._cache))
            self._lane = self._network.open_lane()
        except BaseException:
            self._folder.cleanup()
            raise
        self.partitions = self._network.division.partitions
        return self

    def __exit__(self, *_):
        del self._lane, self._network
        self._folder.cleanup()

    def run(self, inputs):
        return self._lane(inputs, list(self.graph.outputs))

    def made_on_backend(self):
        files = (each.find_file(self._cache) for each in self.partitions if each.backend == self.backend)
        return {name for file in files for node in onnx.load(file.path).graph.node for name in node.output}

    def faults(self, composed=False):
        """The first wrong answer of each form, over every kind of value and changing shapes on one lane.

        A random composition may be diverted for unusual inputs, and gets more room, since it may be chaotic.
        """
        reference, found = Reference(self.graph, self.backend), {}
        for seed, (lengths, values) in enumerate(_RUNS):
            inputs = feed(self.graph, lengths, values, seed)
            try:
                answers = self.run(inputs)
            except DivertedError:
                ordinary = lengths is USUAL and values in _ORDINARY
                if ordinary or not (composed or values == "the guard's limit"):
                    raise
                continue
            for form, actual, expected in zip(
                self.graph.outputs.values(), answers, reference.answers(inputs), strict=True
            ):
                if fault := difference(actual, expected[0], expected[1] * (8 if composed else 1)):
                    found.setdefault(id(form), f"{form} {fault}, with {values} and {lengths}")
        return list(found.values())


class _EveryEntry(set):
    """A list that has everything, and notes what it is asked for."""

    def __contains__(self, entry):
        self.add(entry)
        return True


def demands(form, opset):
    """What an engine's list must hold for it to be given the whole form, and why not even that would do."""
    model = ir.from_proto(Graph([form], opset).model)
    asked = _EveryEntry()
    refused = Eligibility(model, Shapes(model), asked, set(model.graph.outputs), ()).refused
    return set(asked), list(refused.values())


@cache
def cases(group):
    """Each form of the group, with the entries that it tests."""
    forms, opset = GROUPS[group]
    found = [(form, *demands(form, opset)) for form in forms]
    for form, _, refusals in found:
        assert not refusals, f"no engine would be given {form}: {refusals[0]}"
    return [(form, entries) for form, entries, _ in found]


def wrong_answers_in(backend, group):
    forms = [form for form, entries in cases(group) if entries <= get_engine(backend.engine).operators]
    return wrong_answers(backend, forms, GROUPS[group][1])


def wrong_answers(backend, forms, opset, composed=False):
    """For forms that must run wholly on the backend."""
    with Loaded(backend, Graph(forms, opset)) as loaded:
        assert [each.backend for each in loaded.partitions] == [backend], [each.reason for each in loaded.partitions]
        return loaded.faults(composed)
