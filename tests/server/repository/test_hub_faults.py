import asyncio
import os
import shutil
import subprocess

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download

from corepin.errors import LoadError
from corepin_server.options import ServeOptions
from corepin_server.repository import parse_source, sources
from corepin_server.supervisor.catalog import Catalog
from tests.server.repository.servers import Hub, running
from tests.support.daemon import COREPIN, FREE_PORTS, Daemon, wait_until
from tests.support.models import save_adder

TWO_MODELS = {"model.onnx": b"whole", "text_model.onnx": b"text"}
DATES = {"Date": "Wed, 01 Jan 2020 00:00:00 GMT", "Retry-After": "Wed, 01 Jan 2020 00:00:30 GMT"}


@pytest.fixture
def hub(monkeypatch, clock):
    with running(Hub()) as hub:
        for name in ("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "test")
        # huggingface_hub has read its variables already.
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


@pytest.fixture
def served(tmp_path):
    """What a new start would serve."""
    return lambda text="hf://o/n": parse_source(text).fetch(tmp_path).path.read_bytes()


@pytest.fixture
def hub_cache(tmp_path):
    return tmp_path / "huggingface"


def refuse(hub, headers=None, status=429, only=""):
    hub.fault = lambda method, path: only in f"{method} {path}" and (status, headers or {}, b"")


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("revision", ["main", "commit"])
@pytest.mark.parametrize(
    ("files", "other"),
    [(TWO_MODELS, "text_model.onnx"), ({"onnx/model.onnx": b"whole", "model.onnx": b"text"}, "model.onnx")],
)
def test_another_cached_file_never_stands_in_for_the_model(hub, served, files, other, revision):
    commit = hub.push(files)
    source = f"hf://o/n@{commit if revision == 'commit' else revision}"
    served(f"{source}/{other}")
    refuse(hub)
    with pytest.raises(LoadError, match=f'429.*the cache holds "{other}"'):
        served(source)
    assert served(f"{source}/{other}") == b"text"


@pytest.mark.parametrize("file", ["model.onnx", "corepin.yaml"])
@pytest.mark.parametrize("answer", [(500, {}, b""), (200, {}, b"bad"), (429, {"Retry-After": "3600"}, b"")])
def test_a_failed_download_of_a_new_commit_leaves_the_old_one(hub, served, hub_cache, caplog, file, answer):
    old = hub.push({"model.onnx": b"old"})
    served()
    hub.push({"model.onnx": b"new", "corepin.yaml": b"{} "})
    hub.fault = lambda method, path: method == "GET" and path.endswith(file) and answer
    assert served() == b"old"
    assert f"using the cached copy of model.onnx from commit {old[:7]}" in caplog.text
    refuse(hub)
    assert served() == b"old"
    [repo] = scan_cache_dir(hub_cache).repos
    assert repo.refs["main"].commit_hash == old
    refuse(hub, only="nothing")
    assert served() == b"new"
    refuse(hub)
    assert served() == b"new"


def test_half_a_first_download_is_not_served(hub, served):
    source = f"hf://o/n@{hub.push({'model.onnx': b'new', 'corepin.yaml': b'{}'})}"
    refuse(hub, status=403, only="corepin.yaml")
    with pytest.raises(LoadError, match="cannot download"):
        served(source)


def test_a_source_keeps_its_commit_when_another_moves_the_branch(hub, served):
    hub.push(TWO_MODELS)
    served()
    hub.push({"model.onnx": b"newer", "text_model.onnx": b"newer text"})
    served("hf://o/n/text_model.onnx")
    refuse(hub)
    assert (served(), served("hf://o/n/text_model.onnx")) == (b"whole", b"newer text")


@pytest.mark.parametrize("damage", [os.unlink, lambda file: file.write_bytes(b"bad")])
def test_a_copy_that_is_no_longer_whole_is_not_served(hub, served, tmp_path, damage):
    hub.push({"model.onnx": b"whole", "corepin.yaml": b"{}"})
    damage(parse_source("hf://o/n").fetch(tmp_path).path.with_name("corepin.yaml"))
    refuse(hub)
    with pytest.raises(LoadError, match="cannot download"):
        served()


def test_what_the_hub_says_is_gone_is_not_served_from_the_cache(hub, served):
    hub.push(TWO_MODELS)
    served("hf://o/n/text_model.onnx")
    hub.push({"model.onnx": b"whole"})
    with pytest.raises(LoadError, match="has no file"):
        served("hf://o/n/text_model.onnx")
    refuse(hub, {"X-Error-Code": "RepoNotFound"}, 404)
    with pytest.raises(LoadError, match="was not found"):
        served("hf://o/n/text_model.onnx")


def test_an_upgrade_needs_no_hub(hub, served, monkeypatch):
    hub.push({"net.onnx": b"whole", "net_int8.onnx": b"small"})
    served()
    monkeypatch.setattr("corepin.cache._code", lambda: "upgraded")
    go_offline(monkeypatch)
    assert served() == b"whole"


def test_notes_that_are_damaged_or_cannot_be_written_stop_nothing(hub, served, hub_cache):
    hub.push({"model.onnx": b"whole"})
    served()
    notes = hub_cache / "models--o--n" / ".corepin"
    for note in notes.iterdir():
        note.write_text("{")
    refuse(hub)
    assert served() == b"whole"
    shutil.rmtree(notes)
    notes.touch()
    refuse(hub, only="nothing")
    assert served() == b"whole"


@pytest.mark.parametrize(
    ("held", "source", "expected"),
    [
        (["onnx/model.onnx", "model.onnx"], "hf://o/n", b"onnx/model.onnx"),
        (["model.onnx"], "hf://o/n", b"model.onnx"),
        (["text_model.onnx"], "hf://o/n/text_model.onnx", b"text_model.onnx"),
        (["text_model.onnx"], "hf://o/n", None),
        (["model.onnx", "text_model.onnx"], "hf://o/n", b"model.onnx"),
        (["model.onnx", "onnx/model_int8.onnx"], "hf://o/n", None),
    ],
)
def test_single_files_that_others_cached_serve_if_the_choice_is_clear(
    hub, served, hub_cache, monkeypatch, held, source, expected
):
    hub.push({name: name.encode() for name in held})
    for name in held:
        hf_hub_download("o/n", name, cache_dir=hub_cache)
    go_offline(monkeypatch)
    if expected:
        assert served(source) == expected
    else:
        with pytest.raises(LoadError, match="name a file as hf://o/n/FILE"):
            served(source)


def test_a_repository_that_others_cached_serves_what_the_hub_would(hub, served, hub_cache, monkeypatch):
    hub.push({"net.onnx": b"old"})
    served()
    hub.push({"net.onnx": b"new", "net_int8.onnx": b"small"})
    snapshot_download("o/n", cache_dir=hub_cache)
    go_offline(monkeypatch)
    assert served() == b"new"


@pytest.mark.parametrize("part", ["text_*", "*.onnx"])
def test_part_of_a_repository_that_others_cached_is_not_taken_for_the_model(hub, served, hub_cache, monkeypatch, part):
    hub.push({**TWO_MODELS, "corepin.yaml": b"{}"})
    snapshot_download("o/n", cache_dir=hub_cache, allow_patterns=part)
    go_offline(monkeypatch)
    with pytest.raises(LoadError, match="nothing shows"):
        served()


@pytest.mark.parametrize("only", ["GET /api", "HEAD /o/n", "GET /o/n"])
@pytest.mark.parametrize(
    ("status", "headers"),
    [(429, {"Retry-After": "30"}), (503, DATES), (429, {"RateLimit": '"api";r=0;t=30'})],
    ids=["seconds", "date", "limit"],
)
def test_a_first_download_waits_as_long_as_it_is_told(hub, served, clock, only, status, headers):
    hub.push(TWO_MODELS)
    hub.fault = lambda method, path: not clock.sleeps and only in f"{method} {path}" and (status, headers, b"")
    assert served() == b"whole"
    assert clock.sleeps == [30]


@pytest.mark.parametrize("only", ["/api", "/resolve"])
@pytest.mark.parametrize(
    ("told", "sleeps"), [("3600", []), ("9" * 400, []), ("25", [25, 25]), ("0", [1] * 5)], ids=lambda x: str(x)[:8]
)
def test_the_wait_at_start_is_bounded(hub, served, clock, only, told, sleeps):
    hub.push(TWO_MODELS)
    refuse(hub, {"Retry-After": told}, only=only)
    with pytest.raises(LoadError, match=r"answered 429; try again in \d+ s"):
        served()
    assert clock.sleeps == sleeps


@pytest.mark.parametrize("told", ["soon", "-5", "", "Wed, 01 Jan 99999 00:00:00 GMT"])
def test_a_wait_that_cannot_be_read_is_a_plain_failure(hub, served, clock, told):
    refuse(hub, {"Retry-After": told})
    with pytest.raises(LoadError, match="429 Too Many Requests"):
        served()
    assert not clock.sleeps


def test_no_poll_or_load_asks_a_hub_that_wants_a_pause(hub, served, clock, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_HUB_REST_SECONDS", 0)
    hub.push(TWO_MODELS)
    texts = ("a=hf://o/n", "b=hf://o/n/text_model.onnx")
    assert [served(text) for text in texts] == [b"whole", b"text"]
    catalog = Catalog(ServeOptions(sources=texts, cache_dir=tmp_path))

    def requests(*arguments, **settings):
        hub.requests.clear()
        asyncio.run(catalog.fetch(*arguments, **settings))
        return len(hub.requests)

    refuse(hub, {"Retry-After": "3600"})
    assert requests(strict=True) == 1
    assert list(asyncio.run(catalog.scan()).models) == ["a", "b"]
    refuse(hub, only="nothing")
    clock.now += 3599
    assert (requests(polling=True), requests("a")) == (0, 0)
    clock.now += 1
    assert requests(polling=True) == 2
    assert not clock.sleeps


def test_the_daemon_restarts_on_its_last_model_when_a_new_one_cannot_be_had(hub, tmp_path):
    def starts_with(amount):
        with Daemon("hf://o/n", "--engine=onnxruntime", "--cache-dir", tmp_path) as daemon:
            return daemon.infer("n", {"x": np.zeros(1, "f")})["y"] == amount

    hub.push({"model.onnx": save_adder(tmp_path / "a.onnx", 1).read_bytes()})
    assert starts_with(1)
    hub.push({"model.onnx": save_adder(tmp_path / "a.onnx", 2).read_bytes()})
    refuse(hub, {"Retry-After": "3600"}, only="/resolve")
    assert starts_with(1)


def test_a_signal_ends_the_wait_at_start(hub, tmp_path):
    refuse(hub, {"Retry-After": "60"})
    log, command = tmp_path / "log", [*COREPIN, "serve", *FREE_PORTS, "hf://o/n", "--cache-dir", tmp_path]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            wait_until(lambda: "waiting" in log.read_text())
            process.terminate()
            assert process.wait() == 0
        finally:
            process.kill()
    assert len(hub.requests) == 1
