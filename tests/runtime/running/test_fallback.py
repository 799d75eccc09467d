"""Each kind of fallback in the library, on real engines."""

import os
import signal
from dataclasses import replace

import numpy as np
import psutil
import pytest

from corepin import BackendConfig, InvalidInputError, ScheduleConfig, Session
from corepin.errors import BackendUnavailableError, RunError
from corepin.running.fallback import FAILURES_TO_BYPASS, FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS, Fallback
from tests.support import faults, mindspore
from tests.support.daemon import wait_until
from tests.support.engines import assert_close, random
from tests.support.faults import LONG, REFERENCE, SHORT
from tests.support.graphs import plain_onnxruntime, save, save_mlp

OPENVINO = ScheduleConfig(engine="openvino")
SCHEDULES = {
    "auto": ScheduleConfig(),
    "all": ScheduleConfig(type="all"),
    "openvino": OPENVINO,
    "low": ScheduleConfig(engine="openvino", backend_config=BackendConfig(precision="low")),
    "mnn without a backup": ScheduleConfig(engine="mnn", backup_type="none"),
}


@pytest.fixture
def pool(tmp_path, monkeypatch):
    from openvino._pyopenvino import InferRequest

    monkeypatch.setattr(InferRequest, "infer", faults.failing_on_short(InferRequest.infer))
    return faults.save_pool(tmp_path / "pool.onnx")


@pytest.mark.parametrize(
    ("save_model", "shape", "schedule", "words"),
    [
        (save_mlp, (2, 8), ScheduleConfig(type="opengl"), "mnn/opengl is unavailable"),
        (save_mlp, (2, 8), ScheduleConfig(engine="openvino", type="metal"), "no build of openvino"),
        (faults.save_determinant, (2, 3, 3), OPENVINO, 'Det node that makes "y" is not on'),
        (faults.save_ill_conditioned, (9, 3), ScheduleConfig(engine="mnn"), "differs from the reference"),
    ],
    ids=["absent", "never offered", "has no eligible node", "fails verification"],
)
def test_the_backup_stands_in_for_a_primary_that_cannot_serve(tmp_path, caplog, save_model, shape, schedule, words):
    path, inputs = save_model(tmp_path / "m.onnx"), {"x": random(*shape)}
    session = Session(path, schedule)
    for _ in range(2):
        answer = session.infer(inputs)
        assert_close(answer.outputs["y"], plain_onnxruntime(path, inputs)["y"])
        assert answer.backend == session.backend == REFERENCE
        assert words in answer.fallback_reason
    assert caplog.text.count("fell back") == 1


def test_without_a_backup_a_primary_that_cannot_serve_is_an_error(tmp_path):
    with pytest.raises(BackendUnavailableError, match=r"differs from the reference.*backup_type is none"):
        Session(faults.save_ill_conditioned(tmp_path / "m.onnx"), ScheduleConfig(engine="mnn", backup_type="none"))


def test_a_failed_run_is_answered_by_the_backup(pool, caplog):
    session = Session(pool, OPENVINO)
    answer = session.infer(SHORT)
    assert (answer.outputs["y"].item(), answer.backend) == (5, REFERENCE)
    assert "openvino/cpu failed" in answer.fallback_reason
    after = session.infer(LONG)
    assert (after.backend, after.fallback_reason) == ("openvino/cpu", None)
    assert [record.model for record in caplog.records if "fell back" in record.message] == ["pool"]


def test_without_a_backup_a_failed_run_is_an_error(pool):
    session = Session(pool, OPENVINO.with_backup_type("none"))
    with pytest.raises(RunError):
        session.run(SHORT)
    assert session.infer(LONG).backend == "openvino/cpu"


def test_after_repeated_failures_requests_bypass_the_primary_and_then_return(pool):
    session = Session(pool, OPENVINO)
    wait_until(lambda: [session.infer(x).backend for x in [SHORT] * FAILURES_TO_BYPASS + [LONG]][-1] == REFERENCE)
    wait_until(lambda: session.infer(LONG).backend == "openvino/cpu")
    assert session.infer(LONG).fallback_reason is None


