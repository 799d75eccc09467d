from pathlib import Path

import numpy as np
import pytest

from corepin import ScheduleConfig, Session
from corepin.cache import Cache
from corepin.errors import ConfigError
from corepin.model import open_model
from corepin.planning import devices
from corepin.planning.planner import make_plan, settle_plan
from corepin.settings import Batching, ModelSettings, Verification
from tests.support import faults, real_models
from tests.support.engines import random
from tests.support.faults import REFERENCE
from tests.support.graphs import save, save_mlp
from tests.support.models import write

AUTO, OPENVINO = ScheduleConfig(), ScheduleConfig(engine="openvino")
HAS_BFLOAT16 = bool({"avx512_bf16", "amx_bf16"} & set(Path("/proc/cpuinfo").read_text().split()))


def plan_for(path, schedule=AUTO, race_seconds=200, cache=None, **settings):
    arguments = (open_model(path), schedule, ModelSettings(**settings), cache or Cache())
    plan = make_plan(*arguments)
    return settle_plan(plan, *arguments, race_seconds) if race_seconds else plan


def trials_of(plan):
    return {str(trial.target): trial for trial in plan.trials}


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    installation = faults.FaultyOpenVino(tmp_path / "faulty")
    monkeypatch.syspath_prepend(installation.folder)
    return installation


def test_the_fastest_verified_backend_wins_and_the_verdict_is_kept_by_content(tmp_path):
    path = faults.save_chain(tmp_path / "first.onnx")
    plan = plan_for(path)
    assert [str(each) for each in plan.primaries] == ["openvino/cpu"]
    assert {REFERENCE, "openvino/cpu", "mnn/cpu"} <= trials_of(plan).keys()
    assert all(trial.problem or (trial.seconds > 0 and trial.error <= 1e-4) for trial in plan.trials)
    # A second race could not repeat the timings to the last digit.
    session = Session(path.rename(tmp_path / "second.onnx"), AUTO.with_num_threads(1))
    assert (session.plan, session.backend) == (plan, "openvino/cpu")
    assert not plan_for(faults.save_chain(tmp_path / "second.onnx", 99), race_seconds=0).settled


def test_a_verdict_is_for_one_cpu_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    path, cache = save_mlp(tmp_path / "m.onnx"), Cache(tmp_path / "cache")
    plan_for(path, cache=cache)
    (verdict,) = (cache.root / "plans").glob("*/*.json")
    verdict.write_text("{")
    assert plan_for(path, cache=cache) == plan_for(path, cache=cache)
    monkeypatch.setattr(devices, "cpu_identity", lambda: "another CPU")
    plan_for(path, cache=cache)
    assert len(list((cache.root / "plans").glob("*/*.json"))) == 2


def test_a_model_too_fast_to_gain_skips_the_race(tmp_path):
    plan = plan_for(save_mlp(tmp_path / "m.onnx"))
    assert (list(trials_of(plan)), plan.why) == ([REFERENCE], "too fast for another backend to gain")


def test_a_candidate_that_crashes_just_loses(tmp_path, faulty):
    faulty.start("crash")
    plan = plan_for(faults.save_chain(tmp_path / "m.onnx", 90))
    assert "SIGSEGV" in trials_of(plan)["openvino/cpu"].problem
    assert trials_of(plan)["mnn/cpu"].problem is None
    assert (plan.fallback_reason, plan.settled) == (None, True)


def test_a_race_that_timed_out_is_not_a_loss(tmp_path, faulty):
    faulty.start("hang")
    path = faults.save_chain(tmp_path / "m.onnx", 91)
    for _ in range(2):
        plan = plan_for(path, race_seconds=2)
        assert ("openvino/cpu" in map(str, plan.primaries), plan.settled) == (False, False)
    faulty.stop("hang")
    plan = plan_for(path)
    assert (str(plan.primaries[0]), plan.settled) == ("openvino/cpu", True)


