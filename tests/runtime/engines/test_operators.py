"""Every entry on every list has a case, and OpenVINO passes its own. The other engines have a file each."""

import numpy as np
import pytest

from corepin.delegates.cutting import cut
from corepin.engines import get_engine
from corepin.graph.eligibility import Eligibility, Shapes
from corepin.graph.load import load_graph
from corepin.model import open_model
from tests.support import real_models
from tests.support.operators import compositions, misfits, trials
from tests.support.operators.forms import GROUPS
from tests.support.operators.terms import Graph, given, op, weights
from tests.support.operators.trials import OPENVINO

BACKENDS = (OPENVINO, trials.MNN, trials.MINDSPORE_LITE, trials.VULKAN)
REPEATS = ("Boolean moves", "operator set 7", "operator set 11", "operator set 20", "patterns")
"""Groups of operators that others cover too. They run with the slow tests, to keep the quick ones quick."""
needs_openvino = pytest.mark.skipif(
    get_engine(OPENVINO.engine).version() is None, reason="OpenVINO has no wheel for this platform"
)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_every_entry_has_a_case_that_its_engine_runs(backend):
    listed = get_engine(backend.engine).operators
    cases = [entries for group in GROUPS for _, entries in trials.cases(group) if entries <= listed]
    assert listed.difference(*cases) == set()


@pytest.mark.parametrize("model", [real_models.minilm, real_models.resnet18])
def test_every_engine_gets_all_the_products_of_a_real_model_in_one_partition(model):
    graph = load_graph(open_model(model()))
    products = {node for node in graph.graph if node.op_type in ("MatMul", "Gemm", "Conv")}
    for backend in BACKENDS:
        entries = get_engine(backend.engine).operators
        stages = cut(list(graph.graph), Eligibility(graph, Shapes(graph), entries, set(graph.graph.outputs), ()))
        assert products <= set(stages[1]), backend


@pytest.mark.parametrize("values", ["scale 1e-06", "scale 1", "scale 1e+06"])
@pytest.mark.parametrize(
    ("form", "spoil"),
    [
        (op.Transpose(given("N K")), lambda y: np.nextafter(y, np.inf)),
        (given("N K") * given("N K"), lambda y: y * np.float32(1.0001)),
        (given("N 16") @ weights(16, 8), lambda y: y + np.abs(y).max() * np.float32(1e-4)),
        (op.Sigmoid(given("N K")), lambda y: y + np.float32(2e-5)),
    ],
    ids=["move", "product", "sum", "function"],
)
def test_the_tolerance_lets_no_small_error_through(form, spoil, values):
    graph = Graph([form])
    ((right, tolerance),) = trials.Reference(graph, OPENVINO).answers(trials.feed(graph, trials.USUAL, values))
    assert trials.difference(right, right, tolerance) is None
    assert trials.difference(spoil(right), right, tolerance)


@needs_openvino
@pytest.mark.parametrize(
    "group", [pytest.param(name, marks=[pytest.mark.tools] * (name in REPEATS)) for name in GROUPS]
)
def test_each_form_is_answered_as_the_reference_answers_it(group):
    assert trials.wrong_answers_in(OPENVINO, group) == []


@needs_openvino
@pytest.mark.tools
@pytest.mark.parametrize("concealed", [False, True])
@pytest.mark.parametrize("group", misfits.GROUPS)
def test_what_does_not_fit_is_never_answered(group, concealed):
    # OpenVINO compiles again after every failure, so its graphs are kept small.
    assert misfits.answered(OPENVINO, group, concealed, at_once=2) == []


@needs_openvino
@pytest.mark.tools
def test_random_compositions_are_answered_as_the_reference_answers_them():
    assert compositions.wrong_answers(OPENVINO, seed=0) == []
