from dataclasses import replace

import numpy as np
import pytest

from corepin import ScheduleConfig, Session
from corepin.cache import Cache
from corepin.errors import ConfigError
from corepin.model import open_model
from corepin.planning.planner import make_plan
from corepin.running.batch import run_jobs
from corepin.settings import Batching, ModelSettings
from tests.support import real_models
from tests.support.graphs import plain_onnxruntime, save

REFERENCE = ScheduleConfig(engine="onnxruntime")
MASKED_MEAN = "s = ReduceSum<keepdims=0>(kept, one) n = ReduceSum<keepdims=0>(flags, one) y = Div(s, n)"
MEAN = "mean = ReduceMean<axes=[1], keepdims=0>(kept) "
CHANGED_BY_PADDING = {
    "a strided convolution": (
        "Conv",
        """t = Transpose<perm=[0,2,1]>(kept) c = Conv<strides=[2], pads=[1,1]>(t, kernel)
        y = ReduceSum<keepdims=0>(c, two)""",
    ),
    "a mean of separators": (
        "ReduceMean",
        """is = Equal(ids, separator) u = Unsqueeze(is, two) f = Cast<to=1>(u) picked = Mul(kept, f)
        y = ReduceMean<axes=[1], keepdims=0>(picked)""",
    ),
    "a mean and a banned class": ("ReduceMean", MEAN + "y = Add(mean, banned)"),
    "a mean and a saturated softmax": ("ReduceMean", MEAN + "s = Mul(mean, steep) b = Add(s, lead) y = Softmax(b)"),
}


def save_text_model(path, body, output="float[N, 4] y"):
    rng = np.random.default_rng(0)
    table = rng.uniform(0, 1, (200, 4)).astype(np.float32)
    table[102] = 0, 9, 0, 0
    return save(
        path,
        f"""g (int64[N, L] ids, int64[N, L] attention_mask) => ({output}) {{
            embedded = Gather(table, ids) column = Unsqueeze(attention_mask, two) flags = Cast<to=1>(column)
            kept = Mul(embedded, flags) {body}
        }}""",
        table=table,
        kernel=rng.standard_normal((4, 4, 3), np.float32),
        banned=np.float32([0, 0, 0, -1e9]),
        lead=np.float32([100, 0, 0, 0]),
        steep=np.float32(50),
        separator=102,
        one=[1],
        two=[2],
    )


def text(length):
    ids = np.random.default_rng(length).integers(1, 100, (1, length))
    ids[:, -1] = 102
    return {"ids": ids, "attention_mask": np.ones_like(ids)}


def batching_of(path, cache=None, **batching):
    settings = ModelSettings(batching=Batching(**batching))
    return make_plan(open_model(path), REFERENCE, settings, cache or Cache()).batching


def assert_answers_are_right(path, padding, requests, name="y"):
    """Returns the shapes that were run."""
    shapes = []

    def runner(inputs, names):
        shapes.append(next(iter(inputs.values())).shape)
        return [plain_onnxruntime(path, inputs)[name]]

    jobs = [(inputs, [name]) for inputs in requests]
    # As in the daemon, rows of different lengths meet only under a padding.
    answers = run_jobs(runner, jobs, padding) if padding else [run_jobs(runner, [job], None)[0] for job in jobs]
    for inputs, (answer,) in zip(requests, answers, strict=True):
        np.testing.assert_allclose(answer, plain_onnxruntime(path, inputs)[name], rtol=1e-4, atol=1e-5)
    return shapes


@pytest.mark.parametrize("name", CHANGED_BY_PADDING)
def test_a_model_that_padding_would_change_is_batched_unpadded_and_the_node_is_named(tmp_path, name):
    operator, body = CHANGED_BY_PADDING[name]
    path, requests = save_text_model(tmp_path / "m.onnx", body), [text(2), text(21)]
    batching = Session(path, REFERENCE).plan.batching
    assert (batching.enabled, batching.padding) == (True, None)
    assert batching.padding_reason.startswith(f"off: {operator} node")
    assert_answers_are_right(path, batching.padding, requests)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_answers_are_right(
            path, batching_of(save_text_model(tmp_path / "ok.onnx", MASKED_MEAN)).padding, requests
        )


