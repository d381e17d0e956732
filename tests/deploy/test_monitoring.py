import json
import math
import re
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import count

import httpx
import yaml

from sightrank.storage.outcomes import Outcome
from tests.support.processes import eventually, free_port, program
from tests.support.shapes import shapes
from tests.support.traffic import MANUAL, ROOT, put, repeatedly

FOLDER = ROOT / "deploy" / "prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "deploy" / "grafana" / "dashboard.json").read_text())["panels"]


def test_the_configuration_and_the_rules_pass_promtool():
    for arguments in ("check config prometheus.yml", "test rules alerts_test.yml"):
        subprocess.run([program("promtool"), *arguments.split()], cwd=FOLDER, check=True)


def test_every_alert_has_a_test_and_a_runbook_entry():
    alerts = {rule["alert"] for rule in RULES}
    assert set(re.findall(r'alertname="(\w+)"', (FOLDER / "alerts_test.yml").read_text())) == alerts
    assert set(re.findall(r"^### (Sightrank\w+)$", MANUAL.read_text(), re.MULTILINE)) == alerts


@contextmanager
def prometheus(folder, server):
    """The shipped configuration, pointed at this server and sped up. It gives a way to query."""
    config, address = yaml.safe_load((FOLDER / "prometheus.yml").read_text()), f"127.0.0.1:{free_port()}"
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(FOLDER / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    def query(expression):
        """None while Prometheus is starting."""
        parameters = {"query": expression.replace("$__rate_interval", "1m")}
        with suppress(httpx.TransportError):
            response = httpx.get(f"http://{address}/api/v1/query", params=parameters, trust_env=False)
            if response.status_code != 503:
                return response.raise_for_status().json()["data"]["result"]
        return None

    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            yield query
        finally:
            process.kill()


def test_every_query_finds_its_data_in_a_loaded_service(standalone, tmp_path):
    shop, workspace, pictures, turns = standalone.shop, standalone.workspace, shapes(5), count()
    workspace.users.put("u1", {"age": 30})
    with workspace.database.connect() as connection:
        outcomes = [
            Outcome(shop.live, new, 5_000, 4_000, 2_500 if new else 4_100, 0) for new in (True, False)
        ]
        workspace.outcomes.add(connection, [(int(time.time()), outcome) for outcome in outcomes])
    (shop.folder / "bundles" / shop.other / "rows.onnx").unlink()
    workspace.deployments.stage(shop.other)
    workspace.deployments.switch(shop.other, 0.1)
    server = standalone.start(profile_deadline_ms=5_000)

    def visit():
        put(server, "new", pictures[next(turns) % 5][0])
        event = {"type": "impression", "request_id": server.score(["new", "nobody"])["request_id"]}
        server.http.post("/v1/events", json={"events": [event | {"ad_id": "new"}]})

    def has_numbers(expression):
        return any(math.isfinite(float(series["value"][1])) for series in query(expression) or [])

    with prometheus(tmp_path, server) as query, repeatedly(server.wait() and visit):
        for target in (target for panel in PANELS for target in panel.get("targets", [])):
            eventually(lambda: has_numbers(target["expr"]), 90)  # noqa: B023
        for rule in RULES:
            assert query(rule["expr"]) is not None
            for selector in re.findall(r'(?:sightrank_\w+|up)(?:\{.*?"\})?', rule["expr"]):
                assert query(re.sub(r'status=~"5.."|result="unavailable"', "", selector)), selector
        active = {rule["alert"]: found for rule in RULES if (found := query(rule["expr"]))}
    assert {"SightrankModelLoadFailed", "SightrankUnknownAds"} <= active.keys()
    assert "SightrankNoScorer" not in active
    assert [series["metric"] for series in active["SightrankCalibrationDrift"]] == [
        {"model": shop.live, "ads": "new"}
    ]
    served = re.findall(r"^# TYPE (sightrank_\w+)", server.http.get("/metrics").text, re.MULTILINE)
    assert set(re.findall(r"^\| `(sightrank_\w+)`", MANUAL.read_text(), re.MULTILINE)) == set(served)
