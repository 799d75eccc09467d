from collections import Counter

import numpy as np
import onnx
import pytest

from corepin.graph.load import load_graph
from corepin.graph.tokens import Crossing, Premise, analyze_tokens
from corepin.model import open_model
from corepin.planning.batching import prove
from corepin.running.batch import run_jobs, run_together
from corepin.settings import Batching
from corepin.tuning.quantize import quantize
from tests.runtime.graph.test_rows import CONSTANTS, build
from tests.support import masked_graphs, real_models

CONSTANTS.update(
    {
        "nothing": np.float32(-np.inf),
        "lowest": np.finfo(np.float32).min,
        "holey": np.float32([[np.nan] * 4, *np.eye(4)]),
        "large_holey": np.float32([[np.nan] * 4, *np.ones((2000, 4))]),
        "towering": np.float32([[1e13] * 4, *np.eye(4)]),
        "unit": np.float32([[0] * 4, *np.ones((8, 4))]),
        "signs": np.float32([[0] * 64, *[[1, -1] * 32] * 8]),
        "along_signs": np.float32([[1.5] * 4, [-1.5] * 4] * 32),
        "ones": np.ones(64, np.float32),
        "step": np.float32(0.004),
        "bottom": np.uint8(0),
        "top": np.uint8(255),
    }
)
TEXT = "int64[N,S] ids, int64[N,S] m"
START = """h = Gather(w9x4, ids) on = Cast<to=9>(m) f = Cast<to=1>(m) column = Unsqueeze(f, v2) kept = Mul(h, column)
    s = Shape(ids) n = Gather(s, i1) p = Range(i0, n, i1) query = Unsqueeze(p, v1) keys = Unsqueeze(on, v1)
    m32 = Cast<to=6>(m) ids32 = Cast<to=6>(ids) normal = LayerNormalization(h, w4) """
WINDOW = "d = Sub(query, p) far = Abs(d) near = Less(far, i2) seen = And(keys, near) "
FUSED = "com.microsoft.Attention<num_heads=2>"


def attention(visible="keys", fill="lowest", source="h", end="y = MatMul(weights, h)"):
    return f"""t = Transpose<perm=[0,2,1]>({source}) scores = MatMul({source}, t) bias = Where({visible}, f0, {fill})
        biased = Add(scores, bias) weights = Softmax(biased) {end}"""


