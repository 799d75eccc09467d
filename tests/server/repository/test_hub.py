import asyncio
import os
import subprocess
import sys

import pytest

from corepin.cache import digest_files
from corepin.errors import LoadError
from corepin_server.options import ServeOptions
from corepin_server.repository import parse_source, scan, sources
from corepin_server.repository.hub import HubLocation, choose_file, parse_hub_location
from corepin_server.supervisor.catalog import Catalog
from tests.support.graphs import plain_onnxruntime
from tests.support.minio import free_port
from tests.support.real_models import MINILM, minilm_inputs


@pytest.mark.parametrize(
    ("text", "revision", "file"),
    [
        ("hf://org/name/", "main", None),
        ("hf://org/name@v1.0", "v1.0", None),
        ("hf://org/name@refs/pr/3/onnx/a.onnx", "refs/pr/3", "onnx/a.onnx"),
        ("hf://org/name@my%2Fbranch/a.onnx", "my/branch", "a.onnx"),
    ],
)
def test_an_address_may_pick_revision_and_file(text, revision, file):
    assert parse_hub_location(text) == HubLocation("org", "name", revision, file)


@pytest.mark.parametrize("text", ["hf://name", "hf://org/name/../a.onnx", "hf://org/name@", "hf://org/name@..%2Fx"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(LoadError, match="expected hf://ORG/NAME"):
        parse_hub_location(text)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["model.onnx", "onnx/model.onnx", "onnx/model_fp16.onnx"], "onnx/model.onnx"),
        (["model.py", "net.onnx", "net_quantized.onnx", "pom.xml"], "net.onnx"),
    ],
)
def test_the_plain_float_model_is_chosen(files, chosen):
    assert choose_file(HubLocation("org", "name"), files) == chosen


@pytest.mark.parametrize(
    ("files", "named", "message"),
    [
        (["encoder.onnx", "decoder.onnx"], None, 'name one of "decoder.onnx", "encoder.onnx"'),
        (["onnx/model_quantized.onnx"], None, "no single plain model"),
        (["model.onnx"], "other.onnx", 'has no file "other.onnx"'),
        (["model.safetensors", "model.py"], None, "no file that corepin can serve"),
        (["model.safetensors"], "model.safetensors", "is not a model"),
    ],
)
def test_an_unclear_choice_is_left_to_the_operator(files, named, message):
    with pytest.raises(LoadError, match=message):
        choose_file(HubLocation("org", "name", file=named), files)


def test_the_hub_is_polled_rarely_and_asked_only_about_the_model_being_loaded(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(sources, "fetch_from_hub", lambda location, *_: asked.append(location.name) or tmp_path)
    catalog = Catalog(ServeOptions(sources=("hf://org/a", "hf://org/b")))

    def asks(*arguments, **settings):
        asked.clear()
        asyncio.run(catalog.fetch(*arguments, **settings))
        return list(asked)

    assert (asks(), asks(polling=True), asks("b")) == (["a", "b"], [], ["b"])
    monkeypatch.setattr(sources, "_HUB_REST_SECONDS", 0)
    assert asks(polling=True) == ["a", "b"]


def test_a_real_model_is_downloaded_mended_and_then_needs_no_hub(tmp_path):
    source = parse_source(f"hf://{MINILM}").fetch(tmp_path)
    [version] = scan([source]).models["all-MiniLM-L6-v2"].versions
    assert version.remote
    assert plain_onnxruntime(version.path, minilm_inputs(8))["last_hidden_state"].shape == (1, 8, 384)
    assert scan([source.fetch(tmp_path)]) == scan([source])

    whole = digest_files([version.path])
    with version.path.open("r+b") as file:
        file.write(b"damage")
    assert digest_files([source.fetch(tmp_path).path]) == whole

    code = (
        "import pathlib, sys; from corepin_server.repository import parse_source;"
        "print(parse_source(sys.argv[1]).fetch(pathlib.Path(sys.argv[2])).path)"
    )
    no_hub = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    printed = subprocess.check_output([sys.executable, "-c", code, source.text, tmp_path], env=no_hub, text=True)
    assert printed.strip() == str(version.path)


def test_a_real_repository_without_an_export_gets_one_line(tmp_path):
    with pytest.raises(LoadError, match="no file that corepin can serve"):
        parse_source("hf://timm/resnet18.a1_in1k").fetch(tmp_path)
