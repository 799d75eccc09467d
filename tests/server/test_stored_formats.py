"""Files as release 0.1.0 wrote or read them. Never regenerate these: every later release must open them whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.daemon import Daemon
from tests.support.engines import assert_close, random
from tests.support.graphs import plain_onnxruntime, save_mlp

STORED = Path(__file__).parents[1] / "data" / "format-1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    copy = shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "models")
    save_mlp(copy / "every-key" / "model.onnx")
    return copy


@pytest.fixture(scope="module")
def daemon(folder):
    with Daemon(folder) as started:
        yield started


def test_a_tuned_folder_serves_as_it_was_tuned(daemon, folder):
    row, inputs = daemon.session("tuned"), {"image": np.load(folder / "tuned" / "samples.npz")["image"][:3]}
    assert (row["backend"], row["fallback_reason"], row["max_batch_size"]) == ("onnxruntime/cpu", None, 8)
    expected = plain_onnxruntime(folder / "tuned" / "model.onnx", inputs)["scores"]
    assert_close(daemon.infer("tuned", inputs)["scores"], expected)


def test_every_key_of_a_settings_file_still_takes_effect(daemon, folder):
    default, split = daemon.session("every-key"), daemon.session("every-key", "split")
    assert (len(default["lanes"]), default["num_threads"], default["cpu_bind_mode"]) == (2, 1, "no_bind")
    assert (default["max_batch_size"], default["pads_lengths"], default["config"]["mode"]) == (32, False, 4)
    assert [part["backend"] for part in split["partitions"]] == ["openvino/cpu", "onnxruntime/cpu"]
    inputs = {"x": random(2, 8)}
    expected = plain_onnxruntime(folder / "every-key" / "model.onnx", inputs)["y"]
    for schedule in ("default", "features", "split"):
        outputs = daemon.infer("every-key", inputs, schedule=schedule)
        assert_close(outputs["y"], expected)
        assert ("hidden" in outputs) is (schedule == "features")
