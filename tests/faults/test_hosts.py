"""Whole flows on each kind of store, and across workers and hosts."""

import json
import time

import pyarrow.parquet as pq
import redis

from sightrank.storage.creatives import creative_key
from tests.support.processes import eventually
from tests.support.shapes import shapes
from tests.support.stores import PASSWORD, tls_redis
from tests.support.traffic import accepted, knows, put, same


def test_a_poster_uploaded_to_one_host_is_scored_by_both_and_cached_in_redis(cluster, tmp_path):
    secured, [(poster, _)] = tls_redis(tmp_path), shapes(1)
    try:
        cluster.settings["redis_url"] = secured.url
        here, there = cluster.start(), cluster.serve()
        unknown = here.wait().pctr("poster")
        record = put(here, "poster", poster)
        assert here.pctr("poster") != same(unknown)
        eventually(lambda: there.pctr("poster") == same(here.pctr("poster")))

        eventually(
            lambda: put(there, "copy", poster) and there.metric("encoding_lookups_total", source="redis")
        )
        assert there.http.get("/v1/ads/copy").json() == record | {"ad_id": "copy"}
        assert there.metric("encoding_lookups_total", source="encoder") == 0
        key = f"sightrank:encoding:1:{record['codebook']}:{record['image_sha256']}"
        assert redis.Redis.from_url(secured.url).ttl(key) > 0
    finally:
        secured.kill()


def test_ads_keys_users_events_and_pruning_work_across_two_servers(site, tmp_path):
    uploader, scorer = (
        site.start("--role", "upload"),
        site.serve("--role", "score", profile_deadline_ms=5_000),
    )
    (first, _), (second, _) = shapes(2)
    key = site.run("keys", "create", "--scope", "upload", "--advertiser", "acme").stdout.strip()
    acme = uploader.wait().client(key)
    shown = accepted(lambda: uploader.upload("new", first, {"price": 7}, acme))
    accepted(lambda: uploader.upload("twin", first, {}, acme))
    assert [ad["ad_id"] for ad in acme.get("/v1/ads/new/similar").json()["similar"]] == ["twin"]
    assert uploader.upload("ad1", client=acme).status_code == 403
    assert scorer.http.get("/v1/ads/new/thumbnail").headers["content-type"] == "image/jpeg"

    accepted(lambda: scorer.http.put("/v1/users/stays", json={"features": {"age": 33}}))
    eventually(lambda: knows(scorer, "new"))
    answers = {user: scorer.score(["new"], user) for user in ("stays", "leaves")}
    now = time.time()
    events = [
        {"type": kind, "request_id": answer["request_id"], "ad_id": "new", "time": now}
        for answer in answers.values()
        for kind in ("click", "impression")
    ]
    accepted(lambda: scorer.http.post("/v1/events", json={"events": events}))
    profile = {"age": 33, "clicked_ads": ["new"]}
    eventually(lambda: uploader.http.get("/v1/users/stays").json().get("features") == profile, 30)
    accepted(lambda: uploader.http.delete("/v1/users/leaves"))
    put(uploader, "new", second)
    accepted(lambda: acme.delete("/v1/ads/twin"))

    site.run("events", "build", "--out", tmp_path / "log", "--window", "0s")
    [row] = pq.read_table(list((tmp_path / "log").glob("*.parquet"))).to_pylist()
    served = answers["stays"]["results"][0]["pctr"]
    assert (row["user_id"], row["click"], row["served_pctr"]) == ("stays", 1, same(served))
    assert shown["image_sha256"] in row.values()
    eventually(
        lambda: (
            scorer.metric("live_predicted_clicks", ads="new")
            == same(sum(a["results"][0]["pctr"] for a in answers.values()))
        )
    )

    time.sleep(1)  # S3 gives times in whole seconds
    at_once = {f"{kind}_retention_days": 1e-9 for kind in ("record", "event", "model", "creative")}
    removed = json.loads(site.run("prune", "--json", **at_once).stdout)
    assert [removed[kind] for kind in ("events", "ad_versions", "bundles", "creatives")] == [2, 2, 1, 1]
    assert not site.workspace.files.exists(creative_key(shown["image_sha256"]))
    assert not [
        *site.workspace.files.list("requests"),
        *site.workspace.files.list(f"bundles/{site.shop.other}"),
    ]
    assert scorer.http.get("/v1/ads/new/thumbnail").is_success

    site.workspace.keys.revoke(key)
    eventually(lambda: acme.get("/v1/ads/new").status_code == 401)


def test_metrics_add_up_across_workers_and_logs_are_json_without_secrets(cluster, postgres, redis_server):
    server, user = cluster.serve("--workers", 2, log_level="debug"), "user-4711"
    eventually(lambda: server.metric("ready_workers") == 2, 60)
    server.http.headers["Connection"] = "close"
    for _ in range(60):
        server.score(["ad1", "ad2", "nobody"], user)
    totals = {"candidates_sum": 180, "unknown_ads_total": 60, "pctr_count": 60, "catalogue_ads": 120}
    eventually(lambda: all(server.metric(name) == total for name, total in totals.items() for _ in range(4)))
    assert server.metric("requests_total", route="/v1/score", status="200") == 60

    accepted(lambda: server.http.put(f"/v1/users/{user}", json={"features": {"age": 1}}))
    server.client(f"{cluster.shop.key}0").get(f"/v1/users/{user}")
    redis_server.kill()
    with postgres.down():
        server.http.get(f"/v1/users/{user}")
        eventually(lambda: "cannot follow the database" in server.log and "Redis is failing" in server.log)
    shown = server.http.get("/metrics").text
    server.stop()
    assert all({"event", "level", "timestamp"} <= json.loads(line).keys() for line in server.log.splitlines())
    assert not [secret for secret in (cluster.shop.key, user, PASSWORD) if secret in server.log + shown]
