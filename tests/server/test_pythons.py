"""The wheel on conda-forge's Pythons: with the lowest declared dependencies, and with the latest of everything."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc

from tests.support.daemon import Daemon, outputs_of, triton_inputs
from tests.support.graphs import save_mlp
from tests.support.models import write

pytestmark = pytest.mark.tools
ROOT = Path(__file__).parents[2]
# MNN has no wheel for the newest Python.
ENGINES = {"lowest": ["onnxruntime", "openvino", "mnn"], "newest": ["onnxruntime", "openvino"]}
WHERE = """
    import sys
    import numpy as np
    import corepin

    class Model:
        inputs = [corepin.TensorSpec("x", "FP32", [1])]
        outputs = [corepin.TensorSpec("y", "BYTES", [2])]

        def run(self, inputs):
            return {"y": np.array([sys.prefix.encode(), corepin.__file__.encode()], object)}
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("environment", ENGINES)
def test_the_wheel_gives_right_answers_on_every_engine(tmp_path, wheel, environment):
    prefix, site, models = ROOT / ".tools/pythons" / environment, tmp_path / "site", tmp_path / "models"
    install = ["pip", "install", "--offline", "--no-deps", "--python", prefix / "bin/python", "--target", site, wheel]
    subprocess.run([prefix / "bin/uv", *install], check=True)
    write(models / "where/model.py", WHERE)
    for engine in ENGINES[environment]:
        path = save_mlp(models / engine / "model.onnx")
        write(models / engine / "corepin.yaml", f"schedules: {{default: {{engine: {engine}}}}}")
    reference, rng = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    env = {"PYTHONPATH": str(site), "COREPIN_CACHE_DIR": str(tmp_path / "cache")}

    with Daemon(models, "--frontends=2", corepin=[site / "bin/corepin"], env=env) as daemon:
        python, package = map(Path, daemon.post("where", {"x": np.zeros(1, "f")}).json()["outputs"][0]["data"])
        assert (python.resolve(), package) == (prefix.resolve(), site / "corepin/__init__.py")
        for engine in ENGINES[environment]:
            # The larger request is decoded by a helper.
            for rows in (3, 4000):
                inputs = {"x": rng.standard_normal((rows, 8), np.float32)}
                response = daemon.post(engine, inputs)
                with daemon.grpc_client() as client:
                    result = client.infer(engine, triton_inputs(tritonclient.grpc, inputs))
                for answer in (outputs_of(response)["y"], result.as_numpy("y")):
                    np.testing.assert_allclose(answer, reference.run(None, inputs)[0], atol=1e-4)
                assert response.json()["parameters"]["backend"] == f"{engine}/cpu"
                assert result.get_response().parameters["backend"].string_param == f"{engine}/cpu"
            for protocol in ("http", "grpc"):
                assert daemon.metric("corepin_requests_total", model=engine, protocol=protocol, code="OK") == 2
        assert daemon.http.post("/v2/models/where/infer", content=b"{not JSON").status_code == 400
        assert [daemon.http.get(path).status_code for path in ("/", "/docs", "/openapi.json")] == [200] * 3
