"""The live correction, on simulated clicks."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from sightrank.api import Candidate, ScoreRequest
from sightrank.clock import DAY, HOUR
from sightrank.parallel import batched
from sightrank.registry.promotion import promote, rollback
from sightrank.spec import load_spec
from sightrank.storage.ads import Ad
from sightrank_pipelines.train import train
from sightrank_service.feedback.correction.cohorts import Cohort
from sightrank_service.scoring.corrections import MAX_FACTOR
from tests.support.loop import built

OLD, NEW = [f"ad{number}" for number in range(20)], ["good", "bad", "plain"]


@pytest.fixture
def usual(loop):
    """The model's own rates, for twenty old ads and three new ones."""
    loop.workspace.ads.refresh([Ad(ad_id, {"topic": "travel"}) for ad_id in NEW])
    loop.step()
    return {ad_id: loop.pctr(ad_id) for ad_id in OLD + NEW}


def times(rates, factor=1, **factors):
    return {ad_id: min(factor * factors.get(ad_id, 1) * rate, 1) for ad_id, rate in rates.items()}


def factors(loop, usual):
    return {
        result.ad_id: result.pctr / usual[result.ad_id] for result in loop.score(usual, "stranger").results
    }


def new_ad_strength(loop):
    return 1 / (1 / loop.service.engine.router.serving.live.model.card.details.new_ad_strength + 0.1**2)


def shift(loop):
    return loop.workspace.evidence.entries()[-1].shift


def test_a_new_ad_moves_to_its_posterior_mean_and_an_old_one_moves_less(loop, usual):
    loop.play(times(usual, good=2.5, ad0=2.5, bad=0), 100)
    loop.step(HOUR)
    strength = new_ad_strength(loop)
    moved, expected = factors(loop, usual), 100 * usual["good"]
    assert moved["good"] == pytest.approx((strength + 2.5 * expected) / (strength + expected), rel=0.05)
    assert moved["bad"] == pytest.approx(strength / (strength + expected), rel=0.02)
    if_it_were_new = (strength + 250 * usual["ad0"]) / (strength + 100 * usual["ad0"])
    assert 1 < moved["ad0"] < 0.95 * if_it_were_new
    assert [moved[ad_id] for ad_id in OLD[1:]] == pytest.approx([1] * 19, abs=0.06)


def test_without_events_or_with_the_setting_off_answers_are_the_models_own(loop, usual):
    loop.play({"good": 0.9}, 100)
    assert loop.pctr("good") > 2 * usual["good"]
    assert loop.pctr("ad1") == usual["ad1"]
    loop.restart(live_correction=False)
    loop.step()
    assert loop.pctr("good") == usual["good"]


def test_a_busy_ad_is_not_marked_down_while_its_clicks_are_on_their_way(loop, usual):
    waiting = []
    for minute in range(50):
        impressions, clicks = loop.show(
            usual if minute < 49 else {"plain": usual["plain"]}, 20 if minute < 49 else 2_000
        )
        waiting += [(minute + loop.random.uniform(1, 12), click) for click in clicks]
        loop.send(impressions + [click for due, click in waiting if due <= minute])
        waiting = [(due, click) for due, click in waiting if due > minute]
        loop.step(1)
        assert np.mean([*factors(loop, usual).values()]) == pytest.approx(1, abs=0.1)
        loop.clock.advance(59)
    assert factors(loop, usual)["plain"] == pytest.approx(1, abs=0.2)
    loop.step(HOUR)  # its clicks never came
    assert factors(loop, usual)["plain"] < 0.6


@pytest.mark.parametrize("tracked", [0, 0.4, 2])
@pytest.mark.parametrize("pages", [3, 60])
def test_a_tracker_that_stops_or_doubles_moves_no_ad_and_ads_are_still_compared(loop, usual, tracked, pages):
    for hour in range(24):
        loop.play(times(usual, tracked) if hour >= 8 else usual, pages)
        loop.step(HOUR)
    # One period may have only ten clicks, so the shift is judged over the last half day.
    latest = [e.shift for e in loop.workspace.evidence.entries() if e.last > loop.clock.now() - 12 * HOUR]
    assert np.mean(latest) == pytest.approx(tracked, abs=0.01, rel=0.35)
    assert np.mean([*factors(loop, usual).values()]) == pytest.approx(1, abs=0.12)
    loop.play(times(usual, tracked or 1, good=2, bad=0.2), 1_500)
    loop.step(HOUR)
    moved = factors(loop, usual)
    assert moved["good"] > 1.3 > moved["plain"] > 0.75 > moved["bad"]


