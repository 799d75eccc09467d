import numpy as np
import pytest

from corepin import DelegateModel, EngineKernel, PythonKernel, TensorSpec
from corepin.cache import Cache
from corepin.delegates.network import Step, steps_for
from corepin.delegates.wiring import Wiring
from corepin.errors import ConfigError
from corepin.model import open_model
from corepin.signature import Signature
from tests.support.graphs import save

BRANCHING = """g (float[N, 2] x, bool flag) => (float[N, 2] y, float[N, 2] early) {
    two = Constant<value = float {2}>()
    a = Mul(x, two)
    early = LeakyRelu<alpha = 0.5>(a)
    b = Add(early, w)
    c = Neg(b)
    y = If(flag) <
        then_branch = then () => (float[N, 2] t) { t = Abs(b) },
        else_branch = otherwise () => (float[N, 2] e) { e = Add(c, x) }
    >
}"""


def model_of(tmp_path, saved=()):
    path = save(tmp_path / "m.onnx", BRANCHING, w=np.float32([1, 2]))
    return DelegateModel(Wiring(open_model(path), saved, Cache()))


def test_it_lists_the_operators_in_order_with_the_signature_and_opset(tmp_path):
    model = model_of(tmp_path)
    assert [node.op_type for node in model] == ["Mul", "LeakyRelu", "Add", "Neg", "If"]
    assert [spec.name for spec in model.inputs] == ["x", "flag"]
    assert model.outputs[0] == TensorSpec("y", "FP32", (-1, 2))
    assert model.version == 17


def test_a_primitive_has_the_attributes_and_both_kinds_of_constant(tmp_path):
    model = model_of(tmp_path)
    assert model.primitive(model[0]).constants == {1: 2}
    assert model.primitive(model[1]).attributes == {"alpha": 0.5}
    assert model.primitive(model[2]).constants[1].tolist() == [1, 2]


def test_a_run_gives_model_outputs_and_what_bodies_capture(tmp_path):
    model = model_of(tmp_path)
    assert model.boundary(0, 4) == (("x",), ("early", "b", "c"))
    assert set(model.boundary(4, 5)[0]) == {"flag", "b", "c", "x"}


def test_a_run_gives_its_saved_tensors(tmp_path):
    assert model_of(tmp_path).boundary(0, 2)[1] == ("early",)
    assert model_of(tmp_path, ["a"]).boundary(0, 2)[1] == ("a", "early")


def test_replace_returns_the_position_of_the_next_node(tmp_path):
    model = model_of(tmp_path)
    after = model.replace(1, 3, EngineKernel("openvino"))
    assert (after, model[after].op_type, len(model)) == (2, "Neg", 4)
    assert (model[1].inputs, model[1].outputs) == (("a",), ("early", "b"))
    assert model.boundary(after, after + 1) == (("b",), ("c",))


@pytest.mark.parametrize(
    ("start", "end", "kernel", "message"),
    [
        (2, 2, abs, "not a run"),
        (3, 2, abs, "not a run"),
        (-1, 2, abs, "not a run"),
        (2, 6, abs, "end <= 5"),
        (1.0, 2, abs, "not a run"),
        (0, 2, abs, "already a kernel"),
        (1, 2, "mnn", "a kernel is a function"),
        (1, 2, EngineKernel("auto"), "names an engine"),
        (1, 2, PythonKernel(abs, outputs=[TensorSpec("z", "FP32", None)]), "outputs are"),
    ],
)
def test_a_bad_replacement_is_an_error_and_changes_nothing(tmp_path, start, end, kernel, message):
    model = model_of(tmp_path)
    model.replace(0, 1, abs)
    before = model.nodes
    with pytest.raises(ConfigError, match=message):
        model.replace(start, end, kernel)
    assert model.nodes == before


def test_steps_free_each_tensor_after_its_last_use_and_skip_what_is_not_wanted():
    def part(inputs, outputs):
        return Signature(*(tuple(TensorSpec(name, "FP32", None) for name in names) for names in (inputs, outputs)))

    parts = [part("x", "ab"), part("a", "c"), part("ab", "d"), part("cd", "y")]
    assert [step.frees for step in steps_for(parts, ["y"])] == [("x",), (), ("a", "b"), ("c", "d")]
    assert steps_for(parts, ["c"]) == [Step(0, ("a",), ("x",)), Step(1, ("c",), ("a",))]
