from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc
import tritonclient.http

from tests.support import real_models
from tests.support.daemon import Daemon, triton_inputs, wait_until
from tests.support.graphs import plain_onnxruntime

MINILM = "all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def daemon():
    with Daemon(f"hf://{real_models.MINILM}", real_models.resnet18()) as started:
        yield started


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1e-4 * np.ptp(expected)


def test_both_models_qualify_for_batching(daemon):
    assert all(row["batching"].startswith("on") for row in daemon.sessions())
    assert daemon.session(MINILM)["pads_lengths"]


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def test_sixteen_clients_with_mixed_lengths_get_what_plain_onnxruntime_gives(daemon, protocol):
    def client_work(number):
        rng, answers = np.random.default_rng(number), []
        with daemon.http_client() if protocol is tritonclient.http else daemon.grpc_client() as client:
            for turn in range(6):
                inputs = real_models.minilm_inputs(
                    int(rng.integers(4, 40)), int(rng.integers(1, 3)), number * 10 + turn
                )
                # A caller's own padding, and a mask that hides everything, which further padding would change.
                inputs["attention_mask"][-1, {0: 0, 1: 3}.get(turn if number < 4 else 9, 99) :] = 0
                answers.append((inputs, client.infer(MINILM, triton_inputs(protocol, inputs))))
        return answers

    batches = daemon.metric("corepin_batch_size_count", model=MINILM)
    with ThreadPoolExecutor(16) as threads:
        answers = [each for work in threads.map(client_work, range(16)) for each in work]
    assert daemon.metric("corepin_batch_size_count", model=MINILM) - batches < len(answers)
    plain = onnxruntime.InferenceSession(str(real_models.minilm()))
    for inputs, answer in answers:
        assert_close(answer.as_numpy("last_hidden_state"), plain.run(None, inputs)[0])


def test_resnet_answers_over_json(daemon):
    image = {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    assert_close(daemon.infer("resnet18", image)["logits"], plain_onnxruntime(real_models.resnet18(), image)["logits"])


def test_a_token_id_out_of_range_or_too_long_a_text_is_the_callers_error(daemon):
    inputs = real_models.minilm_inputs(8)
    inputs["input_ids"][0, 3] = 10**6
    assert daemon.post(MINILM, inputs).status_code == 400
    assert daemon.post(MINILM, real_models.minilm_inputs(600)).status_code == 400


def test_the_race_shows_why_a_backend_won(daemon):
    wait_until(lambda: daemon.session(MINILM)["settled"], timeout=200)
    row = daemon.session(MINILM)
    race = {trial["backend"]: trial for trial in row["race"]}
    assert {"onnxruntime/cpu", "openvino/cpu", "mnn/cpu"} <= race.keys()
    assert all(trial["problem"] or (trial["seconds"] > 0 and trial["error"] <= 1e-4) for trial in race.values())
    assert (
        row["backend"] == "onnxruntime/cpu"
        or race[row["backend"]]["seconds"] <= 0.9 * race["onnxruntime/cpu"]["seconds"]
    )
