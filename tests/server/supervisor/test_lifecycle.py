import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.support.daemon import Daemon, outputs_of, wait_until
from tests.support.graphs import save_mlp
from tests.support.models import save_adder, write

ZERO = {"x": np.zeros(1, "f")}
NO_RACE = ("--engine", "onnxruntime")
POLL = ("--model-control-mode", "poll", "--repository-poll-secs", 0.05, *NO_RACE)
EXPLICIT = ("--model-control-mode", "explicit", *NO_RACE)


def amount(daemon, model="m"):
    response = daemon.post(model, ZERO)
    return outputs_of(response)["y"].item() if response.status_code == 200 else None


def row(daemon, name, version):
    return next((each for each in daemon.index() if (each["name"], each.get("version")) == (name, version)), {})


def control(daemon, action, model="m"):
    return daemon.http.post(f"/v2/repository/models/{model}/{action}")


def is_ready(daemon):
    return daemon.http.get("/v2/health/ready").status_code == 200


def total_pss(daemon):
    total = 0
    for process in daemon.processes():
        try:
            total += process.memory_full_info().pss
        except psutil.Error:
            continue
    return total


@pytest.mark.parametrize("frontends", [1, 2])
@pytest.mark.slow
def test_twenty_swaps_under_load_fail_nothing_and_each_answer_names_its_version(tmp_path, frontends):
    save_adder(tmp_path / "m/1/model.onnx", 1)
    stop = threading.Event()

    def keep_asking():
        seen = set()
        while not stop.is_set():
            response = daemon.post("m", ZERO)
            assert outputs_of(response)["y"].item() == int(response.json()["model_version"])
            seen.add(response.json()["model_version"])
        return seen

    mode = POLL if frontends == 1 else (*EXPLICIT, "--load-model", "m")
    with Daemon(tmp_path, *mode, "--frontends", frontends) as daemon, ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(keep_asking) for _ in range(4)]
        try:
            for version in range(2, 22):
                save_adder(tmp_path / f"m/{version}/model.onnx", version)
                assert frontends == 1 or control(daemon, "load").status_code == 200
                wait_until(lambda wanted=version: amount(daemon) == wanted)
        finally:
            stop.set()
        assert len(set().union(*(each.result() for each in clients))) > 15
        wait_until(lambda: [each["version"] for each in daemon.sessions()] == ["21"])


