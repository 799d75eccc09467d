import shlex
from dataclasses import replace

import numpy as np
import pytest
import yaml

from corepin import ScheduleConfig
from corepin.engines import LoadOptions
from corepin.errors import CorepinError, LoadError
from corepin.model import open_model
from corepin.planning.probe import study_model
from corepin.running.target import reference_target
from corepin.schedule import EngineName
from corepin.settings import Batching
from corepin.tuning.accuracy import Accuracy
from corepin.tuning.choice import Limits, Result, Speed, Variant, Weights
from corepin.tuning.quantize import quantize
from corepin.tuning.search import Findings
from corepin_server.cli import tune_folder, tune_report
from corepin_server.cli.inspect import find_versions
from corepin_server.cli.tune import tune
from tests.support.daemon import Daemon, outputs_of, run_cli, wait_until
from tests.support.engines import assert_close, random
from tests.support.graphs import plain_onnxruntime, save_mlp
from tests.support.models import write

ROWS = random(64, 8)
SPEED = Speed(threads=1, lanes=2, batch=4, rate=100, p99_ms=3)
PLAIN = Result(Variant(EngineName.ONNXRUNTIME), Accuracy(0, 0), 0, SPEED)
INT8 = Result(Variant(EngineName.ONNXRUNTIME, Weights.INT8), Accuracy(0.01, 0.02), 0, SPEED)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def version_in(folder):
    return find_versions(str(folder), allow_remote_code=False)[0]


def save_samples(folder, **arrays):
    np.savez(folder / "rows.npz", **(arrays or {"x": ROWS}))
    return folder / "rows.npz"


def write_winner(source, output, chosen):
    """Which result wins depends on the clock, so these tests choose it."""
    version, found = version_in(source), Findings(32, 32, save_samples(source.parent))
    models = {Weights.ORIGINAL: open_model(version.path)}
    if chosen.variant.weights is Weights.INT8:
        int8 = source.parent / "int8.onnx"
        models[Weights.INT8] = quantize(models[Weights.ORIGINAL], [{"x": ROWS}], int8, False, False)
    for weights, model in models.items():
        reference = reference_target(model, ScheduleConfig())
        found.files[weights] = model, study_model(model, reference, version.settings, LoadOptions(), True)
    return tune_folder.write_folder(output, version, found, chosen)


