import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from sightrank.arrays import sigmoid
from sightrank.evaluation import Predictions, unsampled
from sightrank.verdicts import Sample, break_down, compare_with_baseline


def sample_of(pctr, clicks, user, shown=1, weight=1, rate=1):
    shown, weight = np.broadcast_to(shown, len(pctr)), np.broadcast_to(weight, len(pctr))
    rows = Predictions(pctr, *unsampled(clicks / shown, shown * weight, rate), user, user, user > 0)
    return Sample(rows, 1.0 * clicks, shown - 1.0 * clicks, weight)


def two_models(seed, noise=(0.5, 0.5), rate=1, has_users=True):
    """Each model errs on its own, and in the same way for all of a user's rows."""
    random = np.random.default_rng(seed)
    user = random.integers(150, size=4_000) if has_users else np.arange(4_000)
    logit = random.normal(-2, 1, 4_000)
    ours, theirs = (
        sigmoid(logit + random.normal(0, sd, 4_000)[user]).round(2).clip(0.01, 0.99) for sd in noise
    )
    click = random.random(4_000) < sigmoid(logit)
    kept = click | (random.random(4_000) < rate)
    sample = sample_of(ours, click, user if has_users else 0 * user - 1, 1, random.uniform(1, 3, 4_000), rate)
    return sample.where(kept), theirs[kept]


def test_the_differences_match_plain_ones_with_ties_weights_and_sampling():
    sample, theirs = two_models(0, rate=0.3)
    found, rows = compare_with_baseline(sample, theirs, "old"), sample.rows
    for name, metric in (("logloss", log_loss), ("auc", roc_auc_score)):
        ours, baseline = (metric(rows.click, pctr, sample_weight=rows.weight) for pctr in (rows.pctr, theirs))
        assert found[f"{name}_difference"]["value"] == pytest.approx(ours - baseline)
        assert found["metrics"][name] == pytest.approx(baseline)


@pytest.mark.parametrize(("rate", "has_users"), [(1, True), (0.2, True), (0.2, False)])
def test_between_equally_good_models_an_interval_misses_zero_one_time_in_twenty(rate, has_users):
    logs = (two_models(seed, rate=rate, has_users=has_users) for seed in range(300))
    found = [compare_with_baseline(sample, theirs, "old") for sample, theirs in logs]
    for name in ("logloss_difference", "auc_difference"):
        assert 0.02 <= np.mean([not each[name]["low"] < 0 < each[name]["high"] for each in found]) <= 0.08


@pytest.mark.parametrize("has_users", [True, False])
def test_summed_rows_compare_as_the_rows_they_sum_up(has_users):
    sample, theirs = two_models(0, has_users=has_users)
    rows = sample.rows
    groups, places = np.unique(np.c_[rows.pctr, theirs, rows.user], axis=0, return_inverse=True)
    clicks, shown = np.bincount(places, rows.click), np.bincount(places)
    summed = compare_with_baseline(sample_of(groups[:, 0], clicks, groups[:, 2], shown), groups[:, 1], "old")
    plain = compare_with_baseline(sample_of(rows.pctr, rows.click, rows.user), theirs, "old")
    assert shown.max() > 1
    for name in ("logloss_difference", "auc_difference"):
        assert summed[name] == pytest.approx(plain[name])


def test_each_verdict_has_its_sentence():
    def said(sample, theirs):
        found = compare_with_baseline(sample, theirs, "old")
        return found["verdict"], found["summary"].partition(":")[0]

    good, poor = two_models(0, noise=(0, 1))
    assert said(good, poor) == ("better", "The model is better than old")
    assert said(*two_models(0, noise=(1, 0))) == ("worse", "The model is worse than old")
    assert said(good._replace(rows=good.rows._replace(pctr=good.rows.pctr / 20)), poor)[0] == "mixed"
    assert said(good, good.rows.pctr.astype(np.float32).astype(float))[0] == "undecided"
    for few in (good.rows.user < 3, good.clicks == 0):
        assert "too few users or clicks" in said(good.where(few), poor[few])[1]


def test_only_the_miscalibrated_values_are_marked():
    def marked(seed, factors):
        random = np.random.default_rng(seed)
        user, pctr = random.integers(2_000, size=20_000), random.uniform(0.02, 0.2, 20_000)
        groups = np.minimum(random.geometric(0.2, 2_000) - 1, 19)[user]
        clicks = random.random(20_000) < pctr * factors[groups] * random.uniform(0, 2, 2_000)[user]
        found = break_down(sample_of(pctr, clicks, user), groups, [f"v{n}" for n in range(20)], "site")
        return {
            name: each["miscalibrated"] for name, each in found["values"].items() if each["miscalibrated"]
        }

    assert np.mean([bool(marked(seed, np.ones(20))) for seed in range(60)]) <= 0.05
    assert marked(0, np.r_[0.6, 1.5, 0, np.ones(17)]) == {"v0": "too high", "v1": "too low", "v2": "too high"}