def test_a_bypassed_primary_is_tried_less_and_less_often_until_it_answers(pool):
    plan, now = Session(pool, OPENVINO).plan, 0.0
    fallback, tried = Fallback("pool", plan, lambda: now), []
    while now < 100:
        if fallback.bypass() is None:
            tried.append(now)
            fallback.answered(fallback.after(plan.primaries[0], RunError("broken")))
        now += 0.125
    waits = np.diff(tried[FAILURES_TO_BYPASS - 1 :]).tolist()
    assert waits == sorted(waits)
    assert (waits[0], waits[-1]) == (FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
    fallback.answered(None)
    assert fallback.bypass() is None


def test_an_engines_message_reaches_the_log_without_values_and_other_callers_not_at_all(pool, caplog):
    plan = Session(pool, OPENVINO).plan
    fallback = Fallback("pool", plan, lambda: 0.0)
    for _ in range(FAILURES_TO_BYPASS):
        fallback.answered(fallback.after(plan.primaries[0], RunError("no row 31337")))
    assert "no row #" in caplog.text
    assert "no row" not in fallback.bypass().reason


def test_a_failing_backup_ends_the_request(pool):
    plan = Session(pool, OPENVINO).plan
    error = RunError("broken")
    assert Fallback("pool", replace(plan, backup=plan.primaries[0])).after(plan.primaries[0], error) is error


def test_inputs_that_no_backend_can_run_are_the_callers_fault_and_trip_nothing(tmp_path, caplog):
    path = save(tmp_path / "m.onnx", "g (float[N, A] a, float[N, B] b) => (float[N, C] y) { y = Add(a, b) }")
    session = Session(path, OPENVINO)
    for _ in range(2 * FAILURES_TO_BYPASS):
        with pytest.raises(InvalidInputError):
            session.run({"a": random(1, 2), "b": random(1, 3)})
    assert session.infer({"a": random(1, 2), "b": random(1, 2)}).backend == "openvino/cpu"
    assert not caplog.records


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_no_schedule_lets_an_engines_shortcuts_change_an_answer(tmp_path, caplog, schedule):
    path = faults.save_shortcuts(tmp_path / "m.onnx")
    session = Session(path, schedule)
    assert session.fallback_reason is None
    for inputs in (*faults.WIDE_INTEGERS, *faults.NOT_FINITE):
        answer = session.infer(inputs)
        np.testing.assert_equal(answer.outputs, plain_onnxruntime(path, inputs))
        assert answer.backend == (session.backend if np.isfinite(inputs["x"]).all() else REFERENCE)
    for inputs in faults.BAD_IDS:
        with pytest.raises(InvalidInputError):
            session.run(inputs)
    answer = session.infer(faults.ORDINARY)
    np.testing.assert_equal(answer.outputs, plain_onnxruntime(path, faults.ORDINARY))
    assert (answer.backend, answer.fallback_reason) == (session.backend, None)
    assert not caplog.records


@pytest.mark.parametrize("engine", ["openvino", "mnn"])
def test_an_image_smaller_than_a_window_is_an_error_though_the_engine_would_answer(tmp_path, engine):
    text = "g (float[N, 1, H, W] x) => (float[N, 2, A, B] y) { y = Conv<kernel_shape=[3, 3]>(x, w) }"
    session = Session(save(tmp_path / "m.onnx", text, w=random(2, 1, 3, 3)), ScheduleConfig(engine=engine))
    with pytest.raises(InvalidInputError):
        session.run({"x": random(1, 1, 2, 8)})
    assert session.infer({"x": random(1, 1, 4, 9)}).backend == f"{engine}/cpu"


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_model_that_computes_in_float64_runs_on_the_reference(tmp_path, name):
    answer = Session(faults.save_doubles(tmp_path / "m.onnx"), SCHEDULES[name]).infer({"x": np.array([1 + 1e-12])})
    assert (answer.outputs["y"].item(), answer.backend) == (2 + 2e-12, REFERENCE)
    assert (answer.fallback_reason is None) is (name in ("auto", "all"))


@pytest.mark.tools
def test_when_an_engines_process_dies_the_backup_answers_and_the_engine_returns(tmp_path, monkeypatch):
    for name, value in mindspore.environment().items():
        monkeypatch.setenv(name, value)
    path, inputs = save_mlp(tmp_path / "m.onnx"), {"x": random(2, 8)}
    others = set(psutil.Process().children())
    with Session(path, ScheduleConfig(engine="mindspore-lite")) as session:
        (bridge,) = set(psutil.Process().children()) - others
        os.kill(bridge.pid, signal.SIGKILL)
        answers = [session.infer(inputs) for _ in range(2)]
    assert [each.backend for each in answers] == [REFERENCE, "mindspore-lite/cpu"]
    for each in answers:
        assert_close(each.outputs["y"], plain_onnxruntime(path, inputs)["y"])
