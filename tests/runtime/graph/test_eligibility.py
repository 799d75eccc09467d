"""The analysis alone, with no engine. It is given OpenVINO's list, which is the longest."""

from functools import reduce

import numpy as np
import onnx_ir as ir
import pytest
from onnx import TensorProto

from corepin.delegates.cutting import cut
from corepin.engines import operators
from corepin.graph.eligibility import Eligibility, Masks, Shapes
from corepin.guard import EXACT_INTEGER, Guard, Mask
from tests.support.operators.forms import (
    LOWEST,
    as_float,
    conv,
    gelu,
    image,
    layer_norm,
    rms_norm,
    rounded,
    shape,
    size,
    text,
)
from tests.support.operators.terms import Graph, given, microsoft, op, positive, weights

MISFIT = "has shapes that cannot be shown to fit"


class Analysis:
    def __init__(self, form, opset=17, entries=operators.OPENVINO):
        self.model = ir.from_proto(Graph([form], opset).model)
        self.shapes = Shapes(self.model)
        self.verdict = Eligibility(self.model, self.shapes, entries, set(self.model.graph.outputs), ())
        self.refused = {node.op_type: reason for node, reason in reversed(self.verdict.refused.items())}

    def guard(self):
        return Masks(self.shapes).guard(list(self.model.graph), list(self.model.graph.outputs))

    def lengths(self):
        return {
            tuple((axis.input, axis.index) for axis in length.axes): (length.least, length.most)
            for length in self.shapes.lengths
        }


def assert_refused(form, operator, reason, **options):
    text = Analysis(form, **options).refused.get(operator, "it is eligible")
    assert text.startswith(f'{operator} node "{operator.lower()}'), text
    assert reason in text


def cases(*rows):
    return pytest.mark.parametrize(("form", "operator", "reason"), rows, ids=lambda value: str(value)[:40])


def forms(*rows):
    return pytest.mark.parametrize("form", rows, ids=lambda value: str(value)[:40])


@cases(
    (op.LpNormalization(text()), "LpNormalization", "is not on the engine's list"),
    (op.Exp(text()), "Exp", "is not on the engine's list"),
    (op.Round(text()), "Round", "is not on the engine's list"),
    (op.Pad(image(), [0] * 8, mode="wrap"), "Pad", "list as Pad:mode=wrap"),
    (op.Gather(weights(9, 4), given("N", "index")), "Gather", "works on INT64"),
    (given("N", "index") + given("N", "index"), "Add", "integers that are not sizes"),
    (op.Equal(text(), 0.0), "Equal", "integers that are not sizes"),
    (op.Cast(text(), to=TensorProto.INT64), "Cast", "integers that are not sizes"),
    (op.Cast(text(), to=TensorProto.FLOAT16), "Cast", "works on FLOAT16"),
    (op.Cast(text(), to=TensorProto.BOOL), "Cast", "makes Booleans"),
    (op.Conv(image(), given("4 3 1 1")), "Conv", "takes input 1 from the request"),
    (op.Clip(text(), given("")), "Clip", "takes input 1 from the request"),
    (op.Clip(text(), 2.0, 1.0), "Clip", "limits that cross"),
    (op.HardSigmoid(text(), alpha=0.0), "HardSigmoid", "has no slope"),
    (op.Dropout(text(), 0.5, np.True_), "Dropout", "works on BOOL"),
    (op.MaxPool(image(), kernel_shape=[2, 2], outputs=2), "MaxPool", "has a further output"),
    (text() * 1e30, "Mul", "huge or is not a number"),
    (op.Max(text(), np.nan), "Max", "huge or is not a number"),
    (op.QuantizeLinear(text(), 0.1), "QuantizeLinear", "not part of a plain quantised pair"),
    (op.ReduceMean(rounded(text()), axes=[1]), "ReduceMean", "no plain quantised layer"),
    (op.Sigmoid(op.Flatten(rounded(text()))), "Flatten", "no plain quantised layer"),
    (rounded(given("K")) + rounded(given("K")) - weights(1, 1), "Sub", "adds axes in a quantised graph"),
    (rounded(op.Flatten(op.GlobalMaxPool(image()))), "GlobalMaxPool", "picks extremes in a quantised graph"),
    (conv(rounded(image() * -positive(3, 1, 1))), "Mul", "may flip the scale"),
)
def test_what_no_entry_was_tested_on_is_refused(form, operator, reason):
    assert_refused(form, operator, reason)


def test_an_old_softmax_is_eligible_only_where_it_flattens_nothing():
    assert_refused(op.Softmax(text()), "Softmax", "flattens its input", opset=11)
    assert not Analysis(op.Softmax(given("N K")), opset=11).refused


