"""Random branching graphs, cut at random places. COREPIN_TEST_SEEDS sets how many."""

import itertools
import os

import numpy as np
import pytest

from corepin import EngineKernel, ScheduleConfig
from corepin.engines import Backend, LoadOptions
from corepin.model import open_model
from corepin.running.target import Target, load_target
from corepin.schedule import EngineName, ForwardType
from tests.support.graphs import plain_onnxruntime, save

SHAPE = "float[N, 3, H, 4]"
STATEMENTS = [
    "{y} = Relu({a})",
    "{y} = Tanh({a})",
    "{y} = Add({a}, {b})",
    "{y} = Sub({a}, {b})",
    "{y} = Mul({a}, scale)",
    "{y} = MatMul({a}, dense)",
    "{y} = Softmax<axis = 1>({a})",
    "{y} = Conv<pads = [1, 1, 1, 1]>({a}, filters)",
    "{y}_w = Identity(filters) {y} = Conv<pads = [1, 1, 1, 1]>({a}, {y}_w)",
    "{y}_c = Constant<value = float {{0.5}}>() {y} = Add({a}, {y}_c)",
    "{y}_s = Shape({a}) {y}_f = Flatten({b}) {y} = Reshape({y}_f, {y}_s)",
    "{y}_t = Transpose<perm = [0, 2, 3, 1]>({a}) {y}_n = Neg({y}_t) {y} = Transpose<perm = [0, 3, 1, 2]>({y}_n)",
    "{y}_l, {y}_r = Split<axis = 3>({a}) {y} = Concat<axis = 3>({y}_r, {y}_l)",
    "{y}_m = Greater(x, scale) {y} = Where({y}_m, {a}, {b})",
    """{y} = If(flag) <then_branch = t () => (SHAPE {y}_t) {{ {y}_t = Neg({a}) }},
                       else_branch = e () => (SHAPE {y}_e) {{ {y}_e = Mul({b}, scale) }}>""",
    """{y} = Loop(twice, yes, {a}) <body = l (int64 {y}_i, bool {y}_go, SHAPE {y}_v) => (bool {y}_on, SHAPE {y}_w) {{
           {y}_on = Identity({y}_go) {y}_w = Add({y}_v, {b}) }}>""",
]


def random_graph(path, rng):
    tensors, lines = ["x"], []
    for index in range(rng.integers(6, 14)):
        a, b = rng.choice(tensors[-3:]), rng.choice(tensors)
        lines.append(str(rng.choice(STATEMENTS)).format(y=f"t{index}", a=a, b=b))
        tensors.append(f"t{index}")
    outputs = ", ".join(f"SHAPE {name}" for name in dict.fromkeys([tensors[-1], *rng.choice(tensors[1:], 3)]))
    return save(
        path,
        "g (SHAPE x, bool flag) => ({}) {{ {} }}".format(outputs, "\n".join(lines)).replace("SHAPE", SHAPE),
        scale=np.float32([0.5, -1, 0.25, 1]),
        dense=rng.uniform(-0.5, 0.5, (4, 4)).astype(np.float32),
        filters=rng.uniform(-0.3, 0.3, (3, 3, 3, 3)).astype(np.float32),
        twice=np.int64(2),
        yes=np.bool_(True),
    )


class RandomCuts:
    def __init__(self, rng):
        self.rng = rng

    def build(self, model):
        cuts = sorted(self.rng.choice(len(model) + 1, 6, replace=False))
        for start, end in reversed(list(itertools.pairwise(cuts))):
            operators = {node.op_type for node in model.nodes[start:end]}
            # MNN's converter cannot take every body, and a refusal would leave nothing to compare.
            engines = ["onnxruntime", "openvino"] + ["mnn"] * operators.isdisjoint({"If", "Loop"})
            model.replace(start, end, EngineKernel(str(self.rng.choice(engines))))
        for node in model:
            if function := {"Tanh": np.tanh, "Neg": np.negative}.get(node.op_type):
                model.replace(model.index(node), model.index(node) + 1, function)


@pytest.mark.parametrize("seed", range(int(os.environ.get("COREPIN_TEST_SEEDS", "12"))))
def test_a_graph_cut_anywhere_matches_the_whole(tmp_path, seed):
    rng = np.random.default_rng(seed)
    path = random_graph(tmp_path / "m.onnx", rng)
    delegates = ScheduleConfig(delegates=[RandomCuts(rng)]).delegates
    target = Target(Backend(EngineName.ONNXRUNTIME, ForwardType.CPU), delegates=delegates)
    network = load_target(open_model(path), target, LoadOptions())
    run = network.open_lane()
    for rows, height, flag in [(1, 5, True), (3, 2, False), (1, 5, False)]:
        inputs = {"x": rng.standard_normal((rows, 3, height, 4), np.float32), "flag": np.array(flag)}
        expected = plain_onnxruntime(path, inputs)
        for names in (list(expected), list(expected)[-1:]):
            for name, actual in zip(names, run(inputs, names), strict=True):
                np.testing.assert_allclose(actual, expected[name], rtol=1e-3, atol=1e-3, strict=True)
