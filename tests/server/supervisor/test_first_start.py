import numpy as np

from tests.support.daemon import Daemon, wait_until
from tests.support.graphs import save
from tests.support.traffic import adder_traffic


def save_long_adder(path):
    """y = x + 1, by so many small steps that it is worth a race."""
    steps = (f"a{n} = {'Sub' if n % 2 else 'Add'}(v{n}, one) v{n + 1} = Max(a{n}, low)" for n in range(601))
    text = f"g (float[N] x) => (float[N] y) {{ v0 = Identity(x) {' '.join(steps)} y = Identity(v601) }}"
    return save(path, text, one=np.float32(1), low=np.float32(-1e9))


def test_a_first_start_serves_on_the_reference_and_settles_under_load_with_no_failed_request(tmp_path):
    with Daemon(save_long_adder(tmp_path / "m.onnx"), "--cache-dir", tmp_path / "cache") as daemon:
        assert "m v1: onnxruntime/cpu" in daemon.banner
        with adder_traffic(daemon, "m", 1):
            wait_until(lambda: all(row["settled"] for row in daemon.sessions()), timeout=200)
        (row,) = daemon.sessions()
        assert {trial["backend"] for trial in row["race"] if trial["seconds"]} > {"onnxruntime/cpu"}
        assert daemon.post("m", {"x": np.zeros(1, "f")}).json()["parameters"] == {"backend": row["backend"]}
