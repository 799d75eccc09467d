import shutil
import subprocess
from functools import partial

import numpy as np
import pytest

from tests.support.daemon import Daemon, outputs_of, wait_until
from tests.support.models import save_adder, write
from tests.support.traffic import adder_traffic

POLL = ("--model-control-mode", "poll", "--repository-poll-secs", 0.05)
ZERO = {"x": np.zeros(1, "f")}


def corrupt(folder):
    for file in folder.rglob("*"):
        if file.is_file():
            file.write_bytes(b"damaged")


def kill_worker(daemon):
    pid = daemon.signal_worker("m")
    wait_until(lambda: daemon.session("m")["pid"] not in (None, pid))


def test_a_corrupt_or_vanished_repository_never_stops_what_is_serving(tmp_path):
    save_adder(tmp_path / "models/m/1/model.onnx", 1)
    with Daemon(tmp_path / "models", *POLL) as daemon, adder_traffic(daemon, "m", 1):
        corrupt(tmp_path / "models")
        wait_until(lambda: "not an ONNX model" in str(daemon.index()))
        kill_worker(daemon)
        shutil.rmtree(tmp_path / "models")
        kill_worker(daemon)
        assert daemon.http.get("/v2/health/ready").is_success


def test_a_repository_that_is_suddenly_empty_keeps_serving(tmp_path):
    for name in ("m", "other"):
        save_adder(tmp_path / "models" / name / "1/model.onnx", 1)
    (tmp_path / "empty").mkdir()
    (mount := tmp_path / "mount").symlink_to("models")
    with Daemon("--model-repository", mount, *POLL) as daemon, adder_traffic(daemon, "m", 1):
        (tmp_path / "link").symlink_to("empty")
        (tmp_path / "link").rename(mount)
        wait_until(lambda: "has suddenly no models" in daemon.log)
        assert daemon.infer("other", ZERO)["y"] == 1


@pytest.mark.parametrize("harm", [corrupt, partial(shutil.rmtree, ignore_errors=True)], ids=["corrupt", "deleted"])
@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt(tmp_path, harm):
    save_adder(tmp_path / "m/model.onnx", 1)
    write(tmp_path / "m/corepin.yaml", "schedules: {default: {engine: mnn}}")
    arguments = (tmp_path / "m", "--cache-dir", tmp_path / "cache")
    with Daemon(*arguments) as daemon, adder_traffic(daemon, "m", 1):
        harm(tmp_path / "cache")
        kill_worker(daemon)
        wait_until(lambda: daemon.post("m", ZERO).json()["parameters"] == {"backend": "mnn/cpu"})
        harm(tmp_path / "cache")
    with Daemon(*arguments) as daemon:
        assert daemon.infer("m", ZERO)["y"] == 1


@pytest.mark.tools
@pytest.mark.parametrize("options", ["ro", "size=4k,nr_inodes=3", "size=4k"], ids=["read-only", "no inodes", "full"])
def test_a_model_is_served_with_nowhere_to_write(tmp_path, options):
    """Needs the right to make a mount namespace."""
    save_adder(tmp_path / "m/model.onnx", 1)
    write(tmp_path / "m/corepin.yaml", "schedules: {other: {engine: mnn}}")
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = 'mount -t tmpfs -o "$0" none "$TMPDIR" && { cat /dev/zero >"$TMPDIR/filler"; } 2>/dev/null; exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, options]
    with Daemon(tmp_path / "m", "--cache-dir", disk / "cache", prefix=prefix, env={"TMPDIR": str(disk)}) as daemon:
        mounts = subprocess.check_output(["findmnt", "--task", str(daemon.process.pid), "--list"], text=True)
        assert str(disk) in mounts
        with adder_traffic(daemon, "m", 1):
            kill_worker(daemon)
        assert outputs_of(daemon.post("m", ZERO, schedule="other"))["y"] == 1