def test_a_form_that_one_engine_gets_wrong_needs_an_entry_of_its_own():
    assert_refused(op.MaxPool(image(), kernel_shape=[2, 2]), "MaxPool", "as MaxPool/signed", entries=operators.MNN)
    assert not Analysis(op.MaxPool(op.Relu(image()), kernel_shape=[2, 2]), entries=operators.MNN).refused


@cases(
    (op.Sqrt(text()), "Sqrt", "negative"),
    (op.Sqrt(op.Abs(text()) - 1.0), "Sqrt", "negative"),
    (op.Sqrt(op.Pow(text(), 3.0)), "Sqrt", "negative"),
    (op.Sqrt(op.Clip(op.Abs(text()), None, -1.0)), "Sqrt", "negative"),
    (op.Sqrt(op.Conv(op.Abs(image()), positive(4, 3, 3, 3))), "Sqrt", "negative"),
    (op.Pow(text(), 0.5), "Pow", "untested exponent"),
    (op.Pow(op.Abs(text()), -1.0), "Pow", "untested exponent"),
    (text() / text(), "Div", "divide by zero"),
    (text() / op.Abs(text()), "Div", "divide by zero"),
    (text() / (op.Abs(text()) + 1e-20), "Div", "divide by zero"),
    (op.Reciprocal(op.Min(op.Abs(text()), 1.0)), "Reciprocal", "divide by zero"),
    (op.LayerNormalization(text(), weights(16), epsilon=0.0), "LayerNormalization", "divide by zero"),
    (op.BatchNormalization(image(), *[-positive(3)] * 4), "BatchNormalization", "negative variance"),
)
def test_a_node_that_could_make_a_nan_is_refused(form, operator, reason):
    assert_refused(form, operator, reason)


@forms(
    op.Sqrt((x := text()) * x),
    op.Sqrt(op.Transpose(op.ReduceMax(op.Relu(text()), axes=[1]))),
    text() / op.Max(text(), 1e-9),
    text() / op.Sqrt(op.Clip(text(), 1e-12)),
    (x := text()) / as_float(size(x, 1)),
)
def test_signs_are_followed(form):
    assert not Analysis(form).refused


@cases(
    (op.Pow(op.Pow(text(), 2.0), 3.0), "Pow", "can overflow"),
    (op.LayerNormalization(op.Pow(text(), 3.0), weights(16)), "LayerNormalization", "can overflow"),
    (text() * 1e8 * 1e8 * 1e8 * 1e8, "Mul", "can overflow"),
    (text() / 1e-9 / 1e-9 / 1e-9 / 1e-9, "Div", "can overflow"),
    (op.Pow(op.Pow(text(), 2.0) / (op.Abs(text()) + 1.0), 3.0), "Pow", "can overflow"),
    (op.Pow(op.Pow((x := text()) / op.Clip(op.Abs(x), 1.0, 2.0), 2.0), 3.0), "Pow", "can overflow"),
)
def test_a_node_that_could_overflow_is_refused(form, operator, reason):
    assert_refused(form, operator, reason)


@pytest.mark.parametrize("norm", [layer_norm, rms_norm, lambda x, _: op.LayerNormalization(x, weights(16))])
def test_a_normalisation_ends_growth_however_deep_the_model(norm):
    def layer(x, _):
        normalised = norm(x, 1e-6)
        return x + (normalised @ weights(16, 16)) * (normalised @ weights(16, 16, seed=1))

    assert not Analysis(reduce(layer, range(6), text())).refused


@cases(
    (op.Log(op.Sigmoid(text())), "Sigmoid", 'Log node "log1" can magnify'),
    (op.Log(op.Transpose(op.Softmax(text()) * 2.0) + 1e-30), "Softmax", 'Log node "log4" can magnify'),
    (op.Log(op.Sigmoid(text()) @ positive(16, 4)), "Sigmoid", "Log node"),
    (text() / (op.Sigmoid(text()) + 1e-9), "Sigmoid", "Div node"),
    (op.Sqrt(op.Abs(op.Tanh(text()))), "Tanh", "Sqrt node"),
    (op.Sqrt(op.Abs(op.LogSoftmax(text()))), "LogSoftmax", "Sqrt node"),
    (op.Cast(op.Sigmoid(text()), to=TensorProto.BOOL), "Sigmoid", "Cast node"),
    (op.Greater(op.Sigmoid(text()), 0.0), "Sigmoid", "Greater node"),
    (op.LayerNormalization(op.Sigmoid(text()), weights(16), epsilon=1e-12), "Sigmoid", "LayerNormalization node"),
)
def test_an_approximated_tail_that_would_be_magnified_stays_on_the_reference(form, operator, reason):
    assert_refused(form, operator, reason)


