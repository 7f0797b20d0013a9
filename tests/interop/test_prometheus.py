"""The alert rules, the dashboard and the autoscaler, against promtool and a real scrape."""

import json
import re
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

import pagewarden
from tests.interop.harness import DOCKER, daemon, fetch, free_address, read_yaml, run
from tests.support.server import REPOSITORY, ServerProcess, wait_until

KEY = "3f9c0b7e5d1a48c2a6e0"
RULE_TESTS = Path(__file__).with_name("alert_cases.yaml")
RULES = [rule for group in read_yaml("prometheus/alerts.yaml")["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DOCKER / "grafana/dashboards/pagewarden.json").read_text())


@pytest.fixture(scope="module")
def query(tiny_model, tmp_path_factory):
    """Asks a real Prometheus that scrapes a server which has served and refused a request."""
    folder, address = tmp_path_factory.mktemp("prometheus"), free_address()

    def query(expression):
        answer = fetch(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
        return [series["metric"] for series in json.loads(answer)["data"]["result"]]

    (folder / "keys").write_text(f"search {KEY}")
    flags = {"cache_pages": 8, "metrics_listen": "127.0.0.1:0", "api_keys_file": folder / "keys"}
    with ServerProcess(tiny_model, **flags) as server:
        with pagewarden.Client(server.ready().address, api_key=KEY) as client:
            client.complete("Hello", max_tokens=4, ignore_eos=True)
            with pytest.raises(pagewarden.ExceedsCacheCapacityError):
                client.complete("Hello", max_tokens=400)

        config = read_yaml("prometheus/prometheus.yaml")
        config["global"]["scrape_interval"] = "1s"
        config["rule_files"] = [str(DOCKER / "prometheus" / name) for name in config["rule_files"]]
        [job] = config["scrape_configs"]
        job["static_configs"] = [{"targets": [server.wait_for("listening")["metrics_address"]]}]
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        flags = ["--config.file=config.yaml", f"--web.listen-address={address}"]
        with daemon(
            "prometheus", *flags, "--storage.tsdb.path=data", cwd=folder, says="Server is ready"
        ):
            wait_until(lambda: query("sum_over_time(up[5m]) > 1"))  # a rate needs two samples
            yield query


def assert_names_exist(query, expression, template):
    """Each selector matches a series, and each label that is grouped by or shown is on one."""
    selectors = re.findall(r"\w+\{.*?\}|\b(?:pagewarden|gen_ai)_\w+", expression)
    assert selectors
    labels = set()
    for selector in selectors:
        series = query(selector)
        assert series, f"nothing matches {selector}"
        labels = labels.union(*series)
    grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression)))
    shown = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", template)
    assert labels >= {*grouped, *shown}


def test_promtool_accepts_the_config_and_its_rules():
    report = run("promtool", "check", "config", DOCKER / "prometheus/prometheus.yaml")
    assert f"{len(RULES)} rules found" in report


def test_each_alert_fires_and_has_a_row_in_the_docs():
    run("promtool", "test", "rules", RULE_TESTS)
    cases = yaml.safe_load(RULE_TESTS.read_text())["tests"]
    checks = [check for case in cases for check in case.get("alert_rule_test", [])]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    operations = (REPOSITORY / "docs/operations.md").read_text()
    documented = set(re.findall(r"^\| `(Pagewarden\w+)`", operations, re.MULTILINE))
    assert fired == documented == {rule["alert"] for rule in RULES}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_a_rule_names_only_what_is_scraped(query, rule):
    assert_names_exist(query, rule["expr"], rule["annotations"]["summary"])


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_a_panel_has_data(query, panel):
    for target in panel["targets"]:
        expression = target["expr"].replace("$instance", ".+").replace("$__rate_interval", "5m")
        assert_names_exist(query, expression, target["legendFormat"])
        assert query(expression)


def test_the_autoscalers_metric_is_scraped(query):
    [metric] = read_yaml("kubernetes/autoscaler.yaml")["spec"]["metrics"]
    assert query(metric["pods"]["metric"]["name"])
