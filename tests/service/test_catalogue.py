"""Running a catalogue: listing, patching, pausing, and many changes in one call."""

import secrets

import pytest

from sightrank.api import AdChange
from sightrank.client import Client
from sightrank.errors import Forbidden, Invalid, NotFound, TooLarge, UnsupportedPicture
from sightrank.limits import MAX_AD_CHANGES
from sightrank.registry.promotion import promote
from sightrank.storage.ads import Ad, Patch
from sightrank_pipelines.import_ads import import_ads
from sightrank_service.service import Service
from tests.support.processes import eventually
from tests.support.shop import shop_world, write_rows

PICTURES = [ad.picture() for ad in shop_world().ads[:2]]


@pytest.fixture
def advertiser(server, shared_shop):
    """Makes clients of new advertisers. Each one's `name` is also a prefix for its ads' IDs."""
    clients = []

    def new():
        name = secrets.token_hex(4)
        clients.append(Client(server.url, shared_shop.workspace().keys.create("upload", name)[1]))
        clients[-1].name = name
        return clients[-1]

    yield new
    for client in clients:
        client.close()


@pytest.fixture
def admin(server, shared_shop):
    with Client(server.url, shared_shop.key) as client:
        yield client


def outcomes(answer):
    return [result.code or result.outcome for result in answer.results]


def test_a_patch_merges_features_keeps_the_picture_and_scores_as_a_put_would(server, admin):
    before = admin.put_ad("patched", PICTURES[0], {"topic": "food", "price": 3, "labels": ["new"]})
    after = admin.patch_ad("patched", {"price": 70, "labels": None, "slogan": "never seen before"})
    assert after.features == {"topic": "food", "price": 70, "slogan": "never seen before"}
    assert after == admin.get_ad("patched")
    assert (after.image_sha256, after.visual_ids) == (before.image_sha256, before.visual_ids)
    patched = server.pctr("patched")
    admin.put_ad("put-whole", PICTURES[0], after.features)
    assert patched == pytest.approx(server.pctr("put-whole"), rel=1e-6)


def test_a_refused_patch_names_its_field_and_changes_nothing(admin):
    before = admin.put_ad("kept", features={"title": "x" * 20_000, "price": 3})
    for features, error, field in [
        ({"price": "dear"}, Invalid, "features.price"),
        ({"prise": None}, Invalid, "features.prise"),
        ({"labels": ["x" * 20_000] * 13}, TooLarge, "features"),
    ]:
        with pytest.raises(error) as refusal:
            admin.patch_ad("kept", features, "paused")
        assert refusal.value.field == field
    with pytest.raises(NotFound):
        admin.patch_ad("never-made", {"price": 3})
    assert admin.get_ad("kept") == before


def test_a_new_picture_keeps_the_features_and_the_status(admin):
    admin.put_ad("repainted", PICTURES[0], {"price": 3})
    admin.patch_ad("repainted", status="paused")
    record, expected = admin.put_image("repainted", PICTURES[1]), admin.get_ad("ad1")
    assert (record.features, record.status) == ({"price": 3}, "paused")
    assert (record.image_sha256, record.visual_ids) == (expected.image_sha256, expected.visual_ids)
    with pytest.raises(UnsupportedPicture):
        admin.put_image("repainted", b"%PDF-1.7")
    assert admin.get_ad("repainted") == record
    assert admin.put_ad("repainted").status == "paused"


def test_pages_hold_every_ad_once_and_only_the_callers(advertiser, admin):
    acme, rival = advertiser(), advertiser()
    ids = sorted(f"{acme.name}{number}" for number in range(6))
    acme.change_ads([*map(AdChange, ids), AdChange(ids[1], status="paused")])
    rival.put_ad(rival.name)
    acme.delete_ad(ids.pop())

    first = acme.list_ads(limit=3)
    last = acme.list_ads(limit=2, after=first.next)
    assert ([ad.ad_id for ad in first.ads + last.ads], last.next) == (ids, None)
    assert [ad.ad_id for ad in acme.iter_ads(status="paused")] == [ids[1]]
    assert len([*acme.iter_ads(status="active")]) == 4
    assert [(ad.ad_id, ad.advertiser) for ad in rival.iter_ads()] == [(rival.name, rival.name)]
    assert rival.list_ads(advertiser=acme.name).ads == []
    assert [ad.ad_id for ad in admin.iter_ads(advertiser=acme.name)] == ids
    assert {*ids, rival.name, "ad1"} <= {ad.ad_id for ad in admin.iter_ads()}


def test_an_advertiser_can_change_no_ad_of_anothers_and_see_no_model(advertiser):
    acme, rival = advertiser(), advertiser()
    before = acme.put_ad(acme.name, features={"price": 3})
    for ad_id in (acme.name, "ad1"):
        with pytest.raises(NotFound):
            rival.patch_ad(ad_id, status="paused")
        with pytest.raises(NotFound):
            rival.put_image(ad_id, PICTURES[0])
        changes = [AdChange(ad_id, {"price": 1}), AdChange(ad_id, status="paused")]
        assert outcomes(rival.change_ads(changes)) == [403, 404]
    assert acme.get_ad(acme.name) == before
    for call in (rival.stored_models, rival.training_report, lambda: rival.explain([])):
        with pytest.raises(Forbidden):
            call()


