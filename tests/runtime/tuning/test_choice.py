from dataclasses import replace

import pytest

from corepin import ScheduleConfig
from corepin.running.batch import BatchPlan
from corepin.schedule import EngineName
from corepin.settings import Batching, ModelSettings
from corepin.tuning import choice
from corepin.tuning.accuracy import Accuracy
from corepin.tuning.choice import Limits, Result, Speed, Variant, Weights

PLAIN = Variant(EngineName.ONNXRUNTIME)
OPENVINO = Variant(EngineName.OPENVINO)
HALF = Variant(EngineName.OPENVINO, half_floats=True)
INT8 = Variant(EngineName.OPENVINO, Weights.INT8)
ON, OFF = BatchPlan(True, ""), BatchPlan(False, "")
SETTINGS = ModelSettings({"default": ScheduleConfig(), "other": ScheduleConfig(engine="mnn")})


def result(variant, rate, error=0.0, p99=1.0, batch=1, threads=1, drift=0.0):
    return Result(variant, Accuracy(error, 2 * error), drift, Speed(threads, 2 // threads, batch, rate, p99))


RESULTS = [result(PLAIN, 100), result(HALF, 200, 0.004), result(INT8, 300, 0.03)]


@pytest.mark.parametrize(("budget", "variant"), [(None, PLAIN), (0, PLAIN), (0.004, HALF), (0.029, HALF), (0.1, INT8)])
def test_the_fastest_within_the_error_budget_wins(budget, variant):
    assert choice.winner(RESULTS, Limits(budget)).variant == variant


def test_without_a_budget_the_worst_sample_counts():
    assert not Limits().is_accurate(Accuracy(error=1e-6, worst=1e-3))
    assert Limits(1e-4).is_accurate(Accuracy(error=1e-6, worst=1e-3))


@pytest.mark.parametrize(
    "rival",
    [result(OPENVINO, 104), result(INT8, 104, 0.03), result(PLAIN, 104, batch=8), result(PLAIN, 104, threads=2)],
)
def test_a_gain_within_noise_does_not_beat_the_plainest_setting(rival):
    assert choice.winner([rival, RESULTS[0]], Limits(1)) == RESULTS[0]
    faster = replace(rival, speed=replace(rival.speed, rate=110))
    assert choice.winner([faster, RESULTS[0]], Limits(1)) == faster


def test_a_p99_limit_gives_up_throughput_and_can_rule_everything_out():
    results = [result(PLAIN, 100, p99=20), result(PLAIN, 150, p99=90, batch=8), result(PLAIN, 80, p99=12, threads=2)]
    assert [choice.winner(results, Limits(p99_ms=limit)) for limit in (20, 100, 15, 5)] == [*results, None]


def test_the_suggested_flags_admit_the_result():
    slow = result(INT8, 300, error=0.03121, p99=12.01)
    assert Limits(0.01, 5).flags_to_admit(slow) == "--max-error 0.032 --p99-ms 13"
    assert Limits(0.032, 13).flags_to_admit(slow) == ""


def test_it_suggests_only_what_no_faster_variant_beats_on_error():
    beaten = result(Variant(EngineName.MNN, Weights.INT8), 250, 0.05)
    assert choice.faster_outside([*RESULTS, beaten], Limits(), RESULTS[0]) == RESULTS[:0:-1]


def test_fewer_layers_are_quantised_only_where_int8_would_lead_but_for_its_error():
    results = [*RESULTS, result(Variant(EngineName.MNN, Weights.INT8), 150, 0.03)]
    assert choice.worth_quantizing_partly(results, Limits(0.01)) == [replace(INT8, weights=Weights.PARTLY_INT8)]
    assert choice.worth_quantizing_partly(results, Limits(0.03)) == []


def test_threads_are_tried_for_the_accurate_variants_near_the_lead():
    near = result(OPENVINO, 170)
    assert choice.contenders([*RESULTS, near], Limits(0.01)) == [RESULTS[1], near]


@pytest.mark.parametrize(("cores", "counts"), [(1, []), (2, [2]), (6, [2, 6]), (7, [7]), (16, [2, 4, 8, 16])])
def test_thread_counts_leave_no_core_idle(cores, counts):
    assert choice.thread_counts(cores) == counts


@pytest.mark.parametrize(
    ("cpu", "halved"),
    [("x86_64; avx2 f16c", []), ("x86_64; avx2 avx512_bf16", ["openvino"]), ("aarch64; asimdhp", ["openvino", "mnn"])],
)
def test_16_bit_floats_are_tried_only_where_they_change_something(cpu, halved):
    engines = [EngineName.ONNXRUNTIME, EngineName.OPENVINO, EngineName.MNN]
    tried = choice.variants(engines, Weights.ORIGINAL, choice.half_float_engines(cpu))
    assert [each.engine for each in tried] == engines + halved
    assert [each.engine for each in tried if each.half_floats] == halved


def test_the_settings_name_the_winner_and_keep_the_other_schedules():
    tuned = choice.tuned_settings(SETTINGS, result(HALF, 1, batch=8, threads=2), ON, ON)
    wanted = ScheduleConfig(type="cpu", engine="openvino", num_threads=2).with_precision("low")
    assert tuned == ModelSettings({**SETTINGS.schedules, "default": wanted}, Batching(max_batch_size=8))


def test_a_winner_at_full_precision_takes_back_the_users_low_precision():
    assert PLAIN.schedule(ScheduleConfig().with_precision("low")).backend_config.precision == "normal"


def test_int8_batches_only_if_the_original_did():
    assert choice.tuned_settings(SETTINGS, result(INT8, 1, batch=4), ON, OFF).batching == Batching(True, 4)
    assert choice.tuned_settings(SETTINGS, result(INT8, 1), OFF, OFF).batching == Batching()


@pytest.mark.parametrize(("drift", "tolerance"), [(1e-3, None), (0.0151, 0.031)])
def test_the_tolerance_widens_only_as_far_as_the_engines_differ(drift, tolerance):
    assert choice.tuned_settings(SETTINGS, result(INT8, 1, drift=drift), ON, ON).verification.tolerance == tolerance
