import os
import pickle
import shutil
import subprocess
import sys

import onnx
import pytest

from corepin.errors import LoadError
from corepin_server.repository import parse_source, repository_source, scan
from corepin_server.repository.files import weight_files
from tests.support.graphs import save_mlp


@pytest.mark.parametrize(
    ("files", "source", "expected"),
    [
        (["net.onnx"], "net.onnx", {"net": (1, "net.onnx")}),
        (["2024/net.ONNX"], "2024/net.ONNX", {"net": (1, "2024/net.ONNX")}),
        (["m/model.mnn"], "m/model.mnn", {"m": (1, "m/model.mnn")}),
        (["m/3/model.onnx", "m/4/model.onnx"], "m/3/model.onnx", {"m": (3, "m/3/model.onnx")}),
        (["net.onnx"], "other=net.onnx", {"other": (1, "net.onnx")}),
        (["epoch=3.onnx"], "epoch=3.onnx", {"epoch=3": (1, "epoch=3.onnx")}),
        (["lr=1/net.onnx"], "m=lr=1/net.onnx", {"m": (1, "lr=1/net.onnx")}),
        (["m/model.onnx", "m/model_int8.onnx"], "m/", {"m": (1, "m/model.onnx")}),
        (["m/model.onnx", "m/model.py", "m/util.py"], "m", {"m": (1, "m/model.py")}),
        (["m/2/model.onnx", "m/10/net.ms", "m/011/model.onnx"], "m", {"m": (10, "m/10/net.ms")}),
        (["m/1/model.onnx/model.onnx"], "m", {"m": (1, "m/1/model.onnx/model.onnx")}),
        (["m/config.json", "m/onnx/model.onnx", "m/1_Pooling/a.json"], "m", {"m": (1, "m/onnx/model.onnx")}),
        (["mnt/a/1/model.onnx"], "b=mnt", {"b": (1, "mnt/a/1/model.onnx")}),
        (["r/a/1/model.onnx", "r/b/1/model.onnx"], "b=r", {"b": (1, "r/b/1/model.onnx")}),
        (["m/1/model.onnx", "m/backup/model.onnx"], "m", {"m": (1, "m/1/model.onnx")}),
        (["r/model.onnx", "r/a/1/model.onnx"], "r", {"r": (1, "r/model.onnx"), "a": (1, "r/a/1/model.onnx")}),
        (["r/7/1/model.onnx"], "r", {"7": (1, "r/7/1/model.onnx")}),
        (
            ["r/a/5/model.onnx", "r/b/x.xml", "r/b/x.bin", "r/c.onnx", "r/pom.xml", "r/train.py", "r/data/rows.csv"],
            "r",
            {"a": (5, "r/a/5/model.onnx"), "b": (1, "r/b/x.xml"), "c": (1, "r/c.onnx")},
        ),
        (["r/a/model.onnx", "r/.git/model.onnx", "r/lost+found/x", "r/._a.onnx"], "r", {"a": (1, "r/a/model.onnx")}),
    ],
)
def test_models_are_found_and_named(write, models, tmp_path, files, source, expected):
    for name in files:
        write(name)
    found = {name: [(v.version, v.path) for v in entry.versions] for name, entry in models(source).items()}
    assert found == {name: [(version, tmp_path / path)] for name, (version, path) in expected.items()}


def test_a_config_map_keeps_its_name_and_its_update_is_seen(write, models, tmp_path):
    write("m/..v1/model.onnx")
    write("m/..v2/model.onnx")
    (tmp_path / "m/..data").symlink_to("..v1")
    (tmp_path / "m/model.onnx").symlink_to("..data/model.onnx")
    (tmp_path / "mount").symlink_to("m")
    [before] = models("mount")["mount"].versions
    (tmp_path / "m/..data").unlink()
    (tmp_path / "m/..data").symlink_to("..v2")
    [after] = models("mount")["mount"].versions
    assert before.path == after.path == tmp_path / "mount/model.onnx"
    assert before.fingerprint != after.fingerprint


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.onnx", "does not exist"),
        ("notes.txt", "is not a model"),
        ("train.py", "is not a model"),
        ("gs://bucket/model", "expected a path, hf://ORG/NAME or s3://"),
        ("name=", "names no model"),
    ],
)
def test_a_bad_source_gets_one_clear_line(write, models, tmp_path, source, message):
    write("notes.txt")
    write("train.py")
    with pytest.raises(LoadError, match=message):
        parse_source(source).fetch(tmp_path)


