import numpy as np
import onnx
import onnxruntime
import pytest

from corepin.graph.load import load_graph
from corepin.graph.rows import analyze_rows
from corepin.model import open_model
from tests.runtime.graph.test_rows_cases import APART, MATRIX, MIXED
from tests.support import real_models
from tests.support.graphs import onnx_model, save_mlp

ELEMENT_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(int32)": np.int32}


def weights(*shape, dtype=np.float32):
    values = np.random.default_rng(sum(shape)).standard_normal(shape)
    return (values if dtype == np.float32 else np.abs(values) * 20).astype(dtype)


class Constants(dict):
    """Named for their content: i2 is 2, v2_m1 is [2, -1], f1_2 is [1., 2.], w3x4 is random, q3x4 is random bytes."""

    def __missing__(self, name):
        numbers = [int(part.replace("m", "-")) for part in name[1:].replace("x", "_").split("_")]
        return {
            "i": lambda: np.int64(numbers[0]),
            "v": lambda: np.array(numbers, np.int64),
            "f": lambda: np.array(numbers, np.float32),
            "w": lambda: weights(*numbers),
            "q": lambda: weights(*numbers, dtype=np.uint8),
        }[name[0]]()


CONSTANTS = Constants(scale=np.float32(0.05), zero=np.uint8(128), yes=np.True_, half=np.float32(0.5))


def build(inputs, body, opset=17):
    model = onnx_model(f"g ({inputs}) => (y) {{ {body} }}", opset)
    model.opset_import.extend(onnx.helper.make_opsetid(*pair) for pair in (("com.microsoft", 1), ("ai.onnx.ml", 3)))
    made = {name for node in model.graph.node for name in node.output} | {value.name for value in model.graph.input}
    for name in sorted({name for node in model.graph.node for name in node.input if name} - made):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(CONSTANTS[name]), name))
    return model


@pytest.fixture
def verdict(tmp_path):
    def of(model, saved=()):
        onnx.save(model, tmp_path / "model.onnx")
        return analyze_rows(load_graph(open_model(tmp_path / "model.onnx")), saved)

    return of


def assert_batched_equals_solo(model):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    rng = np.random.default_rng(0)

    def inputs(rows):
        return {
            value.name: rng.uniform(
                1, 4, [rows, *(dim if isinstance(dim, int) else 4 for dim in value.shape[1:])]
            ).astype(ELEMENT_TYPES[value.type])
            for value in session.get_inputs()
        }

    callers = [inputs(rows) for rows in (1, 3, 2)]
    (batched,) = session.run(None, {name: np.concatenate([caller[name] for caller in callers]) for name in callers[0]})
    solo = np.concatenate([session.run(None, caller)[0] for caller in callers])
    assert len(batched) == 6
    np.testing.assert_allclose(batched, solo, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", APART)
def test_graphs_that_keep_rows_apart_qualify(name, verdict):
    model = build(*APART[name])
    result = verdict(model)
    assert result.apart, result.reason
    assert_batched_equals_solo(model)


@pytest.mark.parametrize("name", MIXED)
def test_graphs_that_mix_rows_are_off_and_name_the_operator(name, verdict):
    operator, *graph = MIXED[name]
    result = verdict(build(*graph))
    assert not result.apart
    assert result.reason.startswith(operator)
    assert ("malformed" in result.reason) == (name == "malformed node")


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("float[1,4] x", "y = Relu(x)", 'input "x" has its first dimension fixed at 1'),
        (MATRIX + ", float k", "y = Mul(x, k)", 'input "k" is a scalar'),
        ("float[] x", "y = Relu(x)", 'input "x" declares no shape'),
        (MATRIX, "y = Transpose(x)", 'output "y" has the batch on axis 1'),
        (MATRIX, "y = Shape(x)", 'output "y" has no batch axis'),
        (MATRIX, "y = Reshape(x, vm1_2)", 'output "y" does not have one row for each row'),
    ],
)
def test_inputs_and_outputs_need_rows_on_axis_zero(inputs, body, reason, verdict):
    result = verdict(build(inputs, body))
    assert not result.apart
    assert result.reason.startswith(reason)


def test_reason_names_the_node_on_one_line(verdict):
    model = build(MATRIX, "y = ReduceMean<axes=[0]>(x)")
    model.graph.node[0].name = "no\nrm"
    assert verdict(model).reason == 'ReduceMean node "no\\nrm" reduces across rows'


def test_saved_tensors_need_rows_on_axis_zero_too(verdict):
    model = build(MATRIX, "a = Relu(x) b = Transpose(a) y = Transpose(b)")
    assert verdict(model, ["a"]).apart
    assert verdict(model, ["b"]).reason == 'saved tensor "b" has the batch on axis 1, not on axis 0'
    assert verdict(model, ["c"]).reason == 'saved tensor "c" is not in the graph'


def test_declared_shapes_prove_nothing(verdict):
    model = build("float[N,S] x", "y = Reshape(x, vm1_4)")
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["N", 4]))
    assert not verdict(model).apart


def test_a_stale_fixed_batch_that_engines_would_fold_is_off(verdict):
    model = build(MATRIX, "a = Relu(x) s = Shape(a) y = Reshape(a, s)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [1, 4]))
    assert "declares as fixed at 1" in verdict(model).reason


def test_mlp_minilm_and_resnet_qualify(tmp_path):
    for path in (save_mlp(tmp_path / "mlp.onnx"), real_models.minilm(), real_models.resnet18()):
        result = analyze_rows(load_graph(open_model(path)))
        assert result.apart, result.reason


def test_dynamically_quantised_minilm_is_off():
    path = real_models.hf_hub_download(real_models.MINILM, "onnx/model_quantized.onnx")
    result = analyze_rows(load_graph(open_model(path)))
    assert not result.apart
    assert result.reason.startswith("DynamicQuantizeLinear")
