import time

import pytest

from sightrank.registry.promotion import promote
from tests.support.processes import eventually

PROFILE = {"device": "desktop", "age": 23, "clicked_ads": ["ad1"]}


@pytest.fixture
def server(shop, serve, redis_server):
    return serve(shop, redis_url=redis_server.url, profile_deadline_ms=5_000)


def click(server, ad_id, **extra):
    event = {"type": "click", "request_id": server.score([ad_id])["request_id"], "ad_id": ad_id} | extra
    assert server.http.post("/v1/events", json={"events": [event, event]}).is_success
    assert server.http.post("/v1/events", json={"events": [event]}).is_success


def test_a_profile_fills_in_what_a_request_leaves_out_until_it_is_deleted(server):
    bare, full = server.pctr("ad2"), server.pctr("ad2", features=PROFILE)
    on_phone = server.pctr("ad2", features=PROFILE | {"device": "phone"})
    assert server.metric("profile_lookups_total") == 0

    assert server.http.put("/v1/users/u1", json={"features": PROFILE}).json() == {
        "user_id": "u1",
        "features": PROFILE,
    }
    assert server.pctr("ad2") == server.pctr("ad2") == full != bare
    assert server.pctr("ad2", features={"device": "phone"}) == on_phone != full
    assert server.http.put("/v1/users/u1", json={"features": {"agee": 3}}).status_code == 422

    assert server.http.delete("/v1/users/u1").is_success
    assert (server.http.get("/v1/users/u1").status_code, server.pctr("ad2")) == (404, bare)


def test_each_click_joins_the_users_history_once(server):
    server.http.put("/v1/users/u1", json={"features": {"clicked_ads": "ad1|ad2|ad3|ad4"}})
    server.pctr("ad9")
    click(server, "ad5", user_id="u1")
    assert server.http.get("/v1/users/u1").json()["features"]["clicked_ads"][-1] == "ad5"
    click(server, "ad6")
    history = ["ad2", "ad3", "ad4", "ad5", "ad6"]
    eventually(lambda: server.http.get("/v1/users/u1").json()["features"] == {"clicked_ads": history})
    eventually(lambda: server.pctr("ad9") == server.pctr("ad9", features={"clicked_ads": history}))


def test_a_stored_value_of_another_models_type_counts_as_missing(shop, serve):
    shop.workspace().users.put("u1", {"age": ["young"], "device": "phone"})
    server = serve(shop, profile_deadline_ms=5_000)
    assert server.pctr("ad2") == server.pctr("ad2", features={"age": None, "device": "phone"})


def test_a_response_scored_without_its_profile_says_so(shop, serve):
    server = serve(shop, profile_deadline_ms=1e-6)
    bare = server.score(["ad2"])
    server.http.put("/v1/users/u1", json={"features": PROFILE})
    late = server.score(["ad2"])
    assert ("profile" in bare, late["profile"], late["results"]) == (False, "unavailable", bare["results"])


def test_a_canary_takes_its_share_of_users_and_keeps_them(shop, serve):
    server = serve(shop, "--role", "score")
    promote(shop.workspace(), shop.other, share=0.25)
    eventually(lambda: server.metric("model_workers", role="canary"))
    first = [server.score(["ad1"], f"user{number}")["model"] for number in range(400)]
    time.sleep(0.3)
    assert [server.score(["ad2"], f"user{number}")["model"] for number in range(400)] == first
    assert first.count(shop.other) == pytest.approx(100, abs=40)


def test_two_canaries_get_independent_users(loop):
    router, users = loop.service.engine.router, [f"user{number:05}" for number in range(4_000)]
    arms = []
    for canary, live in ((loop.shop.other, loop.shop.live), (loop.shop.live, loop.shop.other)):
        promote(loop.workspace, live)
        promote(loop.workspace, canary, share=0.5)
        loop.step()
        arms.append({user for user in users if router.choose(user).model.id == canary})
    assert len(arms[0] & arms[1]) == pytest.approx(1_000, abs=150)