def test_a_broken_version_never_displaces_a_working_one_and_is_retried_when_it_changes(tmp_path):
    repository = tmp_path / "models"
    save_adder(repository / "m/1/model.onnx", 1)
    whole = save_adder(tmp_path / "two.onnx", 2).read_bytes()
    with Daemon(repository, *POLL) as daemon:
        (repository / "m/2").mkdir()
        (repository / "m/2/model.onnx").write_bytes(whole[: len(whole) // 2])
        wait_until(lambda: "cut short" in row(daemon, "m", "2").get("reason", ""))
        assert (amount(daemon), is_ready(daemon)) == (1, True)

        (repository / "m/2/model.onnx").write_bytes(whole)
        wait_until(lambda: amount(daemon) == 2)

        (repository / "m/2/model.onnx").write_bytes(b"junk")
        wait_until(lambda: "earlier files" in row(daemon, "m", "2").get("reason", ""))
        daemon.signal_worker("m")
        assert amount(daemon) == 2

        save_adder(repository / "m/2/model.onnx", 5)
        wait_until(lambda: amount(daemon) == 5)

        write(repository / "m/corepin.yaml", "shedules: {}")
        wait_until(lambda: "schedules" in row(daemon, "m", "2").get("reason", ""))
        assert amount(daemon) == 5

        shutil.rmtree(repository / "m")
        wait_until(lambda: daemon.post("m", ZERO).status_code == 404 and not daemon.sessions())
        assert is_ready(daemon)


def test_a_configmap_update_is_followed(tmp_path):
    save_adder(tmp_path / "m/..one/model.onnx", 1)
    save_adder(tmp_path / "m/..two/model.onnx", 2)
    (tmp_path / "m/..data").symlink_to("..one")
    (tmp_path / "m/model.onnx").symlink_to("..data/model.onnx")
    with Daemon(tmp_path, *POLL) as daemon:
        assert amount(daemon) == 1
        (tmp_path / "m/..next").symlink_to("..two")
        os.replace(tmp_path / "m/..next", tmp_path / "m/..data")
        wait_until(lambda: amount(daemon) == 2)


def test_one_broken_model_keeps_readiness_down_until_it_is_mended_while_the_rest_serve(tmp_path):
    save_adder(tmp_path / "m/1/model.onnx", 1)
    write(tmp_path / "bad/1/model.onnx", "junk")
    with Daemon(tmp_path, *POLL) as daemon:
        assert (amount(daemon), daemon.http.get("/v2/health/ready").status_code) == (1, 503)
        assert "not an ONNX model" in daemon.post("bad", ZERO).json()["error"]
        save_adder(tmp_path / "bad/1/model.onnx", 2)
        wait_until(lambda: is_ready(daemon))
    write(tmp_path / "bad/1/model.onnx", "junk")
    with Daemon("--model-repository", tmp_path, "--strict-readiness=false") as daemon:
        assert is_ready(daemon)
        assert control(daemon, "load").status_code == 503


def test_explicit_control_over_two_repositories(tmp_path):
    save_adder(tmp_path / "a/m/1/model.onnx", 1)
    save_adder(tmp_path / "b/other/1/model.onnx", 2)
    repositories = [f"--model-repository={tmp_path / each}" for each in "ab"]
    with Daemon(*repositories, *EXPLICIT, "--load-model=*") as daemon:
        assert (amount(daemon), amount(daemon, "other")) == (1, 2)
        write(tmp_path / "a/bad/1/model.onnx", "junk")
        assert {"name": "bad"} in daemon.index()
        assert [control(daemon, "load", name).status_code for name in ("bad", "absent", "..")] == [400, 404, 404]
        assert control(daemon, "unload").status_code == 200
        assert (amount(daemon), row(daemon, "m", "1")["reason"], is_ready(daemon)) == (None, "unloaded", True)


@pytest.mark.slow
def test_thirty_loads_and_unloads_leave_nothing_behind(tmp_path):
    save_mlp(tmp_path / "models/m/1/model.onnx")

    def cycle():
        assert control(daemon, "load").status_code == 200
        daemon.infer("m", {"x": np.ones((600, 8), "f")})
        assert control(daemon, "unload").status_code == 200

    def footprint():
        processes = daemon.processes()
        return len(processes), sum(each.num_fds() for each in processes), len(processes[0].memory_maps())

    with Daemon(tmp_path / "models", *EXPLICIT, "--cache-dir", tmp_path / "cache") as daemon:
        cycle()
        before, memory = footprint(), sum(each.memory_info().rss for each in daemon.processes())
        for _ in range(30):
            cycle()
        wait_until(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)), timeout=10)
        assert sum(each.memory_info().rss for each in daemon.processes()) - memory < 8 * 2**20
        assert not list((tmp_path / "cache/serving").rglob("*.onnx"))


def test_under_a_budget_too_a_broken_version_shows_its_reason_and_displaces_nothing(tmp_path):
    save_adder(tmp_path / "m/1/model.onnx", 1)
    write(tmp_path / "bad/1/model.onnx", "junk")
    with Daemon(tmp_path, *EXPLICIT, "--load-model=*", "--memory-budget", "1GiB") as daemon:
        assert amount(daemon, "bad") is None
        assert "not an ONNX model" in row(daemon, "bad", "1")["reason"]
        assert control(daemon, "load", "bad").status_code == 400
        write(tmp_path / "m/2/model.onnx", "junk")
        assert (control(daemon, "load").status_code, amount(daemon), is_ready(daemon)) == (400, 1, True)
        for name in ("m/2", "bad/1"):
            save_adder(tmp_path / name / "model.onnx", 2)
        for name in ("m", "bad"):
            assert (control(daemon, "load", name).status_code, amount(daemon, name)) == (200, 2)


@pytest.mark.slow
def test_two_hundred_models_are_served_within_one_gibibyte(tmp_path):
    # Equal files share a verdict, which saves time; each still gets a worker of its own.
    for number in range(200):
        save_adder(tmp_path / f"m{number}/1/model.onnx", number % 7)
    with Daemon(tmp_path, "--memory-budget", "1GiB") as daemon:
        assert (daemon.sessions(), is_ready(daemon)) == ([], True)
        for number in range(200):
            assert (amount(daemon, f"m{number}"), amount(daemon, "m0")) == (number % 7, 0)
            assert number % 50 != 49 or total_pss(daemon) < 2**30
        loaded = {each["model"] for each in daemon.sessions()}
        assert {"m0", "m199"} <= loaded
        assert "m1" not in loaded
        assert amount(daemon, "m1") == 1