FIRST, BINARY, FULL = Premise("m"), Premise("m", binary=True), Premise("m", binary=True, full=True)
ADMITTED = {
    "a product with a vector": (None, "y = MatMul(h, w4)"),
    "a masked sum": (None, "y = ReduceSum(kept, v1)"),
    "the first position": (None, "y = Gather<axis=1>(h, i0)"),
    "a forward cumulative sum": (None, "y = CumSum(h, i1)"),
    "a masked convolution": (None, "t = Transpose<perm=[0,2,1]>(kept) y = Conv<pads=[1,1]>(t, w2x4x3)"),
    "a causal convolution": (None, "t = Transpose<perm=[0,2,1]>(h) y = Conv<pads=[2,0]>(t, w2x4x3)"),
    "a masked convolution that pads itself": (
        None,
        't = Transpose<perm=[0,2,1]>(kept) y = Conv<auto_pad="SAME_UPPER">(t, w2x4x3)',
    ),
    "rows and tokens merged": (None, "a = Reshape(h, vm1_4) b = Gemm(a, w4x4) to = Shape(h) y = Reshape(b, to)"),
    "a maximum over minus infinity": (
        None,
        "c = Unsqueeze(on, v2) a = Where(c, h, nothing) y = ReduceMax<axes=[1]>(a)",
    ),
    "attention": (FIRST, attention()),
    "attention masked by minus infinity": (FIRST, attention(fill="nothing")),
    "attention masked by -10000, with scores that lookups bound": (FIRST, attention(fill="fm10000")),
    "attention masked by -10000, after a normalisation": (FIRST, attention(fill="fm10000", source="normal")),
    "attention masked by its ids": (Premise("ids"), "k = Greater(ids, i0) u = Unsqueeze(k, v1) " + attention("u")),
    "causal attention with no mask": (None, "seen = LessOrEqual(p, query) " + attention("seen")),
    "a sliding window": (FULL, WINDOW + attention("seen")),
    "a sliding window whose NaN is checked for": (
        FULL,
        WINDOW
        + attention(
            "seen",
            "nothing",
            end="""bad = IsNaN(weights) good = Where(bad, f0, weights) o = MatMul(good, h) z = Mul(o, column)
            y = ReduceSum(z, v1)""",
        ),
    ),
    "an attention map": (FIRST, attention(end="y = Identity(weights)")),
    "ONNX attention": (
        FIRST,
        """k = Unsqueeze(keys, v1) zero = Less(query, i0) all = Not(zero) seen = And(k, all)
        y = Attention<q_num_heads=2, kv_num_heads=2>(h, h, h, seen)""",
        23,
    ),
    "causal ONNX attention": (None, "y = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(h, h, h)", 23),
    "fused attention after fused embeddings": (
        BINARY,
        f"""e, count = com.microsoft.EmbedLayerNormalization(ids32, , w9x4, w30x4, , w4, w4, m32)
        a = {FUSED}(e, w4x12, w12, count) b = com.microsoft.SkipLayerNormalization(a, e, w4, w4)
        y = com.microsoft.BiasGelu(b, w4)""",
    ),
    "multi-head attention with rotary positions": (
        BINARY,
        """at = Expand(p, s) r = com.microsoft.RotaryEmbedding<num_heads=1>(h, at, w30x2, w30x2)
        y = com.microsoft.MultiHeadAttention<num_heads=2>(r, r, h, , m32)""",
    ),
    "quantised weights and activations": (
        FIRST,
        """e = com.microsoft.GatherBlockQuantized<block_size=16, bits=4>(q9x8, ids, w9x1)
        b = com.microsoft.MatMulNBits<K=16, N=4, bits=4, block_size=16>(e, q4x1x8, w4)
        q = QuantizeLinear(b, scale, zero) x = DequantizeLinear(q, scale, zero) """
        + attention(source="x"),
    ),
}
REFUSED = {
    "a plain sum": ("ReduceSum", "not known to hold zeros", "y = ReduceSum(h, v1)"),
    "a bias after the mask": ("ReduceSum", "not known to hold zeros", "a = Add(kept, w4) y = ReduceSum(a, v1)"),
    "a mean by length": (
        "Div",
        "padded length",
        "a = ReduceSum(kept, v1) l = Cast<to=1>(n) b = Div(h, l) y = Add(a, b)",
    ),
    "a sum scaled by length": ("Cast", "padded length", "a = ReduceSum(kept, v1) l = Cast<to=1>(n) y = Div(a, l)"),
    "the last position": ("Gather", "other positions", "y = Gather<axis=1>(h, im1)"),
    "the position before the length": ("Gather", "padded length", "l = Sub(n, i1) y = Gather<axis=1>(h, l)"),
    "reversed positions": ("Slice", "other positions", "y = Slice(h, vm1, vm999, v1, vm1)"),
    "a backward cumulative sum": ("CumSum", "zeros", "y = CumSum<reverse=1>(h, i1)"),
    "a branch on the length": (
        "If",
        "subgraph",
        """long = Greater(n, i5) y = If(long) <then_branch = a () => (float[N,S,4] u) { u = Neg(h) },
        else_branch = b () => (float[N,S,4] v) { v = Abs(h) }>""",
    ),
    "tokens merged with features": ("Reshape", "merges", "y = Reshape(h, v0_m1)"),
    "tokens swapped with features": ("Reshape", "between positions", "y = Reshape(h, v0_4_m1)"),
    "a weight for each of five positions": ("Mul", "another length", "y = Mul(f, w5)"),
    "a convolution of unmasked positions": (
        "Conv",
        "zeros",
        "t = Transpose<perm=[0,2,1]>(h) y = Conv<pads=[1,1]>(t, w2x4x3)",
    ),
    "a convolution that pads unmasked positions itself": (
        "Conv",
        "zeros",
        't = Transpose<perm=[0,2,1]>(h) y = Conv<auto_pad="SAME_LOWER">(t, w2x4x3)',
    ),
    "pooling": ("MaxPool", "not an operator", "y = MaxPool<kernel_shape=[2]>(h)"),
    "a maximum over zeros": ("ReduceMax", "may hold it", "y = ReduceMax<axes=[1]>(kept)"),
    "zero times infinity": ("ReduceSum", "NaN", "r = Reciprocal(kept) a = Mul(r, column) y = ReduceSum(a, v1)"),
    "a NaN for the padding id": ("ReduceSum", "NaN", "e = Gather(holey, ids) a = Mul(e, column) y = ReduceSum(a, v1)"),
    "a padding row that overflows": (
        "ReduceSum",
        "NaN",
        "e = Gather(towering, ids) b = Mul(e, e) c = Mul(b, e) a = Mul(c, column) y = ReduceSum(a, v1)",
    ),
    "a mask of -10": ("Softmax", "no mask", attention(fill="fm10")),
    "a mask of -100": ("Softmax", "no mask", attention(fill="fm100")),
    "scores that rival -10000": ("Softmax", "no mask", "big = Mul(normal, f99) " + attention("keys", "fm10000", "big")),
    "masked queries": ("Softmax", "no mask", "c = Unsqueeze(on, v2) " + attention("c")),
    "a window with no mask": ("Softmax", "no mask", WINDOW + attention("near")),
    "a query that sees no key": ("Softmax", "every key masked", "seen = Less(p, query) " + attention("seen")),
    "a NaN at padded queries": (
        "ReduceSum",
        "NaN",
        WINDOW + attention("seen", "nothing", end="o = MatMul(weights, h) z = Mul(o, column) y = ReduceSum(z, v1)"),
    ),
    "fused attention with no mask": ("Attention", "no mask", f"y = {FUSED}(normal, w4x12, w12)"),
    "fused attention with a count beyond the row": (
        "Attention",
        "neither",
        f"once = ReduceSum<keepdims=0>(m32, v1) count = Add(once, once) y = {FUSED}(normal, w4x12, w12, count)",
    ),
}
OPPOSED = """k = Neg(q) t = Transpose<perm=[0,2,1]>(k) scores = MatMul(q, t) bias = Where(keys, f0, fm10000)
    biased = Add(scores, bias) weights = Softmax(biased) y = MatMul(weights, h)"""
