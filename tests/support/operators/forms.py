"""The forms in which each entry is tested. Each group shares one file, and so one conversion."""

from itertools import product

import numpy as np
from onnx import TensorProto

from tests.support.operators.terms import given, microsoft, op, positive, weights

LOWEST, END = float(np.finfo(np.float32).min), 2**63 - 1
RANKS = ("", "K", "N K", "N K 19", "N 3 H W", "N 2 K 3 4")
BROADCASTS = [
    *((dims, dims) for dims in RANKS),
    *(pair[::order] for order in (1, -1) for pair in [
        ("N K 4", "4"), ("N K 4", ""), ("N K 4", "N K 1"), ("N 1 4", "K 1"), ("N 3 H W", "3 1 1"),
        ("N 4 4 4", "4"), ("N 3 H W", "N 1 1 W"), ("N 2 K 3 4", "K 1 4"), ("K", "1 1 1"),
    ]),
]  # fmt: skip
CONSTANTS = [
    ("N K 4", ()),
    ("N K 4", (4,)),
    ("N 4 4 4", (4,)),
    ("N 4 4 4", (4, 1, 1)),
    ("K 1", (2, 1, 3)),
    ("K", (1, 1)),
]


def image(channels=3):
    return given(f"N {channels} H W")


def text(width=16):
    return given(f"N K {width}")


def size(x, axis):
    return op.Gather(op.Shape(x), axis)


def shape(*sizes):
    return op.Concat(*([each] if isinstance(each, int) else op.Unsqueeze(each, [0]) for each in sizes), axis=0)


def as_float(x):
    return op.Cast(x, to=TensorProto.FLOAT)


def divisor(x):
    return op.Abs(x) + 1e-6


def functions():
    names = "Abs Neg Relu Sigmoid Tanh Erf Elu LeakyRelu HardSigmoid HardSwish Identity Dropout IsNaN"
    for name, dims in product(names.split(), RANKS):
        yield getattr(op, name)(given(dims))
    for dims in RANKS:
        yield from (op.Sqrt(op.Abs(given(dims))), op.Reciprocal(divisor(given(dims))), op.Clip(given(dims), -1.0, 2.5))
        yield from (op.Pow(given(dims), 2.0), op.Pow(given(dims), 3.0), op.Pow(op.Abs(given(dims)), 0.5))
    for alpha in (0.0, 0.3, 1.0, 2.5, -0.5):
        yield from (op.LeakyRelu(text(), alpha=alpha), op.Elu(text(), alpha=alpha))
    yield from (op.HardSigmoid(text(), alpha=alpha, beta=0.25) for alpha in (0.3, 2.5, -0.5))
    for limits in [(0.0, 6.0), (0.0,), (None, 6.0), (None, -1.0), (1e-12,), (2.0, 2.0), (-1.0, 1.0), ()]:
        yield op.Clip(text(), *limits)
    yield from (op.Pow(text(), 2), op.Pow(text(), [2.0]), op.Dropout(text(), 0.5), as_float(text()))
    yield text() + as_float(np.float16(weights(16)))
    for dims, slopes in [("N 4 H W", (4, 1, 1)), ("N 4 H W", (1, 4, 1, 1)), ("N 4 H W", (1,)), ("N 4", (4,))]:
        yield op.PRelu(given(dims), 4 * weights(*slopes))
    for dims, slopes in [("N 4 4 4", (4,)), ("N 4 4", (4,)), ("N 4 K", (4, 1)), ("N 4 3 2", (4, 3, 2)), ("K", ())]:
        yield op.PRelu(given(dims), 4 * weights(*slopes))


def arithmetic():
    for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum"):
        call, second = getattr(op, name), divisor if name == "Div" else lambda x: x
        for left, right in BROADCASTS:
            yield call(given(left), second(given(right)))
        for dims, fixed in CONSTANTS:
            yield call(given(dims), (positive if name == "Div" else weights)(*fixed))
            yield call(weights(*fixed), second(given(dims)))
        # Converters drop what looks like nothing, although it may broadcast.
        for neutral in (np.ones((2, 1, 3), np.float32), 1.0, *([] if name == "Div" else [0.0, np.zeros((2, 1, 3))])):
            yield call(given("K 1"), neutral)
        yield call(x := text(), second(x))
    for call in (op.Max, op.Min, op.Sum):
        yield from (call(text()), call(text(), text(), text()), call(given("K 1"), text(), weights(16)))


def selections():
    for dims in RANKS:
        yield from (op.Not(given(dims, "flag")), as_float(given(dims, "flag")), as_float(op.Not(given(dims, "flag"))))
        yield op.Where(given(dims, "flag"), given(dims), given(dims))
    for dims in [
        ("N 1 K", "N 3 K", ""),
        ("N K 1", "4", "N K 4"),
        ("N K 4", "", "4"),
        ("", "N K", "N K"),
        ("K", "K 1", "1"),
    ]:
        yield op.Where(given(dims[0], "flag"), *map(given, dims[1:]))
    yield op.Where(given("N 1 1 K", "flag"), given("N 4 K K"), -1e4)
    yield op.Where(given("N K", "flag"), 0.0, given("N K"))
    yield op.Where(given("N K", "flag"), 1.0, -2.0)
    yield op.Where(given("N K", "flag"), given("N K"), given("N 1"))
    yield op.Where(given("1", "flag"), given("N K"), given(""))
    yield op.Where(weights(16) > 0, text(), text())
    yield op.Where(op.Cast(given("N K", "flag"), to=TensorProto.BOOL), given("N K"), given("N K"))


