"""Events, through real servers and their joiners."""

import time

import numpy as np
import pytest

from sightrank_pipelines.build_log import build_log
from sightrank_pipelines.list_models import list_models
from sightrank_pipelines.predict import predict
from sightrank_pipelines.prune import prune
from sightrank_service.feedback.recording_budget import RecordingBudget
from tests.support.loop import built
from tests.support.processes import eventually
from tests.support.shop import read_rows, shop_world
from tests.support.traffic import accepted

WINDOW = 1_800


def send(server, kind, answer, ad_id, **extra):
    event = {"type": kind, "request_id": answer["request_id"], "ad_id": ad_id} | extra
    assert server.http.post("/v1/events", json={"events": [event]}).json() == {"accepted": 1}


def test_only_shown_ads_become_rows_whatever_the_order_repeats_and_host(shop, clock, serve, tmp_path):
    scorer, other = serve(shop, "--role", "score"), serve(shop, "--role", "score")
    answer, now = scorer.score([f"ad{number}" for number in range(1, 8)]), time.time()
    send(other, "click", answer, "ad1", time=now + 60, charge=0.3)
    for _ in range(2):
        send(other, "impression", answer, "ad1", position=2)
        send(other, "click", answer, "ad1", time=now + 90, charge=0.3)
        send(scorer, "impression", answer, "ad2", position=1, time=1000 * now)
    send(other, "click", answer, "ad3")
    send(other, "impression", answer, "ad4")
    send(other, "impression", answer, "never ranked")
    send(other, "click", {"request_id": "made up"}, "ad1")
    eventually(lambda: other.metric("live_impressions") == 4)
    clock.advance(WINDOW + 100)
    send(other, "click", answer, "ad4")
    send(other, "impression", answer, "ad5")

    counts = build_log(shop.workspace(), tmp_path / "log", WINDOW).counts
    assert counts == {"rows": 4, "clicks": 2, "open": 1, "late_clicks": 1} | {
        "unrecorded": 2,
        "dropped": 0,
        "deleted_users_rows": 0,
    }
    rows = built(tmp_path / "log")
    facts = {row["ad_id"]: (row["click"], row["position"], row["charge"]) for row in rows}
    assert facts == {"ad1": (1, 2, 0.3), "ad2": (0, 1, 0), "ad3": (1, None, 0), "ad4": (0, None, 0)}
    served = {result["ad_id"]: result["pctr"] for result in answer["results"]}
    assert [(r["served_pctr"], r["model"], r["bid"]) for r in rows] == [
        (served[r["ad_id"]], shop.live, 1) for r in rows
    ]
    again = build_log(shop.workspace(), tmp_path / "log", WINDOW).counts
    assert (again, built(tmp_path / "log")) == (counts, rows)
    assert other.metric("lost_impressions", reason="unrecorded") == 2


def test_events_reach_the_live_figures_and_every_scorers_pctr_with_no_build(site):
    first, second = site.serve("--role", "score"), site.serve("--role", "score")
    before, answers = second.pctr("ad1", "stranger"), [first.score(["ad1"], f"v{user}") for user in range(60)]
    events = [
        {"type": kind, "request_id": answer["request_id"], "ad_id": "ad1", "charge": 0.25}
        for answer in answers
        for kind in ("impression", "click")
    ]
    accepted(lambda: second.http.post("/v1/events", json={"events": events}))
    for server in (first, second):
        eventually(lambda server=server: server.pctr("ad1", "stranger") > 1.5 * before, 30)
        eventually(lambda server=server: server.metric("live_observed_clicks", ads="old") == 60)
    online = next(model["online"] for model in list_models(site.workspace) if model["live"])
    assert online == pytest.approx({"impressions": 60, "ctr": 1, "charge": 30, "calibration": before})


def test_a_time_that_cannot_be_right_is_replaced_by_the_arrival_and_counted(shop, serve, tmp_path):
    server, started = serve(shop, "--role", "score"), time.time()
    local = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(started - 5 * 3_600))
    wrong = [0, 1, "1970-01-02", "9999-12-31T00:00:00Z", local, started + 3_600]
    answer = server.score([f"ad{number}" for number in range(len(wrong))])
    for number, moment in enumerate(wrong):
        send(server, "impression", answer, f"ad{number}", time=moment)
        send(server, "click", answer, f"ad{number}")
    assert server.metric("event_times_replaced_total") == len(wrong)
    time.sleep(2)
    assert build_log(shop.workspace(), tmp_path / "log", 2).counts["clicks"] == len(wrong)
    assert all(started < row["time"] < time.time() for row in built(tmp_path / "log"))


