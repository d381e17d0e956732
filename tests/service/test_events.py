import time

import numpy as np
import pyarrow.parquet as pq
import pytest

from sightrank.storage.events import Impression
from sightrank_pipelines.build_log import build_log
from sightrank_pipelines.list_models import list_models
from sightrank_pipelines.predict import predict
from sightrank_pipelines.prune import prune
from sightrank_service.feedback.recording_budget import RecordingBudget
from tests.support.processes import eventually
from tests.support.shop import read_rows, shop_world

HOUR_AGO = time.time() - 3_600
WINDOW = 1_800


def send(server, kind, answer, ad_id, **extra):
    event = {"type": kind, "request_id": answer["request_id"], "ad_id": ad_id, "time": HOUR_AGO} | extra
    assert server.http.post("/v1/events", json={"events": [event]}).json() == {"accepted": 1}


def built(folder):
    return [row for path in sorted(folder.glob("*.parquet")) for row in pq.read_table(path).to_pylist()]


def test_only_shown_ads_become_rows_whatever_the_order_repeats_and_host(shop, serve, tmp_path):
    scorer, other = serve(shop, "--role", "score"), serve(shop, "--role", "score")
    answer = scorer.score([f"ad{number}" for number in range(1, 8)])
    send(other, "click", answer, "ad1", time=HOUR_AGO + 60, charge=0.3)
    for _ in range(2):
        send(other, "impression", answer, "ad1", position=2)
        send(other, "click", answer, "ad1", time=HOUR_AGO + 90, charge=0.3)
        send(scorer, "impression", answer, "ad2", position=1, time=1000 * HOUR_AGO)
    send(other, "click", answer, "ad3")
    send(other, "impression", answer, "ad4")
    send(other, "click", answer, "ad4", time=HOUR_AGO + WINDOW + 1)
    send(other, "impression", answer, "ad5", time=None)
    send(other, "impression", answer, "never ranked")
    send(other, "click", {"request_id": "made up"}, "ad1")

    counts = build_log(shop.workspace(), tmp_path / "log", WINDOW)
    assert counts == {
        "rows": 4,
        "clicks": 2,
        "open": 1,
        "late_clicks": 1,
        "unrecorded": 2,
        "deleted_users_rows": 0,
    }
    rows = built(tmp_path / "log")
    facts = {row["ad_id"]: (row["click"], row["position"], row["charge"]) for row in rows}
    assert facts == {"ad1": (1, 2, 0.3), "ad2": (0, 1, 0), "ad3": (1, None, 0), "ad4": (0, None, 0)}
    served = {result["ad_id"]: result["pctr"] for result in answer["results"]}
    assert [(r["served_pctr"], r["model"], r["bid"]) for r in rows] == [
        (served[r["ad_id"]], shop.live, 1) for r in rows
    ]

    assert (build_log(shop.workspace(), tmp_path / "log", WINDOW), built(tmp_path / "log")) == (counts, rows)
    online = next(model["online"] for model in list_models(shop.workspace()) if model["live"])
    predicted = sum(served[ad_id] for ad_id in facts)
    assert online == pytest.approx(
        {"impressions": 4, "ctr": 0.5, "charge": 0.3, "calibration": predicted / 2}
    )
    eventually(lambda: other.metric("live_predicted_clicks", ads="old") == pytest.approx(predicted))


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
        send(server, "impression", answers[-1][0], "mine", time=HOUR_AGO + len(answers))

    build_log(shop.workspace(), tmp_path / "log", WINDOW)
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


def test_built_rows_outlive_their_events_but_not_their_user(shop, serve, tmp_path):
    server = serve(shop, "--role", "score")
    for user_id in ("u1", "u2"):
        send(server, "impression", server.score(["ad1"], user_id), "ad1")
    build_log(shop.workspace(), tmp_path / "log", WINDOW)
    removed = prune(shop.workspace(event_retention_days=1e-9, record_retention_days=1e-9))
    assert removed["events"] == 2 and removed["recorded_bytes"] > 0
    assert build_log(shop.workspace(), tmp_path / "log", WINDOW)["rows"] == 2
    server.http.delete("/v1/users/u1")
    assert build_log(shop.workspace(), tmp_path / "log", WINDOW)["deleted_users_rows"] == 1
    assert [row["user_id"] for row in built(tmp_path / "log")] == ["u2"]


def test_a_batch_with_a_bad_event_stores_none(server, shared_shop):
    good = {"type": "click", "request_id": "2001010100-x", "ad_id": "a"}
    for bad in (
        {"type": "view"},
        {"time": "yesterday"},
        {"time": 0},
        {"charge": -1},
        {"ad_id": " "},
        {"ad_id": "a\0"},
    ):
        response = server.http.post("/v1/events", json={"events": [good, good | bad]})
        assert (response.status_code, response.json()["field"][:9]) == (422, "events[1]")
    assert list(shared_shop.workspace().events.of_hour("2001010100")) == []


def test_events_are_paged_without_gaps(workspace):
    impressions = [
        Impression(f"20270102{hour}-{n}", ad, 1.0, *[None] * 4)
        for hour in (10, 11)
        for n in range(5)
        for ad in "ab"
    ]
    workspace.events.add(impressions, {}, None)
    assert [
        impression for page in workspace.events.of_hour("2027010210", page=3) for impression in page
    ] == impressions[:10]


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
        workspace.files.write(f"requests/{hour}/segment", b"12345")
    assert RecordingBudget(workspace).enforce() == 5
    assert [file.key for file in workspace.files.list("requests")] == [f"requests/{now}/segment"]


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