def moves(kind="float"):
    def x(dims="N 6 H W"):
        return given(dims, kind)

    yield op.Identity(x())
    for target in ([0, -1], [-1], [0, 2, 3, -1], [0, 3, 2, 0, -1], [-1, 1, 2, 3], [0, 0, 0, 0]):
        yield op.Reshape(x(), target)
    yield from (op.Reshape(x(""), [1, 1]), op.Reshape(x(), [-1, 6], allowzero=1), op.Flatten(x("K")), op.Flatten(x()))
    yield from (op.Flatten(x(), axis=axis) for axis in (0, 2, 4, -1))
    yield from (op.Squeeze(x("N 1 K 1"), axes) for axes in ([1], [-1], [3, 1], [-3, -1]))
    yield from (op.Squeeze(x("1 3 1 2")), op.Squeeze(x("1"), [0]), op.Unsqueeze(x(""), [0]), op.Unsqueeze(x(), [2]))
    yield from (op.Unsqueeze(x("N K"), axes) for axes in ([0], [-1], [1, 2], [3, 0], [-1, -3], [0, 2, 4]))
    yield from (op.Transpose(x(dims)) for dims in RANKS[1:])
    yield from (op.Transpose(x(), perm=perm) for perm in ([0, 2, 3, 1], [0, 3, 1, 2], [0, 2, 1, 3], [0, 1, 2, 3]))
    yield from (op.Transpose(x("N K 3"), perm=[1, 0, 2]), op.Transpose(x("N 2 K 3 2 4"), perm=[0, 1, 3, 2, 4, 5]))
    for dims, target in [("K 1", [2, 1, 3]), ("N 1 K", [3, 1]), ("", [2, 3]), ("N K", [1]), ("N 1 1 K", [1, 2, 3, 1])]:
        yield op.Expand(x(dims), target)
    for dims, repeats in [
        ("K", [3]),
        ("N K", [2, 3]),
        ("N K", [1, 1]),
        ("N 3 H W", [1, 2, 1, 2]),
        ("N 1 K", [1, 4, 1]),
    ]:
        yield op.Tile(x(dims), repeats)
    for bounds in [
        ([1], [4], [1]), ([0, 1], [1, 5]), ([-2], [END], [-1]), ([0, 1], [END, END], [2, 3], [2, 3]), ([2], [99], [1]),
        ([-99], [-1], [1]), ([1, 2], [3, 5], [3, 1]), ([0], [2**31 - 1], [0]), ([1], [-1], [2]),
        ([-1], [-END], [1], [-1]), ([4], [0], [1], [-2]), ([99], [-99], [-3], [-1]),
    ]:  # fmt: skip
        yield op.Slice(x(), *bounds)
    yield from (op.Slice(x("K"), [0], [3]), op.Slice(x("N 2 K 3 4"), [1], [3], [4]))
    yield from (op.Split(x(), axis=1, outputs=3), op.Split(x(), [1, 5], axis=-3, outputs=2))
    yield from (op.Split(x("4 K"), outputs=2), op.Split(x("N K 9"), [2, 3, 4], axis=-1, outputs=3))
    for indices, axis in [(0, 1), (-1, 1), ([5, 0, 5], 1), ([[1, -2], [0, 3]], -1), (0, 0), ([0], 2), (-1, 2)]:
        yield op.Gather(x(), indices, axis=axis)
    yield from (op.Gather(x("K"), 0), op.Gather(x("N K 4"), 0, axis=1), op.Gather(x("4 K"), np.int32([3, 1])))
    yield from (op.Concat(x(), x(), axis=axis) for axis in (0, 1, 2, -1))
    yield from (op.Concat(x(), axis=1), op.Concat(x("K"), x("3"), x("N"), axis=0), op.Concat(same := x(), same, axis=1))
    yield op.Concat(weights(2, 4) if kind == "float" else weights(2, 4) > 0, x("K 4"), axis=0)


