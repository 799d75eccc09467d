import json
import re
import runpy
import subprocess
from pathlib import Path
from string import Template
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
import tritonclient.grpc
import yaml

from corepin_server.options import ServeOptions
from tests.support.daemon import Daemon, triton_inputs, wait_until
from tests.support.graphs import save_mlp
from tests.support.models import Gate, write
from tests.support.prometheus import CONFIGURATION, ROOT, RULES, promtool, running_prometheus

pytestmark = pytest.mark.deploy

DASHBOARD = RULES.with_name("dashboard.json")
RULE_TESTS = CONFIGURATION.with_name("rules.test.yaml")
BOARD = json.loads(DASHBOARD.read_text())
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target
    for panel in BOARD["panels"]
    for target in panel.get("targets", ())
}
ALERTS = {rule["alert"]: rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]}
X = {"x": np.ones((2, 8), "f")}
CRASHES = 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def gate(folder):
    return Gate(folder / "gate")


@pytest.fixture(scope="module")
def daemon(folder, gate):
    save_mlp(folder / "mlp/model.onnx")
    write(folder / "mlp/corepin.yaml", "schedules: {gpu: {type: metal}}")
    with Daemon(folder, "--engine=onnxruntime") as started:
        yield started


@pytest.fixture(scope="module")
def instance(daemon):
    return urlsplit(daemon.metrics_url).netloc


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, daemon, instance, gate):
    """It has watched answers, mistakes, fallbacks and crashes, and a queue."""
    with running_prometheus(tmp_path_factory.mktemp("prometheus"), instance) as prometheus:
        wait_until(lambda: prometheus.query("corepin_ready"))
        gate.shut()
        with daemon.grpc_client() as client:
            for _ in range(CRASHES):
                daemon.infer("mlp", X)
                daemon.infer("mlp", X, schedule="gpu")
                client.infer("mlp", triton_inputs(tritonclient.grpc, X))
                daemon.post("mlp", {"x": np.ones(1, "f")})
                daemon.post("gate", Gate.request(-1))
                # That request soon kills no more workers, since it is refused.
                daemon.infer("gate", Gate.request(0))
                daemon.signal_worker("gate")
            daemon.infer("gate", Gate.request(0))
            for _ in range(8):
                client.async_infer("gate", triton_inputs(tritonclient.grpc, Gate.request(1)), lambda **_: None)
            # One moment, because a later scrape that times out would mark every series stale.
            queued = 'timestamp(corepin_queue_depth{model="gate"}) and corepin_queue_depth > 1'
            ((_, moment),) = wait_until(lambda: prometheus.query(queued))
            prometheus.moment = moment
            gate.open()
        yield prometheus


def filled(expression, model=".*", instance=".*"):
    """As Grafana would send it."""
    return Template(expression).substitute(model=model, instance=instance, __rate_interval="5m", __range="1h")


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_committed_dashboard_is_what_the_generator_writes():
    assert DASHBOARD.read_text() == runpy.run_path(str(ROOT / "deploy/grafana/generate.py"))["render"]()


@pytest.mark.parametrize("name", QUERIES)
def test_every_panel_has_data(prometheus, instance, name):
    query = QUERIES[name]
    series = prometheus.query(filled(query["expr"], instance=instance))
    assert series
    assert all(set(re.findall(r"\{\{(\w+)\}\}", query["legendFormat"])) == labels.keys() for labels, _ in series)
    # Only a CPU quota throttles, and a test cannot count on one.
    assert any(value > 0 or (value == 0 and name.startswith("CPU throttling")) for _, value in series)


@pytest.mark.parametrize("name", QUERIES)
def test_every_panel_follows_the_variables(prometheus, name):
    expression = QUERIES[name]["expr"]
    assert not prometheus.query(filled(expression, instance="another"))
    about_the_whole_server = name.startswith(("Ready instances", "CPU throttling"))
    assert bool(prometheus.query(filled(expression, model="another"))) == about_the_whole_server


def test_the_variables_offer_the_instances_and_models(prometheus, instance):
    offered = {}
    for variable in BOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
            offered[variable["name"]] = prometheus.get(f"label/{label}/values", **{"match[]": series})
    assert offered == {"instance": [instance], "model": ["gate", "mlp"]}


def test_the_alerts_pass_their_promtool_tests():
    promtool("check", "rules", "--lint-fatal", RULES)
    promtool("test", "rules", RULE_TESTS)


def test_every_alert_is_tested_both_ways_and_has_a_runbook_entry():
    checks = [check for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for check in test["alert_rule_test"]]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == ALERTS.keys()
    assert {check["alertname"] for check in checks if "exp_alerts" not in check} == ALERTS.keys()
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^### (Corepin\w+)$", manual, re.MULTILINE)) == ALERTS.keys()
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/monitoring.md#{name.lower()}"


@pytest.mark.parametrize("name", ALERTS)
def test_every_alert_reads_series_that_the_daemon_exports(prometheus, name):
    selectors = re.findall(r"corepin_\w+(?:\{.*?\})?", ALERTS[name]["expr"])
    assert selectors
    assert all(prometheus.query(selector) for selector in selectors)


def test_real_trouble_raises_its_alerts(prometheus):
    expected = {("CorepinErrors", "gate"), ("CorepinWorkerCrashLoop", "gate"), ("CorepinSustainedFallback", "mlp")}

    def raised():
        return {(each["alertname"], each.get("model")) for each in prometheus.get("series", **{"match[]": "ALERTS"})}

    wait_until(lambda: expected <= raised())
    assert raised().isdisjoint({("CorepinErrors", "mlp"), ("CorepinWorkerCrashLoop", "mlp")})


def test_the_exposition_passes_promtools_lint(daemon):
    promtool("check", "metrics", input=httpx.get(daemon.metrics_url, trust_env=False).text)


@pytest.fixture(scope="module")
def services():
    command = [
        ROOT / ".tools/compose/bin/docker-compose",
        "-f",
        ROOT / "deploy/compose.yaml",
        "config",
        "--format=json",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def mounts(service):
    return {Path(each["target"]): Path(each["source"]) for each in service["volumes"] if each["type"] == "bind"}


def test_compose_builds_our_image_and_publishes_only_on_loopback(services):
    assert Path(services["corepin"]["build"]["context"]).samefile(ROOT)
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}


def test_compose_gives_prometheus_the_daemon_and_the_rules(services, tmp_path):
    for target, source in mounts(services["prometheus"]).items():
        write(tmp_path / target.relative_to("/"), source.read_text())
    configuration = tmp_path / "etc/prometheus/prometheus.yml"
    assert f"{len(ALERTS)} rules found" in promtool("check", "config", configuration)
    (job,) = yaml.safe_load(configuration.read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"corepin:{ServeOptions.metrics_port}"]}]


def test_compose_gives_grafana_prometheus_and_the_dashboard(services):
    files = mounts(services["grafana"])

    def provisioned(kind):
        (path,) = files[Path("/etc/grafana/provisioning", kind)].iterdir()
        return yaml.safe_load(path.read_text())

    (source,), (provider,) = provisioned("datasources")["datasources"], provisioned("dashboards")["providers"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert files[home].samefile(DASHBOARD)
    assert home.parent == Path(provider["options"]["path"])
