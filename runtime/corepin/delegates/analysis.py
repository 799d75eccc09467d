"""What the planner must know of users' kernels, which cannot be analysed."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from corepin.delegates.kernels import PythonKernel
from corepin.delegates.model import KERNEL_DOMAIN, KERNEL_OPERATOR, apply_delegates
from corepin.delegates.network import Split
from corepin.delegates.parts import Part, divide
from corepin.delegates.wiring import Wiring
from corepin.engines import Backend, LoadOptions
from corepin.errors import quote
from corepin.graph.rows.flow import Flow, MixingError
from corepin.graph.rows.sizes import ROWS, unknown
from corepin.graph.rows.step import EVERY, Step, rule
from corepin.model import ModelFile


@dataclass(frozen=True)
class UserKernels:
    graph: ir.Model
    """With one stand-in node for each Python kernel."""
    may_mix_rows: str | None
    uses_engines: bool
    """Whether some run was handed to a backend."""


def examine_kernels(model: ModelFile, split: Split, options: LoadOptions) -> UserKernels:
    wiring = Wiring(model, options.save_tensors, options.cache)
    edited = apply_delegates(wiring, split.delegates, model.path.parent)
    reason = None
    for part in divide(wiring, edited, split.rest, python_only=True)[0]:
        if isinstance(part.kernel, PythonKernel):
            if not part.kernel.keeps_rows_apart and not reason:
                made = quote(part.outputs[0].name)
                reason = f"the Python kernel that makes {made} does not declare that it keeps rows apart"
            _stand_in(wiring.model.graph, part)
    return UserKernels(wiring.model, reason, any(isinstance(node.kernel, Backend) for node in edited))


def _stand_in(graph: ir.Graph, part: Part) -> None:
    # An earlier stand-in has taken over the names of the tensors that it makes.
    current = {value.name: value for node in graph for value in node.outputs}
    inputs = [current.get(value.name, value) for value in part.inputs]
    node = ir.Node(KERNEL_DOMAIN, KERNEL_OPERATOR, inputs, num_outputs=len(part.outputs), name=part.nodes[0].name)
    ir.convenience.replace_nodes_and_values(graph, part.nodes[-1], part.nodes, [node], part.outputs, node.outputs)


@rule(KERNEL_OPERATOR, domain=KERNEL_DOMAIN, rows=EVERY)
def _rows_of_kernel(step: Step) -> list[Flow]:
    """A kernel's promise is about axis 0, so it holds only where the rows are there."""
    if not any(flow.has_rows for flow in step.inputs if flow):
        return [Flow(None)] * len(step.node.outputs)
    if not all(flow and flow.axis == 0 and flow.shape[0] == ROWS for flow in step.inputs):
        raise MixingError("has an input that does not hold the rows on axis 0")
    shapes = [value.shape for value in step.node.outputs]
    if not all(shapes):
        raise MixingError("has an output of unknown rank; declare it in PythonKernel(outputs=...)")
    rests = ([dim if isinstance(dim, int) and dim >= 0 else unknown() for dim in shape or ()][1:] for shape in shapes)
    return [Flow((ROWS, *rest)) for rest in rests]
