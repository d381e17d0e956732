import subprocess
import sys
from pathlib import Path

import msgspec

from sightrank import api, canary
from tests.support.shop import shop_world

TYPES = vars(api) | vars(canary)


def test_every_route_has_an_example_that_fits_its_type(server):
    paths = server.client(None).get("/openapi.json").json()["paths"]
    assert "/v1/score" in paths
    for operation in (operation for operations in paths.values() for operation in operations.values()):
        for part in [operation["responses"]["200"], *filter(None, [operation.get("requestBody")])]:
            for content in part["content"].values():
                assert content["example"]
                if reference := content["schema"].get("$ref"):
                    msgspec.convert(content["example"], TYPES[reference.rpartition("/")[2]])


def test_the_examples_work_when_they_are_tried_in_order(server):
    """Deletions come last. The shop has no canary, and a picture is the reader's own."""
    paths = server.client(None).get("/openapi.json").json()["paths"]
    tried = [(method, path, each) for path, methods in paths.items() for method, each in methods.items()]
    failed = {}
    for method, path, operation in sorted(tried, key=lambda each: each[0] == "delete"):
        ids = {
            p["name"]: p["schema"]["examples"][0] for p in operation.get("parameters", []) if p["required"]
        }
        body, options = operation.get("requestBody", {}).get("content", {}), {}
        if "application/json" in body:
            options["json"] = body["application/json"]["example"]
        elif form := body.get("multipart/form-data"):
            parts = {name: (None, text) for name, text in form["example"].items()}
            options["files"] = parts | ({"image": shop_world().ads[0].picture()} if "image" in parts else {})
        if not (response := server.http.request(method, path.format(**ids), **options)).is_success:
            failed[path] = response.status_code
    assert failed == {"/v1/models/canary": 409}


def test_schemathesis_finds_no_crash_and_no_undocumented_answer(shop, serve, tmp_path):
    server = serve(shop, uploads_per_second=10_000)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {shop.key}", "--checks", f"{checks},ignored_auth"]
    command += ["--seed", "1", "--max-examples", "25", "--phases", "examples,coverage,fuzzing"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-4000:]