def test_winners_that_take_most_of_the_traffic_are_no_shift(loop, usual):
    truth = times(usual, good=2.5, plain=2.5, ad0=2, ad1=2)
    loop.play(truth, 60)
    for _ in range(10):
        loop.play({ad_id: truth[ad_id] for ad_id in ("good", "plain", "ad0", "ad1")}, 300)
        loop.step(HOUR)
    assert shift(loop) == 1
    assert factors(loop, usual)["good"] == pytest.approx(2.5, rel=0.1)


@pytest.mark.parametrize("order", ["together", "impressions first", "one at a time"])
@pytest.mark.parametrize(
    ("rate", "named_in"), [(1, "request"), (0.3, "request"), (0, "request"), (1, "click")]
)
def test_one_user_moves_an_ad_no_more_than_three_clicks_would(loop, usual, order, rate, named_in):
    impressions, clicks = loop.show({"good": rate}, 1_000, "bot" if named_in == "request" else " ")
    events = impressions + (clicks := [replace(click, user_id="bot") for click in clicks])
    if order == "one at a time":
        events.sort(key=lambda event: event.request_id)
    batches = {"together": [events], "impressions first": [impressions, clicks]}
    for batch in batches.get(order) or batched(events, 50):
        loop.send(batch)
        loop.step(1)
    loop.step(HOUR)
    strength = new_ad_strength(loop)
    assert factors(loop, usual)["good"] == pytest.approx(
        (strength + 3 * (rate > 0)) / (strength + 3), rel=0.02
    )


def test_a_user_who_keeps_seeing_an_ad_is_soon_capped_too(loop, usual):
    random.seed(0)
    for impression in loop.show({"good": 0}, 120, "viewer")[0]:
        loop.send([impression])
        loop.joiner.join_next()
    loop.step(HOUR)
    assert 1 > factors(loop, usual)["good"] > new_ad_strength(loop) / (new_ad_strength(loop) + 5)


@pytest.mark.parametrize("window", [15, 1_800])
@pytest.mark.parametrize("pause", [0, 3, 60])
def test_clicks_that_come_in_bursts_are_no_shift(loop, usual, window, pause):
    loop.restart(click_window_seconds=window)
    for _ in range(8):
        impressions, clicks = loop.show(usual, 100)
        loop.send(impressions)
        loop.step(5)
        assert np.mean([*factors(loop, usual).values()]) == pytest.approx(1, abs=0.1)
        loop.clock.advance(5)
        loop.send(clicks)
        loop.step(pause)


def test_a_stop_ends_when_clicks_return_even_to_one_ad(loop, usual):
    for rates, pages in ((usual, 100), (times(usual, 0), 100), ({"good": usual["good"]}, 1_000)):
        for _ in range(3):
            loop.play(rates, pages)
            loop.step(HOUR)
    assert (shift(loop), factors(loop, usual)["good"]) == (1, pytest.approx(1, abs=0.1))


@pytest.mark.parametrize("tracked", [0, 2])
def test_a_shift_moves_no_ad_when_the_same_few_users_keep_returning(loop, usual, tracked):
    for hour in range(8):
        for user in range(20):
            impressions, clicks = loop.show(times(usual, tracked if hour >= 3 else 1), 6, f"regular{user}")
            loop.send(impressions + clicks)
        loop.step()
        loop.step(HOUR)
    assert np.mean([*factors(loop, usual).values()]) == pytest.approx(1, abs=0.15)


def test_poor_ads_do_not_mark_up_a_sound_one_in_the_first_window(loop, usual):
    loop.play({"good": usual["good"], "bad": 0.1 * usual["bad"], "plain": 0.1 * usual["plain"]}, 600)
    loop.step(10)
    moved = factors(loop, usual)
    assert moved["good"] == pytest.approx(1, abs=0.1) and moved["bad"] < 0.3


def test_the_factor_is_bounded_and_old_evidence_fades(loop, usual):
    loop.play(times(usual, bad=0), 3_000)
    loop.step(HOUR)
    assert factors(loop, usual)["bad"] == pytest.approx(1 / MAX_FACTOR)
    loop.step(40 * DAY)
    assert factors(loop, usual)["bad"] == pytest.approx(1, abs=0.05)


def test_a_replaced_creative_starts_afresh_and_an_edited_ad_does_not(loop, usual):
    loop.play(times(usual, good=3), 200)
    learnt = factors(loop, usual)["good"]
    loop.workspace.ads.refresh([Ad("good", {"topic": "travel", "note": "edited"})])
    loop.step()
    assert factors(loop, usual)["good"] == pytest.approx(learnt, rel=0.01) and learnt > 1.5

    picture = loop.workspace.ads.get("ad1", None).image_sha256
    loop.workspace.ads.refresh([Ad(ad_id, {"topic": "travel"}, picture) for ad_id in ("good", "twin")])
    for seconds in (0, DAY):
        loop.step(seconds)
        assert loop.pctr("good") == pytest.approx(loop.pctr("twin"), rel=1e-6)


