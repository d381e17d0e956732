import json
from functools import partial

from sightrank.registry.promotion import promote
from tests.support.processes import eventually
from tests.support.shapes import shapes
from tests.support.traffic import put, repeatedly, same

ADS = ["uploaded", *(f"ad{number}" for number in range(30))]


def test_every_worker_of_two_hosts_switches_with_no_failed_or_mixed_answer(cluster):
    shop, [(picture, _)] = cluster.shop, shapes(1)
    hosts = [host.wait() for host in [cluster.start("--workers", 2) for _ in range(2)]]

    def all_serve(model):
        return all(host.metric("model_workers", model=model, role="live") == 2 for host in hosts)

    def score_on_any_worker(host):
        answer = host.score(ADS)
        return answer["model"], {result["ad_id"]: result["pctr"] for result in answer["results"]}

    put(hosts[0], "uploaded", picture)
    eventually(lambda: all_serve(shop.live), 60)
    for host in hosts:
        host.http.headers["Connection"] = "close"
        eventually(lambda: not any(host.score(ADS)["unknown_ads"] for _ in range(20)))  # noqa: B023
    expected = dict([score_on_any_worker(hosts[0])])

    with repeatedly(*(partial(score_on_any_worker, host) for host in hosts * 2)) as answers:
        cluster.run("models", "promote", shop.other)
        eventually(lambda: all_serve(shop.other), 30)
        expected |= [score_on_any_worker(hosts[0])]
        cluster.run("models", "rollback")
        eventually(lambda: all_serve(shop.live), 30)
    assert {model for model, _ in answers} == {shop.live, shop.other}
    assert expected[shop.live] != same(expected[shop.other])
    assert all(rates == same(expected[model]) for model, rates in answers)
    copies = partial(shop.folder.parent.glob, f"*/cache/bundles/{shop.other}/rows.onnx")
    eventually(lambda: len(list(copies())) == 1)  # the hosts drop theirs, which leaves the command's


def test_a_truncated_or_newer_bundle_leaves_the_old_model_serving_and_says_why(standalone):
    shop, deployments, server = standalone.shop, standalone.workspace.deployments, standalone.serve()
    graph, manifest = (shop.folder / "bundles" / shop.other / name for name in ("rows.onnx", "manifest.json"))
    newer = json.dumps(json.loads(manifest.read_text()) | {"format": 99}).encode()
    faults = [
        (graph, graph.read_bytes()[:100], "damaged", "rows.onnx does not match its checksum"),
        (manifest, newer, "newer_format", "has format 99, newer than 2; upgrade Sightrank"),
    ]
    for path, spoilt, reason, message in faults:
        whole = path.read_bytes()
        path.write_bytes(spoilt)
        assert message in standalone.run("models", "promote", shop.other, check=False).stderr
        deployments.stage(shop.other)  # as a host would whose copy is whole, or whose version is newer
        deployments.switch(shop.other, 1)
        eventually(partial(server.metric, "model_load_failed", model=shop.other, reason=reason))
        assert message in server.log
        assert server.score(["ad1"])["model"] == shop.live
        assert server.http.get("/readyz").status_code == 200
        if path == manifest:
            assert standalone.serve().score(["ad1"])["model"] == shop.live
        else:
            promote(standalone.workspace, shop.live)
            eventually(lambda: not server.metric("model_load_failed"))
        path.write_bytes(whole)
    eventually(lambda: server.score([])["model"] == shop.other, 30)
    assert not server.metric("model_load_failed")
