import numpy as np
import pytest

from sightrank.evaluation import Predictions
from sightrank.registry.ad_priors import DEFAULT_STRENGTH
from sightrank.registry.model_card import model_card
from sightrank_training.ctr.ad_priors import new_ad_strength, winners_lift
from tests.support.shop import read_rows


@pytest.mark.parametrize("strength", [1.5, 4, 10])
def test_a_new_ads_prior_is_as_strong_as_held_out_ads_are_alike(strength):
    random, ads = np.random.default_rng(0), np.arange(600)
    pctr, shown = random.uniform(0.005, 0.03, len(ads)), np.full(len(ads), 2_000)
    clicks = random.poisson(shown * pctr * random.gamma(strength, 1 / strength, len(ads)))
    validation = Predictions(pctr, clicks / shown, shown, ads, ads, ads >= 0)
    assert new_ad_strength(validation) == pytest.approx(strength, rel=0.2)
    assert new_ad_strength(validation._replace(is_new=ads < 0)) == DEFAULT_STRENGTH


def test_a_bundle_has_each_ads_clicks(shop):
    card = model_card(workspace := shop.workspace())
    bundle, log = workspace.bundles.open(card.id), read_rows(shop.spec.with_name("clicks.csv"))
    priors, ids = card.ad_priors(bundle), card.vocabularies(bundle)["ad_id"]
    stored = {token.partition("\0")[0]: priors.clicks[row - ids.unknown] for token, row in ids.rows.items()}
    assert stored["ad7"] == sum(int(row["click"]) for row in log if row["ad_id"] == "ad7") > 0
    assert sum(stored.values()) == sum(int(row["click"]) for row in log)


@pytest.mark.parametrize("tracked", [0.3, 1])
def test_showing_the_better_ads_more_is_told_from_a_change_of_level(tracked):
    random, ads = np.random.default_rng(0), np.arange(400)
    rates, shown = 0.01 * random.gamma(2, 1 / 2, len(ads)), np.full(len(ads), 300.0)
    clicks = random.poisson(tracked * shown * rates)
    winners = (2 + clicks) / (2 + tracked * 3) > 1.3
    shown, clicks = shown + 20_000 * winners, clicks + random.poisson(tracked * 20_000 * winners * rates)
    rows = Predictions(np.full(len(ads), 0.01), clicks / shown, shown, ads, ads, ads >= 0)
    ratio = rows.clicks / rows.expected_clicks
    assert ratio > 1.4 * tracked
    assert ratio / winners_lift(rows, np.full(len(ads), 2.0)) == pytest.approx(tracked, rel=0.1)