def test_it_shows_speed_against_error_and_writes_a_folder_that_serves(tmp_path):
    path = save_mlp(tmp_path / "mlp" / "model.onnx")
    write(path.with_name("corepin.yaml"), "batching: {max_batch_size: 2}")
    before = contents(path.parent)
    options = ["--samples", save_samples(tmp_path), "--max-error", 0.2, "--seconds", 0]
    done = run_cli("tune", path.parent, *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "calibrating int8 on 32 samples" in done.stderr
    heading, *rows = (line.split() for line in done.stdout.partition("\n\n")[0].splitlines())
    assert heading[-4:] == ["error", "worst", "top-1", "cosine"]
    tried = {(engine, precision) for engine, precision, *_ in rows}
    assert tried >= {(engine, precision) for engine in ("onnxruntime", "openvino") for precision in ("full", "int8")}
    [chosen] = [row for row in rows if row[-1] == "chosen"]
    assert float(chosen[-2]) > 0.99
    assert contents(path.parent) == before
    assert sorted(contents(tmp_path / "mlp-tuned")) == ["corepin.yaml", "model.onnx", "samples.npz"]
    with Daemon(shlex.split(done.stdout.splitlines()[-1])[-1], prefix=["env", "-C", str(tmp_path)]) as daemon:
        wait_until(lambda: daemon.http.get("/v2/health/ready").is_success)
        response = daemon.post("mlp", {"x": ROWS[:5]})
        assert_close(outputs_of(response)["y"], plain_onnxruntime(path, {"x": ROWS[:5]})["y"], 0.1)
        assert response.json()["parameters"] == {"backend": f"{chosen[0]}/cpu"}


def test_an_int8_winner_keeps_a_triton_models_layout_and_overrules_its_device(tmp_path):
    source, output = tmp_path / "m", tmp_path / "out"
    original = save_mlp(source / "3" / "net.onnx")
    write(source / "labels.txt", "a\nb\nc\nd\n")
    write(
        source / "config.pbtxt",
        """name: "m" backend: "onnxruntime" default_model_filename: "net.onnx" max_batch_size: 16
        output { name: "y" data_type: TYPE_FP32 dims: 4 label_filename: "labels.txt" }
        instance_group { kind: KIND_GPU }""",
    )
    served = write_winner(source, output, INT8)
    assert sorted(contents(output)) == ["3/net.onnx", "config.pbtxt", "corepin.yaml", "labels.txt", "samples.npz"]
    assert contents(output)["3/net.onnx"] != original.read_bytes()
    assert (str(served.plan.primaries[0]), served.plan.fallback_reason) == ("onnxruntime/cpu", None)
    assert (served.plan.batching.enabled, served.plan.batching.max_rows) == (True, 4)


def test_another_schedules_delegate_moves_with_the_folder(tmp_path):
    source, output = tmp_path / "m", tmp_path / "out"
    save_mlp(source / "1" / "model.onnx")
    write(source / "corepin.yaml", "schedules: {split: {delegates: [{python: 'code/d.py:D'}]}}")
    write(source / "code" / "d.py", "from kernels import D")
    write(source / "code" / "kernels.py", "class D: pass")
    write_winner(source, output, PLAIN)
    assert yaml.safe_load(contents(output)["corepin.yaml"])["schedules"] == {
        "split": {"delegates": [{"python": "code/d.py:D"}]},
        "default": {"type": "cpu", "engine": "onnxruntime"},
    }
    assert sorted(contents(output / "code")) == ["d.py", "kernels.py"]


def test_a_winner_that_the_daemon_would_refuse_leaves_nothing_behind(tmp_path):
    source = save_mlp(tmp_path / "m" / "model.onnx").parent
    with pytest.raises(LoadError, match="nothing was written"):
        write_winner(source, tmp_path / "out", replace(PLAIN, variant=Variant(EngineName.PYTHON)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "rows.npz"]


def test_a_folder_from_the_first_release_still_opens(tmp_path):
    save_mlp(tmp_path / "model.onnx")
    save_samples(tmp_path).rename(tmp_path / "samples.npz")
    write(
        tmp_path / "corepin.yaml",
        """
        schedules:
          default: {type: cpu, engine: openvino, num_threads: 1, lanes: 2, backend_config: {precision: low}}
        batching: {enabled: true, max_batch_size: 4}
        verification: {tolerance: 0.062, samples: samples.npz}
        """,
    )
    settings = version_in(tmp_path).settings
    wanted = ScheduleConfig(type="cpu", engine="openvino", num_threads=1, lanes=2).with_precision("low")
    assert (settings.schedules["default"], settings.batching) == (wanted, Batching(True, 4))
    assert (settings.verification.tolerance, settings.verification.samples) == (0.062, tmp_path / "samples.npz")


def test_the_default_folder_is_a_free_name_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(tune_folder.default_output(version_in(save_mlp(tmp_path / "models/a.onnx")))) == "a-tuned"
    (tmp_path / "b-tuned").mkdir()
    assert str(tune_folder.default_output(version_in(save_mlp(tmp_path / "models/b/2/model.onnx")))) == "b-tuned-2"


def test_a_p99_limit_that_nothing_meets_names_the_nearest(tmp_path):
    found = Findings(8, 8, tmp_path, results=[PLAIN, replace(INT8, speed=replace(SPEED, p99_ms=2))])
    assert tune_report.why_none(found, Limits(p99_ms=1)).endswith("onnxruntime full, which needs --p99-ms 3.2")


@pytest.mark.parametrize(
    ("arrays", "files", "options", "message"),
    [
        ({"x": ROWS[:5]}, {}, {}, "needs at least 16"),
        ({"z": ROWS}, {}, {}, "one array per input"),
        ({"x": ROWS[:, :3]}, {}, {}, r"takes \[-1, 8\]"),
        ({}, {"rows.npz": "text"}, {}, "not a readable .npz"),
        ({}, {"m/1/model.onnx": "text"}, {}, "model.onnx"),
        ({}, {"m/1/model.py": ""}, {}, "not an ONNX model"),
        ({}, {"m/corepin.yaml": "schedules: {default: {delegates: [{engine: mnn, ops: [Relu]}]}}"}, {}, "delegates"),
        ({}, {"out/mine": ""}, {}, "nothing is overwritten"),
        ({}, {}, {"max_error": float("nan")}, "finite"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, arrays, files, options, message):
    save_mlp(tmp_path / "m" / "1" / "model.onnx")
    samples = save_samples(tmp_path, **arrays)
    for name, text in files.items():
        write(tmp_path / name, text)
    before = contents(tmp_path)
    with pytest.raises(CorepinError, match=message):
        tune(str(tmp_path / "m"), samples, output=tmp_path / "out", **options)
    assert contents(tmp_path) == before