LABEL = "a = Mul(e, column) z = ReduceSum(a, v1) y = Greater(z, fm99)"
CHANGED = {
    "a NaN in a large table that is read through a node": "table = Identity(large_holey) e = Gather(table, ids) "
    + LABEL,
    "weights that line up with a normalised vector": (
        "e = Gather(signs, ids) x = LayerNormalization(e, ones) q = MatMul(x, along_signs) " + OPPOSED
    ),
    "scores of quantised levels": (
        "e = Gather(unit, ids) l = QuantizeLinear(e, step, bottom) q = Cast<to=1>(l) " + OPPOSED
    ),
    "scores shifted by another zero point": (
        "e = Gather(unit, ids) l = QuantizeLinear(e, f1, top) x = DequantizeLinear(l, f1, bottom) q = Mul(x, e) "
        + OPPOSED
    ),
    "scores that wrap around": (
        "e = Gather(unit, ids) x = Neg(e) i = Cast<to=6>(x) l = Cast<to=2>(i) q = Cast<to=1>(l) " + OPPOSED
    ),
    "a mask that leaves a weight in 64 bits": """t = Transpose<perm=[0,2,1]>(h) x = MatMul(h, t) scores = Tanh(x)
        masked = Where(keys, scores, fm200) wide = Cast<to=11>(masked) weights = Softmax(wide) none = Cast<to=11>(f0)
        some = Greater(weights, none) each = Cast<to=1>(some) y = ReduceSum(each, v2)""",
    "a mask that overflows 16 bits": WINDOW
    + """t = Transpose<perm=[0,2,1]>(h) scores = MatMul(h, t) masked = Where(seen, scores, fm1000000000)
        narrow = Cast<to=10>(masked) wide = Cast<to=1>(narrow) weights = Softmax(wide) e = MatMul(weights, h) """
    + LABEL,
    "an infinity that a Clip makes finite": """c = Unsqueeze(on, v2) a = Where(c, h, nothing) b = Clip(a, , f1)
        finite = Greater(b, nothing) each = Cast<to=1>(finite) y = ReduceSum(each, v1)""",
}


