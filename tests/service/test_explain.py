"""Explanations: they add up to the served score, and agree with scoring the ad with features left out."""

import asyncio
import functools
from itertools import permutations

import numpy as np
import pytest

from sightrank.api import Candidate, ScoreRequest
from sightrank.client import Client
from sightrank.errors import Invalid, TooLarge
from sightrank.limits import MAX_EXPLAINED_ADS
from sightrank.registry.promotion import promote
from sightrank.storage.ads import Ad
from sightrank_service.scoring.shapley import design_for
from tests.support.explanations import assert_explains, explain, logit

FEATURES = {"device": "phone", "age": 23, "interests": ["new"], "query": "cheap café", "clicked_ads": ["ad3"]}
OFFERS = [
    Candidate(f"ad{n}", 1, features={"match": 0.5, "slot": "top", "keywords": ["best"]}) for n in range(5)
]


def explained(loop, candidates, user_id=None, **options):
    return explain(loop.service, ScoreRequest(candidates, user_id, **options))


def plain_shapley(value, players):
    gains = dict.fromkeys(players, 0.0)
    for order in (orders := [*permutations(players)]):
        for turn, player in enumerate(order):
            gains[player] += (value(frozenset(order[: turn + 1])) - value(frozenset(order[:turn]))) / len(
                orders
            )
    return gains


@pytest.mark.parametrize("players", [0, 1, 5, 9, 10, 40, 600])
def test_a_design_shares_out_pairs_exactly_and_any_game_in_full(players):
    random, (coalitions, weights) = np.random.default_rng(players), design_for(players)
    assert len(coalitions) <= max(512, 2 * players)
    pairs, values = random.normal(size=(players, players)), random.normal(size=len(coalitions))
    assert weights @ ((coalitions @ pairs) * coalitions).sum(1) == pytest.approx((pairs + pairs.T).sum(1) / 2)
    assert (coalitions[0].any(), coalitions[-1].all()) == (False, True)
    assert (weights @ values).sum() == pytest.approx(values[-1] - values[0])


@pytest.mark.parametrize("model", ["live", "other"])
def test_effects_are_the_shapley_values_of_scoring_with_features_left_out(loop, model):
    promote(loop.workspace, getattr(loop.shop, model))
    picture = loop.workspace.ads.get("ad1", None).image_sha256
    variants = {
        (has_price, has_picture): Ad(
            f"new{has_price}{has_picture}",
            {"price": 80} if has_price else {},
            picture if has_picture else None,
        )
        for has_price in (False, True)
        for has_picture in (False, True)
    }
    loop.workspace.ads.refresh([*variants.values()])
    loop.step()

    def request(kept):
        ad = variants["price" in kept, "picture" in kept]
        candidate = Candidate(ad.ad_id, 1, features={"match": 1.5} if "match" in kept else {})
        features = {"clicked_ads": ["ad3"]} if "clicked_ads" in kept else {}
        return ScoreRequest([candidate], "u1" if "user_id" in kept else None, features)

    @functools.cache
    def value(kept):
        return logit(asyncio.run(loop.service.engine.score(request(kept))).results[0].pctr)

    players = ["user_id", "clicked_ads", "price", "picture", "match"]
    expected = plain_shapley(value, players) | {"base": value(frozenset())}
    [result] = explain(loop.service, request(players)).results
    assert {line.name: line.effect for line in result.lines if line.effect} == pytest.approx(
        expected, abs=1e-5
    )


def test_the_correction_and_the_position_have_lines_of_their_own(loop):
    before = loop.pctr("ad1")
    loop.play({"ad1": 0.02, "ad2": 0.5, "ad3": 0.5}, 100)
    [result] = explained(loop, [Candidate("ad1", 1)], "stranger", positions=[1, 2]).results
    *_, correction, position = result.lines
    assert correction.effect == pytest.approx(logit(loop.pctr("ad1")) - logit(before))
    assert correction.effect < -0.02
    assert (position.kind, position.pctr) == ("position", result.pctr_at[0])
    assert_explains(loop.service, ScoreRequest(OFFERS, "u1", FEATURES, positions=[3], explore=1))


def test_an_explanation_is_not_recorded_and_does_not_depend_on_the_other_candidates(loop):
    together = {result.ad_id: result for result in explained(loop, OFFERS, "u1", features=FEATURES).results}
    [alone] = explained(loop, OFFERS[2:3], "u1", features=FEATURES).results
    effects = [{line.name: line.effect for line in each.lines} for each in (alone, together["ad2"])]
    assert effects[0] == pytest.approx(effects[1], abs=1e-6)
    assert loop.score(["ad1"]).request_id.endswith("-0")  # the first place in its segment of recordings


def test_over_http_it_uses_the_profile_and_refuses_what_scoring_does(server, shared_shop):
    with Client(server.url, shared_shop.key) as client:
        client.put_user("explained", {"age": 60})
        offers = [Candidate("ad1", 1), Candidate("no\0such ad", 9, "cpm")]
        answer, scored = (
            client.explain(offers, user_id="explained"),
            client.score(offers, user_id="explained"),
        )
        assert (answer.model, answer.unknown_ads) == (scored.model, ["no\0such ad"])
        assert [each.lines[-1].pctr for each in answer.results] == [each.pctr for each in scored.results]
        assert [line.name for line in answer.results[1].lines if line.effect] == ["base", "age"]
        with pytest.raises(Invalid, match="did you mean 'age'"):
            client.explain(offers, features={"agee": 1})
        many = offers[:1] * (MAX_EXPLAINED_ADS + 1)
        with pytest.raises(TooLarge, match="top_k"):
            client.explain(many)
        assert len(client.explain(many, top_k=2).results) == 2
        assert client.explain([]).results == []
