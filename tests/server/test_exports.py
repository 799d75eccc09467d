"""Text encoders as PyTorch's exporters and onnxruntime's optimizer write them, served with no help."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from operator import attrgetter

import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.support.daemon import Daemon, triton_inputs, wait_until
from tests.support.exports import EXPORTS, FUSED, POSITIONS, VOCABULARY, model_file
from tests.support.models import write

pytestmark = pytest.mark.tools

CALLERS = 16
LOCAL_REACH = 64
"""A caller's padding beyond this has nothing to attend to in ModernBERT's local layers."""
OPENVINO = {"backend": "openvino/cpu"}
# By default a timing at load sizes the batches, and may leave no room for two long texts.
CONFIGURATION = """
    batching: {max_batch_size: 16}
    schedules:
      default: {engine: onnxruntime}
      openvino: {engine: openvino}
      low: {engine: openvino, backend_config: {precision: low}}
"""


def serve(repository, configuration=None):
    for export in (*EXPORTS, *FUSED):
        assert model_file(export).exists(), f"{export.name} is missing; run scripts/install-exports.sh"
        folder = repository / export.name
        folder.mkdir()
        (folder / "model.onnx").symlink_to(model_file(export))
        if configuration:
            write(folder / "corepin.yaml", configuration)
    # With a lane for every caller, nothing would wait to be batched.
    return Daemon("--model-repository", repository, "--model-control-mode", "explicit", "--cpus", 2)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("defaults")) as started:
        yield started


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("configured"), CONFIGURATION) as started:
        yield started


@pytest.fixture(scope="module", params=[*EXPORTS, *FUSED], ids=attrgetter("name"))
def export(request, daemon, configured):
    """Each export is served in turn: all at once would take dozens of workers."""

    def control(action):
        for each in (daemon, configured):
            each.http.post(f"/v2/repository/models/{request.param.name}/{action}").raise_for_status()

    control("load")
    # A race that ends later moves the session to another worker.
    wait_until(lambda: "not finished" not in daemon.session(request.param.name)["why"], timeout=200)
    yield request.param
    control("unload")


@lru_cache(1)
def plain(export):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(model_file(export)), options, ["CPUExecutionProvider"])


def text(export, length, rows=1, own_padding=0):
    rng = np.random.default_rng(length)
    ids = rng.integers(5, VOCABULARY, (rows, length))
    mask = np.ones_like(ids)
    ids[-1, length - own_padding :], mask[-1, length - own_padding :] = export.pad_id, 0
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": mask * (np.arange(length) > length // 2)}
    return {each.name: inputs[each.name] for each in plain(export).get_inputs()}


def short_texts(export):
    return [
        text(export, 3 + caller, rows=1 + (caller % 5 == 4), own_padding=caller // 2 if caller % 3 == 1 else 0)
        for caller in range(CALLERS)
    ]


def long_texts(export):
    # ModernBERT's local attention has no real token in sight from 64 positions into a caller's own padding.
    return [text(export, 170 + caller, own_padding=(120, 0, 9)[caller % 3]) for caller in range(CALLERS)]


def mixed_texts(export):
    lengths = (1, 2, 20, 21, 23, 31, 33, 47, 63, 65, 66, 127, 129, 159, 161, POSITIONS)
    return [text(export, length, own_padding=length // 3 * (caller % 2)) for caller, length in enumerate(lengths)]


def call_together(daemon, export, schedule, requests):
    """Each request's answer or error, from a caller of its own. Half of them speak REST and half gRPC."""

    def call(caller):
        protocol = tritonclient.grpc if caller % 2 else tritonclient.http
        with daemon.grpc_client() if caller % 2 else daemon.http_client(network_timeout=120) as client:
            try:
                inputs = triton_inputs(protocol, requests[caller])
                return client.infer(export.name, inputs, parameters={"schedule": schedule})
            except InferenceServerException as error:
                return error

    # The small models answer faster than callers can ask, so the worker is held until a queue has formed.
    with ThreadPoolExecutor(len(requests)) as threads:
        worker = daemon.signal_worker(export.name, signal.SIGSTOP, schedule)
        try:
            calls = [threads.submit(call, caller) for caller in range(len(requests))]
            wait_until(
                lambda: (
                    daemon.session(export.name, schedule)["queue_depth"] + sum(each.done() for each in calls)
                    >= len(requests) // 2
                )
            )
        finally:
            os.kill(worker, signal.SIGCONT)
        return [each.result() for each in calls]