@forms(
    op.Sigmoid(text()) / 2.0,
    layer_norm(gelu(text()) @ weights(16, 16), 1e-12),
    op.LayerNormalization(gelu(text()), weights(16), epsilon=1e-5),
)
def test_an_approximation_whose_error_stays_small_is_eligible(form):
    assert not Analysis(form).refused


def scores():
    return op.Neg(given("N K K"))


@pytest.mark.parametrize(
    ("hidden", "masks"),
    [
        (op.Add(given("N 1 K"), scores()), [Mask("x0")]),
        (op.Add(op.Unsqueeze(given("N K"), [1]), scores()), [Mask("x0")]),
        (op.Where(given("N K K", "flag"), scores(), -np.inf), [Mask("x0", shows=True)]),
        (op.Where(given("N K K", "flag"), LOWEST, scores()), [Mask("x0", shows=False)]),
        (op.Where(op.Not(given("N K K", "flag")), LOWEST, scores()), [Mask("x0", shows=True)]),
        (op.Where(given("N 1 K", "flag"), 0.0, LOWEST) + (given("K") + scores()), [Mask("x0", True), Mask("x1")]),
    ],
)
def test_the_guard_is_told_of_each_mask_that_reaches_a_softmax(hidden, masks):
    analysis = Analysis(op.Softmax(hidden))
    assert not analysis.refused
    assert analysis.guard() == Guard((tuple(masks),))


@pytest.mark.parametrize(("kind", "mask"), [("flag", Mask("x1", shows=True)), ("float", Mask("x1"))])
def test_the_guard_is_told_of_the_mask_of_an_attention_node(kind, mask):
    analysis = Analysis(op.Attention(*[given("N 2 K 8")] * 3, given("N 1 K K", kind)), opset=23)
    assert not analysis.refused
    assert analysis.guard() == Guard(((mask,),))


@forms(
    (op.Softmax((bias := given("K")) + scores()), op.Relu(bias)),
    (op.Softmax(total := given("K") + scores()), total),
    op.Softmax(given("K") + scores(), axis=1),
    op.Softmax(given("K") * 2.0 + scores()),
)
def test_an_input_that_goes_anywhere_else_may_not_be_huge(form):
    assert Analysis(form).guard() == Guard()


@cases(
    (op.Relu(op.Where(given("K", "flag"), scores(), -np.inf)), "Where", "more than a Softmax"),
    (op.Softmax(op.Where(given("K", "flag"), scores(), LOWEST), axis=0), "Where", "more than a Softmax"),
    (op.Softmax(op.Where(op.Transpose(given("K K", "flag")), scores(), LOWEST)), "Where", "cannot be checked"),
    (op.Softmax(op.Where(given("K", "flag"), scores(), np.inf)), "Where", "huge or is not a number"),
)
def test_a_mask_that_the_guard_could_not_vouch_for_is_refused(form, operator, reason):
    assert_refused(form, operator, reason)


@cases(
    ((k := size(text(), 1)) * k, "Mul", "may overflow 32 bits"),
    (size(text(), 1) + 2**40, "Add", "huge"),
    ((size(text(), 1) - 7) / 2, "Div", "may be rounded"),
    (op.Expand(given("1"), shape(size(text(), 1) - 1)), "Expand", MISFIT),
    (op.ConstantOfShape(shape(size(text(), 1) / 2)), "ConstantOfShape", MISFIT),
    (op.Reshape(text(), given("2", "index")), "Reshape", "works on INT64"),
)
def test_sizes_that_could_overflow_or_empty_a_tensor_are_refused(form, operator, reason):
    assert_refused(form, operator, reason)


def test_nodes_that_read_only_shapes_and_constants_are_steady():
    verdict = Analysis(op.Reshape(x := text(), shape(size(x, 0) * size(x, 1), -1))).verdict
    assert not verdict.refused
    assert {node.op_type for node in verdict.steady} == {"Shape", "Gather", "Mul", "Unsqueeze", "Concat"}


def concealed(dims, axis):
    return op.Compress(given(dims), given("K", "flag"), axis=axis)