def test_each_of_many_changes_has_its_own_result(server, admin):
    admin.put_ad("gone", PICTURES[0], {"price": 3})
    admin.delete_ad("gone")
    changes = [
        ({"ad_id": 7001, "features": {"price": 3, "slogan": "fresh words"}}, "created"),
        ({"ad_id": "7001", "features": {"price": 3}}, "unchanged"),
        ({"ad_id": "7001", "features": {"price": "?"}}, 422),
        ({"ad_id": "7001", "status": "stopped"}, 422),
        ({"ad_id": "7001", "status": "paused"}, "updated"),
        ({"ad_id": "a slip", "status": "paused"}, 404),
        ({"ad_id": "gone", "status": "active"}, 404),
        ({"ad_id": "gone", "features": {}}, "created"),
        ({"ad_id": " x"}, 422),
        ({"features": {}}, 422),
    ]
    answer = server.http.post("/v1/ads", json={"ads": [change for change, _ in changes]}).json()
    results = answer["results"]
    assert [each.get("code", each["outcome"]) for each in results] == [expected for _, expected in changes]
    assert [each["ad_id"] for each in results[3:]] == ["7001", "7001", "a slip", "gone", "gone", " x", None]
    assert (answer["refused"], results[2]["field"], results[3]["field"]) == (6, "features.price", "status")
    assert (admin.get_ad("gone").features, admin.get_ad("gone").image_sha256) == ({}, None)
    scored = server.score(["7001", "gone", "a slip"])
    assert (scored["paused_ads"], scored["unknown_ads"], scored["deleted_ads"]) == (["7001"], ["a slip"], [])
    with pytest.raises(TooLarge):
        admin.change_ads([AdChange("gone")] * (MAX_AD_CHANGES + 1))


def test_a_thousand_changes_reach_another_server(site):
    writer, other = site.serve(), site.serve("--role", "score")
    ids = [f"bulk{number}" for number in range(1_000)]
    with Client(writer.url, site.shop.key) as client:
        assert set(outcomes(client.change_ads(AdChange(each, {"price": 3}) for each in ids))) == {"created"}
        assert client.change_ads(AdChange(each, status="paused") for each in ids[::2]).refused == 0
        assert {ad.ad_id for ad in client.iter_ads(status="paused")} == {*ids[::2]}
        assert len([*client.iter_ads()]) == 1_120
    assert writer.score(ids)["paused_ads"] == ids[::2]
    eventually(lambda: other.score(ids)["paused_ads"] == ids[::2])
    assert {result["ad_id"] for result in other.score(ids)["results"]} == {*ids[1::2]}


def patch(loop, *patches):
    loop.workspace.ads.patch(patches, None, lambda _: None)
    loop.step()


def test_a_paused_ad_keeps_what_was_learnt_and_its_place_in_histories(loop):
    def with_history():
        return loop.score(["ad2"], features={"clicked_ads": ["ad1"]}).results[0].pctr

    loop.play({"ad1": 0.9, "ad2": 0.1, "ad3": 0.1}, 100)
    before = loop.pctr("ad1"), with_history(), loop.service.records.get("ad1", None)
    patch(loop, Patch("ad1", paused=True))
    answer = loop.score(["ad1", "ad2"], top_k=1)
    assert (answer.paused_ads, [result.ad_id for result in answer.results]) == (["ad1"], ["ad2"])
    assert with_history() == before[1]
    patch(loop, Patch("ad1", paused=False))
    assert (loop.pctr("ad1"), with_history(), loop.service.records.get("ad1", None)) == before


def test_nothing_but_its_status_resumes_an_ad(loop, tmp_path):
    patch(loop, Patch("ad1", paused=True), Patch("ad2", paused=True), Patch("ad3", paused=True))
    import_ads(loop.workspace, str(write_rows(tmp_path / "ads.csv", [{"ad_id": "ad1", "price": 500}])), None)
    loop.workspace.ads.upload([Ad("ad2")], None, lambda _: None, claim=True)
    promote(loop.workspace, loop.shop.other)
    loop.restart()
    assert loop.score(["ad1", "ad2", "ad3", "ad4"]).paused_ads == ["ad1", "ad2", "ad3"]


def test_a_record_counts_each_event_once_for_life_and_shows_the_served_correction(loop):
    uncorrected = loop.pctr("ad1")
    impressions, clicks = loop.show({"ad1": 0.05, "ad2": 0.5, "ad3": 0.5}, 100)
    for events in (clicks, impressions, impressions + clicks):
        loop.send(events)
        loop.step(1)
    record = loop.service.records.get("ad1", None)
    assert (record.impressions, record.clicks) == (100, 5)
    assert record.correction == pytest.approx(loop.pctr("ad1") / uncorrected) != pytest.approx(1, abs=0.02)

    pages = [
        service.records.page(None, None, None, "", 200).ads
        for service in (loop.service, Service(loop.shop.workspace(role="upload")))
    ]
    assert [ad.correction for ad in pages[1]] == pytest.approx([ad.correction for ad in pages[0]], rel=1e-5)

    promote(loop.workspace, loop.shop.other)
    loop.step()
    loop.play({"ad1": 0.5}, 10)
    record = loop.service.records.get("ad1", None)
    assert (record.impressions, record.clicks) == (110, 10)


def test_the_stored_models_and_their_reports_are_served(admin, shared_shop):
    assert {m.id: m.state for m in admin.stored_models()} == {
        shared_shop.live: "live",
        shared_shop.other: "stored",
    }
    assert admin.training_report() == admin.training_report(shared_shop.live)
    assert "wide_deep_usm" in admin.training_report(shared_shop.other)
    with pytest.raises(NotFound):
        admin.training_report("../model")
