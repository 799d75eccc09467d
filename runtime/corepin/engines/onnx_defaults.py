"""Writing out the attributes that ONNX leaves to a default, where MNN and MindSpore Lite assume others or crash."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx

_WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_GUESSED = ("alpha", "axis", "beta", "coordinate_transformation_mode", "epsilon", "keepdims", "mode", "nearest_mode")


def spell_out_defaults(model: onnx.ModelProto) -> bool:
    """Says whether it changed anything."""
    from onnx import defs, helper

    graph, edited = model.graph, False
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    weights = {weight.name: weight for weight in graph.initializer}
    weights |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        if not defs.has(node.op_type, opset, node.domain):
            continue
        known = defs.get_schema(node.op_type, opset, node.domain).attributes
        defaults = [known[name].default_value for name in _GUESSED if name in known and known[name].default_value.name]
        given = {attribute.name: list(attribute.ints) for attribute in node.attribute}
        kernel = given.get("kernel_shape") or [
            dim for name in node.input[1:2] if name in weights for dim in weights[name].dims[2:]
        ]
        if node.op_type in _WINDOWED and kernel:
            window = {"kernel_shape": kernel, "strides": [1] * len(kernel)}
            window |= {"dilations": window["strides"]} if "Conv" in node.op_type else {}
            defaults += [helper.make_attribute(name, value) for name, value in window.items()]
        missing = [attribute for attribute in defaults if attribute.name not in given]
        node.attribute.extend(missing)
        if "Pool" in node.op_type and set(given.get("dilations", ())) == {1}:
            # The one default that MindSpore Lite refuses to see, and torch always writes it.
            del node.attribute[list(given).index("dilations")]
            edited = True
        edited = edited or bool(missing)
    return edited
