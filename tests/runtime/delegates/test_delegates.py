import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from corepin import EngineKernel, InvalidInputError, PythonKernel, ScheduleConfig, Session, TensorSpec
from corepin.delegates.network import PartitionedNetwork
from corepin.engines import LoadOptions
from corepin.errors import BackendUnavailableError, LoadError, RunError
from corepin.model import open_model
from corepin.running.target import load_target
from tests.support.engines import assert_close, random
from tests.support.graphs import onnx_model, plain_onnxruntime, save, save_mlp

EXAMPLE = Path(__file__).parents[3] / "examples" / "custom-operator"
RELU_ON_OPENVINO = {"engine": "openvino", "ops": ["Relu"]}
X = {"x": random(3, 8)}


class Swap:
    def __init__(self, op_type, kernel):
        self.op_type, self.kernel = op_type, kernel

    def build(self, model):
        for node in model:
            if node.op_type == self.op_type:
                model.replace(model.index(node), model.index(node) + 1, self.kernel)


def relu(x):
    return np.maximum(x, 0)


def split(path, *delegates, **fields):
    return Session(path, ScheduleConfig(delegates=delegates, **fields))


def layout(session):
    return [(part.backend, part.nodes) for part in session.plan.partitions(session.plan.primaries[0])]


def save_custom(path, body="a = Neg(x) b = mine.Twice(a) y = Relu(b)", output="float[N, 8] y"):
    model = onnx_model(f"g (float[N, 8] x) => ({output}) {{ {body} }}")
    model.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    onnx.save(model, path)
    return path


def assert_matches_whole(session, path, inputs):
    answer = session.infer(inputs)
    assert answer.fallback_reason is None
    for name, expected in plain_onnxruntime(path, inputs).items():
        assert_close(answer.outputs[name], expected)


@pytest.fixture
def mlp(tmp_path):
    return save_mlp(tmp_path / "mlp.onnx")


def test_delegates_of_equal_meaning_make_equal_schedules():
    first = ScheduleConfig(delegates=[{"engine": "MNN", "ops": ["Relu", "Conv"]}, {"python": "./a.py:B"}])
    second = ScheduleConfig().with_delegates(
        [{"engine": "mnn", "ops": ["Conv", "Relu", "Conv"], "min_nodes": 1}, {"python": "a.py:B"}]
    )
    assert {first} == {second, ScheduleConfig(**first.to_dict()), pickle.loads(pickle.dumps(first))}
    assert first.runs_user_code
    assert not ScheduleConfig(delegates=[RELU_ON_OPENVINO]).runs_user_code


@pytest.mark.parametrize(
    "delegate",
    [
        {"engine": "mnn"},
        {"ops": ["Relu"]},
        {**RELU_ON_OPENVINO, "min_nodes": 0},
        {**RELU_ON_OPENVINO, "type": "all"},
        {**RELU_ON_OPENVINO, "python": "a.py:B"},
        {"python": "a.py"},
        relu,
    ],
)
def test_a_malformed_delegate_is_refused(delegate):
    with pytest.raises(ValueError, match="delegates"):
        ScheduleConfig(delegates=[delegate])


def test_each_maximal_run_goes_to_the_backend_unless_it_is_short(tmp_path):
    text = "g (float[N, 8] x) => (float[N, 8] y) { a = Relu(x) b = Neg(a) c = Tanh(b) d = Relu(c) y = Add(d, a) }"
    path = save(tmp_path / "m.onnx", text)
    session = split(path, {"engine": "mnn", "ops": ["Relu", "Tanh"], "min_nodes": 2})
    assert layout(session) == [("onnxruntime/cpu", 2), ("mnn/cpu", 2), ("onnxruntime/cpu", 1)]
    assert all(part.seconds > 0 for part in session.plan.partitions(session.plan.primaries[0]))
    assert [(part.backend, part.nodes) for part in session.plan.partitions(session.plan.reference)] == [
        ("onnxruntime/cpu", 5)
    ]
    assert session.backend == "onnxruntime/cpu"
    assert_matches_whole(session, path, X)


def test_a_misspelt_operator_is_named_with_its_near_match(mlp):
    assert '"relu" (did you mean "Relu"?)' in split(mlp, {"engine": "mnn", "ops": ["relu"]}).fallback_reason


def test_a_cached_plan_keeps_its_partitions(mlp):
    assert split(mlp, RELU_ON_OPENVINO).plan == split(mlp, RELU_ON_OPENVINO).plan


def test_an_inexact_partition_is_guarded(mlp):
    answer = split(mlp, RELU_ON_OPENVINO).infer({"x": np.full((1, 8), np.nan, np.float32)})
    assert np.isnan(answer.outputs["y"]).all()
    assert "could answer this request wrongly" in answer.fallback_reason


