"""MindSpore Lite's DelegateModel for ONNX graphs, and letting a schedule's delegates edit one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from corepin.datatype import Array
from corepin.delegates.kernels import EngineKernel, Kernel, PythonKernel, locate
from corepin.delegates.wiring import Wiring
from corepin.engines.python.folder import ModelFolder
from corepin.errors import ConfigError, LoadError, near_match, quote, summarize
from corepin.graph.load import constant_tensor
from corepin.schedule import Delegate, DelegateFile, DelegateObject
from corepin.signature import TensorSpec

KERNEL_DOMAIN = "corepin"
KERNEL_OPERATOR = "Kernel"


@dataclass(frozen=True, eq=False)
class Node:
    """One operator, or a kernel that has replaced several. It does not keep the graph's weights alive."""

    name: str
    op_type: str
    domain: str
    inputs: tuple[str, ...]
    """Tensor names, with "" for an optional one that is left out."""
    outputs: tuple[str, ...]
    span: slice = field(repr=False)
    """The operators of the original graph that it stands for."""
    kernel: Kernel | None = None


@dataclass(frozen=True)
class Primitive:
    op_type: str
    domain: str
    attributes: Mapping[str, Any]
    """Only those that the file sets. Tensors are arrays, and bodies are onnx-ir graphs."""
    constants: Mapping[int, Array]
    """The constant inputs, by their position."""


class DelegateModel:
    """A graph's nodes in execution order. Constant nodes count as weights, and local functions are inlined."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._nodes = [
            Node(node.name or "", node.op_type, node.domain, _names(node.inputs), _names(node.outputs), slice(i, i + 1))
            for i, node in enumerate(wiring.operators)
        ]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self._nodes)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._wiring.declared.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._wiring.declared.outputs

    @property
    def version(self) -> int:
        """Of the standard operator set; 0 where the model imports none."""
        imports = self._wiring.model.opset_imports
        return imports.get("", imports.get("ai.onnx", 0))

    def __len__(self) -> int:
        return len(self._nodes)

    def __getitem__(self, position: int) -> Node:
        return self._nodes[position]

    def __iter__(self) -> Iterator[Node]:
        """Over the nodes as they are now, so the loop's body may replace some."""
        return iter(self.nodes)

    def index(self, node: Node) -> int:
        if node not in self._nodes:
            raise ConfigError(f"{_describe(node)} is not in the model; it may have been replaced")
        return self._nodes.index(node)

    def primitive(self, node: Node) -> Primitive:
        self.index(node)
        if node.kernel:
            return Primitive(node.op_type, node.domain, {}, {})
        (source,) = self._wiring.operators[node.span]
        tensors = {i: constant_tensor(value) for i, value in enumerate(source.inputs) if value is not None}
        return Primitive(
            node.op_type,
            node.domain,
            {name: _plain(attribute) for name, attribute in source.attributes.items()},
            {position: _array(tensor) for position, tensor in tensors.items() if tensor is not None},
        )

    def boundary(self, start: int, end: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of what a kernel for this run takes and returns, in order. Constants are not among them."""
        run = self._wiring.operators[self._span(start, end)]
        return _names(self._wiring.inputs_of(run)), _names(self._wiring.outputs_of(run))

    def replace(self, start: int, end: int, kernel: PythonKernel | EngineKernel | Callable[..., Any]) -> int:
        """Swaps the nodes from `start` up to but not including `end` for one. Returns the position after it."""
        inputs, outputs = self.boundary(start, end)
        checked = _as_kernel(kernel, outputs)
        name, span = self._nodes[start].name, self._span(start, end)
        self._nodes[start:end] = [Node(name, KERNEL_OPERATOR, KERNEL_DOMAIN, inputs, outputs, span, checked)]
        return start + 1

    def _span(self, start: int, end: int) -> slice:
        if not (hasattr(start, "__index__") and hasattr(end, "__index__") and 0 <= start < end <= len(self)):
            raise ConfigError(f"[{start}, {end}) is not a run of nodes; expected 0 <= start < end <= {len(self)}")
        if taken := [position for position in range(start, end) if self._nodes[position].kernel]:
            raise ConfigError(f"[{start}, {end}) cannot be replaced: node {taken[0]} is already a kernel")
        return slice(self._nodes[start].span.start, self._nodes[end - 1].span.stop)


def _as_kernel(kernel: object, outputs: Sequence[str]) -> Kernel:
    if isinstance(kernel, EngineKernel):
        return kernel.backend
    if not isinstance(kernel, PythonKernel):
        if not callable(kernel):
            raise ConfigError(f"a kernel is a function, a PythonKernel or an EngineKernel, not {type(kernel).__name__}")
        return PythonKernel(kernel, getattr(kernel, "keeps_rows_apart", False) is True)
    for spec in kernel.outputs:
        if spec.name not in outputs:
            raise ConfigError(f"the kernel declares {quote(spec.name)}; the run's outputs are {list(outputs)}")
    return kernel


def _names(values: Sequence[ir.Value | None]) -> tuple[str, ...]:
    return tuple("" if value is None else value.name or "" for value in values)


def _plain(attribute: ir.Attr) -> Any:
    return _array(attribute.as_tensor()) if attribute.type == ir.AttributeType.TENSOR else attribute.value


def _array(tensor: ir.TensorProtocol) -> Array:
    """A copy: external weights are mapped from a file that its owner may overwrite."""
    return tensor.numpy().copy()


def _describe(node: Node) -> str:
    return f"{node.op_type} node {quote(node.name or ', '.join(node.outputs))}"


def apply_delegates(wiring: Wiring, delegates: Sequence[Delegate], folder: Path) -> DelegateModel:
    """`folder` is where a relative path to users' code starts."""
    model = DelegateModel(wiring)
    for delegate in delegates:
        if delegate.python is None:
            _hand_over_runs(model, delegate)
        else:
            _build(model, delegate.python, folder)
    return model


def _hand_over_runs(model: DelegateModel, delegate: Delegate) -> None:
    known = {*(schema.name for schema in onnx.defs.get_all_schemas()), *(node.op_type for node in model)}
    if unknown := next((name for name in delegate.ops if name not in known), None):
        raise LoadError(f"a delegate names operator {quote(unknown)}{near_match(unknown, known)}, which does not exist")
    start = 0
    while start < len(model):
        end = start
        while end < len(model) and not model[end].kernel and model[end].op_type in delegate.ops:
            end += 1
        if end - start >= delegate.min_nodes:
            start = model.replace(start, end, EngineKernel(delegate.engine, delegate.type))
        else:
            start = end + 1


def _build(model: DelegateModel, code: DelegateFile | DelegateObject, folder: Path) -> None:
    found = code.value if isinstance(code, DelegateObject) else _imported(folder / code.path, code.name)
    try:
        (found() if isinstance(found, type) else found).build(model)
    except (Exception, SystemExit) as error:
        raise _failure(f"building delegate {quote(code)}", error, locate(error)) from error


def _imported(file: Path, name: str) -> Any:
    if not file.is_file():
        raise LoadError(f"a delegate names {file}, which is not a file")
    importer = ModelFolder(file)
    try:
        found = vars(importer.import_model()).get(name)
    except (Exception, SystemExit) as error:
        raise _failure(f"importing {file.name}", error, importer.locate(error)) from error
    if not callable(getattr(found, "build", None)):
        raise LoadError(f"{file.name} must define a class {quote(name)} with a method `build(self, model)`")
    return found


def _failure(step: str, error: BaseException, place: str) -> LoadError:
    return LoadError(f"{step} raised {type(error).__name__} at {place}: {summarize(error)}")
