import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sightrank.registry.promotion import promote
from sightrank.storage.ads import Ad
from tests.support.processes import eventually, program
from tests.support.shapes import shapes
from tests.support.traffic import accepted, assert_try_again, documented, knows, put, repeatedly, same


def test_scoring_goes_on_and_writes_are_refused_while_postgres_is_down_or_hung(cluster, postgres):
    server = cluster.serve(write_timeout_seconds=600)  # so a refusal that arrives did not wait for this
    before, event = server.pctr("ad1"), {"type": "click", "request_id": "r", "ad_id": "ad1"}
    for outage in (postgres.down, postgres.hung):
        with repeatedly(lambda: server.pctr("ad1")) as answers, outage():
            assert_try_again(server.upload("refused"), "database")
            eventually(lambda: server.metric("database_down") == 1)
            assert_try_again(server.http.delete("/v1/ads/ad1"), "database")
            assert_try_again(server.http.put("/v1/users/u1", json={"features": {}}), "database")
            assert_try_again(server.http.post("/v1/events", json={"events": [event]}), "database")
            assert server.http.get("/readyz").status_code == 200
            assert server.pctr("ad1") == same(before)
        assert answers == same([before] * len(answers))
        cluster.workspace.ads.refresh([Ad(outage.__name__)])
        eventually(lambda: knows(server, outage.__name__) and not server.metric("database_down"))  # noqa: B023
    assert not knows(server, "refused")

    accepted(lambda: server.http.put("/v1/users/u1", json={"features": {"age": 70}}))
    with postgres.hung():
        eventually(lambda: server.metric("database_down") == 1)
        answer = server.score(["ad1"])
    assert (answer["profile"], answer["results"][0]["pctr"]) == ("unavailable", same(before))


def test_a_write_that_was_refused_never_lands_afterwards(site):
    server = site.serve(write_timeout_seconds=1)
    with site.workspace.database.change():
        assert_try_again(server.http.delete("/v1/ads/ad1"), "")
    for ad_id in ("later", "latest"):
        put(server, ad_id)
    assert not site.workspace.ads.find(["ad1"])["ad1"].deleted


def test_scorers_follow_a_restore_by_the_documented_commands(site, tmp_path):
    url = site.settings.get("database_url")
    variables = {
        "SIGHTRANK_WORKSPACE": str(site.shop.folder),
        "SIGHTRANK_DATABASE_URL": url or "",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }

    def follow_the_manual(step):
        line = documented(f"{step} {'PostgreSQL' if url else 'SQLite'}")
        subprocess.run(line, shell=True, check=True, cwd=tmp_path, env=os.environ | variables, timeout=120)

    if url:
        program("pg_dump")
    server, (first, _), (second, _) = site.serve(), *shapes(2)
    put(server, "kept", first)
    backed_up = server.score(["kept", "ad1", "lost"])
    follow_the_manual("Back up")
    put(server, "kept", second)
    put(server, "lost", second)
    accepted(lambda: server.http.delete("/v1/ads/ad1"))
    promote(site.workspace, site.shop.other)
    eventually(lambda: server.score([])["model"] == site.shop.other)

    with repeatedly(lambda: server.score(["ad2"])):
        follow_the_manual("Restore")
        for number in range(8):  # takes the counter past where it was, so only its history differs
            site.workspace.ads.refresh([Ad(f"after{number}")])
        eventually(lambda: knows(server, "after7") and server.score([])["model"] == site.shop.live)
        eventually(lambda: knows(server, "ad1"))
    restored = server.score(["kept", "ad1", "lost"])
    assert restored == backed_up | {"request_id": restored["request_id"]}
    put(server, "lost", second)
    assert server.http.get("/v1/ads/lost").json()["visual_ids"]


def test_every_scorer_settles_on_what_many_writers_left(site):
    servers = [server.wait() for server in (site.start(), site.start())]
    pictures, contested = [picture for picture, _ in shapes(4)], [f"contested{n}" for n in range(4)]

    def write(writer):
        generator, server = random.Random(writer), servers[writer % 2]
        for step in range(10):
            put(server, f"own{writer}-{step}", price=step)
            put(server, ad_id := generator.choice(contested), generator.choice(pictures), price=writer + step)
            if generator.random() < 0.2:
                server.http.delete(f"/v1/ads/{ad_id}")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    ad_ids = [*contested, *(f"own{writer}-{step}" for writer in range(6) for step in range(10))]
    truth = site.serve("--role", "score").score(ad_ids)
    assert truth["unknown_ads"] == []

    def rates(answer):
        return {result["ad_id"]: result["pctr"] for result in answer["results"]}

    eventually(lambda: all(rates(server.score(ad_ids)) == same(rates(truth)) for server in servers))
