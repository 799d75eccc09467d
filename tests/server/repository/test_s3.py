import os
import uuid
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

from corepin.errors import LoadError
from corepin_server.repository import parse_source, repository_source, s3, scan
from corepin_server.repository.s3 import S3Location, parse_s3_location
from tests.support.daemon import Daemon, wait_until
from tests.support.graphs import plain_onnxruntime, save_mlp
from tests.support.minio import free_port, running_minio
from tests.support.models import save_adder
from tests.support.real_models import EXAMPLES


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "S3_")) and name != "AWS_CA_BUNDLE"]:
        monkeypatch.delenv(name)
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    return minio.bucket(f"bucket-{uuid.uuid4().hex}")


def address(bucket, prefix):
    return f"s3://{bucket.config['bucket']}/{prefix}"


def contents(source):
    found = scan([source])
    assert not found.unreachable
    return {name: {v.version: v.path.read_bytes() for v in entry.versions} for name, entry in found.models.items()}


@pytest.mark.parametrize(
    ("text", "environment", "expected"),
    [
        ("s3://b", {}, ("", None)),
        ("s3://b/p/q/", {"AWS_ENDPOINT_URL": "http://store:9000/"}, ("p/q", "http://store:9000")),
        ("s3://b/p", {"S3_ENDPOINT": "store:9000", "S3_USE_HTTPS": "0"}, ("p", "http://store:9000")),
        ("s3://b/p", {"S3_ENDPOINT": "store"}, ("p", "https://store")),
        ("s3://https://store:443/b/p", {}, ("p", "https://store:443")),
    ],
)
def test_endpoints_are_written_as_for_kserve_or_triton(text, environment, expected):
    assert parse_s3_location(text, environment) == S3Location("b", *expected)


def test_no_key_or_prefix_leads_out_of_the_cache():
    keys = ["r/m", "r/m/model.onnx", "r/../../x", "/r/x", "r/..\\x", "r/.git/x", "other/x"]
    assert s3.safe_keys(keys, "r/") == ["r/m/model.onnx"]
    with pytest.raises(LoadError, match="expected s3://BUCKET/PREFIX"):
        parse_s3_location("s3://b/../x", {})


@pytest.mark.tools
def test_a_repository_follows_the_bucket_and_fetches_only_changes(bucket, tmp_path):
    for key in ("r/a/1/model.onnx", "r/b c+é/1/model.onnx", "r/gone/1/model.onnx", "r2/other/1/model.onnx"):
        bucket.put(key, b"old")
    source = parse_source(address(bucket, "r")).fetch(tmp_path)
    before = scan([source]).models
    assert list(before) == ["a", "b c+é", "gone"]
    assert before["a"].versions[0].remote

    bucket.put("r/a/1/model.onnx", b"new")
    bucket.delete("r/gone/1/model.onnx")
    source = source.fetch(tmp_path)
    assert contents(source) == {"a": {1: b"new"}, "b c+é": {1: b"old"}}
    assert scan([source]).models["b c+é"] == before["b c+é"]

    bucket.delete(["r/a/1/model.onnx", "r/b c+é/1/model.onnx"])
    assert contents(source.fetch(tmp_path)) == {}


@pytest.mark.tools
@pytest.mark.parametrize("prefix", ["m", "m/", "m/2/model.onnx"])
def test_a_folder_or_a_file_comes_with_its_weights_and_configuration(bucket, tmp_path, prefix):
    path, inputs = save_mlp(tmp_path / "model.onnx"), {"x": np.ones((1, 8), np.float32)}
    expected = plain_onnxruntime(path, inputs)["y"]
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", size_threshold=100)
    bucket.put("m/2/model.onnx", path)
    bucket.put("m/2/w.bin", tmp_path / "w.bin")
    bucket.put("m/config.pbtxt", b'output { name: "y" label_filename: "labels" }')
    bucket.put("m/labels", b"cat")
    bucket.put("m/corepin.yaml", b"verification: {samples: real.npz}")
    bucket.put("m/real.npz", b"samples")
    [version] = scan([parse_source(address(bucket, prefix)).fetch(tmp_path / "cache")]).models["m"].versions
    assert (version.version, version.triton.labels) == (2, {"y": ("cat",)})
    assert version.settings.verification.samples.read_bytes() == b"samples"
    np.testing.assert_array_equal(plain_onnxruntime(version.path, inputs)["y"], expected)


