"""Graphs that an engine gets wrong when it is given them whole. Under any schedule, they get the reference's answer."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from corepin import InvalidInputError, ScheduleConfig, Session
from corepin.cache import Cache
from corepin.engines import LoadOptions
from corepin.model import open_model
from corepin.running.target import checked, load_target
from tests.support import real_models
from tests.support.engines import assert_close, random
from tests.support.faults import REFERENCE
from tests.support.graphs import onnx_model, plain_onnxruntime, save

OPENVINO = ScheduleConfig(engine="openvino")
CONSTANTS = {
    "table": np.float32([1, 2, 3, 4]),
    "zero": np.int64(0),
    "one": np.int64(1),
    "three": np.int64(3),
    "prime": np.int64(41),
    "large": np.int64([2**16]),
    "start": np.int64([0]),
    "turn": np.float32(2 * np.pi),
    "unit": np.float32(1),
    "nought": np.float32(0),
    "lowest": np.finfo(np.float32).min,
    "never": np.float32(-np.inf),
}
DTYPES = {"float": np.float32, "double": np.float64, "int64": np.int64, "uint8": np.uint8}

# Input type, output type, body, and an input on which OpenVINO or MNN has been seen to go wrong.
CASES = {
    "int64 narrowed": ("int64", "int64", "y = Add(x, x)", [2**40]),
    "division through float32": ("int64", "int64", "y = Div(x, three)", [2**30 + 1]),
    "remainder through float32": ("int64", "int64", "y = Mod(x, prime)", [-(2**24)]),
    "float remainder": ("float", "float", "y = Mod<fmod=1>(x, turn)", [5e8]),
    "uint8 saturates": ("uint8", "uint8", "y = Add(x, x)", [200]),
    "float64 narrowed": ("double", "double", "s = Add(x, x) y = Sub(s, x)", [1 + 1e-9, 1e-60]),
    "float cast to int64": ("float", "int64", "f = Mul(x, x) y = Cast<to=7>(f)", [1e6]),
    "float16 overflows": ("float", "float", "h = Cast<to=10>(x) y = Cast<to=1>(h)", [1e5, 1.0001]),
    "halves rounded": ("float", "float", "y = Round(x)", [-6.5, 2.5]),
    "negative zero": ("float", "float", "n = Neg(x) e = Equal(n, nought) y = Cast<to=1>(e)", [0, -0.0]),
    "small norm": ("float", "float", "y = LpNormalization(x)", [1e-4, 2e-4]),
    "sigmoid tail": ("float", "float", "s = Sigmoid(x) y = Log(s)", [-15, -17]),
    "nan given": ("float", "float", "y = Relu(x)", [np.nan]),
    "nan born": ("float", "float", "s = Sqrt(x) y = Relu(s)", [-2]),
    "nan from overflow": (
        "float",
        "float",
        "a = Mul(x, x) b = Mul(a, a) c = Mul(b, b) d = Add(c, x) e = Sub(d, c) y = Relu(e)",
        [1e6],
    ),
    "exp saturates": ("float", "float", "y = Exp(x)", [100]),
    "empty tensor": ("float", "float", "y = ReduceMax(x)", []),
    "slice bound wraps": ("float", "float", "s = Shape(x) e = Mul(s, large) y = Slice(x, start, e)", [1] * 40000),
    "mask overflows": (
        "int64",
        "float",
        "f = Cast<to=1>(x) k = Sub(unit, f) m = Mul(k, lowest) y = Softmax(m)",
        [-1, -1],
    ),
    "row wholly masked": ("float", "float", "m = Less(x, unit) s = Where(m, never, x) y = Softmax(s)", [0, 0]),
}


def layout(session):
    return [part.backend for part in session.plan.partitions(session.plan.primaries[0])]


def save_with_microsoft(path, text, initializers=(), **weights):
    model = onnx_model(text, **weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.graph.initializer.extend(initializers)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("engine", ["openvino", pytest.param("mnn", marks=pytest.mark.tools)])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_what_an_engine_gets_wrong_is_answered_as_the_reference_answers_it(tmp_path, engine, name):
    given, result, body, harmful = CASES[name]
    text = f"""g ({given}[N] x, float[1, 2] other) => ({result}[M] y, float[1, 2] product) {{
        {body} product = MatMul(other, matrix)
    }}"""
    used = {key: value for key, value in CONSTANTS.items() if key in body}
    path = save(tmp_path / "m.onnx", text, matrix=random(2, 2), **used)
    session = Session(path, ScheduleConfig(engine=engine))
    assert (session.backend, session.fallback_reason) == (f"{engine}/cpu", None)
    inputs = {"x": np.array(harmful, DTYPES[given]), "other": random(1, 2)}
    np.testing.assert_array_equal(session.run(inputs)["y"], plain_onnxruntime(path, inputs)["y"])


@pytest.mark.parametrize("engine", ["openvino", "mnn"])
@pytest.mark.parametrize(
    ("nodes", "harmful"),
    [
        ("y = LpNormalization(h)", random(2, 4) * 1e-4),
        ("s = Sigmoid(h) y = Log(s)", np.float32([[-14, -15, -16, -17]])),
        ("half = Cast<to=10>(h) y = Cast<to=1>(half)", np.float32([[1e5, -1e5, 1.0001, 0]])),
    ],
)
def test_the_engine_keeps_the_heavy_work_before_a_node_that_it_gets_wrong(tmp_path, engine, nodes, harmful):
    text = f"g (float[N, 4] x) => (float[N, 4] y) {{ h = MatMul(x, matrix) {nodes} }}"
    path = save(tmp_path / "m.onnx", text, matrix=np.eye(4, dtype="f")[::-1].copy())
    session = Session(path, ScheduleConfig(engine=engine))
    answer = session.infer({"x": harmful})
    assert (layout(session), answer.backend, answer.fallback_reason) == (
        [f"{engine}/cpu", REFERENCE],
        f"{engine}/cpu",
        None,
    )
    np.testing.assert_array_equal(answer.outputs["y"], plain_onnxruntime(path, {"x": harmful})["y"])
    assert " node that makes " in session.plan.describe(session.plan.primaries[0])["partitions"][1]["reason"]


def save_quantised_lookup(path):
    packed = np.random.default_rng(0).integers(0, 256, 10 * 16, np.uint8).tobytes()
    text = """g (int64[N, L] ids) => (float[N, L, 4] y) <float[N, L, 32] rows> {
        rows = com.microsoft.GatherBlockQuantized<block_size=16, gather_axis=0, quantize_axis=1>(table, ids, scales)
        y = MatMul(rows, matrix)
    }"""
    table = helper.make_tensor("table", TensorProto.INT4, [10, 32], packed, raw=True)
    return save_with_microsoft(path, text, [table], scales=random(10, 2), matrix=random(32, 4))


def save_fused_embedding(path):
    text = """g (int32[N, L] ids) => (float[N, L, 4] y) <float[N, L, 8] rows> {
        rows, index = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, shift)
        y = MatMul(rows, matrix)
    }"""
    tables = {"words": random(10, 8), "places": random(99, 8), "gain": random(8), "shift": random(8)}
    return save_with_microsoft(path, text, matrix=random(8, 4), **tables)


def save_rotary(path):
    text = """g (int64[1, 2] ids) => (float[1, 2, 4] y) <float[1, 2, 8] rows> {
        rows = com.microsoft.RotaryEmbedding(given, ids, cosines, sines)
        y = MatMul(rows, matrix)
    }"""
    tables = {"given": random(1, 2, 8), "cosines": random(10, 4), "sines": random(10, 4, seed=1)}
    return save_with_microsoft(path, text, matrix=random(8, 4), **tables)


@pytest.mark.parametrize(
    ("save_model", "dtype"), [(save_quantised_lookup, "int64"), (save_fused_embedding, "int32"), (save_rotary, "int64")]
)
def test_an_id_out_of_range_never_gets_the_last_callers_row_or_a_made_up_one(tmp_path, save_model, dtype):
    path, good = save_model(tmp_path / "m.onnx"), {"ids": np.array([[3, 9]], dtype)}
    session = Session(path, OPENVINO)
    assert layout(session) == [REFERENCE, "openvino/cpu"]
    for bad in (10, 1000, -11, 2**30):
        answer = session.infer(good)
        assert (answer.backend, answer.fallback_reason) == ("openvino/cpu", None)
        assert_close(answer.outputs["y"], plain_onnxruntime(path, good)["y"])
        inputs = {"ids": np.array([[3, bad]], dtype)}
        if save_model is save_quantised_lookup:  # The reference reads zeros there.
            assert_close(session.run(inputs)["y"], plain_onnxruntime(path, inputs)["y"])
        else:
            with pytest.raises(InvalidInputError):
                session.run(inputs)


def test_an_output_that_holds_minus_infinity_is_verified_on_its_finite_values(tmp_path):
    text = "g (float[N, 8] x) => (float[N, 4] y) { h = MatMul(x, matrix) t = Tanh(h) y = Add(t, ban) }"
    path = save(tmp_path / "m.onnx", text, matrix=random(8, 4), ban=np.float32([0, -np.inf, 0, 0]))
    session = Session(path, OPENVINO)
    assert session.infer({"x": random(2, 8)}).backend == "openvino/cpu"
    assert 0 < session.plan.trials[-1].error < 1e-4


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("h = MatMul(x, matrix) y = Add(h, never)", '"y" had no finite value'),
        ("h = Add(x, never) y = MatMul(h, matrix)", "none of the inputs tried"),
    ],
)
def test_no_backend_is_verified_on_no_evidence(tmp_path, nodes, words):
    text = f"g (float[N, 4] x) => (float[N, 4] y) {{ {nodes} }}"
    session = Session(save(tmp_path / "m.onnx", text, matrix=random(4, 4), never=CONSTANTS["never"]), OPENVINO)
    assert session.backend == REFERENCE
    assert words in session.fallback_reason


@pytest.mark.parametrize(
    ("dims", "nodes", "inner", "right", "wrong"),
    [
        ("N, L", "y = MatMul(x, matrix)", 16, (3, 16), [(1, 2), (1, 20), (2, 8)]),
        ("N, L", 'r = Relu(x) y = Einsum<equation="ij,jk->ik">(r, matrix)', 16, (3, 16), [(1, 40)]),
        (
            "N, 3, H, W",
            "c = Conv<strides=[8, 8]>(x, kernel) f = Flatten(c) y = Gemm(f, matrix)",
            28 * 28,
            (2, 3, 224, 224),
            [(1, 3, 256, 256), (1, 3, 224, 232), (1, 3, 64, 64), (1, 3, 4, 4)],
        ),
    ],
)
def test_a_matrix_of_the_wrong_size_is_an_error_on_any_engine(tmp_path, dims, nodes, inner, right, wrong):
    text = f"g (float[{dims}] x) => (float[N, 4] y) {{ {nodes} }}"
    session = Session(save(tmp_path / "m.onnx", text, matrix=random(inner, 4), kernel=random(1, 3, 8, 8)), OPENVINO)
    assert "openvino/cpu" in layout(session)
    assert session.infer({"x": random(*right)}).fallback_reason is None
    for shape in wrong:
        with pytest.raises(InvalidInputError):
            session.run({"x": random(*shape)})


def test_axes_that_meet_and_differ_in_length_go_to_the_reference_and_trip_nothing(tmp_path):
    text = "g (float[N, A] a, float[M, B] b) => (float[N, L] y) { y = Add(a, b) }"
    session = Session(save(tmp_path / "m.onnx", text), OPENVINO)
    for _ in range(4):
        answer = session.infer({"a": np.ones((1, 1), "f"), "b": np.ones((1, 3), "f")})
        assert (answer.backend, answer.outputs["y"].tolist()) == (REFERENCE, [[2, 2, 2]])
    assert session.infer({"a": random(1, 3), "b": random(1, 3)}).backend == "openvino/cpu"


def test_a_name_that_two_axes_share_ties_nothing(tmp_path):
    path = save(tmp_path / "m.onnx", "g (float[N, N] x) => (float[N, N] y) { t = Transpose(x) y = Relu(t) }")
    answer = Session(path, OPENVINO).infer({"x": random(2, 5)})
    assert answer.backend == "openvino/cpu"
    np.testing.assert_array_equal(answer.outputs["y"], np.maximum(random(2, 5).T, 0))


def test_a_size_that_is_served_comes_from_the_reference(tmp_path):
    text = "g (float[N] x) => (float[N] y) { y = Neg(x) s = Shape(y) k = Mul(s, large) }"
    session = Session(save(tmp_path / "m.onnx", text, large=[2**16]), OPENVINO.with_save_tensors(["k", "s"]))
    answer = session.infer({"x": random(40000)})
    assert (answer.backend, answer.outputs["k"].tolist()) == ("openvino/cpu", [40000 * 2**16])


def test_the_reference_names_the_input_that_holds_a_bad_index(tmp_path):
    text = "g (int64[N] ids) => (float[N] y) { y = Gather(table, ids) }"
    with pytest.raises(InvalidInputError, match='input "ids" holds an index out of range'):
        Session(save(tmp_path / "m.onnx", text, table=random(4))).run({"ids": [4]})


def test_a_bad_text_fails_in_the_lookups_and_costs_the_engine_nothing():
    session = Session(real_models.minilm(), OPENVINO)
    assert layout(session) == [REFERENCE, "openvino/cpu"]
    network = load_target(open_model(real_models.minilm()), session.plan.primaries[0], LoadOptions())
    runner = checked(network, network.open_lane(), False, session.plan.index_bounds)
    good = real_models.minilm_inputs(8)
    for inputs in (real_models.minilm_inputs(513), good | {"input_ids": good["input_ids"] + 30000}):
        with pytest.raises(InvalidInputError):
            session.run(inputs)
        with pytest.raises(Exception, match=r"Add node|out of range"):
            runner(inputs, session.signature.output_names)
    assert network.partition_seconds()[1] == 0


def test_a_worker_loads_the_partitions_that_its_planner_wrote_and_writes_lost_ones_again(tmp_path):
    path, cache = save_quantised_lookup(tmp_path / "m.onnx"), Cache(tmp_path / "cache")
    Session(path, OPENVINO, cache_dir=cache.root)
    script = f"""
import sys, corepin
session = corepin.Session({str(path)!r}, corepin.ScheduleConfig(engine="openvino"), cache_dir={str(cache.root)!r})
print(session.infer({{"ids": [[1]]}}).backend, "onnx_ir" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["openvino/cpu", "False"]
    next(cache.root.glob("partitions/*/partition.onnx")).write_bytes(b"damaged")
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["openvino/cpu", "True"]