@pytest.fixture
def loaded(tmp_path):
    def load(model, **options):
        onnx.save(model, tmp_path / "model.onnx", **options)
        return load_graph(open_model(tmp_path / "model.onnx"))

    return load


def text_model(body, opset=17):
    return build(TEXT, START + body, opset)


@pytest.mark.parametrize("name", ADMITTED)
def test_graphs_that_ignore_padding_are_admitted_under_the_weakest_premise(name, loaded):
    premise, *graph = ADMITTED[name]
    model = text_model(*graph)
    proof = analyze_tokens(loaded(model))
    assert (proof.holds, proof.premise) == (True, premise), proof.reason
    padding, run = prove(loaded(model), (), Batching()).padding, masked_graphs.runner_of(model, optimise=True)
    ids = [np.random.default_rng(length).integers(1, 9, (2, length)) for length in (1, 4, 13)]
    jobs = [({"ids": each, "m": np.ones_like(each)}, ["y"]) for each in ids]
    for job, (answer,) in zip(jobs, run_together(run, jobs, padding), strict=True):
        np.testing.assert_allclose(answer, run(*job)[0], rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", REFUSED)
def test_other_graphs_are_refused_and_the_node_is_named(name, loaded):
    operator, words, body = REFUSED[name]
    proof = analyze_tokens(loaded(text_model(body)))
    assert not proof.holds
    assert proof.reason.startswith(f"{operator} node")
    assert words in proof.reason


def assert_answered_as_alone(model, padding, masks):
    run = masked_graphs.runner_of(model, optimise=False)
    jobs = [({"ids": np.arange(len(mask))[None] % 8 + 1, "m": np.array([mask])}, ["y"]) for mask in masks]
    for job, (answer,) in zip(jobs, run_jobs(run, jobs, padding), strict=True) if padding else ():
        np.testing.assert_allclose(answer, run(*job)[0], rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", CHANGED)
def test_a_graph_that_padding_would_change_answers_as_it_does_alone(name, loaded):
    model = text_model(CHANGED[name])
    proof = prove(loaded(model), (), Batching())
    assert proof.apart
    assert_answered_as_alone(model, proof.padding, [[1] * 2, [1] * 13])


def test_a_window_that_leaves_a_query_only_masked_keys_answers_as_it_does_alone(loaded):
    body = """k = Unsqueeze(keys, v1) row = Where(k, f0, lowest)
        at = Cast<to=1>(query) zeros = Mul(at, f0) bias = Add(row, zeros)
        y = Attention<q_num_heads=2, kv_num_heads=2, left_window_size=1>(h, h, h, bias)"""
    model = text_model(body, 25)
    proof = prove(loaded(model), (), Batching())
    assert_answered_as_alone(model, proof.padding, [[1, 0, 0, 0], [1] * 6])
    assert "window" in proof.padding_reason


def test_the_mask_is_found_among_many_inputs(loaded):
    inputs = ", ".join(f"int64[N,S] extra{number}" for number in range(40))
    body = "h = Gather(w9x4, extra0) on = Cast<to=9>(mask) keys = Unsqueeze(on, v1) " + attention()
    assert analyze_tokens(loaded(build(inputs + ", int64[N,S] mask", body))).premise == Premise("mask")


@pytest.mark.parametrize(("fill", "holds"), [("fm10000", False), ("fm1000000000", False), ("lowest", True)])
def test_only_an_overwhelming_mask_outweighs_scores_that_a_caller_can_scale(fill, holds, loaded):
    body = "on = Cast<to=9>(m) keys = Unsqueeze(on, v1) " + attention(fill=fill)
    assert analyze_tokens(loaded(build("float[N,S,4] h, int64[N,S] m", body))).holds is holds


def test_a_free_axis_that_is_not_the_token_axis_is_not_padded(loaded):
    body = "a = MatMul(extra, w4x1) y = Add(x, a)"
    assert analyze_tokens(loaded(build("float[N,S] x, float[N,4] extra", body))).inputs == ("x",)
    assert analyze_tokens(loaded(build("float[N,S] x, float[N,F] extra", body))).reason.startswith("MatMul")
    assert analyze_tokens(loaded(build("float[N,4] x", "y = Relu(x)"))).reason == "no input has a free axis 1"


def test_saved_tensors_are_proved_and_trimmed_too(loaded):
    graph = loaded(text_model("total = ReduceSum(h, v1) " + attention()))
    assert analyze_tokens(graph, ["t", "weights"]).outputs == {"y": (1,), "t": (2,), "weights": (1, 2)}
    assert analyze_tokens(graph, ["total"]).reason.startswith("ReduceSum")


def test_a_stale_fixed_length_that_engines_would_fold_is_refused(loaded):
    model = build("float[N,S] x", "a = Relu(x) s = Shape(a) y = Expand(a, s)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, ["N", 7]))
    assert "declares as fixed at 7" in analyze_tokens(loaded(model)).reason


def test_weights_in_a_file_of_their_own_are_read_to_size_the_scores(loaded):
    model = text_model("e = Gather(w2000x4, ids) " + attention(fill="fm10000", source="e"))
    assert analyze_tokens(loaded(model, save_as_external_data=True)).holds


def test_minilm_is_proved_and_its_crossings_are_listed():
    proof = analyze_tokens(load_graph(open_model(real_models.minilm())))
    assert proof.premise == Premise("attention_mask", binary=True)
    assert Counter(proof.crossings.values()) == {Crossing.SOFTMAX: 6, Crossing.SUM: 6}


def test_minilm_is_still_proved_once_quantised(tmp_path):
    samples = [real_models.minilm_inputs(12)]
    quantised = quantize(open_model(real_models.minilm()), samples, tmp_path / "int8.onnx", False, False)
    proof = analyze_tokens(load_graph(quantised))
    assert proof.holds, proof.reason


def test_no_random_graph_is_admitted_and_changed_by_padding():
    outcomes = {seed: masked_graphs.check(seed) for seed in range(200)}
    assert [seed for seed, outcome in outcomes.items() if outcome == "WRONG"] == []
    counts = Counter(outcomes.values())
    assert counts["admitted"] > 60
    assert counts["leaks"] > 50


def test_a_model_that_reshapes_one_input_by_the_length_of_another_batches_only_equal_lengths(loaded):
    model = build(
        TEXT, "n = Shape<start=1>(m) to = Concat<axis=0>(vm1, n) same = Reshape(ids, to) y = CumSum(same, i1)"
    )
    padding, run = prove(loaded(model), (), Batching()).padding, masked_graphs.runner_of(model, optimise=False)
    calls = []

    def counted(inputs, names):
        calls.append(len(inputs["ids"]))
        return run(inputs, names)

    def jobs(*lengths):
        return [({"ids": np.ones((1, ids), np.int64), "m": np.ones((1, m), np.int64)}, ["y"]) for ids, m in lengths]

    assert [y.tolist() for (y,) in run_jobs(counted, jobs((2, 2), (3, 3)), padding)] == [[[1, 2]], [[1, 2, 3]]]
    assert calls == [2]
    assert [y.tolist() for (y,) in run_jobs(counted, jobs((4, 2), (4, 2)), padding)] == [[[1, 2], [1, 2]]] * 2
    assert calls == [2, 1, 1]
    assert not prove(loaded(model), (), Batching(padding=False)).apart