def rearrangements():
    for mode in ({}, {"mode": "reflect"}, {"mode": "edge"}):
        for pads in ([0, 0, 1, 2, 0, 0, 3, 0], [0, 1, 0, 0, 0, 2, 0, 1], [0] * 8):
            yield op.Pad(image(), pads, **mode)
        yield from (op.Pad(given("N W"), [0, 2, 0, 1], **mode), op.Pad(given("N 3 W"), [0, 0, 2, 0, 0, 3], **mode))
    yield from (op.Pad(image(), [1, 0, 1, 1, 0, 0, 1, 1], -2.5), op.Pad(given("K"), [2, 0], 0.0))
    yield op.Pad(given("N 2 K 3 4"), [0, 0, 1, 0, 2, 0, 1, 0, 0, 1])
    for mode, block in product(("DCR", "CRD"), (2, 3)):
        yield op.DepthToSpace(image(36), blocksize=block, mode=mode)
    modes = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    for attributes in [
        {},
        {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"},
        *({"mode": "linear", "coordinate_transformation_mode": mode} for mode in modes),
        *({"mode": "linear", "nearest_mode": "floor", "coordinate_transformation_mode": mode} for mode in modes),
    ]:
        for scales in ([2.0, 2.0], [3.0, 1.0], [4.0, 7.0]):
            yield op.Resize(image(), None, [1.0, 1.0, *scales], **attributes)
        yield op.Resize(given("N 3 1 K"), np.float32([]), [1.0, 1.0, 2.0, 2.0], **attributes)
        yield op.Resize(given("2 3 4 5"), None, None, [2, 3, 8, 15], **attributes)


def sizes():
    """The reference makes a size that is an output, so each of these goes on to shape or to scale a float."""
    for dims in RANKS[1:]:
        yield op.Reshape(op.Flatten(x := given(dims), axis=0) * 2.0, op.Shape(x))
    for bounds in ({"start": 1}, {"end": -1}, {"start": -2, "end": 9}, {"start": 1, "end": 2}):
        yield op.Expand(given("1"), op.Shape(text(), **bounds))
    yield from (op.Expand(given("1"), op.Shape(given("N K", kind))) for kind in ("flag", "index"))
    for compute in [
        lambda n, k: n + k, lambda n, k: n - k, lambda n, k: n * k, lambda n, k: k / 2, lambda n, k: k / n,
        lambda n, k: (k + 6) / 7, lambda n, k: op.Cast(k, to=TensorProto.INT32) + np.int32(3),
        lambda n, k: op.Where(op.Equal(n, 2), k, n), lambda n, k: op.Where(op.Not(op.Equal(n, k)), 7, n),
        lambda n, k: op.Squeeze(op.Slice(shape(n, k, 3), [-2], [-1]), [0]), lambda n, k: op.Reshape(k, [1]),
        lambda n, k: op.Identity(k), lambda n, k: op.Split(shape(n, k), outputs=2)[1],
        lambda n, k: op.Gather(shape(n, k, 9), [-1, 0]), lambda n, k: op.Expand(k, [2]), lambda n, k: op.Equal(n, 1),
    ]:  # fmt: skip
        yield (x := given("N K 1")) * as_float(compute(size(x, 0), size(x, 1)))
    yield op.Reshape(x := text(), shape(size(x, 0) * size(x, 1), 4, -1))
    yield op.Reshape(x := text(), shape(size(x, 0), size(x, 1), 4, size(x, -1) / 4))
    for x in (op.Flatten(given("N K 2")), op.Reshape(given("N K 2"), [0, -1]), op.Unsqueeze(given("N K"), [-1])):
        yield x * as_float(size(x, 1) / 2)
    yield op.Tile(x := given("N K"), shape(1, size(x, 0)))
    yield (x := text()) + op.Slice(weights(1, 64, 16), [0], shape(size(x, 1)), [1])
    yield (x := text()) / op.Sqrt(as_float(size(x, 1)))
    yield (x := text()) + op.ConstantOfShape(op.Shape(x), value=np.float32([1.5]))
    yield (x := text()) + op.ConstantOfShape(op.Shape(x))
    yield op.Concat(op.Expand(weights(1, 1, 16), shape(size(x := text(), 0), 1, 1)), x, axis=1)
    wanted = shape(size(x := given("N 1 K"), 0), 3, -1)
    ones = op.ConstantOfShape(op.Shape(wanted), value=np.int64([1]))
    yield op.Expand(x, op.Where(op.Equal(wanted, ones * -1), ones, wanted))


def reduced(name, x, axes, opset, **attributes):
    if opset >= (13 if name == "ReduceSum" else 18):
        return getattr(op, name)(x, *([axes] if axes else []), **attributes)
    return getattr(op, name)(x, **({"axes": axes} if axes else {}), **attributes)


def reductions(opset=17):
    cases = [("K", [0]), ("N K", [-1]), ("N K 19", [1]), ("N K 300", [2]), ("N 3 H W", [2, 3]), ("N 3 H W", [1])]
    cases += [("N 3 H W", [-1, 0]), ("N 2 K 3 4", [1, 3]), ("N K 3", None), ("N 1 K", [1])]
    names = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2")
    for name, (dims, axes), keep in product(names, cases if opset == 17 else cases[1::3] + cases[8:9], (0, 1)):
        yield reduced(name, given(dims), axes, opset, keepdims=keep)
    yield from (reduced(name, text(), [1], opset) for name in names)


def normalisations():
    for call in (op.Softmax, op.LogSoftmax):
        # Straight from an input, very negative scores would be taken for a mask.
        yield from (call(op.Neg(given(dims))) for dims in (*RANKS[1:], "N 300"))
        yield from (call(image(), axis=axis) for axis in (0, 1, -2))
        yield call(text(), axis=1)
    for dims, epsilon in product(("16", "N 5", "N K 384", "N H W 7", "N K 1"), (1e-12, 1e-5, 0.1)):
        width = int(dims.split()[-1])
        yield op.LayerNormalization(given(dims), weights(width), weights(width, seed=1), epsilon=epsilon)
    yield from (op.LayerNormalization(text(), weights(16)), op.LayerNormalization(text(), weights(16), axis=2))
    for dims, epsilon in product(("N 4", "N 4 W", "N 4 H W", "N 4 K 3 2"), ({}, {"epsilon": 1e-12}, {"epsilon": 0.1})):
        statistics = weights(4), weights(4, seed=1), weights(4, seed=2), positive(4) * np.float32([1, 1e-6, 0, 1e3])
        yield op.BatchNormalization(given(dims), *statistics, momentum=0.5, **epsilon)
        # The reference's own rounding swamps a channel that has no spread and all but no epsilon.
        if dims != "N 4" and epsilon != {"epsilon": 1e-12}:
            yield op.InstanceNormalization(given(dims), weights(4), weights(4, seed=1), **epsilon)


def products():
    for left, right in [
        ("N K", "K 3"), ("N K 16", "N 16 K"), ("N 4 K 8", "N 4 8 K"), ("N 4 K 8", "8 3"), ("K 8", "N 8 3"),
        ("N 1 K 8", "1 3 8 2"), ("N 3 K 8", "3 8 2"), ("K", "K"), ("K", "N K 3"), ("N 3 K", "K"),
        ("N 2 3 K 4", "N 2 3 4 K"),
    ]:  # fmt: skip
        yield given(left) @ given(right)
    for dims, fixed in [("N 16", (16, 5)), ("N K 300", (300, 70)), ("N 3 K 8", (8, 1)), ("N 3 K 8", (3, 8, 2))]:
        yield given(dims) @ weights(*fixed)
    yield from (given("8") @ weights(8, 3), given("N 8") @ weights(8), given("K 8") @ weights(1, 8, 3))
    yield from (op.MatMul(weights(3, 8), given(dims)) for dims in ("8 K", "N 8 K", "8"))
    for a, b in product((0, 1), repeat=2):
        left, right = ("8 N" if a else "N 8"), ((5, 8) if b else (8, 5))
        yield op.Gemm(given(left), weights(*right), weights(5), transA=a, transB=b)
        yield op.Gemm(given(left), given("K 8" if b else "8 K"), transA=a, transB=b)
        yield op.Gemm(given(left), weights(*right), weights(5), transA=a, transB=b, alpha=-0.5, beta=2.0)
    for bias in (None, weights(), weights(1), weights(1, 5), given("5")):
        yield op.Gemm(given("N 8"), weights(8, 5), *([] if bias is None else [bias]))
    yield from (op.Gemm(x := given("N 8"), weights(8, 5), x @ weights(8, width)) for width in (1, 5))
    yield from (op.Gemm(given("5 8"), weights(8, 5), weights(*fixed)) for fixed in ((5, 1), (5, 5)))
    yield op.Gemm(weights(3, 8), given("8 K"), weights(3, 1))
    yield op.Gemm(given("N 8"), given("8 5"), given("1 5"), alpha=3.0, beta=0.0)


def conv(x, channels=(4, 3), kernel=(3, 3), bias=True, **attributes):
    biases = [weights(channels[0], seed=1)] if bias else []
    return op.Conv(x, weights(*channels, *kernel), *biases, **attributes)


def convolutions():
    geometries = [
        {}, {"pads": [1, 1, 1, 1]}, {"pads": [0, 2, 1, 0]}, {"strides": [2, 3], "pads": [1, 0, 0, 1]},
        {"dilations": [2, 3], "pads": [2, 1, 2, 1]}, {"pads": [4, 4, 4, 4], "strides": [2, 2]},
        *({"auto_pad": pad, "strides": [s, s]} for pad in ("SAME_UPPER", "SAME_LOWER", "VALID") for s in (1, 2)),
    ]  # fmt: skip
    for geometry in geometries:
        yield from (conv(image(), **geometry), conv(image(8), (8, 1), group=8, **geometry))
        yield from (conv(image(), kernel=(1, 1), **geometry), conv(image(), kernel=(2, 3), bias=False, **geometry))
    yield from (conv(image(6), (4, 3), group=2), conv(image(3), (6, 1), group=3), conv(image(1), (1, 1)))
    yield from (conv(image(32), (32, 32), pads=[1] * 4), conv(image(), kernel=(7, 7), strides=[2, 2], pads=[3] * 4))
    yield from (conv(image(64), (48, 64), (1, 1)), conv(image(), kernel_shape=[3, 3]))
    for geometry in ({}, {"pads": [2, 0], "strides": [2]}, {"dilations": [2], "pads": [2, 2]}):
        yield from (
            conv(given("N 3 W"), kernel=(3,), **geometry),
            conv(given("N 4 W"), (4, 1), (3,), group=4, **geometry),
        )
    yield conv(given("N 3 4 H W"), kernel=(2, 3, 3), pads=[1, 0, 1, 0, 1, 1], strides=[1, 2, 1])
    for geometry in [
        {}, {"strides": [2, 2]}, {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]},
        {"strides": [4, 1], "pads": [0, 1, 1, 0]}, {"dilations": [2, 1]}, {"strides": [2, 3], "output_padding": [0, 2]},
    ]:  # fmt: skip
        yield op.ConvTranspose(image(), weights(3, 4, 3, 3), weights(4), **geometry)
        yield op.ConvTranspose(image(4), weights(4, 1, 3, 3), group=4, **geometry)
    yield op.ConvTranspose(image(4), weights(4, 3, 2, 2), weights(6), group=2, strides=[2, 2])
    yield op.ConvTranspose(given("N 3 K"), weights(3, 2, 4), strides=[2], pads=[1, 1])
    yield op.ConvTranspose(given("N 3 2 K 3"), weights(3, 2, 2, 2, 2), strides=[2, 2, 2])


