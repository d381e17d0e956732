import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import redis
import yaml

from sightrank.settings import Settings
from tests.support.processes import RedisServer, environment, program
from tests.support.traffic import MANUAL, ROOT

SETTINGS = {f"SIGHTRANK_{name.upper()}": field.default for name, field in Settings.model_fields.items()}
SCRIPTS = ROOT / "deploy" / "compose"


def shell(*arguments, workspace):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = environment(workspace, PATH=path)
    return subprocess.run(["sh", *arguments], env=variables, cwd=workspace, capture_output=True, text=True)


def test_the_manual_lists_every_setting_with_its_default():
    listed = dict(re.findall(r"^\| `(SIGHTRANK_\w+)` \| (.*?) \|", MANUAL.read_text(), re.MULTILINE))
    assert listed.keys() == SETTINGS.keys()
    for name, default in SETTINGS.items():
        assert listed[name] == f"`{default}`".lower() or (default is None and "`" not in listed[name]), name


def test_deployment_files_name_only_real_settings():
    files = [ROOT / "Dockerfile", *ROOT.glob("docker-compose*.yml"), *(ROOT / "deploy").rglob("*.*")]
    assert {
        name for file in files for name in re.findall(r"SIGHTRANK_\w+", file.read_text())
    } <= SETTINGS.keys()


@pytest.mark.parametrize(("override", "target"), [([], "cpu"), (["-f", "docker-compose.gpu.yml"], "gpu")])
def test_compose_listens_on_loopback_only_and_holds_no_password(override, target):
    command = [program("docker-compose"), "-f", "docker-compose.yml", *override, "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=ROOT))["services"]
    assert services["sightrank"]["build"]["target"] == target
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert not [name for name in service.get("environment", {}) if name.endswith("PASSWORD")]
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")
        assert (
            "build" not in service
            or f" AS {service['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
        )


def test_secrets_are_random_and_kept_and_redis_demands_its_own(tmp_path):
    def make():
        assert shell(SCRIPTS / "make-secrets.sh", ".", workspace=tmp_path).returncode == 0
        return {name: (tmp_path / name).read_text() for name in ("postgres", "redis", "grafana")}

    passwords = make()
    assert make() == passwords
    assert len({text for text in passwords.values() if re.fullmatch("[0-9a-f]{48}", text)}) == 3
    server = RedisServer(tmp_path, "--include", tmp_path / "redis.conf")
    try:
        assert redis.Redis.from_url(server.url, password=passwords["redis"]).ping()
        with pytest.raises(redis.AuthenticationError):
            redis.Redis.from_url(server.url).ping()
    finally:
        server.kill()


def test_the_demo_is_skipped_once_a_model_is_live(shop):
    done = shell(SCRIPTS / "demo.sh", workspace=shop.folder)
    assert (done.returncode, done.stdout) == (0, "A model is live, so the demo is skipped.\n")


def test_the_daily_job_fails_with_its_training_and_still_prunes(shop):
    _, job = kubernetes("daily.yaml")
    [container] = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    done = shell(*container["command"][1:], workspace=shop.folder)
    assert done.returncode == 1
    assert re.search(r"^error: .*spec\.toml", done.stderr, re.MULTILINE)
    assert (shop.folder / "log").is_dir()
    assert "creatives" in done.stdout


def kubernetes(name):
    return list(yaml.safe_load_all((ROOT / "deploy" / "kubernetes" / name).read_text()))


def test_a_rollout_of_the_uploaders_needs_no_spare_gpu_and_leaves_one_serving():
    deployment, _, autoscaler, _ = kubernetes("uploaders.yaml")
    [shared] = kubernetes("server.patch.yaml")
    rollout = (deployment["spec"] | shared["spec"])["strategy"]["rollingUpdate"]
    assert rollout["maxSurge"] == 0 < rollout["maxUnavailable"] < autoscaler["spec"]["minReplicas"]


def test_the_ingress_routes_all_that_the_console_loads_and_no_probe(server):
    rules = kubernetes("ingress.yaml")[0]["spec"]["rules"][0]["http"]["paths"]

    def routed(path):
        prefixes = tuple(rule["path"].rstrip("/") + "/" for rule in rules if rule["pathType"] == "Prefix")
        return path.startswith(prefixes) or path in [rule["path"] for rule in rules]

    links = re.findall(r'(?:src|href)="([\w./]+)"', server.http.get("/").text)
    assert "console/console.js" in links
    assert [path for path in ["", "openapi.json", *links] if not routed(f"/{path}")] == []
    assert not any(map(routed, ["/metrics", "/healthz", "/readyz"]))