def test_a_model_that_only_the_reference_gets_right_takes_python_kernels_but_no_inexact_engine(tmp_path):
    path = save(tmp_path / "m.onnx", "g (double[N] x) => (double[N] y) { a = Relu(x) y = Neg(a) }")
    assert "could answer wrongly" in split(path, RELU_ON_OPENVINO).fallback_reason
    assert_matches_whole(split(path, Swap("Relu", relu)), path, {"x": np.array([-1.0, 2.0])})


def test_a_delegate_on_an_absent_device_falls_back(mlp):
    delegate = {"engine": "mnn", "ops": ["Relu"], "type": "metal"}
    assert "partition 1 (mnn/metal)" in split(mlp, delegate).infer(X).fallback_reason
    with pytest.raises(BackendUnavailableError, match="backup_type is none"):
        split(mlp, delegate, backup_type="none")


def test_saved_tensors_inputs_and_constants_are_served_across_cuts(tmp_path):
    text = "g (float[N, 8] x) => (float[N, 8] y, float[2] w) { a = Neg(x) b = Relu(a) y = Neg(b) }"
    session = split(save(tmp_path / "m.onnx", text, w=np.float32([1, 2])), Swap("Relu", relu), save_tensors=["b", "x"])
    answer = session.infer(X)
    assert answer.fallback_reason is None
    assert answer.outputs["w"].tolist() == [1, 2]
    np.testing.assert_array_equal(answer.outputs["b"], relu(-X["x"]))
    np.testing.assert_array_equal(answer.outputs["x"], X["x"])
    assert not np.shares_memory(answer.outputs["x"], X["x"])


def test_external_weights_follow_their_nodes(tmp_path):
    path = save_mlp(tmp_path / "m.onnx", sizes=(8, 1024, 8))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    assert_matches_whole(split(path, {"engine": "openvino", "ops": ["MatMul"]}), path, X)


def test_a_cut_through_a_sequence_falls_back_and_names_it(tmp_path):
    text = "g (float[N, 8] x) => (float[N, 8] y) { s = SequenceConstruct(x, x) y = SequenceAt(s, first) }"
    path = save(tmp_path / "m.onnx", text, first=np.int64(0))
    assert 'cut at "s"' in split(path, {"engine": "onnxruntime", "ops": ["SequenceAt"]}).fallback_reason


def test_a_python_kernel_turns_batching_off_unless_it_keeps_rows_apart(mlp):
    silent = split(mlp, Swap("Relu", relu))
    assert layout(silent) == [("onnxruntime/cpu", 1), ("python/cpu", 1), ("onnxruntime/cpu", 1)]
    assert "does not declare" in silent.plan.batching.reason
    assert not silent.plan.batching.enabled
    assert split(mlp, Swap("Relu", PythonKernel(relu, keeps_rows_apart=True))).plan.batching.enabled


@pytest.mark.parametrize(
    "body", ["a = mine.Twice(x) y = Softmax<axis = 0>(a)", "t = Transpose(x) a = mine.Twice(t) y = Transpose(a)"]
)
def test_a_kernels_promise_covers_only_itself_and_axis_0(tmp_path, body):
    kernel = PythonKernel(lambda x: 2 * x, keeps_rows_apart=True)
    assert not split(save_custom(tmp_path / "m.onnx", body), Swap("Twice", kernel)).plan.batching.enabled


def test_a_kernel_that_disagrees_with_the_reference_does_not_serve(mlp):
    assert "differs from the reference" in split(mlp, Swap("Relu", np.abs)).fallback_reason


def test_a_delegate_that_fails_to_build_falls_back(mlp):
    class Broken:
        def build(self, model):
            model.replace(2, 1, relu)

    assert "is not a run of nodes" in split(mlp, Broken).infer(X).fallback_reason


def test_a_kernel_that_fails_on_a_request_falls_back_without_quoting_it(mlp):
    def fussy(x):
        if len(x) == 11:
            raise ValueError("private")
        return relu(x)

    session, inputs = split(mlp, Swap("Relu", fussy)), {"x": random(11, 8)}
    answer = session.infer(inputs)
    assert "ValueError at test_delegates.py" in answer.fallback_reason
    assert "private" not in answer.fallback_reason
    assert_close(answer.outputs["y"], plain_onnxruntime(mlp, inputs)["y"])
    assert session.infer(X).fallback_reason is None


def test_a_kernel_cannot_change_its_inputs(mlp):
    assert "ValueError" in split(mlp, Swap("Relu", lambda x: np.maximum(x, 0, out=x))).fallback_reason


