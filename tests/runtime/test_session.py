import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from corepin import CorepinError, DeviceType, InvalidInputError, MSConfig, ScheduleConfig, Session, Tensor
from corepin.cache import Cache
from corepin.engines import get_engine
from corepin.engines.mnn.convert import converted
from corepin.errors import ConfigError, LoadError
from corepin.model import open_model
from tests.support.engines import assert_close, random
from tests.support.graphs import plain_onnxruntime, save, save_mlp

X = {"x": random(2, 8)}


@pytest.fixture
def mlp(tmp_path):
    return save_mlp(tmp_path / "mlp.onnx")


def test_a_session_answers_like_plain_onnxruntime_and_leaves_the_models_folder_alone(mlp):
    session = Session(str(mlp))
    np.testing.assert_equal(session.run(X), plain_onnxruntime(mlp, X))
    assert (session.backend, session.fallback_reason) == ("onnxruntime/cpu", None)
    assert os.listdir(mlp.parent) == [mlp.name]


@pytest.mark.parametrize(
    "convert",
    [Tensor, np.asfortranarray, lambda x: x.astype(">f4"), lambda x: np.repeat(x, 2, axis=1)[:, ::2]],
    ids=["tensor", "column-major", "big-endian", "strided"],
)
def test_inputs_may_lie_in_memory_in_any_way(mlp, convert):
    np.testing.assert_equal(Session(mlp).run({"x": convert(X["x"])}), plain_onnxruntime(mlp, X))


def test_strings_go_in_as_text_or_bytes_and_come_out_as_bytes(tmp_path):
    session = Session(save(tmp_path / "m.onnx", "g (string[N] x) => (string[N] y) { y = Identity(x) }"))
    assert session.run({"x": ["é", b"a\0"]})["y"].tolist() == ["é".encode(), b"a\0"]


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        ({"x": random(1, 7)}, None, r"\[1, 7\].*\[-1, 8\]"),
        ({"x": np.ones((1, 8))}, None, "FP64.*FP32"),
        ({}, None, '"x"'),
        (X | {"z": X["x"]}, None, '"z"'),
        (X, ["hidden"], '"hidden"'),
    ],
    ids=["shape", "datatype", "missing", "unknown", "output"],
)
def test_a_wrong_request_is_refused_with_what_the_model_takes(mlp, inputs, outputs, words):
    with pytest.raises(InvalidInputError, match=words):
        Session(mlp).run(inputs, outputs)


def test_saved_tensors_are_outputs_like_any_other(mlp):
    session = Session(mlp, ScheduleConfig(save_tensors=["hidden"]))
    assert list(session.run(X)) == ["y", "hidden"]
    assert {name: array.shape for name, array in session.run(X, ["hidden"]).items()} == {"hidden": (2, 16)}
    with pytest.raises(ConfigError, match='near matches: "hidden"'):
        Session(mlp, ScheduleConfig(save_tensors=["hiden"]))


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "mnn"])
def test_threads_share_a_session_and_keep_their_affinity(mlp, engine):
    cores = os.sched_getaffinity(0)
    session = Session(mlp, ScheduleConfig(engine=engine, lanes=2, num_threads=1, cpu_bind_mode="higher_cpu"))

    def work(seed):
        inputs = {"x": random(1 + seed, 8, seed=seed)}
        answers = [session.infer(inputs) for _ in range(30)]
        expected = plain_onnxruntime(mlp, inputs)["y"]
        for answer in answers:
            assert_close(answer.outputs["y"], expected)
            assert answer.backend == f"{engine}/cpu"
        return os.sched_getaffinity(0)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [cores] * 4
    assert os.sched_getaffinity(0) == cores


@pytest.mark.parametrize("config", [MSConfig(), MSConfig(enable_float16=True), MSConfig(DeviceType.DT_NPU)])
def test_an_msconfig_is_a_schedule(mlp, config):
    session = Session(mlp, config)
    assert session.config == config.to_schedule()
    assert_close(session.run(X)["y"], plain_onnxruntime(mlp, X)["y"], 5e-2 if config.enable_float16 else 5e-3)


@pytest.mark.parametrize("engine", ["openvino", "mnn"])
def test_a_native_format_is_served_by_its_own_engine_and_by_no_other(mlp, engine):
    if engine == "mnn":
        path = converted(open_model(mlp), get_engine(engine).version(), Cache())
    else:
        import openvino

        path = mlp.with_suffix(".xml")
        openvino.save_model(openvino.Core().read_model(mlp), path, compress_to_fp16=False)
    for schedule in (ScheduleConfig(), ScheduleConfig(engine="onnxruntime")):
        answer = Session(path, schedule).infer(X)
        assert_close(answer.outputs["y"], plain_onnxruntime(mlp, X)["y"])
        assert answer.backend == f"{engine}/cpu"
        assert (answer.fallback_reason is None) is (schedule.engine == "auto")


def test_a_closed_session_refuses_to_run(mlp):
    with Session(mlp) as session:
        session.run(X)
    with pytest.raises(CorepinError, match="closed"):
        session.run(X)


def test_a_model_that_the_reference_cannot_load_is_a_load_error(tmp_path):
    with pytest.raises(LoadError, match="Nonsense"):
        Session(save(tmp_path / "m.onnx", "g (float[N] x) => (float[N] y) { y = Nonsense(x) }"))