def test_a_label_is_padded_at_any_length_and_the_proof_is_kept(tmp_path):
    body = MASKED_MEAN.replace("y =", "mean =") + " y = ArgMax<axis=1>(mean)"
    path, cache = save_text_model(tmp_path / "m.onnx", body, "int64[N, 1] y"), Cache(tmp_path / "cache")
    batching = batching_of(path, cache)
    assert batching.padding_reason.startswith("on: ")
    assert assert_answers_are_right(path, batching.padding, [text(1), text(300), text(700)]) == [(3, 700)]
    assert batching_of(path, cache).padding == batching.padding


def test_minilm_is_padded_up_to_its_longest_input():
    padding = batching_of(real_models.minilm()).padding
    assert (padding.mask, padding.trimmed) == ("attention_mask", {"last_hidden_state": (1,)})
    requests = [real_models.minilm_inputs(length) for length in (170, 512)]
    assert assert_answers_are_right(real_models.minilm(), padding, requests, "last_hidden_state") == [(2, 512)]


def test_a_probe_that_fails_gives_its_error_as_the_reason(tmp_path):
    """The padding id lies outside the table, which changes no answer but fails every padded run."""
    graph = """g (int64[N, L] ids, int64[N, L] mask) => (float[N, L] y) {
        hidden = Sub(one, mask) far = Mul(hidden, hundred) y = Gather(table, far) }"""
    path = save(tmp_path / "m.onnx", graph, one=1, hundred=100, table=np.float32([1, 2]))
    batching = batching_of(path)
    assert batching.padding is None
    assert batching.padding_reason.startswith("off: the probe failed: ")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"padding": False}, "off: corepin.yaml disables it"),
        ({"enabled": False}, "off: requests are not batched"),
        ({"padding": {"ids": 5}}, "on: corepin.yaml declares it"),
    ],
)
def test_the_reason_follows_the_settings(tmp_path, settings, reason):
    assert batching_of(save_text_model(tmp_path / "m.onnx", MASKED_MEAN), **settings).padding_reason == reason


def test_batching_that_is_forced_is_not_padded_without_a_proof_of_rows(tmp_path):
    graph = "g (float[N, L] x) => (float[N, L] y) { top = ReduceMax<axes=[0]>(x) y = Sub(x, top) }"
    batching = batching_of(save(tmp_path / "m.onnx", graph), enabled=True)
    assert (batching.enabled, batching.padding) == (True, None)
    assert "rows that are shown to stay apart" in batching.padding_reason


def test_declared_padding_is_probed_at_the_lengths_that_the_model_answers(tmp_path):
    path = save(tmp_path / "m.onnx", "g (float[N, L] x) => (float[N, 3] y) { y, i = TopK(x, k) }", k=[3])
    padding = batching_of(path, enabled=True, padding={"x": -1e6}).padding
    requests = [{"x": np.float32([[-3, -1, -2]])}, {"x": np.ones((1, 400), np.float32)}]
    assert assert_answers_are_right(path, padding, requests) == [(2, 400)]


def test_declared_padding_must_fit_and_other_inputs_get_zeros(tmp_path):
    path = save(tmp_path / "m.onnx", "g (uint8[N, L] a, uint8[N, L] b) => (uint8[N, L] y) { y = Add(a, b) }")
    padding = batching_of(path, padding={"a": 1}).padding
    assert padding == replace(padding, values={"a": 1, "b": 0}, trimmed={"y": (1,)})
    for value in (300, 1.5):
        with pytest.raises(ConfigError, match=f'gives {value} for input "a", which is UINT8'):
            batching_of(path, padding={"a": value})


@pytest.mark.parametrize("harmful", [0, 1e3])
def test_declared_padding_that_changes_answers_is_refused(tmp_path, harmful):
    path = save(tmp_path / "m.onnx", "g (float[N, L] x) => (float[N, 1] y) { y = ReduceMax<axes=[1]>(x) }")
    assert batching_of(path, padding={"x": -1e9}).padding.values == {"x": -1e9}
    with pytest.raises(ConfigError, match="changes this model's answers"):
        batching_of(path, padding={"x": harmful})


def test_a_model_whose_rows_need_equal_lengths_is_not_batched_once_its_padding_fails(tmp_path):
    graph = """g (int64[N, L] ids, int64[N, L] mask) => (float[N, L] y) {
        n = Shape<start=1>(ids) to = Concat<axis=0>(rest, n) same = Reshape(mask, to)
        hidden = Sub(one, same) far = Mul(hidden, hundred) y = Gather(table, far) }"""
    path = save(tmp_path / "m.onnx", graph, rest=[-1], one=1, hundred=100, table=np.float32([1, 2]))
    assert str(batching_of(path)).startswith("off: rows stay apart only in a model that is padded, and the probe")