def test_each_problem_stays_with_its_model(write, models):
    for name in ("good", "yaml", "yml", "pbtxt", "twice"):
        write(f"r/{name}/1/model.onnx")
    write("r/yaml/corepin.yaml", "nope: 1")
    write("r/yml/corepin.yml", "")
    write("r/pbtxt/config.pbtxt", "input [")
    write("r/empty/README")
    write("twice.onnx")
    found = models("r", "twice.onnx", "r")
    assert [name for name, entry in found.items() if entry.versions and not entry.problem] == ["good"]
    assert 'unknown key "nope"' in found["yaml"].problem
    assert "rename it to corepin.yaml" in found["yml"].problem
    assert "config.pbtxt: line 1" in found["pbtxt"].problem
    assert "holds no model" in found["empty"].problem
    assert 'both named "twice"' in found["twice"].problem


def test_a_version_without_its_file_has_its_own_problem(write, models):
    write("m/1/model.onnx")
    write("m/2/model.onnx.part")
    entry = models("m")["m"]
    assert entry.problem is None
    assert [(v.version, v.problem) for v in entry.older] == [(1, None)]
    assert "holds no model file" in entry.versions[0].problem


def test_a_vanished_source_is_not_a_removed_model(write, tmp_path):
    write("r/m/1/model.onnx")
    source = repository_source(str(tmp_path / "r"))
    shutil.rmtree(tmp_path / "r/m")
    assert (scan([source]).models, scan([source]).unreachable) == ({}, {})
    (tmp_path / "r").rmdir()
    assert list(scan([source]).unreachable) == [source.text]


@pytest.mark.parametrize(("only", "expected"), [("a", ["a"]), ("../secret", []), ("a/1", []), ("", []), ("\0", [])])
def test_a_clients_name_is_never_a_path(write, tmp_path, only, expected):
    for name in ("r/a", "r/b", "secret"):
        write(f"{name}/1/model.onnx")
    assert list(scan([repository_source(str(tmp_path / "r"))], only).models) == expected


def test_a_name_that_is_not_text_is_a_problem_that_can_be_sent(write, models):
    write(os.fsdecode(b"r/caf\xe9/model.onnx"))
    [entry] = models("r").values()
    assert "rename it" in entry.problem.encode().decode()
    assert entry.name == "caf?"


@pytest.mark.parametrize(
    ("source", "name", "changes"),
    [
        ("m", "m/1/model.onnx", True),
        ("m", "m/1/anything.bin", True),
        ("m", "m/corepin.yaml", True),
        ("m", "m/config.pbtxt", True),
        ("m", "m/labels.txt", True),
        ("m", "m/samples.npz", True),
        ("m", "m/README.md", False),
        ("m/1/model.onnx", "m/1/anything.bin", True),
        ("m/1/model.onnx", "m/1/holiday.jpg", False),
        ("p", "p/1/lib/helper.py", True),
        ("p", "p/tokenizer.json", True),
        ("p", "p/1/__pycache__/model.pyc", False),
        ("p", "p/1/run.log", False),
    ],
)
def test_the_fingerprint_follows_what_the_model_reads(write, models, tmp_path, source, name, changes):
    path = save_mlp(tmp_path / "m/1/model.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="anything.bin", size_threshold=0)
    write("m/config.pbtxt", 'output { name: "y" label_filename: "labels.txt" }')
    write("m/labels.txt")
    write("p/1/model.py")
    (tmp_path / "p/1/loop").symlink_to(".")
    [before] = models(source)[source[0]].versions
    write(name, "# changed")
    [after] = models(source)[source[0]].versions
    assert (before.fingerprint != after.fingerprint) == changes


def test_weight_names_are_found_across_reads_and_not_in_metadata(tmp_path, monkeypatch):
    path = save_mlp(tmp_path / "model.onnx")
    model = onnx.load(path)
    model.metadata_props.add(key="location", value="Paris")
    onnx.save(model, path, save_as_external_data=True, location="w" * 200, size_threshold=0)
    monkeypatch.setattr("corepin_server.repository.files._CHUNK", 7)
    assert weight_files(path) == ("w" * 200,)


def test_a_scan_can_cross_to_another_process(write, models):
    write("m/1/model.onnx")
    write("m/config.pbtxt", "max_batch_size: 4")
    assert pickle.loads(pickle.dumps(models("m"))) == models("m")


def test_importing_loads_no_heavy_library():
    heavy = "{'onnx', 'onnx_ir', 'onnxruntime', 'huggingface_hub', 'obstore', 'yaml', 'rich'}"
    code = f"import sys, corepin_server.repository; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
