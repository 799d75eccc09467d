"""Requests that the reference refuses, or that are empty. An engine must never be the one to answer them."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from corepin.engines import get_engine
from corepin.errors import CorepinError
from tests.support.operators import trials
from tests.support.operators.forms import conv, shape, size
from tests.support.operators.terms import Graph, given, microsoft, op, positive, weights

OPSET = 17


@dataclass
class Misfit:
    """`make` is given a maker of inputs. The axis named B fits at length `good`, and not at any in `bad`."""

    make: object
    good: int
    bad: tuple


def _light():
    for call in (op.Add, op.Sub, op.Mul, op.Max, op.Min, op.Sum, lambda a, b: op.Div(a, op.Abs(b) + 1.0)):
        yield Misfit(lambda x, call=call: call(x("N B"), given("N W")), 12, (2, 6, 24))
        yield Misfit(lambda x, call=call: call(x("N B 1"), weights(4, 3)), 4, (2, 8))
        yield Misfit(lambda x, call=call: call(weights(4, 1, 1), x("N B H W")), 4, (2, 8))
    yield Misfit(lambda x: op.Where(given("N W", "flag"), x("N B"), 1.0), 12, (6, 24))
    yield Misfit(lambda x: op.Where(x("N B", "flag"), given("N W"), given("N W")), 12, (6, 24))
    yield Misfit(lambda x: op.PRelu(x("N B H W"), weights(4, 1, 1)), 4, (2, 8))
    yield Misfit(lambda x: op.Expand(x("N B"), [1, 4]), 4, (2, 8))
    yield Misfit(lambda x: op.Expand(x("N B"), op.Shape(given("N W"))), 12, (6, 24))
    yield Misfit(lambda x: op.Expand(given("N 1"), shape(1, size(x("N B"), 1) - 2)), 4, (1, 2))
    yield Misfit(lambda x: op.Concat(x("N B"), given("N W"), axis=0), 12, (1, 6, 24))
    yield Misfit(lambda x: op.Concat(given("N 4"), x("N B"), axis=0), 4, (1, 2, 8))
    yield Misfit(lambda x: op.Reshape(x("B"), [2, 3]), 6, (3, 12))
    yield Misfit(lambda x: op.Reshape(x("B"), [-1, 3]), 6, (2, 7))
    yield Misfit(lambda x: op.Reshape(op.Reshape(x("B"), [-1, 3]), [-1]), 6, (2, 7))
    yield Misfit(lambda x: op.Reshape(x("N B"), op.Shape(given("N W"))), 12, (6, 24))
    yield Misfit(lambda x: op.Reshape(y := x("N B"), shape(size(y, 0), 3, size(y, 1) / 3)), 6, (2, 7))
    yield Misfit(lambda x: op.Squeeze(x("N B"), [1]), 1, (2,))
    yield Misfit(lambda x: op.Split(x("N B"), [2, 3], axis=1, outputs=2)[1], 5, (4, 6))
    yield Misfit(lambda x: op.Split(x("N B"), axis=1, outputs=2)[1], 4, (5,))
    yield from (Misfit(lambda x, index=index: op.Gather(x("N B"), index, axis=1), 4, (3,)) for index in (3, -4))
    yield Misfit(lambda x: op.Slice(x("N B"), [3], [9], [1]), 4, (3,))
    yield Misfit(lambda x: op.Pad(x("N B"), [0, 3, 0, 0], mode="reflect"), 4, (2, 3))
    yield Misfit(lambda x: op.DepthToSpace(x("N B H W"), blocksize=2), 8, (6,))
    yield from (Misfit(lambda x, call=call: call(x("N 3 B W"), kernel_shape=[3, 3]), 3, (1, 2)) for call in _POOLS)
    yield Misfit(lambda x: op.LayerNormalization(x("N B"), weights(4), weights(4)), 4, (2, 8))
    yield Misfit(lambda x: op.InstanceNormalization(x("N B H W"), weights(4), weights(4)), 4, (1, 8))
    yield Misfit(lambda x: op.BatchNormalization(x("N B H W"), *[positive(4)] * 4), 4, (1, 8))
    yield Misfit(lambda x: microsoft.BiasGelu(x("N B"), weights(4)), 4, (1, 8))
    yield Misfit(lambda x: microsoft.SkipLayerNormalization(given("N W 4"), x("N B 4"), weights(4)), 12, (1, 6))
    yield Misfit(lambda x: op.DequantizeLinear(op.QuantizeLinear(x("N B"), *_PER_AXIS), *_PER_AXIS), 4, (1, 8))
    for call in (op.Relu, op.Softmax, op.ReduceMean, op.GlobalAveragePool, op.Flatten):
        yield Misfit(lambda x, call=call: call(x("N 3 B")), 4, ())


def _heavy():
    def masked(scores):
        return op.Softmax(scores) @ given("N 2 W 4")

    def scores():
        return given("N 2 W 4") @ given("N 2 4 W")

    yield Misfit(lambda x: x("N B") @ weights(4, 3), 4, (1, 3, 8))
    yield Misfit(lambda x: x("N B") @ given("W 3"), 12, (1, 6, 24))
    yield Misfit(lambda x: x("B K 4") @ given("W 4 3"), 12, (6, 24))
    yield Misfit(lambda x: x("B K 4") @ weights(4, 4, 3), 4, (2, 8))
    yield Misfit(lambda x: op.Gemm(x("N B"), weights(3, 4), transB=1), 4, (1, 8))
    yield Misfit(lambda x: op.Gemm(given("W 4"), weights(4, 3), x("B 3")), 12, (6, 24))
    yield Misfit(lambda x: op.Gemm(x("B 4"), weights(4, 3), given("W 3")), 12, (1, 6))
    yield Misfit(lambda x: given("W 4") @ weights(4, 3) + x("B 3"), 12, (6, 24))
    yield Misfit(lambda x: conv(x("N B H W")), 3, (1, 6))
    yield Misfit(lambda x: conv(x("N 3 B W")), 3, (1, 2))
    yield Misfit(lambda x: conv(conv(x("N 3 B W"), strides=[2, 2]), (4, 4), dilations=[2, 1]), 11, (9, 10))
    yield Misfit(lambda x: conv(given("N 3 H W")) + x("N 4 B 1"), 7, (2, 14))
    yield Misfit(lambda x: op.Relu(conv(given("N 3 H W")) + conv(x("N 3 B W"))), 9, (4, 16))
    yield Misfit(lambda x: op.Concat(conv(given("N 3 H W")), conv(x("N 3 B W")), axis=1), 9, (3, 4, 16))
    yield Misfit(lambda x: op.Flatten(conv(x("N 3 B 3"))) @ weights(8, 2), 4, (3, 6))
    yield Misfit(lambda x: op.ConvTranspose(x("N B H W"), weights(3, 2, 2, 2)), 3, (1, 6))
    yield Misfit(lambda x: masked(scores() + x("N 1 1 B", -1e4)), 12, (6, 11, 24))
    yield Misfit(lambda x: masked(scores() + x("B 1 1 W", -1e4)), 2, (3, 4))
    yield Misfit(lambda x: masked(op.Where(x("N 1 1 B", "shown"), scores(), -np.inf)), 12, (6, 11, 24))
    for call, gates in ((op.LSTM, 4), (op.GRU, 3)):
        matrices = weights(1, gates * 2, 4), weights(1, gates * 2, 2)
        yield Misfit(lambda x, c=call, m=matrices: c(x("K N B"), *m, hidden_size=2), 4, (1, 8))
        yield Misfit(
            lambda x, c=call, m=matrices: c(given("K N 4"), *m, None, None, x("1 B 2"), hidden_size=2), 2, (1, 4)
        )


_POOLS = (op.MaxPool, op.AveragePool)
_PER_AXIS = positive(4), np.zeros(4, np.uint8)
# Light nodes are worth a cut only in a graph that has no heavy ones.
GROUPS = {"light": list(_light()), "heavy": list(_heavy())}


def _form(misfit, length, concealed):
    """A concealed length is one that the analysis cannot trace to an input, so no check of the request covers it."""

    def operand(dims, kind="float"):
        plain = given(dims.replace("B", length), kind)
        return op.Compress(plain, np.ones(64, bool), axis=dims.split().index("B")) if concealed else plain

    return misfit.make(operand)


def answered(backend, group, concealed, at_once=100):
    """The bad requests that were answered by the backend, and the good ones that were then answered wrongly."""
    entries, cases = get_engine(backend.engine).operators, []
    for index, misfit in enumerate(GROUPS[group]):
        needed, refusals = trials.demands(form := _form(misfit, f"B{index}", concealed), OPSET)
        if needed - {"Compress"} <= entries and all(reason.startswith("Compress") for reason in refusals):
            cases.append((f"B{index}", misfit, form))
    assert cases
    batches = (cases[start : start + at_once] for start in range(0, len(cases), at_once))
    return [fault for batch in batches for fault in _faults(backend, batch)]


def _faults(backend, cases):
    graph = Graph([form for _, _, form in cases], OPSET)
    lengths = trials.USUAL | {name: misfit.good for name, misfit, _ in cases}
    good = trials.feed(graph, lengths)
    with trials.Loaded(backend, graph) as loaded:
        assert loaded.made_on_backend() >= set(graph.outputs)
        for name, misfit, form in cases:
            for length in (0, *misfit.bad):
                with suppress(CorepinError):
                    loaded.run(trials.feed(graph, lengths | {name: length}))
                    yield f"{form} was answered with {name} = {length}"
        expected = trials.Reference(graph, backend).answers(good)
        for form, actual, each in zip(graph.forms, loaded.run(good), expected, strict=True):
            if fault := trials.difference(actual, *each):
                yield f"{form} {fault}"