def pools():
    def signed(dims="N 3 H W"):
        return given(dims)

    geometries = [
        {"kernel_shape": [2, 2], "strides": [2, 2]}, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4},
        {"kernel_shape": [3, 2]}, {"kernel_shape": [3, 3], "pads": [0, 2, 1, 0], "strides": [1, 2]},
        {"kernel_shape": [7, 7]}, {"kernel_shape": [9, 9], "pads": [4] * 4},
    ]  # fmt: skip
    overhanging = [
        {"kernel_shape": [2, 1], "strides": [3, 3]},
        {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4},
    ]
    for call, options, operand in [
        (op.MaxPool, {}, signed),
        (op.MaxPool, {}, lambda *dims: op.Relu(signed(*dims))),
        (op.AveragePool, {}, signed),
        (op.AveragePool, {"count_include_pad": 1}, signed),
    ]:
        yield from (call(operand(), **geometry, **options) for geometry in (*geometries, *overhanging))
        yield from (call(operand(), **geometry, **options, ceil_mode=1) for geometry in geometries)
        for padding, stride in product(("SAME_UPPER", "VALID"), (1, 2)):
            yield call(operand(), kernel_shape=[3, 2], strides=[stride] * 2, auto_pad=padding, **options)
        yield call(operand("N 3 W"), kernel_shape=[3], strides=[2], pads=[1, 1], **options)
        yield call(operand("N 3 4 H W"), kernel_shape=[2, 3, 3], strides=[2, 1, 2], pads=[0, 1, 1] * 2, **options)
    yield op.MaxPool(image(), kernel_shape=[2, 3], dilations=[2, 2])
    yield op.MaxPool(image(), kernel_shape=[2, 2], dilations=[1, 1])
    for dims in ("N 3 K", "N 19 H W", "N 3 1 1", "N 3 K 2 4"):
        yield from (op.GlobalAveragePool(given(dims)), op.GlobalMaxPool(given(dims)))