@pytest.mark.parametrize(
    ("fields", "extra", "rest"),
    [
        ({}, [], "onnxruntime"),
        ({"engine": "openvino"}, [], "openvino"),
        ({}, [Swap("Relu", EngineKernel("mnn"))], "mnn"),
    ],
)
def test_custom_operators_are_served_with_the_rest_on_an_engine(tmp_path, fields, extra, rest):
    path = save_custom(
        tmp_path / "m.onnx", "a = mine.Twice(x) b = mine.Twice(a) c = Neg(b) d = mine.Twice(c) y = Relu(d)"
    )
    kernel = PythonKernel(lambda x: 2 * x, keeps_rows_apart=True)
    session = split(path, Swap("Twice", kernel), *extra, save_tensors=["b"], **fields)
    answer = session.infer(X)
    assert answer.fallback_reason is None
    assert layout(session)[-2:] == [("python/cpu", 1), (f"{rest}/cpu", 1)]
    assert {part.backend for part in session.plan.partitions(session.plan.reference)} == {
        "python/cpu",
        "onnxruntime/cpu",
    }
    assert session.plan.batching.enabled
    assert_close(answer.outputs["y"], relu(-8 * X["x"]))
    assert_close(answer.outputs["b"], 4 * X["x"])


def test_a_kernels_nan_does_not_reach_an_engine_that_loses_it(tmp_path):
    kernel = Swap("Twice", lambda x: np.where(x == -77, np.nan, 2 * x))
    session = split(save_custom(tmp_path / "m.onnx"), kernel, engine="openvino")
    assert session.fallback_reason is None
    assert np.isnan(session.run({"x": np.full((1, 8), 77, np.float32)})["y"]).all()


def test_a_kernel_declares_an_output_that_is_unlike_its_input(tmp_path):
    path = save_custom(tmp_path / "m.onnx", "a = mine.Best(x) y = Cast<to = 1>(a)", "float[N] y")
    with pytest.raises(RunError, match=r"PythonKernel\(outputs="):
        split(path, Swap("Best", lambda x: x.argmax(1))).run(X)
    kernel = PythonKernel(lambda x: x.argmax(1), outputs=[TensorSpec("a", "INT64", [-1])])
    assert split(path, Swap("Best", kernel)).run(X)["y"].tolist() == X["x"].argmax(1).tolist()


def test_only_a_kernel_that_says_so_blames_the_caller(tmp_path):
    def picky(x):
        if len(x) in (11, 13):
            raise InvalidInputError("not eleven") if len(x) == 11 else KeyError()
        return x

    session = split(save_custom(tmp_path / "m.onnx"), Swap("Twice", picky))
    with pytest.raises(InvalidInputError, match="not eleven"):
        session.run({"x": random(11, 8)})
    with pytest.raises(RunError, match="KeyError"):
        session.run({"x": random(13, 8)})


def test_a_custom_operator_that_no_delegate_takes_is_named(tmp_path):
    with pytest.raises(LoadError, match="Twice"):
        split(save_custom(tmp_path / "m.onnx"), Swap("Relu", relu))


def test_the_example_answers_and_its_plan_unpickles_without_its_code():
    session = split(EXAMPLE / "model.onnx", {"python": "delegate.py:Sparsemax"})
    assert session.run({"query": np.float32([[1, 0.75], [0, -9]])})["answer"].tolist() == [[12.5], [40]]
    assert session.plan.batching.enabled
    check = "import pickle, sys; pickle.load(sys.stdin.buffer); sys.exit('onnx_ir' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], input=pickle.dumps(session.plan), check=True)


def test_edited_code_is_verified_again(mlp):
    code = "import numpy\nclass D:\n    def build(self, model): model.replace(1, 2, lambda x: numpy.maximum(x, {}))"
    for floor in (0, 1):
        mlp.with_name("d.py").write_text(code.format(floor))
        assert bool(split(mlp, {"python": "d.py:D"}).fallback_reason) == bool(floor)


def test_lanes_run_at_once_and_their_times_add_up(mlp):
    target = split(mlp, RELU_ON_OPENVINO).plan.primaries[0]
    network = load_target(open_model(mlp), target, LoadOptions(lanes=2))
    assert isinstance(network, PartitionedNetwork)
    lanes = [network.open_lane() for _ in range(2)]
    assert network.partition_seconds() == [0, 0, 0]

    def work(lane):
        inputs = {"x": random(lane + 1, 8, seed=lane)}
        expected = plain_onnxruntime(mlp, inputs)["y"]
        for _ in range(50):
            assert_close(lanes[lane](inputs, ["y"])[0], expected)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))
    assert all(seconds > 0 for seconds in network.partition_seconds())


def test_a_delegate_leaves_the_reference_what_its_engine_may_not_run(tmp_path):
    text = "g (int64[N] ids) => (float[N, 4] y) { row = Gather(table, ids) y = MatMul(row, matrix) }"
    path = save(tmp_path / "m.onnx", text, table=random(9, 8), matrix=random(8, 4))
    session = split(path, {"engine": "openvino", "ops": ["Gather", "MatMul"]})
    assert layout(session) == [("onnxruntime/cpu", 1), ("openvino/cpu", 1)]
    assert_matches_whole(session, path, {"ids": np.array([-1, 3])})


def test_responses_name_the_backend_that_does_most_of_the_work(mlp):
    most, least = ({"engine": "mnn", "ops": [name]} for name in ("Gemm", "MatMul"))
    assert [split(mlp, each).infer(X).backend for each in (most, least)] == ["mnn/cpu", "onnxruntime/cpu"]
