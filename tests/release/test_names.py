"""Every name that the release's docs show still exists."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

from tests.support.processes import Server
from tests.support.release import check_out_release

LIST_NAMES = """
import inspect, json, typer
from sightrank import api, client, errors
from sightrank.settings import Settings
from sightrank.spec import Spec
from sightrank_cli.demo.world import World
from sightrank_cli.main import app

def commands(command, path):
    yield from (f"{path} {option}" for parameter in command.params for option in parameter.opts)
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{path} {name}")

names = [*commands(typer.main.get_command(app), "sightrank"), *Settings.model_fields]
for section in Spec.model_json_schema()["$defs"].values():
    for key, schema in section["properties"].items():
        values = [] if key == "type" else schema.get("enum", [])
        names += [f"spec key {key}", *(f"spec key {key} = {value}" for value in values)]
for kind in ("category", "number", "tags", "words", "ads", "sentence"):
    feature = {"side": "ad" if kind == "sentence" else "request", "type": kind}
    Spec(data={"log": "log.csv", "label": "click", "ad_id": "ad"}, features={"name": feature})
for module in (api, errors):
    for name, kind in inspect.getmembers(module, inspect.isclass):
        if kind.__module__ == module.__name__:
            names += [f"{name}.{field}" for field in getattr(kind, "__struct_fields__", [kind.__name__])]
for owner in (client.Client, World):
    for name, method in inspect.getmembers(owner, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            names += [f"{owner.__name__}.{name}({each})" for each in inspect.signature(method).parameters]
print(json.dumps(names))
"""


def names(workspace, variables):
    listed = subprocess.check_output([sys.executable, "-c", LIST_NAMES], env=os.environ | variables)
    with ExitStack() as stack:
        stack.callback((server := Server(workspace, None, **variables)).stop)
        paths = server.wait().http.get("/openapi.json").json()["paths"]
        metrics = [
            line for line in server.http.get("/metrics").text.splitlines() if line.startswith("# TYPE")
        ]
    return {*json.loads(listed), *metrics, *(f"{method} {path}" for path in paths for method in paths[path])}


def test_every_command_spec_key_setting_route_metric_and_python_name_remains(tmp_path):
    released = names(tmp_path / "old", check_out_release(tmp_path))
    assert {"sightrank events build --window", "spec key kind = lr", "put /v1/ads/{ad_id}"} <= released
    assert released - names(tmp_path / "new", {}) == set()
