"""From an edited DelegateModel to the parts that will run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

import onnx_ir as ir
from onnx_ir.passes import common

from corepin.delegates.cutting import cut, work_of
from corepin.delegates.kernels import Kernel, PythonKernel
from corepin.delegates.model import DelegateModel
from corepin.delegates.wiring import Wiring, is_constant_node, made_by, set_type, spec_of
from corepin.engines import Backend, get_engine, is_exact
from corepin.errors import IneligibleError, LoadError, quote
from corepin.graph.eligibility import Eligibility, Masks, Shapes
from corepin.graph.load import constant_tensor, read_by
from corepin.graph.rows.sizes import Dim
from corepin.guard import Guard, Length
from corepin.schedule import EngineName, ForwardType
from corepin.signature import TensorSpec

REFERENCE = Backend(EngineName.ONNXRUNTIME, ForwardType.CPU)
_MOST_GUARDED_PARTS = 32
"""Each costs a conversion at load and copies in every run. With more, cutting cannot pay."""
_REWRAP_WEIGHTS = {"Constant", "Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "DequantizeLinear"}
"""Each part gets its own copy of these where they act on constants, so that engines still see weights as weights."""


@dataclass(frozen=True)
class Part:
    kernel: Kernel
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    guard: Guard | None = None
    work: int = 0
    reason: str | None = None
    """Why the reference runs it, in place of an inexact backend."""


@dataclass(frozen=True)
class _Run:
    kernel: Kernel
    nodes: Sequence[ir.Node]
    copies: Set[ir.Node] = frozenset()
    """Nodes of other runs that it may repeat."""
    refusals: Mapping[ir.Node, str] | None = None


def divide(
    wiring: Wiring, model: DelegateModel, rest: Backend, python_only: bool = False
) -> tuple[list[Part], tuple[Length, ...]]:
    """The parts, and the input lengths for which they are right.

    What no delegate took goes to `rest`, and what an inexact backend may not run goes to the reference. A part whose
    results nothing needs is left out.
    """
    runs = []
    for owner, group in groupby(model, key=lambda node: node if _is_kept(node.kernel, python_only) else None):
        nodes = [source for node in group for source in wiring.operators[node.span]]
        runs.append(_Run(owner.kernel if owner and owner.kernel else rest, nodes))
    _settle_types(wiring, runs)
    in_python = {node for run in runs if isinstance(run.kernel, PythonKernel) for node in run.nodes}
    weights = _weight_nodes(wiring, in_python)
    runs = [replace(run, copies=weights) for run in runs]
    engines = dict.fromkeys(backend.engine for run in runs if (backend := _inexact(run.kernel)))
    if not engines:
        return _parts(wiring, runs), ()
    shapes, served = Shapes(wiring.model), set(wiring.served)
    verdicts = {
        engine: Eligibility(wiring.model, shapes, get_engine(engine).operators, served, in_python) for engine in engines
    }
    on_reference = weights.union(*(each.steady for each in verdicts.values()))
    stages = [stage for run in runs for stage in _stages(run, verdicts, on_reference)]
    parts = [_guarded(part, shapes) for part in _parts(wiring, stages)]
    guarded = sum(part.guard is not None for part in parts)
    if not 0 < guarded <= _MOST_GUARDED_PARTS:
        # With too many cuts, the first part's reason is not what causes them.
        reasons = [part.reason for part in parts[2 * bool(guarded) :] if part.reason]
        raise IneligibleError(f"could answer wrongly: {reasons[0]}" if reasons else "would have nothing to compute")
    for value in (value for part in parts for value in part.inputs):
        if value.type and not isinstance(value.type, ir.TensorType):
            raise IneligibleError(f"would need the graph cut at {quote(value.name)}, which is not a plain tensor")
    _declare_shapes(parts, shapes)
    return parts, shapes.lengths


def _inexact(kernel: Kernel) -> Backend | None:
    return kernel if isinstance(kernel, Backend) and not is_exact(kernel) else None


def _stages(run: _Run, verdicts: Mapping[EngineName, Eligibility], on_reference: Set[ir.Node]) -> list[_Run]:
    if not (backend := _inexact(run.kernel)):
        return [run]
    verdict = verdicts[backend.engine]
    return [
        _Run(backend, nodes, verdict.steady) if index % 2 else _Run(REFERENCE, nodes, on_reference, verdict.refused)
        for index, nodes in enumerate(cut(run.nodes, verdict))
    ]


def _parts(wiring: Wiring, runs: Sequence[_Run]) -> list[Part]:
    needed, parts = set(wiring.served), []
    for run in reversed(runs):
        if wanted := [value for node in run.nodes for value in made_by(node) if value in needed]:
            if isinstance(run.kernel, PythonKernel):
                parts.append(Part(run.kernel, run.nodes, wiring.inputs_of(run.nodes), wiring.outputs_of(run.nodes)))
            else:
                parts.append(_engine_part(wiring, run, wanted))
            needed.update(parts[-1].inputs)
    if constants := [value for value in wiring.served if constant_tensor(value) is not None]:
        parts.append(_engine_part(wiring, _Run(REFERENCE, [], set(wiring.places)), constants))
    return parts[::-1]


def _weight_nodes(wiring: Wiring, excluded: Set[ir.Node]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    for node in wiring.places:
        constant = all(value.is_initializer() or value.producer() in found for value in read_by(node))
        if constant and node.domain == "" and node.op_type in _REWRAP_WEIGHTS and node not in excluded:
            found.add(node)
    return found


def _engine_part(wiring: Wiring, run: _Run, outputs: Sequence[ir.Value]) -> Part:
    allowed, used = {*run.nodes, *run.copies}, set[ir.Node]()
    waiting = list(outputs)
    while waiting:
        node = waiting.pop().producer()
        if node is not None and (node in allowed or is_constant_node(node)) and node not in used:
            used.add(node)
            waiting += read_by(node)
    nodes = sorted(used, key=wiring.places.__getitem__)
    reason = next((run.refusals[node] for node in nodes if node in run.refusals), None) if run.refusals else None
    return Part(run.kernel, nodes, wiring.inputs_of(nodes), outputs, reason=reason)


def _guarded(part: Part, shapes: Shapes) -> Part:
    if isinstance(part.kernel, PythonKernel):
        return part
    guard = Masks(shapes).guard(part.nodes, part.outputs) if _inexact(part.kernel) else None
    return replace(part, guard=guard, work=work_of(part.nodes, shapes))


def _declare_shapes(parts: Sequence[Part], shapes: Shapes) -> None:
    """Engines trust the names of axes, so two get one name only where they surely have one length."""
    names: dict[Dim, str] = {}
    for value in (value for part in parts if part.guard for value in (*part.inputs, *part.outputs)):
        if (shape := shapes.of(value)) is not None:
            value.shape = ir.Shape(
                [d if isinstance(d, int) else names.setdefault(d, f"axis{len(names)}") for d in shape]
            )


def crossing_spec(value: ir.Value) -> TensorSpec:
    if spec := spec_of(value):
        return spec
    kind = "is not of a plain type" if value.type else "has a type that cannot be worked out"
    maker = f" after {quote(node.op_type)}" if (node := value.producer()) else ""
    raise LoadError(f"the graph cannot be cut at {quote(value.name)}{maker}, since that tensor {kind}")


def _is_kept(kernel: Kernel | None, python_only: bool) -> bool:
    return isinstance(kernel, PythonKernel) or (kernel is not None and not python_only)


def _settle_types(wiring: Wiring, runs: Sequence[_Run]) -> None:
    """ONNX knows no types after an operator that it has never heard of, until it is told what that gives."""
    for run in runs:
        if isinstance(run.kernel, PythonKernel) and _type_outputs(wiring, run.nodes, run.kernel):
            _infer(wiring)
    while _restore_ranks(wiring):
        _infer(wiring)


def _restore_ranks(wiring: Wiring) -> bool:
    """Some engines need every input's rank. Says whether it found one that ONNX's inference had lost."""
    found = False
    for node in wiring.operators:
        for value, rank in zip(node.outputs, _ranks(node), strict=False):
            if value.type and value.shape is None and rank is not None:
                value.shape, found = ir.Shape([None] * rank), True
    return found


def _ranks(node: ir.Node) -> list[int | None]:
    shapes = [value.shape if value else None for value in node.inputs]
    match node.domain, node.op_type, shapes:
        case "", "Reshape", [_, ir.Shape(dims=[int(length)])]:
            return [length]
        case "", "Loop", [_, _, *initial]:
            # A loop that never runs gives back what it was given.
            final = [value.shape for value in node.attributes["body"].as_graph().outputs[1:]]
            pairs = zip(initial, final, strict=False)
            return [len(a) if a is not None and b is not None and len(a) == len(b) else None for a, b in pairs]
    return []


def _type_outputs(wiring: Wiring, nodes: Sequence[ir.Node], kernel: PythonKernel) -> bool:
    inputs, outputs = wiring.inputs_of(nodes), wiring.outputs_of(nodes)
    declared = {spec.name: spec for spec in kernel.outputs}
    first = spec_of(inputs[0]) if inputs else None
    untold = [v for v in outputs if v.type is None or (v.name in declared and not v.is_graph_output())]
    for value in untold:
        if spec := declared.get(str(value.name)):
            set_type(value, spec)
        elif first:
            set_type(value, TensorSpec("", first.datatype, first.shape and (-1,) * len(first.shape)))
        else:
            raise LoadError(f"the type of {quote(value.name)} is unknown; declare it in PythonKernel(outputs=...)")
    return bool(untold)


def _infer(wiring: Wiring) -> None:
    # Engines run many models that inference rejects; a type that stays unknown is reported where it is needed.
    with suppress(Exception):
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(wiring.model)