def test_restarts_canaries_promotions_and_rollbacks_keep_the_evidence_and_count_it_once(loop, usual):
    def evidence():
        """Each serving model's clicks on the good ad, and its expected clicks over its own rate."""
        loop.step(HOUR)
        found, entries = {}, loop.workspace.evidence.entries()
        for scorer in loop.service.engine.router.serving.scorers:
            its = [entry for entry in entries if entry.model == scorer.model.id]
            cohorts = map(
                Cohort.decoded, loop.workspace.evidence.contents([entry.id for entry in its]).values()
            )
            good = [
                (c.clicks[c.ad_ids == "good"].sum(), c.expected[c.ad_ids == "good"].sum()) for c in cohorts
            ]
            clicks, expected = np.sum(good, 0)
            found[scorer.model.id] = pytest.approx((clicks, expected / own[scorer.model.id]), rel=0.02)
        return found

    live, other = loop.shop.live, loop.shop.other
    promote(loop.workspace, other)
    loop.step()
    own = {live: usual["good"], other: loop.pctr("good")}
    rollback(loop.workspace)
    loop.step()
    loop.play({"good": 0.5}, 200)
    before = loop.pctr("good")
    loop.restart()
    assert loop.pctr("good") == pytest.approx(before, rel=1e-6)
    assert evidence() == {live: (100, 200)}

    promote(loop.workspace, other, share=0.5)
    assert evidence() == {live: (100, 200), other: (100, 200)}
    loop.play({"good": 0.5}, 200)
    assert evidence() == {live: (200, 400), other: (200, 400)}

    impressions, clicks = loop.show({"good": 0.5}, 200)
    loop.send(impressions)
    promote(loop.workspace, other)
    loop.step()
    loop.send(clicks)
    assert evidence() == {other: (300, 600)}
    loop.play({"good": 0.5}, 200)
    rollback(loop.workspace)
    assert evidence() == {live: (400, 800)}


def test_a_retrained_model_takes_over_what_it_trained_on_and_is_corrected_by_the_rest(loop, usual):
    truth = times(usual, good=2.5)
    for _ in range(20):
        loop.play(truth, 40)
        loop.step(HOUR)
    loop.build()
    rows = [row for row in built(loop.log) if row["ad_id"] == "good"]
    assert [row["model_pctr"] for row in rows] == pytest.approx([usual["good"]] * 800, rel=1e-5)
    assert rows[-1]["served_pctr"] == pytest.approx(truth["good"], rel=0.1)

    assert train(loop.workspace, load_spec(loop.shop.spec, [f"data.log={loop.log}"]), True, True).promoted
    loop.step()
    assert loop.pctr("good") == pytest.approx(truth["good"], rel=0.2)
    card = loop.service.engine.router.serving.live.model.card
    its = [entry.id for entry in loop.workspace.evidence.entries() if entry.model == card.id]
    clicks = sum(Cohort.decoded(each).clicks.sum() for each in loop.workspace.evidence.contents(its).values())
    assert clicks == pytest.approx(
        sum(r["click"] for r in built(loop.log) if r["time"] > card.trained_until), rel=0.01
    )


def test_exploring_ranks_by_an_optimistic_rate_and_reports_the_honest_one(loop, usual):
    bids = {"ad1": 1 / usual["ad1"], "good": 0.9 / usual["good"]}
    offers = [*(Candidate(ad_id, bid) for ad_id, bid in bids.items()), Candidate("plain", 950, "cpm")]
    plain, bold, floored = loop.score_all(
        [
            ScoreRequest(offers, "stranger", explore=explore, floor_cpm=floor)
            for explore, floor in ((0, 0), (3, 0), (3, 920))
        ]
    )
    assert [[r.ad_id for r in each.results] for each in (plain, bold, floored)] == [
        ["ad1", "plain", "good"],
        ["good", "ad1", "plain"],
        ["ad1", "plain"],
    ]
    assert {(r.ad_id, r.pctr, r.ecpm) for r in plain.results} == {
        (r.ad_id, r.pctr, r.ecpm) for r in bold.results
    }
    strength = new_ad_strength(loop)
    assert plain.results[0].pctr_sd is None
    assert bold.results[0].pctr_sd == pytest.approx(usual["good"] * strength**-0.5)

    loop.play({"good": 0.25}, 400)
    [result] = loop.score(["good"], "stranger", explore=1).results
    assert result.pctr_sd / result.pctr == pytest.approx((100 + strength) ** -0.5, rel=0.02)
