"""Seeded random graphs over token ids and a mask, with near-misses of every pattern that padding is proved for.

`python -m tests.support.masked_graphs --seconds 600` looks for one that is admitted and yet changed by padding.
"""

import argparse
import itertools
import random
import time
from collections import Counter
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper
from onnx_ir.passes.common import ShapeInferencePass

from corepin.engines.onnxruntime import FAULTY_OPTIMIZERS
from corepin.errors import RunError
from corepin.planning.batching import prove
from corepin.running.batch import Padding, run_jobs
from corepin.settings import Batching

WIDTH, HEADS, VOCABULARY, POSITIONS = 4, 2, 12, 40
RARE = VOCABULARY - 1
FLOAT, INT32, INT64, BOOL = (getattr(onnx.TensorProto, name) for name in ("FLOAT", "INT32", "INT64", "BOOL"))
LOWEST = float(np.finfo(np.float32).min)
END = 2**62


class Builder:
    """Embeds, applies a few layers that keep the shape [N, L, WIDTH], and ends in a head."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        self.slips = self.pick(0, 0.05, 0.15, 0.3)
        self.takes_floats = self.random.random() < 0.15
        hidden = "x" if self.takes_floats else self.embedding()
        layers = [self.attention] * 4 + [self.fused_attention] * 2 + [self.positionwise] * 3 + [self.along] * 3
        for _ in range(self.pick(0, 1, 1, 2, 3)):
            hidden = self.pick(*layers)(hidden)
        self.nodes.append(helper.make_node("Identity", [self.label(self.head(hidden))], ["y"]))

    def pick(self, *choices):
        return self.random.choice(choices)

    def usually(self, right, *wrong):
        return self.pick(*wrong) if self.random.random() < self.slips else right

    def constant(self, value, dtype=None):
        dtype = dtype or (np.float32 if np.asarray(value).dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.constant(self.numbers.uniform(-1, 1, shape))

    def op(self, operator, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        domain, _, operator = operator.rpartition(".")
        self.nodes.append(helper.make_node(operator, inputs, names, domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def length(self):
        return self.op("Gather", self.op("Shape", "ids"), 1)

    def positions(self):
        forward = self.op("Range", 0, self.length(), 1)
        from_the_end = self.op("Sub", self.length(), self.op("Add", forward, 1))
        return self.usually(forward, from_the_end, self.op("Slice", forward, [-1], [-END], [0], [-1]))

    def flags(self):
        """[N, L], true at the positions that count."""
        rows = self.op("Unsqueeze", self.op("Range", 0, self.op("Gather", self.op("Shape", "ids"), 0), 1), [1])
        flags = self.op("Cast", "mask", to=BOOL)
        flat = self.op("Add", self.op("Mul", rows, self.length()), self.positions())
        shape = self.op("Shape", "ids")
        pairs = [self.op("Unsqueeze", self.op("Expand", each, shape), [-1]) for each in (rows, self.positions())]
        right = self.pick(
            *[flags] * 3,
            self.op("Not", self.op("Equal", "mask", 0)),
            self.op("Greater", "mask", 0),
            self.op("Greater", "ids", 0),
            self.op("Gather", self.op("Reshape", flags, [-1]), flat),
            self.op("GatherND", flags, self.op("Concat", *pairs, axis=-1)),
        )
        return self.usually(
            right,
            self.op("Not", flags),
            self.op("GreaterOrEqual", "mask", 0),
            self.op("Less", "ids", RARE),
            self.op("Equal", "ids", RARE),
            self.op("Or", flags, self.op("Greater", self.positions(), self.pick(3, 20))),
            self.op("And", flags, self.op("Greater", self.positions(), 0)),
            self.op("And", flags, self.op("Less", "ids", 5)),
        )

    def ones(self):
        """[N, L] floats."""
        right = self.op("Cast", self.pick("mask", self.flags()), to=FLOAT)
        return self.usually(right, self.op("Add", right, 0.01), self.op("Sigmoid", right), self.op("Cos", right))

    def masked(self, hidden):
        if self.pick(True, False):
            return self.op("Mul", hidden, self.op("Unsqueeze", self.ones(), [2]))
        return self.op("Where", self.op("Unsqueeze", self.flags(), [2]), hidden, self.usually(0.0, 0.5, -1.0))

    def embedding(self):
        table = self.numbers.uniform(-1, 1, (VOCABULARY, WIDTH))
        table[0] = self.usually(self.pick(0, 3, table[0]), np.nan, np.inf, 300)
        table[RARE] *= self.usually(1, 300)
        hidden = self.op("Gather", table, "ids")
        places = self.weights(POSITIONS, WIDTH)
        counted = self.op("CumSum", self.op("Cast", self.flags(), to=INT64), 1, reverse=self.usually(0, 1))
        added = self.pick(
            None,
            self.op("Gather", places, self.positions()),
            self.op("Gather", places, counted),
            self.op("Slice", places, [0], self.op("Unsqueeze", self.op("Min", self.length(), POSITIONS), [0]), [0]),
        )
        last = self.op("Slice", places, self.op("Unsqueeze", self.op("Neg", self.length()), [0]), [END], [0])
        return self.op("Add", hidden, self.usually(added, last)) if added else hidden

    def normalised(self, hidden):
        if self.pick(True, False):
            return self.op("LayerNormalization", hidden, self.weights(WIDTH), self.weights(WIDTH), epsilon=0.01)
        axes = [self.usually(-1, 1)]
        centred = self.op("Sub", hidden, self.op("ReduceMean", hidden, axes=axes))
        variance = self.op("ReduceMean", self.op("Pow", centred, 2.0), axes=axes)
        return self.op("Div", centred, self.op("Sqrt", self.op("Add", variance, 0.01)))

    def positionwise(self, hidden):
        def rotated():
            angles = self.op("Unsqueeze", self.op("Cast", self.positions(), to=FLOAT), [1])
            first, second = self.op("Split", hidden, axis=-1, outputs=2)
            turned = self.op("Mul", self.op("Concat", self.op("Neg", second), first, axis=-1), self.op("Sin", angles))
            return self.op("Add", self.op("Mul", hidden, self.op("Cos", angles)), turned)

        def regrouped():
            moved = self.op("Transpose", hidden, perm=[0, 2, 1])
            flat = self.op("Reshape", self.usually(hidden, moved), [-1, WIDTH])
            return self.op("Reshape", self.op("MatMul", flat, self.weights(WIDTH, WIDTH)), self.op("Shape", hidden))

        def inverse_of_zero():
            zeros = self.masked(self.op("Add", self.op("Abs", hidden), 1.0))
            return self.op(self.pick("Log", "Reciprocal"), zeros)

        right = self.pick(
            lambda: self.op(self.pick("Tanh", "Relu", "Sigmoid", "Abs", "Neg", "Softmax", "Erf", "Cos"), hidden),
            lambda: self.op("MatMul", hidden, self.weights(WIDTH, WIDTH)),
            lambda: self.op("Add", hidden, self.weights(WIDTH)),
            lambda: self.op("Clip", hidden, self.pick(-0.5, 0.0, 0.1), 0.7),
            lambda: self.op("CumSum", hidden, 2),
            lambda: self.op("Mul", hidden, self.op("Unsqueeze", self.op("Cast", self.flags(), to=FLOAT), [2])),
            partial(self.normalised, hidden),
            partial(self.masked, hidden),
            rotated,
            regrouped,
        )
        return self.usually(
            right,
            inverse_of_zero,
            lambda: self.op("Div", hidden, self.op("Cast", self.length(), to=FLOAT)),
            lambda: self.op("Where", self.op("Greater", self.length(), 12), self.op("Neg", hidden), hidden),
            lambda: self.op("Where", self.op("Unsqueeze", self.flags(), [2]), hidden, LOWEST),
        )()

    def along(self, hidden):
        def windowed():
            source = self.op("Transpose", self.usually(self.masked(hidden), hidden), perm=[0, 2, 1])
            size, dilation = self.pick(1, 2, 3), self.pick(1, 2)
            before = self.random.randint(0, dilation * (size - 1))
            pads = [before, dilation * (size - 1) - before]
            convolved = self.op("Conv", source, self.weights(WIDTH, WIDTH, size), pads=pads, dilations=[dilation])
            pooled = self.op(self.pick("MaxPool", "AveragePool"), source, kernel_shape=[3], pads=[1, 1])
            return self.op("Transpose", self.usually(convolved, pooled), perm=[0, 2, 1])

        def running():
            source = self.pick(hidden, self.masked(hidden))
            return self.op("CumSum", source, 1, reverse=self.pick(0, 0, 1), exclusive=self.pick(0, 1))

        def shifted():
            longer = self.op("Pad", hidden, [0, 0, 0, 0, 1, 0])
            return self.op("Slice", longer, [1], [END], [1])

        right = self.pick(
            windowed, running, lambda: self.op("Sub", hidden, self.op("Unsqueeze", self.pooled(hidden), [1]))
        )
        return self.usually(
            right,
            shifted,
            lambda: self.op("Slice", hidden, [-1], [-END], [1], [-1]),
            lambda: self.op("Softmax", hidden, axis=1),
            lambda: self.op("LpNormalization", hidden, axis=1),
        )()

    def visible(self):
        """Broadcasts to [N, heads, queries, keys]."""
        flags = self.flags()
        keys = self.op("Unsqueeze", flags, self.usually([1, 2], [1, 3]))
        query, key = (self.op("Unsqueeze", self.positions(), axes) for axes in ([0, 1, 3], [0, 1, 2]))
        limit = self.op("Add", query, self.usually(0, 1, -1))
        causal = self.op(self.usually("LessOrEqual", "Less", "GreaterOrEqual"), key, limit)
        near = self.op(self.usually("LessOrEqual", "Greater"), self.op("Abs", self.op("Sub", limit, key)), 1)
        square = self.op("Expand", 1, self.op("Concat", *[self.op("Unsqueeze", self.length(), [0])] * 2, axis=0))
        triangle = self.op("Trilu", square, self.usually(0, 1, -1), upper=self.usually(0, 1))
        right = self.pick(
            *[keys] * 3,
            causal,
            self.op("Cast", triangle, to=BOOL),
            self.op("And", keys, causal),
            self.op("And", keys, near),
            self.op("And", keys, self.op("Unsqueeze", flags, [1, 3])),
        )
        return self.usually(right, near, self.op("Or", keys, near))

    def fill(self):
        return self.usually(self.pick(-1e4, -1e9, LOWEST, -np.inf), -10.0, -100.0, -3000.0, 1e4)

    def hide(self, scores, visible):
        fill, ones = self.fill(), self.op("Cast", visible, to=FLOAT)
        return self.pick(
            lambda: self.op("Where", visible, scores, fill),
            lambda: self.op("Add", scores, self.op("Where", visible, 0.0, fill)),
            lambda: self.op("Add", self.op("Mul", self.op("Sub", 1.0, ones), max(fill, LOWEST)), scores),
            lambda: self.op("Sub", scores, self.op("Where", visible, 0.0, -fill)),
            lambda: self.op("Add", scores, self.op("Log", ones)),
        )()

    def projections(self, hidden):
        source = self.pick(hidden, self.normalised(hidden))
        gain = self.usually(1.0, 100.0)
        return [self.op("MatMul", source, self.numbers.uniform(-1, 1, (WIDTH, WIDTH)) * k) for k in (gain, gain, 1)]

    def attention(self, hidden):
        orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
        query, key, value = (
            self.op("Transpose", self.op("Reshape", each, [0, 0, HEADS, WIDTH // HEADS]), perm=order)
            for each, order in zip(self.projections(hidden), orders, strict=True)
        )
        scores = self.hide(self.op("Mul", self.op("MatMul", query, key), 0.7), self.visible())
        gaps = self.op("Sub", *(self.op("Unsqueeze", self.positions(), [axis]) for axis in (0, 1)))
        bias = self.op("Gather", self.numbers.uniform(-1, 1, 4) * self.usually(1, 3e4), self.op("Clip", gaps, 0, 3))
        spoiled = self.op("Tanh", scores), self.op("Mul", scores, 1e-4), self.op("Max", scores, -5.0)
        scores = self.usually(self.pick(scores, scores, self.op("Add", scores, bias)), *spoiled)
        flat = self.op("Softmax", self.op("Flatten", scores, axis=self.usually(3, 2)), axis=self.usually(-1, 0))
        weights = self.op("Softmax", scores, axis=self.usually(-1, -2))
        weights = self.pick(weights, weights, self.op("Reshape", flat, self.op("Shape", scores)))
        weights = self.pick(weights, self.op("Where", self.op("IsNaN", weights), self.usually(0.0, 0.5), weights))
        weights = self.usually(weights, self.op("Add", weights, 0.01), self.op("Transpose", weights, perm=[0, 1, 3, 2]))
        mixed = self.pick(
            self.op("MatMul", weights, value), self.op("Einsum", weights, value, equation="bhqk,bhkd->bhqd")
        )
        merged = self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        return self.op("Add", merged, hidden)

    def fused_attention(self, hidden):
        flags = self.op("Cast", self.pick("mask", self.flags()), to=INT32)
        count = self.op("ReduceSum", flags, [1], keepdims=0)
        mask = self.usually(self.pick(flags, count), "", self.op("Add", count, self.constant(1, np.int32)))
        options = {"num_heads": HEADS, "unidirectional": self.pick(0, 0, 1)}
        if self.pick(True, False):
            options["mask_filter_value"] = max(self.fill(), LOWEST)
        if self.pick(True, False):
            return self.op("com.microsoft.MultiHeadAttention", *self.projections(hidden), "", mask, **options)
        source = self.pick(hidden, self.normalised(hidden))
        weights = self.numbers.uniform(-1, 1, (WIDTH, 3 * WIDTH)) * np.repeat([self.usually(1, 100)] * 2 + [1], WIDTH)
        return self.op("com.microsoft.Attention", source, weights, self.weights(3 * WIDTH), mask, **options)

    def pooled(self, hidden):
        """[N, WIDTH]"""

        def total(source):
            return self.op("ReduceSum", source, [1], keepdims=0)

        def mean():
            count = self.op("Clip", self.op("ReduceSum", self.ones(), [1]), 1e-9)
            return self.op("Div", total(self.masked(hidden)), self.usually(count, self.op("Cast", self.length(), to=1)))

        def extreme():
            source = self.pick(hidden, self.op("Tanh", hidden), self.normalised(hidden))
            hidden_too = self.hide(source, self.op("Unsqueeze", self.flags(), [2]))
            source = self.pick(hidden_too, hidden_too, self.masked(self.pick(source, self.op("Relu", source))))
            return self.op(self.usually("ReduceMax", "ReduceMin"), source, axes=[1], keepdims=0)

        def weighted():
            scores = self.op("Squeeze", self.op("MatMul", hidden, self.weights(WIDTH, 1)), [2])
            scores = self.usually(scores, self.op("MatMul", hidden, self.weights(WIDTH)))
            weights = self.op("Softmax", self.hide(scores, self.flags()))
            return self.op("Squeeze", self.op("MatMul", self.op("Unsqueeze", weights, [1]), hidden), [1])

        def strided():
            source = self.op("Transpose", self.masked(hidden), perm=[0, 2, 1])
            convolved = self.op("Conv", source, self.weights(WIDTH, WIDTH, 3), strides=[self.pick(1, 2)], pads=[1, 1])
            return self.op("ReduceSum", convolved, [2], keepdims=0)

        def one_position():
            start = self.usually(0, -1)
            return self.op("Squeeze", self.op("Slice", hidden, [start], [start + 1 or END], [1]), [1])

        right = self.pick(
            *(mean, mean, extreme, weighted, one_position),
            lambda: total(self.masked(hidden)),
            lambda: self.op(self.pick("ReduceL1", "ReduceL2"), self.masked(hidden), axes=[1], keepdims=0),
            lambda: self.op("Einsum", hidden, self.ones(), equation="bld,bl->bd"),
            lambda: self.op("Gather", hidden, self.usually(0, -1, self.op("Sub", self.length(), 1)), axis=1),
        )
        return self.usually(
            right,
            strided,
            lambda: total(hidden),
            lambda: total(self.op(self.pick("Sigmoid", "Cos", "Softmax", "Tanh"), self.masked(hidden))),
            lambda: self.op(self.pick("ReduceMean", "ReduceLogSumExp"), self.masked(hidden), axes=[1], keepdims=0),
        )()

    def head(self, hidden):
        pairs = self.op("MatMul", hidden, self.op("Transpose", hidden, perm=[0, 2, 1]))
        start = self.op("Slice", hidden, [0], [5], [1])
        return self.pick(*[self.pooled(hidden)] * 6, hidden, pairs, start, self.op("Transpose", hidden, perm=[0, 2, 1]))

    def label(self, result):
        """These swallow a NaN."""
        finite = self.op("Where", self.op("IsNaN", result), 7.0, result)
        return self.pick(*[result] * 4, finite, self.op("Greater", result, 0.123))

    def model(self):
        wanted, nodes = {"y"}, []
        for node in reversed(self.nodes):
            if wanted.intersection(node.output):
                wanted.update(node.input)
                nodes.insert(0, node)
        inputs = [helper.make_tensor_value_info(name, INT64, ["N", "L"]) for name in ("ids", "mask")]
        inputs += [helper.make_tensor_value_info("x", FLOAT, ["N", "L", WIDTH])] * self.takes_floats
        constants = [constant for constant in self.constants if constant.name in wanted]
        graph = helper.make_graph(nodes, "masked", inputs, [onnx.ValueInfoProto(name="y")], constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=9, opset_imports=opsets)

    def request(self, length, plain=False):
        rows = self.pick(1, 1, 2)
        ids, mask = self.numbers.integers(1, VOCABULARY, (rows, length)), np.ones((rows, length), np.int64)
        kind = "plain" if plain else self.pick("plain", "plain", "rare", "tail", "holes", "left", "none", "twos")
        if kind == "rare":
            ids[:] = RARE
        elif kind == "tail":
            mask[:, (length + 2) // 3 :] = 0
        elif kind == "holes":
            mask[:, 1:] = self.numbers.integers(0, 2, (rows, length - 1))
        elif kind != "plain":
            mask[:, : length if kind != "left" else (length + 1) // 2] = 2 if kind == "twos" else 0
        inputs = {"ids": ids * (mask != 0) if self.pick(True, False) else ids, "mask": mask}
        if self.takes_floats:
            values = self.numbers.standard_normal((rows, length, WIDTH), np.float32) * self.pick(1, 1, 300)
            inputs["x"] = self.pick(values, -abs(values))
        return inputs


def runner_of(model, optimise):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"], disabled_optimizers=FAULTY_OPTIMIZERS
    )

    def run(inputs, names):
        try:
            return session.run(names, inputs)
        except Exception as error:
            raise RunError(str(error)) from None

    return run


def agree(alone, padded):
    if isinstance(alone, RunError) or isinstance(padded, RunError):
        return type(alone) is type(padded)
    (alone,), (padded,) = (np.asarray(each, np.float64) for each in (alone, padded))
    size = np.abs(alone[np.abs(alone) < 1e3]).max(initial=1)
    return alone.shape == padded.shape and np.allclose(padded, alone, 2e-3, 2e-3 * size, equal_nan=True)


def is_changed(builder, run, padding):
    for length in (1, 2, 3, 5, 6, 8, 11, 14):
        jobs = [(builder.request(length), ["y"]), (builder.request(length + builder.pick(1, 4, 19), True), ["y"])]
        if not agree(run_jobs(run, jobs[:1], None)[0], run_jobs(run, jobs, padding)[0]):
            return True
    return False


def check(seed):
    """`admitted` or `WRONG`; or, to show that the data can tell, `leaks` or `refused` for one padded all the same."""
    builder = Builder(seed)
    model = builder.model()
    graph = ir.from_proto(model)
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(graph)
    proof = prove(graph, (), Batching())
    assert "could not be analysed" not in proof.padding_reason, f"seed {seed}: {proof.padding_reason}"
    run = runner_of(model, optimise=seed % 2)
    if proof.padding:
        return "WRONG" if is_changed(builder, run, proof.padding) else "admitted"
    one, two = (run_jobs(run, [(builder.request(length, True), ["y"])], None)[0] for length in (7, 9))
    if isinstance(one, RunError) or isinstance(two, RunError):
        return "refused"
    axes = tuple(axis for axis, pair in enumerate(zip(one[0].shape, two[0].shape, strict=True)) if pair == (7, 9))
    forced = Padding({value.name: 0 for value in model.graph.input}, {"y": axes}, "mask")
    return "leaks" if is_changed(builder, run, forced) else "refused"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="of the first graph")
    arguments = parser.parse_args()
    outcomes, deadline = Counter(), time.monotonic() + arguments.seconds
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(arguments.seed)):
        outcomes[outcome := check(seed)] += 1
        if outcome == "WRONG":
            print(f"seed {seed} is admitted, and padding changes it", flush=True)
    print(f"{outcomes.total()} graphs from seed {arguments.seed}: {dict(outcomes)}")
    raise SystemExit(bool(outcomes["WRONG"]))


if __name__ == "__main__":
    main()
