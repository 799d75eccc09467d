import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from corepin_server.cli.inspect import inspect
from corepin_server.repository.scanning import scan
from corepin_server.repository.sources import parse_source
from tests.support import real_models
from tests.support.daemon import Daemon, outputs_of, wait_until
from tests.support.engines import assert_close, random
from tests.support.graphs import plain_onnxruntime, save_mlp
from tests.support.models import write

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom-operator"
FUSSY = """
import os

class Fussy:
    def build(self, model):
        model.replace(1, 2, relu)

def relu(x):
    if len(x) == 13:
        os.abort()
    return x.clip(0) if len(x) != 11 else 1 / 0
"""
pytestmark = pytest.mark.slow


def configure(folder, *delegates):
    write(folder / "corepin.yaml", yaml.safe_dump({"schedules": {"default": {"delegates": list(delegates)}}}))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    configure(root / "resnet18", {"engine": "mnn", "ops": ["Conv", "Relu", "Add"], "min_nodes": 3})
    configure(root / "minilm", {"engine": "openvino", "ops": ["MatMul", "Add", "Div", "Erf", "Mul"], "min_nodes": 9})
    shutil.copyfile(real_models.resnet18(), root / "resnet18" / "model.onnx")
    shutil.copyfile(real_models.minilm(), root / "minilm" / "model.onnx")
    for name, code in [("fussy", FUSSY), ("broken", FUSSY.replace("(1, 2,", "(2, 1,"))]:
        save_mlp(root / name / "model.onnx")
        write(root / name / "fussy.py", code)
        configure(root / name, {"python": "fussy.py:Fussy"})
    return root


@pytest.fixture(scope="module")
def daemon(root):
    with Daemon(root, EXAMPLE) as started:
        wait_until(lambda: started.http.get("/v2/health/ready").is_success, timeout=200)
        yield started


def layout(daemon, model):
    return [(part["backend"], part["nodes"]) for part in daemon.session(model)["partitions"]]


def fallback_of_right_answer(daemon, root, model, inputs):
    response = daemon.post(model, inputs)
    for name, expected in plain_onnxruntime(root / model / "model.onnx", inputs).items():
        assert_close(outputs_of(response)[name], expected)
    return response.json()["parameters"].get("fallback_reason")


def test_resnet18_split_across_two_engines_matches_the_reference(daemon, root):
    assert layout(daemon, "resnet18") == [("onnxruntime/cpu", 3), ("mnn/cpu", 43), ("onnxruntime/cpu", 3)]
    assert fallback_of_right_answer(daemon, root, "resnet18", {"image": random(1, 3, 224, 224)}) is None
    wait_until(lambda: all(part.get("total_seconds") for part in daemon.session("resnet18")["partitions"]))


def test_minilm_split_across_two_engines_matches_the_reference_at_any_shape(daemon, root):
    assert [backend for backend, _ in layout(daemon, "minilm")].count("openvino/cpu") == 6
    for inputs in (real_models.minilm_inputs(7), real_models.minilm_inputs(23, rows=3)):
        assert fallback_of_right_answer(daemon, root, "minilm", inputs) is None


def test_the_custom_operator_example_is_served(daemon):
    assert layout(daemon, EXAMPLE.name) == [("onnxruntime/cpu", 1), ("python/cpu", 1), ("onnxruntime/cpu", 1)]
    assert daemon.session(EXAMPLE.name)["batching"].startswith("on")
    assert daemon.infer(EXAMPLE.name, {"query": np.float32([[1, 0.75]])})["answer"].tolist() == [[12.5]]


def test_a_kernel_that_raises_or_crashes_on_a_request_falls_back(daemon, root):
    assert "does not declare" in daemon.session("fussy")["batching"]
    assert fallback_of_right_answer(daemon, root, "fussy", {"x": random(2, 8)}) is None
    raised = fallback_of_right_answer(daemon, root, "fussy", {"x": random(11, 8)})
    assert "ZeroDivisionError at fussy.py, line 11" in raised
    assert fallback_of_right_answer(daemon, root, "fussy", {"x": random(13, 8)})


def test_a_delegate_that_fails_to_build_falls_back(daemon, root):
    assert "is not a run of nodes" in fallback_of_right_answer(daemon, root, "broken", {"x": random(2, 8)})
    assert layout(daemon, "broken") == [("onnxruntime/cpu", 3)]


def test_inspect_shows_each_partition_with_its_time(capsys):
    inspect(str(EXAMPLE))
    shown = re.findall(r"(\S+) +1 node\(s\), [\d.]+ ms", capsys.readouterr().out)
    assert shown == ["onnxruntime/cpu", "python/cpu", "onnxruntime/cpu"]


def entry_of(folder):
    return scan([parse_source(f"m={folder}")]).models["m"]


@pytest.mark.parametrize(
    ("written", "problem"),
    [("../d.py:D", "inside the model's folder"), ("absent.py:D", "there is no file"), ("d.py", "file.py:ClassName")],
)
def test_a_delegates_file_must_be_in_the_models_folder(tmp_path, written, problem):
    save_mlp(tmp_path / "model.onnx")
    configure(tmp_path, {"python": written})
    assert problem in entry_of(tmp_path).problem


def test_editing_a_delegate_changes_the_versions_fingerprint(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "m")
    before = entry_of(folder).versions[0].fingerprint
    (folder / "delegate.py").write_text("")
    assert entry_of(folder).versions[0].fingerprint != before