def test_the_reference_serves_until_the_race_and_its_batching_stays(tmp_path):
    path, cache = faults.save_chain(tmp_path / "m.onnx"), Cache(tmp_path / "cache")
    first = plan_for(path, race_seconds=0, cache=cache)
    assert (first.primaries, first.settled, first.fallback_reason) == ((first.reference,), False, None)
    assert plan_for(path, race_seconds=0, cache=cache) == first
    settled = plan_for(path, cache=cache)
    assert (settled.settled, settled.batching) == (True, first.batching)
    assert plan_for(path, race_seconds=0, cache=cache) == settled


def test_what_is_known_of_devices_is_kept_until_the_machine_changes(tmp_path, faulty, monkeypatch):
    cache, backends = (
        Cache(tmp_path / "cache"),
        [each for each in devices.all_backends() if str(each) == "openvino/cpu"],
    )
    assert list(devices.why_unavailable(backends, cache).values()) == [None]
    faulty.start("refuse")
    assert list(devices.why_unavailable(backends, cache).values()) == [None]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "damaged" in devices.why_unavailable(backends, cache)[backends[0]]


def test_a_looser_tolerance_admits_a_backend(tmp_path):
    path = faults.save_ill_conditioned(tmp_path / "m.onnx")
    plan = plan_for(path, ScheduleConfig(engine="mnn"), verification=Verification(tolerance=1e6))
    assert (str(plan.primaries[0]), plan.fallback_reason) == ("mnn/cpu", None)
    assert trials_of(plan)["mnn/cpu"].error > 5e-3


def test_the_users_samples_verify_a_model_that_refuses_generated_inputs(tmp_path):
    text = "g (float[N, L] x) => (float[M, 37] y) { r = Relu(x) y = Reshape(r, shape) }"
    path = save(tmp_path / "m.onnx", text, shape=np.array([-1, 37]))
    assert "no valid input" in plan_for(path).why
    assert "samples.npz" in Session(path, OPENVINO).fallback_reason
    np.savez(tmp_path / "samples.npz", x=random(3, 74).astype(np.float64))
    assert Session(path, OPENVINO).backend == "openvino/cpu"


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"z": random(1, 8)}, "one array per input"),
        ({"x": random(2, 7)}, r"takes \[-1, 8\]"),
        ({"x": np.array([["a"] * 8])}, "takes FP32"),
        ({"x": random(0, 8)}, "at least one"),
    ],
)
def test_wrong_samples_are_refused_with_the_reason(tmp_path, arrays, words):
    np.savez(tmp_path / "samples.npz", **arrays)
    with pytest.raises(ConfigError, match=words):
        Session(save_mlp(tmp_path / "m.onnx"))


@pytest.mark.parametrize(("enabled", "batched"), [("auto", False), (True, True)])
def test_a_python_model_that_is_not_retry_safe_is_never_probed_and_batched_only_on_demand(tmp_path, enabled, batched):
    source = """
        from corepin import TensorSpec

        class Model:
            inputs = outputs = [TensorSpec("x", "FP32", [-1])]
            keeps_rows_apart = True

            def run(self, inputs):
                open(__file__ + ".ran", "w").close()
                return inputs
    """
    path = write(tmp_path / "model.py", source)
    plan = plan_for(path, AUTO.with_precision("low"), batching=Batching(enabled=enabled))
    assert plan.batching.enabled is batched
    assert batched or "retry_safe" in plan.batching.reason
    assert (plan.recipe, plan.primaries) == (None, (plan.reference,))
    assert not (tmp_path / "model.py.ran").exists()


@pytest.mark.parametrize("model", [real_models.minilm, real_models.resnet18])
@pytest.mark.slow
def test_low_precision_is_bfloat16_where_the_cpu_has_it_and_passes_verification(model):
    plan = plan_for(model(), OPENVINO.with_precision("low"), batching=Batching(enabled=False))
    assert (str(plan.primaries[0]), plan.fallback_reason) == ("openvino/cpu", None)
    assert trials_of(plan)["openvino/cpu"].error > 1e-4 or not HAS_BFLOAT16
