"""Graphs as expressions, such as `op.Relu(given("N 4") @ weights(4, 3))`, so that many can share one file."""

import zlib
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MICROSOFT = "com.microsoft"
_LONGEST_TEXT = 1000
_TYPES = {"flag": TensorProto.BOOL, "shown": TensorProto.BOOL, "hidden": TensorProto.BOOL, "index": TensorProto.INT64}


class Term:
    __array_ufunc__ = None

    def __add__(self, other):
        return op.Add(self, other)

    def __sub__(self, other):
        return op.Sub(self, other)

    def __mul__(self, other):
        return op.Mul(self, other)

    def __truediv__(self, other):
        return op.Div(self, other)

    def __matmul__(self, other):
        return op.MatMul(self, other)


@dataclass(eq=False, repr=False)
class Given(Term):
    """An input. Its kind is `float`, `flag`, `index`, a Boolean mask (`shown`, `hidden`), or the fill of a bias."""

    dims: tuple
    kind: object

    def __repr__(self):
        return f"{self.kind}[{' '.join(map(str, self.dims))}]"


@dataclass(eq=False, repr=False)
class Call(Term):
    name: str
    domain: str
    operands: tuple
    attributes: dict
    outputs: int

    def __repr__(self):
        return self._text

    @cached_property
    def _text(self):
        """Cut short, since a term that is read twice is written twice, and that compounds."""
        named = (f"{name}={_brief(value)}" for name, value in self.attributes.items())
        text = f"{self.name}({', '.join((*map(_brief, self.operands), *named))})"
        return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


@dataclass(eq=False, repr=False)
class Output(Term):
    call: Call
    index: int

    def __repr__(self):
        return f"{self.call}[{self.index}]"


@dataclass
class _Operators:
    domain: str

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, name, *operands, outputs=1, **attributes):
        call = Call(name, self.domain, operands, attributes, outputs)
        return call if outputs == 1 else tuple(Output(call, index) for index in range(outputs))


op, microsoft = _Operators(""), _Operators(MICROSOFT)


def given(dims, kind="float"):
    return Given(tuple(int(dim) if dim.isdigit() else dim for dim in dims.split()), kind)


def weights(*shape, seed=0):
    rng = np.random.default_rng([zlib.crc32(repr(shape).encode()), seed])
    return np.asarray(rng.standard_normal(shape) / 2, np.float32)


def positive(*shape, seed=0):
    return np.asarray(np.abs(weights(*shape, seed=seed)) + np.float32(0.25))


@dataclass
class Graph:
    """Each form is a term or a tuple of them, and all become outputs. A node is named after its first output."""

    forms: list
    opset: int = 17
    inputs: dict = field(default_factory=dict)
    outputs: dict = field(default_factory=dict)
    """The form that each belongs to."""

    def __post_init__(self):
        self._names, self._body = {}, helper.make_graph([], "forms", [], [])
        for form in self.forms:
            self.outputs |= {self.name(term): form for term in (form if isinstance(form, tuple) else (form,))}
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        model = helper.make_model(self._body, ir_version=9, opset_imports=imports[: 1 + bool(self._body.value_info)])
        self.model = onnx.shape_inference.infer_shapes(model)
        types = {value.name: value for value in self.model.graph.value_info}
        self.model.graph.output.extend(
            types.get(name) or helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in self.outputs
        )

    def name(self, term):
        if term is None:
            return ""
        if isinstance(term, Output):
            return self.name(term.call) + f"_{term.index}" * bool(term.index)
        if not isinstance(term, Term):
            array = np.asarray(term, np.float32 if np.asarray(term).dtype == np.float64 else None)
            self._body.initializer.append(numpy_helper.from_array(array, f"c{len(self._body.initializer)}"))
            return self._body.initializer[-1].name
        if term not in self._names:
            self._names[term] = self._input(term) if isinstance(term, Given) else self._node(term)
        return self._names[term]

    def _input(self, term):
        name, dims = f"x{len(self.inputs)}", [dim if isinstance(dim, int) else None for dim in term.dims]
        self._body.input.append(helper.make_tensor_value_info(name, _TYPES.get(term.kind, TensorProto.FLOAT), dims))
        self.inputs[name] = term
        return name

    def _node(self, call):
        operands = list(map(self.name, call.operands))
        name = f"{call.name.lower()}{len(self._body.node)}"
        made = [name, *(f"{name}_{index}" for index in range(1, call.outputs))]
        attributes = {
            key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for key, value in call.attributes.items()
        }
        self._body.node.append(helper.make_node(call.name, operands, made, name, domain=call.domain, **attributes))
        if call.domain:  # ONNX cannot infer these, so the tools that write them declare them.
            self._body.value_info.extend(helper.make_tensor_value_info(each, TensorProto.FLOAT, None) for each in made)
        return name

    def save(self, path):
        onnx.save(self.model, path)
        return path


def _brief(value):
    return f"constant{list(value.shape)}" if isinstance(value, np.ndarray) and value.size > 1 else str(value)