def test_a_batch_with_a_bad_event_stores_none(shop, serve):
    server, good = (
        serve(shop, "--role", "score", join=False),
        {"type": "click", "request_id": "x", "ad_id": "a"},
    )
    for bad in ({"type": "view"}, {"time": "yesterday"}, {"charge": -1}, {"ad_id": " "}, {"ad_id": "a\0"}):
        response = server.http.post("/v1/events", json={"events": [good, good | bad]})
        assert (response.status_code, response.json()["field"][:9]) == (422, "events[1]")
    assert shop.workspace().inbox.claim(10) == {}


def test_rows_hold_the_ad_as_it_was_served(shop, serve, tmp_path):
    server, world, answers = serve(shop), shop_world(), []
    body = {
        "user_id": 7,
        "features": {"age": "23", "interests": "new|fast", "query": "Cheap 東京", "device": 2**100},
    }
    body["candidates"] = [
        {"ad_id": "mine", "bid": 5, "bid_type": "cpm", "features": {"match": 0.5, "slot": "top"}}
    ]
    versions = [(None, {}), (world.add_ad("red").picture(), {"topic": "food", "price": 3, "slogan": "red"})]
    versions += [(world.add_ad("blue").picture(), {"topic": "sport", "labels": ["new"], "title": "best"})]
    for picture, features in versions:
        record = server.upload("mine", picture, features).json()
        answers.append((server.http.post("/v1/score", json=body).json(), record["image_sha256"] or ""))
        send(server, "impression", answers[-1][0], "mine")

    build_log(shop.workspace(), tmp_path / "log", 0)
    rows = built(tmp_path / "log")
    assert [(row["image_sha256"], row["topic"], row["bid_type"], row["new_ad"]) for row in rows] == [
        (sha256, topic, "cpm", True)
        for (_, sha256), topic in zip(answers, ["", "food", "sport"], strict=True)
    ]
    predict(shop.workspace(), str(tmp_path / "log"), tmp_path / "out.csv", None)
    served = [answer["results"][0]["pctr"] for answer, _ in answers]
    np.testing.assert_allclose(
        [float(row["pctr"]) for row in read_rows(tmp_path / "out.csv")], served, atol=1e-6
    )


def test_recording_keeps_to_its_limit_of_bytes_by_itself(shop, serve):
    server = serve(shop, "--role", "score", record_max_bytes=100_000)
    for _ in range(4):
        for _ in range(15):
            server.score([f"ad{number}" for number in range(120)])
        time.sleep(0.6)
    eventually(lambda: 0 < sum(file.size for file in shop.workspace().files.list("requests")) <= 100_000)


def test_recordings_past_their_age_go_first(workspace):
    now = time.strftime("%Y%m%d%H", time.gmtime())
    for hour in ("2001010100", now):
        workspace.files.write(f"requests/{hour}/{hour}0000", b"12345")
    assert RecordingBudget(workspace).enforce() == 5
    assert [file.key for file in workspace.files.list("requests")] == [f"requests/{now}/{now}0000"]


def test_prune_keeps_what_is_deployed_or_in_use(shop, serve):
    server, world = serve(shop), shop_world()
    replaced, kept = (
        server.upload("mine", world.add_ad().picture()).json()["image_sha256"] for _ in range(2)
    )
    assert (
        prune(shop.workspace())["bundles"]
        == prune(shop.workspace(creative_retention_days=0))["creatives"]
        == 0
    )
    workspace = shop.workspace(model_retention_days=0, creative_retention_days=0, record_retention_days=1e-9)
    removed = prune(workspace)
    assert (removed["bundles"], removed["creatives"], workspace.bundles.ids("model")) == (1, 1, [shop.live])
    assert (workspace.creatives.has(replaced), workspace.creatives.has(kept)) == (False, True)
    assert serve(shop).upload("later", world.add_ad().picture(), {"slogan": "red"}).is_success