@pytest.mark.parametrize(
    "form",
    [
        op.Gather(text(), 16, axis=2),
        op.Gather(text(), [0, -17], axis=2),
        op.Gather(text(), np.zeros(0, np.int64), axis=2),
        op.Gather(concealed("N K", 1), 1, axis=1),
        op.Slice(text(), [5], [5], [2]),
        op.Slice(text(), [3], [1], [1]),
        op.Split(text(), [8, 9], axis=2, outputs=2)[0].call,
        op.Split(text(), [16, 0], axis=2, outputs=2)[0].call,
        op.Pad(text(), [0, -1, 0, 0, 0, 0]),
        op.Pad(text(), [0, 0, 16, 0, 0, 0], mode="reflect"),
        op.Tile(text(), [1, 0, 1]),
        op.Expand(given("1"), [-1, 2]),
        op.Squeeze(text(), [2]),
        op.Squeeze(given("N 1")),
        op.ReduceSum(text(), [1, -2]),
        op.ReduceSum(text(), np.zeros(0, np.int64)),
        op.Reshape(given("2 3"), [4, 2]),
        op.DepthToSpace(image(6), blocksize=2),
        op.Resize(given("1 3 4 4"), None, [1.0, 1.0, 2.1, 2.0]),
        op.Resize(given("1 3 4 4"), None, None, [1, 3, 6, 6]),
        text() @ weights(15, 4),
        concealed("N K", 1) @ weights(16, 4),
        op.Gemm(given("N 4"), weights(4, 3), given("K 3")),
        op.PRelu(given("N 1"), weights(4)),
        op.LayerNormalization(text(), weights(16), weights(1)),
        op.LayerNormalization(given("N 4 4"), weights(4, 4), axis=1),
        op.BatchNormalization(image(), weights(3), weights(3), weights(2), positive(3)),
        microsoft.SkipLayerNormalization(text(), given("1 K 16"), weights(16)),
        op.LSTM(given("K N 4"), weights(1, 8, 4), weights(1, 8, 2), None, None, given("1 N 2"), hidden_size=2),
        conv(image(4)),
        conv(image(), kernel_shape=[2, 2]),
        conv(given("N 3 2 9")),
        conv(concealed("N 3 H W", 2)),
        op.Conv(image(), weights(4, 3, 1, 1), weights(3)),
        op.ConvTranspose(image(), weights(3, 4, 2, 2), pads=[1] * 4),
        op.MaxPool(image(), kernel_shape=[2, 2], strides=[3, 3], ceil_mode=1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_shapes_that_an_engine_would_not_check_must_be_shown_to_fit(form):
    assert_refused(form, form.name, MISFIT)


def test_a_reshape_that_may_fail_is_not_left_to_be_merged_with_the_next():
    assert_refused(op.Flatten(op.Reshape(given("K"), [-1, 3])), "Reshape", MISFIT)
    assert not Analysis(op.Relu(op.Reshape(given("K"), [-1, 3]))).refused


@pytest.mark.parametrize(
    ("make", "least"),
    [
        (conv, 3),
        (lambda x: conv(x, pads=[1] * 4), 1),
        (lambda x: conv(x, dilations=[3, 1]), 7),
        (lambda x: op.MaxPool(conv(x, strides=[2, 2]), kernel_shape=[3, 3]), 7),
        (lambda x: conv(op.Pad(x, [0, 0, 1, 0] * 2), kernel=(7, 1)), 5),
        (lambda x: conv(op.Resize(x, None, [1.0, 1.0, 2.0, 2.0]), kernel=(7, 1)), 4),
        (lambda x: op.Pad(x, [0, 0, 3, 0] * 2, mode="reflect"), 4),
        (lambda x: op.Gather(x, -5, axis=2), 5),
        (lambda x: op.Slice(x, [2], [-3], [2]), 6),
    ],
)
def test_a_window_becomes_a_least_length_of_the_input(make, least):
    analysis = Analysis(make(image()))
    assert not analysis.refused
    assert analysis.lengths()[("x0", 2),] == (least, EXACT_INTEGER)


def test_a_free_axis_that_meets_a_weight_must_have_its_length():
    assert Analysis(given("N K") @ weights(16, 4)).lengths()[("x0", 1),] == (16, 16)


def test_axes_that_meet_are_tied_whatever_their_names():
    tied = Analysis((given("A B") + given("C D")) @ given("E F")).lengths()
    assert set(tied) == {(("x0", 0), ("x1", 0)), (("x0", 1), ("x1", 1), ("x2", 0)), (("x2", 1),)}
    assert all(len(axes) == 1 for axes in Analysis((op.Relu(given("N")), op.Relu(given("N")))).lengths())


def test_a_cut_is_made_only_to_reach_heavy_work():
    embedded = op.Gather(weights(9, 4), given("N", "index")) * 2.0
    analysis = Analysis(op.Relu(op.Exp(op.Relu(embedded @ weights(4, 4)))))
    stages = [[node.op_type for node in stage] for stage in cut(list(analysis.model.graph), analysis.verdict)]
    assert list(filter(None, stages)) == [["Gather", "Mul"], ["MatMul", "Relu"], ["Exp", "Relu"]]
