"""The service's parts in this process, with no HTTP."""

import asyncio
from contextlib import contextmanager

from sightrank.api import Candidate, ScoreRequest
from sightrank.encoders.runtime import open_encoder
from sightrank.errors import Invalid, Unavailable
from sightrank.registry.promotion import promote
from sightrank.spec import load_spec
from sightrank.storage.ads import Ad
from sightrank_pipelines.train import train
from sightrank_service.ads.encoder_queue import EncoderQueue
from sightrank_service.ads.uploads import shown_codebook
from sightrank_service.feedback.recordings import RecordingReader
from sightrank_service.runtime.change_feed import ChangeFeed
from sightrank_service.service import Service
from tests.support.shop import shop_world
from tests.support.traffic import same


@contextmanager
def running(workspace):
    (service := Service(workspace)).start()
    try:
        yield service
    finally:
        service.stop()


def request(*ad_ids, **options):
    return ScoreRequest([Candidate(ad_id, 1) for ad_id in ad_ids], "u1", **options)


def test_the_engine_gives_the_answers_of_http_and_raises_for_a_bad_request_alone(shop, server):
    async def together():
        requests = [request("ad1", "ad2", "nobody"), request("ad1", features={"age": "old"}), request("ad3")]
        return await asyncio.gather(*map(service.engine.score, requests), return_exceptions=True)

    with running(shop.workspace(role="score")) as service:
        first, refusal, last = asyncio.run(together())
    expected = server.score(["ad1", "ad2", "nobody"])["results"]
    assert [(r.ad_id, r.pctr) for r in first.results] == [(r["ad_id"], same(r["pctr"])) for r in expected]
    assert (type(refusal), refusal.field) == (Invalid, "features.age")
    assert (first.unknown_ads, last.results[0].pctr) == (["nobody"], same(server.pctr("ad3")))
    assert [found.ad_ids for _, found in RecordingReader(shop.workspace().files).find([last.request_id])] == [
        ["ad3"]
    ]


def test_an_upload_that_a_promotion_overtakes_is_encoded_for_the_new_model_too(shop, monkeypatch):
    workspace, picture = shop.workspace(), shop_world().add_ad().picture()
    briefly = ["codebook.seed=1", "codebook.epochs=1", "train.epochs=1", "train.batch_size=2048"]
    new = train(workspace, load_spec(shop.spec, briefly), warm_start=False, promote=False)
    # The service is not started, so it hears of the promotion only by failing to store the ad.
    monkeypatch.setattr(ChangeFeed, "database_answers", lambda _: True)
    service, encode = Service(shop.workspace()), EncoderQueue.encode
    old_codebook = shown_codebook(service.feed.config)

    def promote_and_encode(queue, content):
        """The promotion's backfill ends before this ad is stored, so it cannot be what encodes the ad."""
        if workspace.deployments.current().live != new.model:
            promote(workspace, new.model)
        return encode(queue, content)

    monkeypatch.setattr(EncoderQueue, "encode", promote_and_encode)
    [record] = service.records.of([asyncio.run(service.uploads.put(Ad("overtaken"), picture, None))])
    assert record.codebook == new.codebook != old_codebook
    for codebook in (old_codebook, new.codebook):
        encoder = open_encoder(workspace, codebook)
        [expected] = encoder.encode([encoder.prepare(picture)])
        assert workspace.encodings.of(codebook, record.image_sha256).ids == expected.ids


def test_memory_follows_the_live_ads_and_a_deleted_one_is_never_ranked(loop):
    ads, before = loop.workspace.ads, loop.pctr("ad1")
    for month in range(6):
        batch = [Ad(f"{month}-{number}") for number in range(1_500)]
        ads.refresh(batch)
        loop.step()
        ads._write(batch, lambda ad, _: Ad(ad.ad_id, deleted=True))
        loop.step()
        assert loop.service.engine.router.serving.live.ad_tables.index.size < 120 + 2_200
    ads.upload([Ad("0-1")], None, lambda _: None, claim=True)
    loop.step()
    answer = loop.score(["0-0", "0-1", "5-0", "never", "ad1"], "stranger")
    assert (answer.deleted_ads, answer.unknown_ads) == (["0-0", "5-0"], ["never"])
    assert ({result.ad_id for result in answer.results}, loop.pctr("ad1")) == (
        {"0-1", "never", "ad1"},
        before,
    )


def test_an_overloaded_worker_sheds_requests_and_scores_none_without_its_profile(shop):
    workspace, users = shop.workspace(role="score", shed_after_ms=1, profile_deadline_ms=3), range(1_500)
    workspace.users.put("u1", {"age": 70})

    async def flood():
        requests = [ScoreRequest([Candidate(f"ad{n}", 1) for n in range(100)], f"u{user}") for user in users]
        return await asyncio.gather(*map(service.engine.score, requests), return_exceptions=True)

    with running(workspace) as service:
        answers = [answer for _ in range(3) for answer in asyncio.run(flood())]
    assert Unavailable in {*map(type, answers)}
    assert not [answer for answer in answers if not isinstance(answer, Unavailable) and answer.profile]