def recurrences():
    for (call, gates, states), direction in product([(op.LSTM, 4, 2), (op.GRU, 3, 1)], ("forward", "bidirectional")):
        ways = 1 + (direction == "bidirectional")
        matrices = weights(ways, gates * 6, 4), weights(ways, gates * 6, 6) / 2
        for options in [{}] if gates == 4 else [{}, {"linear_before_reset": 1}]:
            attributes = {"hidden_size": 6, "direction": direction, "outputs": 1 + states, **options}
            yield call(given("K N 4"), *matrices, **attributes)
            batch = shape(1, size(x := given("K N 4"), 1), 1)
            initial = [op.Expand(op.Tanh(given(f"{ways} 1 6")), batch) for _ in range(states)]
            yield call(x, *matrices, weights(ways, gates * 12), None, *initial, **attributes)


def fused():
    for dims in ("N 16", "N K 16"):
        yield from (microsoft.Gelu(given(dims)), microsoft.FastGelu(given(dims)), microsoft.QuickGelu(given(dims)))
        yield from (microsoft.BiasGelu(given(dims), weights(16)), microsoft.FastGelu(given(dims), weights(16)))
    yield from (microsoft.QuickGelu(text(), alpha=alpha) for alpha in (1.0, -0.5))
    for count, epsilon in product((1, 2, 3), ({}, {"epsilon": 1e-12}, {"epsilon": 1e-5})):
        parameters = (weights(16, seed=seed) for seed in range(count))
        yield microsoft.SkipLayerNormalization(x := text(), x @ weights(16, 16), *parameters, **epsilon)


def layer_norm(x, epsilon, width=16):
    centred = x - op.ReduceMean(x, axes=[-1])
    spread = op.Sqrt(op.ReduceMean(op.Pow(centred, 2.0), axes=[-1]) + epsilon)
    return centred / spread * weights(width) + weights(width, seed=1)


def rms_norm(x, epsilon, width=16):
    return x * op.Reciprocal(op.Sqrt(op.ReduceMean(op.Pow(x, 2.0), axes=[-1]) + epsilon)) * weights(width)


def gelu(x):
    return x * (op.Erf(x / 2**0.5) + 1.0) * 0.5


