import os

import pytest

from corepin.errors import LoadError
from corepin_server.repository import Pacing, parse_source
from tests.server.repository.servers import Bucket, running

ENDPOINT_VARIABLES = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT", "AWS_endpoint_url_s3"]


@pytest.fixture
def bucket(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "S3_"))]:
        monkeypatch.delenv(name)
    # Without keys, the client would look for them at a metadata address.
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    with running(Bucket({"m/model.onnx": b"mine"})) as server:
        yield server


@pytest.fixture
def other():
    with running(Bucket({"m/model.onnx": b"other"})) as server:
        yield server


def source_in(bucket):
    return parse_source(f"s3://{bucket.url.removeprefix('http://')}/b/m")


def held(source):
    return {file.name: file.read_bytes() for file in source.path.iterdir()}


@pytest.mark.parametrize("variable", ENDPOINT_VARIABLES)
def test_the_server_in_the_address_wins_over_any_variable(bucket, other, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, other.url)
    assert held(source_in(bucket).fetch(tmp_path)) == {"model.onnx": b"mine"}
    assert not other.requests


@pytest.mark.parametrize("variable", ["AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "AWS_S3_EXPRESS", "AWS_BUCKET"])
def test_so_does_its_bucket(bucket, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "true")
    assert held(source_in(bucket).fetch(tmp_path)) == {"model.onnx": b"mine"}


@pytest.mark.parametrize("variable", ENDPOINT_VARIABLES[:4])
def test_the_first_variable_that_is_set_names_the_server(bucket, other, tmp_path, monkeypatch, variable):
    place = ENDPOINT_VARIABLES.index(variable)
    for name in ENDPOINT_VARIABLES[:place]:
        monkeypatch.setenv(name, "")
    for name in ENDPOINT_VARIABLES[place + 1 :]:
        monkeypatch.setenv(name, other.url)
    monkeypatch.setenv(variable, bucket.url.removeprefix("http://"))
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    assert held(parse_source("s3://b/m").fetch(tmp_path)) == {"model.onnx": b"mine"}
    assert not other.requests


@pytest.mark.parametrize("answer", [(503, {}, b""), (403, {}, b""), (200, {"Content-Length": "3"}, b"n")])
def test_a_failed_download_of_a_new_version_leaves_the_old_one_whole(bucket, tmp_path, answer):
    source = source_in(bucket).fetch(tmp_path)
    bucket.objects = {"m/model.onnx": b"new", "m/weights": b"new"}
    bucket.fault = lambda _, path: path.endswith("weights") and answer
    with pytest.raises(LoadError, match="cannot download"):
        source.fetch(tmp_path)
    assert held(source) == {"model.onnx": b"mine"}
    bucket.fault = lambda *_: None
    assert held(source.fetch(tmp_path)) == {"model.onnx": b"new", "weights": b"new"}


@pytest.mark.parametrize("status", [429, 503])
def test_a_first_download_waits_for_a_busy_server(bucket, tmp_path, clock, status):
    bucket.fault = lambda *_: not clock.sleeps and (status, {}, b"")
    assert held(source_in(bucket).fetch(tmp_path)) == {"model.onnx": b"mine"}
    assert clock.sleeps == [5]


def test_a_refresh_leaves_a_busy_server_alone_and_no_other(bucket, other, tmp_path, clock):
    source, pacing = source_in(bucket).fetch(tmp_path), Pacing()
    bucket.fault = lambda *_: (503, {}, b"")
    with pytest.raises(LoadError, match="answered 503"):
        source.fetch(tmp_path, pacing)
    bucket.fault = lambda *_: None
    with pytest.raises(LoadError, match="asked for a pause"):
        source.fetch(tmp_path, pacing)
    assert held(source_in(other).fetch(tmp_path, pacing)) == {"model.onnx": b"other"}
    assert not clock.sleeps
    clock.now += 5
    assert held(source.fetch(tmp_path, pacing)) == {"model.onnx": b"mine"}