def origin(answer):
    if isinstance(answer, tritonclient.http.InferResult):
        return answer.get_response()["parameters"]
    return {name: value.string_param for name, value in answer.get_response().parameters.items()}


def assert_right(export, requests, answers, tolerance=1e-4):
    for inputs, answer in zip(requests, answers, strict=True):
        assert not isinstance(answer, Exception), answer
        for output, expected in zip(plain(export).get_outputs(), plain(export).run(None, inputs), strict=True):
            about = f"{output.name} for {inputs['attention_mask'].sum(1)} real tokens of {inputs['input_ids'].shape}"
            np.testing.assert_allclose(
                answer.as_numpy(output.name), expected, tolerance, tolerance, False, about, strict=True
            )


def executions(daemon, export):
    with daemon.http_client() as client:
        return client.get_inference_statistics(export.name)["model_stats"][0]["execution_count"]


def serve_texts(daemon, export, schedule, texts, batched):
    requests, before = texts(export), executions(daemon, export)
    answers = call_together(daemon, export, schedule, requests)
    assert_right(export, requests, answers)
    # No two requests have the same length, so those that shared a batch were padded.
    assert not batched or executions(daemon, export) - before < len(requests), "every request ran alone"
    return answers


def serve_with_bad_requests(daemon, export, schedule):
    requests = short_texts(export)
    refused = [8, 9]
    for caller in refused:
        requests[caller]["input_ids"][0, 1] = 10**6
    requests[12], requests[13] = text(export, POSITIONS + 1), text(export, POSITIONS + 2)
    # Rotary positions have no table to run out of.
    if not export.name.startswith("modernbert"):
        refused += [12, 13]
    answers = call_together(daemon, export, schedule, requests)
    for caller in reversed(refused):
        error, _ = answers.pop(caller), requests.pop(caller)
        assert isinstance(error, InferenceServerException), f"caller {caller} got an answer"
        assert error.status() in ("400", "StatusCode.INVALID_ARGUMENT"), error
    assert_right(export, requests, answers)
    return answers


def opened(daemon, export, schedule):
    daemon.infer(export.name, text(export, 8), schedule=schedule)
    return daemon.session(export.name, schedule)


every_mix = pytest.mark.parametrize("texts", [short_texts, long_texts, mixed_texts])
unfused = pytest.mark.parametrize("export", EXPORTS, indirect=True, ids=attrgetter("name"))


def test_it_batches_and_pads(daemon, export):
    session = daemon.session(export.name)
    assert session["batching"].startswith("on"), session["batching"]
    assert session["pads_lengths"], session["batching"]


@every_mix
def test_sixteen_callers_get_what_plain_onnxruntime_gives(daemon, export, texts):
    serve_texts(daemon, export, "default", texts, batched=texts is short_texts)


def test_long_texts_share_batches_too(configured, export):
    serve_texts(configured, export, "default", long_texts, batched=True)


def test_a_bad_id_or_too_long_a_text_fails_only_its_caller(daemon, export):
    serve_with_bad_requests(daemon, export, "default")


@unfused
def test_openvino_serves_and_pads_it(configured, export):
    session = opened(configured, export, "openvino")
    assert (session["fallback_reason"], session["backend"]) == (None, "openvino/cpu")
    assert session["pads_lengths"], session["batching"]


@unfused
@every_mix
def test_sixteen_callers_get_the_same_from_openvino(configured, export, texts):
    opened(configured, export, "openvino")
    answers = serve_texts(configured, export, "openvino", texts, batched=texts is not mixed_texts)
    for inputs, answer in zip(texts(export), answers, strict=True):
        if export.name.startswith("modernbert") and (inputs["attention_mask"] == 0).sum(-1).max() > LOCAL_REACH:
            assert "masks a whole row" in origin(answer)["fallback_reason"]
        else:
            assert origin(answer) == OPENVINO


@unfused
def test_openvino_keeps_serving_those_beside_a_bad_request(configured, export):
    opened(configured, export, "openvino")
    for answer in serve_with_bad_requests(configured, export, "openvino"):
        assert origin(answer) == OPENVINO


@unfused
def test_low_precision_is_accepted(configured, export):
    session = opened(configured, export, "low")
    assert (session["fallback_reason"], session["backend"]) == (None, "openvino/cpu")
    requests = short_texts(export)
    answers = call_together(configured, export, "low", requests)
    assert_right(export, requests, answers, tolerance=0.1)
    for answer in answers:
        assert origin(answer) == OPENVINO