@pytest.mark.tools
def test_a_refresh_that_fails_halfway_changes_nothing(bucket, tmp_path, monkeypatch):
    bucket.put("m/1/model.onnx", b"one")
    source = parse_source(address(bucket, "m")).fetch(tmp_path)
    bucket.put("m/2/model.onnx", b"two")
    bucket.put("m/2/weights", b"first")

    @contextmanager
    def overwrite_meanwhile(label, total):
        yield lambda _: bucket.put("m/2/weights", b"other")

    with monkeypatch.context() as patch, pytest.raises(LoadError, match="cannot download"):
        patch.setattr(s3, "progress", overwrite_meanwhile)
        source.fetch(tmp_path)
    assert contents(source) == {"m": {1: b"one"}}
    assert contents(source.fetch(tmp_path)) == {"m": {2: b"two"}}


@pytest.mark.tools
def test_a_damaged_copy_is_downloaded_again_and_logged(bucket, tmp_path, caplog):
    caplog.set_level("INFO", "corepin")
    bucket.put("net.onnx", b"whole")
    source = parse_source(address(bucket, "net.onnx")).fetch(tmp_path).fetch(tmp_path)
    source.path.write_bytes(b"wh")
    assert contents(source.fetch(tmp_path)) == {"net": {1: b"whole"}}
    assert caplog.text.count(f"downloading {source.text}") == 2


@pytest.mark.tools
def test_only_a_repository_may_start_empty(bucket, tmp_path):
    assert contents(repository_source(address(bucket, "r")).fetch(tmp_path)) == {}
    with pytest.raises(LoadError, match="holds no model"):
        parse_source(address(bucket, "r")).fetch(tmp_path)


@pytest.mark.tools
@pytest.mark.parametrize(
    ("variable", "message"), [("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"), ("AWS_ENDPOINT_URL", "127.0.0.1")]
)
def test_a_wrong_key_or_a_dead_server_gets_one_line(bucket, tmp_path, monkeypatch, variable, message):
    monkeypatch.setenv(variable, f"http://127.0.0.1:{free_port()}")
    with pytest.raises(LoadError, match=message) as caught:
        parse_source(address(bucket, "r")).fetch(tmp_path)
    assert "\n" not in str(caught.value)


@pytest.mark.tools
def test_the_daemon_follows_a_bucket_and_runs_its_code_only_when_allowed(bucket, tmp_path):
    def upload(version):
        bucket.put(f"models/m/{version}/model.onnx", save_adder(tmp_path / "adder.onnx", version))

    def serves(version):
        return daemon.infer("m", {"x": np.zeros(1, "f")})["y"] == version

    upload(1)
    bucket.put("models/script/1/model.py", f"open({str(tmp_path / 'ran')!r}, 'w')".encode())
    for name in ("model.onnx", "corepin.yaml", "delegate.py"):
        bucket.put(f"models/delegated/{name}", EXAMPLES / "custom-operator" / name)
    poll = ("--model-control-mode=poll", "--repository-poll-secs=0.05", "--engine=onnxruntime")
    with Daemon("--model-repository", address(bucket, "models"), *poll) as daemon:
        refused = [row["name"] for row in daemon.index() if "--allow-remote-code" in row.get("reason", "")]
        assert refused == ["delegated", "script"] and not (tmp_path / "ran").exists()
        assert serves(1)
        upload(2)
        wait_until(lambda: serves(2))
    with Daemon(address(bucket, "models/delegated/model.onnx"), "--allow-remote-code") as daemon:
        assert daemon.infer("delegated", {"query": np.float32([[1, 0.75]])})["answer"] == 12.5