def tanh_gelu(x):
    return x * 0.5 * (op.Tanh((x + op.Pow(x, 3.0) * 0.044715) * 0.7978845608) + 1.0)


def patterns():
    """What engines fuse, and near misses that they must not take for it."""
    for epsilon in (1e-12, 1e-5, 0.1):
        yield from (layer_norm(text(), epsilon), rms_norm(text(), epsilon), layer_norm(text() + text(), epsilon))
        yield (x := text()) / op.Sqrt(op.ReduceMean(x * x, axes=[-1]) + epsilon) * weights(16)
        centred = (x := image()) - op.ReduceMean(x, axes=[1])
        yield centred / op.Sqrt(op.ReduceMean(op.Pow(centred, 2.0), axes=[1]) + epsilon) * weights(3, 1, 1)
        yield ((x := text()) - op.ReduceMean(x, axes=[-1])) / op.Sqrt(op.ReduceMean(op.Pow(x, 2.0), axes=[1]) + epsilon)
        centred = (x := text()) - op.ReduceMean(x, axes=[-1])
        yield centred / (op.Sqrt(op.ReduceMean(op.Pow(centred, 2.0), axes=[-1])) + epsilon)
        for floor in (op.Clip, op.Max, op.Add):
            yield (x := given("N 16")) / floor(op.ReduceL2(x, axes=[1]), epsilon)
            yield (x := given("N 16")) / op.Expand(floor(op.ReduceL2(x, axes=[-1]), epsilon), op.Shape(x))
            yield (x := text()) / op.Sqrt(floor(op.ReduceSum(op.Pow(x, 2.0), [-1]), epsilon))
            yield (x := image()) / floor(op.Sqrt(op.ReduceSum(op.Pow(x, 2.0), [1])), epsilon)
    activations = [
        gelu, tanh_gelu, op.Relu, op.Sigmoid, op.Tanh, op.HardSwish, op.LeakyRelu, op.Elu,
        lambda x: x * op.Sigmoid(x), lambda x: x * op.Sigmoid(x * 1.702),
        lambda x: op.Clip(x, 0.0, 6.0), lambda x: op.Clip(x, -1.0, 6.0), lambda x: op.Clip(op.Relu(x), -1.0, 2.0),
        lambda x: x * op.HardSigmoid(x, alpha=1 / 6), lambda x: x * op.HardSigmoid(x),
        lambda x: x * op.Clip(x + 3.0, 0.0, 6.0) / 6.0, lambda x: op.Max(x, x * 0.1), lambda x: op.Max(x, x * 2.0),
        lambda x: x * (op.Erf(x / 1.5) + 1.0) * 0.5, lambda x: x * (op.Erf(x / 2**0.5) + 1.0) * 0.6,
        lambda x: op.Min(op.Max(x, 2.0), 1.0), lambda x: op.Relu(x) + x,
    ]  # fmt: skip
    for activation in activations:
        yield from (activation(text()), activation(text() @ weights(16, 8) + weights(8)), activation(conv(image())))


def blocks():
    def normalised(x):
        return op.BatchNormalization(x, weights(4), weights(4, seed=1), weights(4, seed=2), positive(4))

    for activation in (op.Relu, op.Sigmoid, lambda x: op.Clip(x, 0.0, 6.0), lambda x: op.PRelu(x, weights(4, 1, 1))):
        yield activation(normalised(conv(x := image(4), (4, 4), pads=[1] * 4)) + x)
    for fixed in ((), (4, 1, 1), (1, 4, 1, 1), (4,), (4, 1), (1, 4, 4, 4)):
        yield from (call(conv(given("N 3 6 6")), weights(*fixed)) for call in (op.Add, op.Mul, op.Sub))
        yield conv(given("N 4 4 4") * weights(*fixed) + weights(*fixed), (4, 4), pads=[1] * 4)
    for fixed in ((), (4,), (4, 1), (1, 1, 4), (2, 1, 1, 4)):
        yield from (call(given("4 16") @ weights(16, 4), weights(*fixed)) for call in (op.Add, op.Mul, op.Sub))
    yield from (op.Sub(weights(4, 1, 1), conv(image())), conv(normalised(image(4)), (4, 4), pads=[1] * 4))
    yield normalised(op.Gemm(given("N 8"), weights(4, 8), weights(4), transB=1))
    yield normalised(op.ConvTranspose(image(), weights(3, 4, 2, 2), strides=[2, 2]))
    yield conv(image()) + conv(given("N 3 3 3"))
    yield from (conv(conv(given("N 3 6 6")) * given(dims), (4, 4)) for dims in ("4", "4 1 1", "1 1 1 4", "N 4 1 1"))
    yield (x := conv(image())) * op.Sigmoid(conv(op.GlobalAveragePool(x), (4, 4), (1, 1)))
    yield op.Gemm(op.Flatten(op.GlobalAveragePool(conv(image()))), weights(5, 4), weights(5), transB=1)
    yield op.Flatten(conv(given("N 3 5 4"))) @ weights(24, 3)
    yield (x := conv(image()), op.Relu(x))
    yield (x := text() @ weights(16, 4), x + weights(4))
    for fill in ((), (1.5,)):
        pads = [0, 0, 1, 0, 0, 0, 1, 2]
        yield from (conv(op.Pad(image(), pads, *fill)), op.MaxPool(op.Pad(image(), pads, *fill), kernel_shape=[3, 3]))
        yield op.AveragePool(op.Pad(image(), pads, *fill), kernel_shape=[3, 3], pads=[1] * 4)
        yield op.AveragePool(op.Pad(image(), pads, *fill), kernel_shape=[3, 3])
    for after in [
        op.Softmax, lambda x: op.Softmax(x, axis=1), lambda x: op.Transpose(x, perm=[0, 2, 3, 1]) @ weights(4, 2),
        lambda x: op.Reshape(x, [0, 2, -1]), lambda x: op.ReduceMean(x, axes=[2, 3], keepdims=0),
        lambda x: op.ReduceMax(x, axes=[1]), lambda x: op.Concat(x, op.Neg(x), axis=1),
        lambda x: op.Gather(x, 1, axis=1), lambda x: op.Unsqueeze(x, [1]),
        lambda x: op.Slice(x, [1], [3], [1]), lambda x: op.Split(x, [1, 3], axis=1, outputs=2),
        lambda x: op.Tile(x, [1, 2, 1, 1]), lambda x: op.Pad(x, [0, 1, 0, 0, 0, 0, 2, 0]),
        lambda x: op.Reshape(op.Flatten(x), op.Shape(x)), lambda x: op.DepthToSpace(x, blocksize=2),
        lambda x: op.InstanceNormalization(x, weights(4), weights(4)), lambda x: op.MaxPool(x, kernel_shape=[2, 2]),
    ]:  # fmt: skip
        yield after(conv(image()))


def attention(hide, check=False):
    x = text()
    query, key, value = (
        op.Transpose(op.Reshape(x @ weights(16, 16, seed=seed), shape(size(x, 0), size(x, 1), 2, 8)), perm=perm)
        for seed, perm in enumerate([[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]])
    )
    shares = op.Softmax(hide((query * 0.6) @ (key * 0.6) if check else query @ key / 8**0.5), axis=-1)
    shares = op.Where(op.IsNaN(shares), 0.0, shares) if check else shares
    return op.Reshape(op.Transpose(shares @ value, perm=[0, 2, 1, 3]), op.Shape(x))


def attentions():
    yield attention(lambda scores: scores)
    yield attention(lambda scores: scores + op.Neg(given("1 2 K K")))
    for fill, check in product((-1e4, LOWEST, -np.inf), (False, True)):
        yield attention(lambda scores, fill=fill: scores + given("N 1 1 K", fill), check)
        yield attention(lambda scores, fill=fill: op.Add(given("N 1 K K", fill), scores + weights(2, 1, 1)), check)
        yield attention(lambda scores, fill=fill: op.Where(given("N 1 K K", "shown"), scores, fill), check)
        yield attention(lambda scores, fill=fill: scores + op.Where(given("N 1 K K", "shown"), 0.0, fill), check)

        def expanded(scores, fill=fill):
            return op.Where(op.Expand(op.Unsqueeze(given("N K", "hidden"), [1, 2]), op.Shape(scores)), fill, scores)

        yield attention(expanded, check)
    yield op.Softmax(given("N H 8") @ given("N 8 K") + given("N 1 K", -np.inf)) @ given("N K 4")


def rounded(x, scale=0.03, zero=np.uint8(121)):  # noqa: B008
    return op.DequantizeLinear(op.QuantizeLinear(x, scale, zero), scale, zero)


def stored(*dims, axis):
    steps = np.int8(np.clip(weights(*dims) * 50, -64, 64))
    return op.DequantizeLinear(steps, positive(dims[axis]) / 100, np.zeros(dims[axis], np.int8), axis=axis)


def quantised():
    """As `corepin tune` writes it: unsigned activations, and weights of 7 bits with a scale for each channel."""

    def bias(count, scale=0.03):
        scales = positive(count) / 100 * np.float32(scale)
        return op.DequantizeLinear(np.int32(weights(count) * 3000), scales, np.zeros(count, np.int32), axis=0)

    def layer(x, channels=3):
        return op.Conv(x, stored(8, channels, 3, 3, axis=0), bias(8), pads=[1] * 4)

    yield from (rounded(text()), rounded(text(), 0.5, np.uint8(0)), rounded(text(), 0.02, np.int8(-3)))
    yield from (rounded(text()) @ stored(16, 8, axis=1), text() @ stored(16, 8, axis=1))
    yield op.Gemm(rounded(given("N 16")), stored(8, 16, axis=0), bias(8), transB=1)
    yield from (layer(rounded(image())), rounded(layer(rounded(image())), 0.05, np.uint8(0)))
    yield rounded(rounded(layer(x := rounded(image(8)), 8), 0.0613) + x, 0.0417, np.uint8(0))
    yield from (rounded(op.Relu(rounded(image())), 0.0113, np.uint8(0)), rounded(op.Flatten(rounded(image()))))
    yield layer(rounded((image() - weights(3, 1, 1)) * positive(3, 1, 1)))
    yield op.Gemm(op.Flatten(rounded(given("N 8 1 1"))), weights(5, 8), weights(5), transB=1)
    yield rounded(
        rounded(image()) + op.DequantizeLinear(np.uint8([[[3]], [[90]], [[250]]]), 0.0071, np.uint8(99)), 0.0417
    )
    yield from (conv(rounded(image())), rounded(op.AveragePool(rounded(image()), kernel_shape=[3, 3], pads=[1] * 4)))
    yield rounded(op.MaxPool(rounded(image()), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    yield rounded(op.GlobalAveragePool(rounded(image())), 0.011)
    yield rounded(op.Concat(rounded(image()), rounded(image(), 0.05), axis=1), 0.0517)


def quantised_text():
    """Apart, since a convolution in the same graph would rule out the signed weights of a normalisation."""
    x = rounded(layer_norm(text(), 1e-12))
    yield layer_norm(x + x @ stored(16, 16, axis=1), 1e-12)
    yield rounded(gelu(rounded(text()) @ stored(16, 8, axis=1) + weights(8))) @ stored(8, 16, axis=1)


def older(opset):
    """Where the form of an operator differs from that in operator set 17."""
    yield from reductions(opset)
    yield from (op.Squeeze(given("N 1 K"), axes=[1]), op.Unsqueeze(given("N K"), axes=[0, 3]), op.Dropout(text()))
    yield from (op.Split(text(), axis=2, split=[6, 10], outputs=2), op.Split(text(), axis=2, outputs=2))
    for call in (op.Softmax, op.LogSoftmax):
        yield from (call(op.Neg(given("N K"))), call(op.Neg(text()), axis=2), call(op.Neg(image()), axis=3))
    yield op.BatchNormalization(image(4), weights(4), weights(4, seed=1), weights(4, seed=2), positive(4))
    yield op.Gemm(given("N 8"), weights(5, 8), weights(5), transB=1)
    yield op.MaxPool(conv(image()), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    yield op.AveragePool(image(), kernel_shape=[3, 3], pads=[1] * 4)
    yield from (layer_norm(text(), 1e-5), op.PRelu(image(), weights(3, 1, 1)), op.Max(text(), text()))
    if opset < 11:
        yield from (op.Clip(text(), min=-1.0, max=2.0), op.Clip(text(), min=0.0), op.Clip(text(), max=6.0))
    else:
        yield from (op.Clip(text(), -1.0, 2.0), op.Pad(image(), [0, 0, 1, 2] * 2), op.Slice(text(), [1], [5], [2]))
        yield op.Resize(image(), np.float32([]), [1.0, 1.0, 2.0, 2.0], mode="linear")


def newer(opset):
    yield from reductions(opset)
    for dims in RANKS:
        yield from (op.Mish(given(dims)), op.Gelu(given(dims)), op.Gelu(given(dims), approximate="tanh"))
    yield from (op.Gelu(text() @ weights(16, 8) + weights(8)), op.Split(text(), axis=-1, num_outputs=4, outputs=4))
    yield op.AveragePool(image(), kernel_shape=[2, 2], dilations=[2, 1])
    yield op.AveragePool(image(), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    yield op.MaxPool(image(), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    yield op.Resize(image(), None, [1.0, 1.0, 2.0, 2.0], mode="linear")
    yield from (op.Pad(image(), [0, 0, 1, 2] * 2), op.Reshape(x := text(), shape(size(x, 0), -1), allowzero=1))
    yield from (op.LayerNormalization(text(), weights(16), weights(16, seed=1)), conv(image()), as_float(text()))
    if opset >= 23:
        for groups, epsilon in product((1, 2, 6), (1e-12, 1e-5)):
            yield op.GroupNormalization(image(6), weights(6), weights(6, seed=1), num_groups=groups, epsilon=epsilon)
        for dims, epsilon in product(("N 16", "N K 16"), ({}, {"epsilon": 1e-12}, {"epsilon": 0.1})):
            yield op.RMSNormalization(given(dims), weights(16), **epsilon)
        for options in ({}, {"scale": 0.3}):
            for kind in (None, "shown", -1e4, LOWEST, -np.inf):
                x, masks = given("N 2 K 8"), [given("N 1 K K", kind)] if kind else []
                yield op.Attention(*(x @ weights(8, 8, seed=seed) for seed in range(3)), *masks, **options)


_PLAIN = (functions, arithmetic, selections, moves, rearrangements, sizes, reductions, normalisations, products)
_PLAIN += (convolutions, pools, recurrences, fused, patterns, blocks, attentions, quantised, quantised_text)
GROUPS = {
    **{make.__name__: (list(make()), 17) for make in _PLAIN},
    "Boolean moves": (list(moves("flag")), 17),
    **{f"operator set {opset}": (list(older(opset)), opset) for opset in (7, 11)},
    **{f"operator set {opset}": (list(newer(opset)), opset) for opset in (20, 23)},
}
